"""What a run says when its loss, its gradient or its weights stop being finite."""

from megatrain_tiered.errors import DivergenceError
from megatrain_tiered.store.store import Store

MOST_UNSOUND = 10  # steps in a row that are not finite


def unsound_steps(first: int, last: int) -> str:
    if first == last:
        return f"The gradient was not finite in step {last}."
    return f"The gradient was not finite in {last - first + 1} steps in a row, up to step {last}."


def bad_rows(store: Store, trouble: str, kept: int) -> DivergenceError:
    """Make the error for steps that were not finite although the weights still work on other rows."""
    return DivergenceError(
        f"{trouble} The weights still work on earlier rows, and the checkpoint of step {kept} is kept. Export it, or "
        f"look for the cause in the data and go on from it: {_restart(store, kept)}."
    )


def diverged(store: Store, trouble: str, kept: int, *, last_finite: int) -> DivergenceError:
    """Make the error for a run that has diverged. A checkpoint is suspect unless a step after it was finite."""
    if not last_finite:
        return DivergenceError(
            f"{trouble} No step has been finite, so step 0 is kept as it is. Look for the cause in the model's weights "
            "and in the data, or try --compute-dtype fp32."
        )
    start = max((step for step in store.steps() if step < last_finite), default=0)
    doubt = ", but it may have diverged already" if kept >= last_finite else ""
    return DivergenceError(
        f"{trouble} The run has diverged. The checkpoint of step {kept} is kept{doubt}. "
        f"Start from step {start} with a lower --learning-rate: {_restart(store, start)}."
    )


def _restart(store: Store, step: int) -> str:
    return f"train {store.path} again with --output-dir and --init-step {step}"
