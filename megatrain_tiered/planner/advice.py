"""What would make a planned run faster."""

from typing import Any

from megatrain_tiered.common.quantities import format_size, format_written
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.planner.prediction import HIDDEN_SHARE, Prediction
from megatrain_tiered.sizing.disk import SPACE_FIX

_SHORT_LIFE_DAYS = 365


def disk_falls_short(figures: dict[str, Any]) -> bool:
    """Whether the disk is the bottleneck, is too small, or would wear out within a year."""
    too_small = any(SPACE_FIX in problem for problem in figures["problems"])
    short_lived = (figures["drive_life_days"] or _SHORT_LIFE_DAYS) < _SHORT_LIFE_DAYS
    return figures["bottleneck"] == "disk" or too_small or short_lived


def advice(
    prediction: Prediction,
    options: TrainOptions,
    figures: dict[str, Any],
    hiding_rows: int | None,
    lean: tuple[str, dict[str, Any]] | None,
) -> list[str]:
    """List what would make the run faster. `options` are as given, and `lean` has its flags and its figures."""
    sentences, little = [], HIDDEN_SHARE * figures["step_seconds"]
    if lean:
        sentences.append(_with_lean(figures, *lean))
    if figures["disk_wait_seconds"] > little:
        sentences.append(_hiding(prediction, hiding_rows))
        missing = format_size(figures["full_cache_bytes"] - figures["cache_bytes"])
        sentences.append(f"More RAM or more drives would help too. With {missing} more cache, a step needs no disk.")
    if figures["copy_wait_seconds"] > little and prediction.target.on_gpu:
        sentences.append("A larger --batch-size would hide more of the copies to and from the GPU.")
    if figures["bottleneck"] == "compute" and prediction.target.on_gpu and options.torch_compile is False:
        sentences.append("--torch-compile would shorten the compute.")
    fitting = prediction.fitting
    return [*sentences, *fitting.batch_plan.notices, *fitting.placement.advice, *fitting.notices]


def _with_lean(figures: dict[str, Any], flags: str, lean: dict[str, Any]) -> str:
    def both(key: str) -> str:
        return f"{format_written(lean[key])} instead of {format_written(figures[key])}"

    speed = figures["step_seconds"] / lean["step_seconds"]
    sentences = [f"{flags} would be {speed:.1f} times as fast, with a disk of {both('disk_bytes')}."]
    if figures["disk_write_bytes"] or lean["disk_write_bytes"]:
        sentences.append(f"A step would write {both('disk_write_bytes')}.")
    if figures["drive_life_days"] and lean["drive_life_days"]:
        days = f"{lean['drive_life_days']:,.0f} days instead of {figures['drive_life_days']:,.0f}"
        sentences.append(f"The drives would last {days}.")
    sentences.append("Its result is close, but not exact.")
    if lean["problems"]:
        sentences.append(f"But it would not fit: {lean['problems'][0]}")
    return " ".join(sentences)


def _hiding(prediction: Prediction, rows: int | None) -> str:
    if rows is None:
        return "No batch hides this disk, since more tokens bring more activations for it to move."
    batch_size = rows * prediction.workload.scheduler.ranks
    if rows < prediction.rows and prediction.step_of(rows).hides_disk:
        return f"--batch-size {batch_size} would hide the disk, since its activations leave more memory to the state."
    if rows <= prediction.rows:
        return "The disk could keep up with this batch, but the cache is too small to read far enough ahead."
    if prediction.fits(rows):
        return f"--batch-size {batch_size} would hide the disk."
    return f"--batch-size {batch_size} would hide the disk, but does not fit on this GPU."
