"""How a run is set up, said to the user and kept for `stats`."""

import logging
import math
from typing import Any

from megatrain_tiered.common.quantities import ceil_div, format_size, format_written, size_flag
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.distributed.ranks import Ranks
from megatrain_tiered.optim.optimizer import planes_of
from megatrain_tiered.planes import smallest_cache_slots
from megatrain_tiered.report import metrics as reports
from megatrain_tiered.report.stats import BESIDE_STEPS
from megatrain_tiered.report.wear import forecast_writes, lean_saving, savings
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer.assembly import Assembly

logger = logging.getLogger(__name__)

_WORTH_NAMING = 1.2


def announce(
    writer: Writer,
    options: TrainOptions,
    ranks: Ranks,
    assembly: Assembly,
    *,
    total_steps: int,
    step_tokens: int,
    lean_flags: str | None,
) -> dict[str, Any]:
    """Returns the contents of status.json, whose sizes are those of all ranks. `step_tokens` are an average step's."""
    before = (reports.read_json(writer.store.path / reports.STATUS) or {}) if writer.checkpoint.step else {}
    shape = _average_shape(assembly, ranks, step_tokens)
    own = {
        "cache_bytes": assembly.cache_bytes,
        "full_cache_bytes": assembly.full_cache_bytes,
        "gpu_tier_bytes": assembly.gpu_tier_bytes,
        "host_tier_bytes": assembly.host_tier_bytes,
        **forecast_writes(
            assembly.scheduler,
            shape=shape,
            cache_bytes=assembly.cache_bytes,
            policy=options.cache_policy,
        ),
    }
    shares = ranks.gather(own)
    status: dict[str, Any] = {part: before[part] for part in BESIDE_STEPS if part in before} | {
        "first_step": writer.checkpoint.step + 1,
        "total_steps": total_steps,
        "ranks": ranks.size,
        "trainable_parameters": assembly.trained_parameters,
        "device": assembly.rounding["device"],
        "compute_dtype": assembly.rounding["compute_dtype"],
        "io": writer.backend.name,
        "cache_policy": options.cache_policy,
        "host_limit_bytes": assembly.host_limit_bytes,
        "held_layers": assembly.held_layers,
        "token_bytes": assembly.token_bytes,
        "scheduler": assembly.scheduler.to_json(),
        **{key: sum(share[key] for share in shares) for key in own},
    }
    if ranks.leads:
        _describe(status, assembly, writer.store.layout.parameters)
        if status["step_write_bytes"] and lean_flags and not writer.checkpoint.step:
            _name_lean(options, lean_flags, assembly, shape, ranks.local_size)
    return status


def _average_shape(assembly: Assembly, ranks: Ranks, step_tokens: int) -> list[int]:
    """Return the bytes of the hidden states of one rank's micro-batches. Their number decides the order of accesses."""
    tokens, rows = (ceil_div(each, ranks.size) for each in (step_tokens, assembly.batch_size))
    most_rows = assembly.grouping.sequences
    count = ceil_div(rows, most_rows) if most_rows else min(rows, ceil_div(tokens, assembly.grouping.tokens))
    return [ceil_div(tokens, count) * assembly.token_bytes] * count


def _name_lean(options: TrainOptions, flags: str, assembly: Assembly, shape: list[int], sharers: int) -> None:
    planes, memory_bytes = planes_of(options.made_lean()), assembly.cache_bytes + assembly.gpu_tier_bytes
    saving = lean_saving(
        assembly.scheduler, planes, shape=shape, memory_bytes=memory_bytes, policy=options.cache_policy
    )
    if saving >= _WORTH_NAMING:
        gain = "no disk" if math.isinf(saving) else f"{saving:.1f} times fewer bytes of the disk"
        least_bytes = smallest_cache_slots(planes, assembly.scheduler.chunk_bytes) * assembly.scheduler.chunk_bytes
        cache = f" It needs a cache of {size_flag(sharers * least_bytes)}." * (assembly.cache_bytes < least_bytes)
        logger.info("With %s, which is close but not exact, a step would need %s.%s", flags, gain, cache)


def _describe(status: dict[str, Any], assembly: Assembly, parameters: int) -> None:
    grouping, trained, several = assembly.grouping, assembly.trained_parameters, status["ranks"] > 1
    frozen = f" ({parameters - trained:,} more are frozen)" * (trained < parameters)
    logger.info(
        "Training %s parameters%s on %s%s in %s, in micro-batches of %s.",
        f"{trained:,}",
        f" of an adapter (the model's {parameters:,} are only read)" if assembly.scheduler.adapters else frozen,
        *(f"{status['ranks']} ranks of " * several, status["device"], status["compute_dtype"]),
        f"{grouping.sequences} sequences" if grouping.sequences else f"up to {grouping.tokens:,} tokens",
    )
    logger.info(
        "The cache is %s%s (%s%s, %s I/O) of the %s that would hold everything; host memory is capped at %s%s.",
        *(format_size(status["cache_bytes"]), " in all" * several),
        *("pinned, " * assembly.pinned, status["cache_policy"], status["io"]),
        *(format_size(status["full_cache_bytes"]), format_size(status["host_limit_bytes"]), " a machine" * several),
    )
    if status["gpu_tier_bytes"] or status["held_layers"]:
        logger.info(
            "Spare memory keeps %s of chunks on the GPU, and saves recomputing %d of %d layers.",
            *(format_size(status["gpu_tier_bytes"]), status["held_layers"], assembly.scheduler.head - 1),
        )
    if assembly.scheduler.adapters and status["host_tier_bytes"]:
        logger.info(
            "Beside the cache, %s of host memory keeps part of what a step writes.",
            format_size(status["host_tier_bytes"]),
        )
    if most := assembly.scheduler.pass_bytes // assembly.token_bytes:
        logger.info("A step runs in passes of up to %s tokens, so that its saved inputs need no disk.", f"{most:,}")
    elif assembly.spilling_gain:
        logger.info(
            "A step spills its saved inputs, about %.1f times as fast as passes would be.", assembly.spilling_gain
        )
    if written := status["step_write_bytes"]:
        logger.info(
            "Drive wear: a step writes %s, and the whole run %s besides its checkpoints. %s",
            *(format_written(written), format_written(written * status["total_steps"]), savings(status)),
        )
    else:
        logger.info("Drive wear: steps write nothing, only checkpoints do.")
