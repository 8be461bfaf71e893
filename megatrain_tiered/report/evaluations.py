"""A run's evaluation losses, which say what its best checkpoint is and when it stops early.

The metrics are their only record. Those are durable up to each checkpoint, and a rollback cuts them too.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from megatrain_tiered.errors import OptionError, quoted
from megatrain_tiered.report.metrics import read_metrics
from megatrain_tiered.store.store import Store

logger = logging.getLogger(__name__)


def read_losses(store: Path, last_step: float = math.inf) -> dict[int, float]:
    """Return the evaluation loss by step. One that was not finite is infinite."""
    lines = (line for line in read_metrics(store) if "eval_loss" in line and line["step"] <= last_step)
    return {line["step"]: math.inf if line["eval_loss"] is None else line["eval_loss"] for line in lines}


def best_of(losses: Mapping[int, float], steps: Iterable[int]) -> int | None:
    """Return the earliest of these steps that has the lowest finite loss."""
    finite = [step for step in sorted(steps) if math.isfinite(losses.get(step, math.inf))]
    return min(finite, key=losses.__getitem__, default=None)


def is_out_of_patience(losses: Mapping[int, float], patience: int | None) -> bool:
    best = best_of(losses, losses)
    return patience is not None and sum(best is None or step > best for step in losses) >= patience


def step_named(store: Store, step: int | str | None) -> int | None:
    """Return the step that --step names: a number, `best`, or None for the newest."""
    if step is None or not isinstance(step, str):
        return step
    if step != "best":
        raise OptionError(f"--step is {quoted(step)}, but must be a number or best.")
    losses = read_losses(store.path)
    if (kept := best_of(losses, store.steps())) is None:
        raise OptionError(
            f"No checkpoint of {store.path} has been evaluated, so none is best. "
            "Train with --eval-data or --eval-split, and --keep-best."
        )
    if store.steps() == [0]:
        logger.warning("No run has saved anything in %s, so the best step is 0, untrained.", store.path)
    elif kept == 0:
        _refuse_first_adapter(store, losses)
    if (best := best_of(losses, losses)) != kept:
        logger.warning("Step %d was the best, but has no checkpoint. Step %d is the best of those that do.", best, kept)
    return kept


def _refuse_first_adapter(store: Store, losses: Mapping[int, float]) -> None:
    """Step 0 is evaluated with the adapter of --init-adapter, but its checkpoint holds only the model."""
    with store.checkpoint() as newest:
        folder = newest.run.get("options", {}).get("init_adapter")
    if folder:
        trained = best_of(losses, store.steps()[1:])
        raise OptionError(
            f"No checkpoint of {store.path} is better than the adapter that its run began with, which is not in the "
            f"store. Use {folder} itself" + (f", or pass --step {trained}." if trained else ".")
        )
