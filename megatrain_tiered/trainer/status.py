"""How a run is set up, said to the user and kept for `stats`."""

import logging
from typing import Any

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.quantities import format_size, format_written
from megatrain_tiered.report import metrics as reports
from megatrain_tiered.report.stats import BESIDE_STEPS
from megatrain_tiered.report.wear import forecast_writes, savings
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer.assembly import Assembly

logger = logging.getLogger(__name__)


def announce(
    writer: Writer, options: TrainOptions, assembly: Assembly, *, total_steps: int, step_tokens: int
) -> dict[str, Any]:
    """Returns the contents of status.json. `step_tokens` are those of an average step."""
    before = (reports.read_json(writer.store.path / reports.STATUS) or {}) if writer.checkpoint.step else {}
    grouping, rounding = assembly.grouping, assembly.rounding
    status: dict[str, Any] = {part: before[part] for part in BESIDE_STEPS if part in before} | {
        "first_step": writer.checkpoint.step + 1,
        "total_steps": total_steps,
        "device": rounding["device"],
        "compute_dtype": rounding["compute_dtype"],
        "io": writer.backend.name,
        "cache_policy": options.cache_policy,
        "cache_bytes": assembly.cache_bytes,
        "full_cache_bytes": assembly.full_cache_bytes,
        "host_limit_bytes": assembly.host_limit_bytes,
        "token_bytes": assembly.token_bytes,
        "scheduler": assembly.scheduler.to_json(),
        **forecast_writes(
            assembly.scheduler,
            step_bytes=step_tokens * assembly.token_bytes,
            cache_bytes=assembly.cache_bytes,
            policy=options.cache_policy,
        ),
    }
    logger.info(
        "Training %s parameters on %s in %s, in micro-batches of %s.",
        *(f"{writer.store.layout.parameters:,}", rounding["device"], rounding["compute_dtype"]),
        f"{grouping.sequences} sequences" if grouping.sequences else f"up to {grouping.tokens:,} tokens",
    )
    logger.info(
        "The cache is %s (%s%s, %s I/O) of the %s that would hold everything; host memory is capped at %s.",
        *(format_size(assembly.cache_bytes), "pinned, " * assembly.pinned, options.cache_policy, writer.backend.name),
        *(format_size(assembly.full_cache_bytes), format_size(assembly.host_limit_bytes)),
    )
    if written := status["step_write_bytes"]:
        logger.info(
            "Drive wear: a step writes %s, and the whole run %s besides its checkpoints. %s",
            *(format_written(written), format_written(written * total_steps), savings(status)),
        )
    else:
        logger.info("Drive wear: steps write nothing, only checkpoints do.")
    return status
