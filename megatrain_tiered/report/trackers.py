"""--report-to: the metrics of each step, sent to TensorBoard and to Weights & Biases."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatrain_tiered.errors import OptionError

Tracker = Callable[[int, dict[str, float]], object]


def open_trackers(
    stack: ExitStack, names: tuple[str, ...], store: Path, *, run_id: str, first_step: int, config: dict[str, Any]
) -> Callable[[dict[str, Any]], None]:
    """Returns what to call with each step's metrics. A resumed run continues the same curves."""
    trackers: list[Tracker] = []
    if "tensorboard" in names:
        module = _extra("torch.utils.tensorboard", "tensorboard")
        writer = stack.enter_context(module.SummaryWriter(store / "tensorboard", purge_step=first_step))
        trackers.append(lambda step, scalars: [writer.add_scalar(key, value, step) for key, value in scalars.items()])
    if "wandb" in names:
        wandb = _extra("wandb", "wandb")
        try:
            run = wandb.init(dir=store, id=run_id, resume="allow", name=store.resolve().name, config=config)
        except wandb.Error as error:
            raise OptionError(f"--report-to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        stack.enter_context(run)
        run.define_metric("*", step_metric="step")  # its own step may not go back, as ours does after a crash
        trackers.append(lambda step, scalars: run.log({"step": step, **scalars}))

    def report(metrics: dict[str, Any]) -> None:
        scalars = {key: value for key, value in metrics.items() if type(value) in (int, float) and key != "step"}
        for tracker in trackers:
            tracker(metrics["step"], scalars)

    return report


def _extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OptionError(f"--report-to {extra} needs a package that is not installed: pip install {extra}") from error
