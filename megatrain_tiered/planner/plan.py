"""plan: from a model, options and a machine to the figures of the run."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatrain_tiered.common import hardware
from megatrain_tiered.common.machine import free_bytes, keep_heap_small, uncollected
from megatrain_tiered.common.progress import Progress, no_progress
from megatrain_tiered.common.quantities import ceil_div, format_size, format_written
from megatrain_tiered.common.torch_state import default_torch_state
from megatrain_tiered.config import TrainOptions, flags_for_lean, steps_between
from megatrain_tiered.data.dataset import DataSource, split_numbers
from megatrain_tiered.data.pipeline import Pipeline
from megatrain_tiered.errors import OptionError
from megatrain_tiered.model.attention import STREAMED
from megatrain_tiered.model.skeleton import DTYPES
from megatrain_tiered.planner.advice import advice, disk_falls_short
from megatrain_tiered.planner.costs import Architecture
from megatrain_tiered.planner.fitting import fit
from megatrain_tiered.planner.prediction import Prediction
from megatrain_tiered.planner.simulator import DISK_EFFICIENCY
from megatrain_tiered.planner.subject import Subject
from megatrain_tiered.planner.survey import Survey
from megatrain_tiered.planner.target import Description, Target
from megatrain_tiered.report.wear import DAY_SECONDS
from megatrain_tiered.sizing.disk import Demand, space_fix
from megatrain_tiered.sizing.workload import Workload
from megatrain_tiered.store.layout import Layout
from megatrain_tiered.trainer.inputs import check_eval_source, text_in
from megatrain_tiered.trainer.stopping import seconds_between_saves

_MOST_STEP_TOKENS = 1 << 26


@default_torch_state()
def plan(
    source: str | os.PathLike[str],
    data: DataSource | None = None,
    *,
    eval_data: DataSource | None = None,
    disk_bandwidth: str | float | None = None,
    disk_write_bandwidth: str | float | None = None,
    disk_size: str | float | None = None,
    disk_endurance: str | float | None = None,
    gpu_model: str | None = None,
    gpus: int = 1,
    keep_quantized: bool = False,
    progress: Progress = no_progress,
    **options: Any,
) -> dict[str, Any]:
    """Predict the run that `train` would make with these `options`. A run that does not fit is no error.

    `source` is a store, a model's folder or config file, or a Hub name. Without `data`, every sequence is full.
    `keep_quantized` is that of `convert`, for a model that is not a store yet.
    """
    settings = TrainOptions.from_mapping(options)
    check_eval_source(settings, eval_data)
    described = Description.parse(gpu_model, disk_bandwidth, gpus, disk_write_bandwidth, disk_size, disk_endurance)
    keep_heap_small()
    subject = Subject.open(source, settings, keep_quantized=keep_quantized)
    layout, prediction = predict(subject, settings, described, data, eval_data, progress)
    with uncollected():
        steps = _total_steps(data, prediction.workload)
        trained = sum(each.trained_parameters for each in prediction.workload.plans)

        def figures_of(prediction: Prediction) -> dict[str, Any]:
            figures = {
                "parameters": layout.parameters,
                "trainable_parameters": trained,
                **_memory(prediction),
                **_speed(prediction),
            }
            return figures | _whole_run(prediction, subject, layout, described, figures, steps)

        figures, lean = figures_of(prediction), None
        if disk_falls_short(figures) and (flags := flags_for_lean(options)):
            lean = flags, figures_of(_with_options(prediction, subject, settings.made_lean(), steps))
        hiding_rows = prediction.hiding_rows()
        row_tokens = prediction.step.tokens / prediction.rows
        figures["hiding_tokens"] = None if hiding_rows is None else round(gpus * hiding_rows * row_tokens)
        figures["hiding_batch_size"] = None if hiding_rows is None else gpus * hiding_rows
        return figures | {
            "fits": not figures["problems"],
            "advice": advice(prediction, settings, figures, hiding_rows, lean),
        }


def predict(
    subject: Subject,
    options: TrainOptions,
    described: Description,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    progress: Progress = no_progress,
) -> tuple[Layout, Prediction]:
    device, text = described.device(options), text_in(subject.folder, subject.config, options)
    native = bool(described.gpu) or hardware.has_native_bf16(device)
    dtype_name = options.compute_dtype or subject.rounding.get("compute_dtype") or ("bf16" if native else "fp32")
    options, dtype = replace(options, compute_dtype=dtype_name), DTYPES[dtype_name]
    if data is None and options.batch_size * text.max_length > described.gpus * _MOST_STEP_TOKENS:
        raise OptionError(
            f"Without --data every sequence is full, so --batch-size {options.batch_size} and --max-length "
            f"{text.max_length} are over the limit of {_MOST_STEP_TOKENS:,} tokens a step for each GPU. Lower one."
        )
    surveys = (
        [Survey.full(text.max_length, options.batch_size, paired=options.objective == "dpo")] if data is None else []
    )
    for source in (each for each in (data, eval_data) if each is not None):
        surveys.append(Survey.of(Pipeline(source, text, options, hardware.tokenising_workers(None)).rows(progress)))
    lengths, kind = [survey.lengths for survey in surveys], "cuda" if described.gpu else device.type
    if options.eval_split and data is not None:
        lengths = [lengths[0][each] for each in split_numbers(len(lengths[0]), options.eval_split, options.seed)]
    layout, workload = subject.measure_workload(
        dtype,
        options,
        lengths,
        ranks=described.gpus,
        device=kind,
        longest_answer=max(each.longest_answer for each in surveys),
    )
    target = Target.of(described, options, dtype_name, _folders(subject, options)[1])
    architecture = Architecture.of(workload, subject.config, dtype, fusable=subject.verdict.attention == STREAMED)
    with uncollected():
        workload, fitting = fit(workload, target, subject.rounding, _total_steps(data, workload))
        return layout, Prediction(workload, architecture, surveys[0], target, fitting)


def _with_options(prediction: Prediction, subject: Subject, options: TrainOptions, steps: int | None) -> Prediction:
    """Predict the same run with another kind of state, without reading the data or measuring the machine again."""
    before, target = prediction.workload, prediction.target
    options = replace(options, compute_dtype=(dtype_name := before.options.compute_dtype))
    ranks, device = before.scheduler.ranks, prediction.fitting.resources.device
    _, workload = subject.measure_workload(
        DTYPES[str(dtype_name)],
        options,
        before.lengths,
        ranks=ranks,
        device=device,
        longest_answer=prediction.survey.longest_answer,
    )
    workload, fitting = fit(workload, target, subject.rounding, steps)
    return replace(prediction, workload=workload, fitting=fitting)


def _total_steps(data: DataSource | None, workload: Workload) -> int | None:
    options = workload.options
    if data is None:
        return options.max_steps if options.max_steps > 0 else None
    return options.total_steps(len(workload.lengths[0]))


def _folders(subject: Subject, options: TrainOptions) -> tuple[Path, list[Path]]:
    """Return where the store is, and where its work goes.

    A model that is not converted yet would go into this folder.
    """
    store = Path(options.output_dir or (subject.store.path if subject.store else Path.cwd()))
    return store, [Path(folder) for folder in options.work_dir] or [store]


def _memory(prediction: Prediction) -> dict[str, Any]:
    resources, placement = prediction.fitting.resources, prediction.fitting.placement
    ranks, chunk_bytes = placement.scheduler.ranks, placement.scheduler.chunk_bytes
    cache_bytes = placement.host_tier.nbytes + (0 if resources.io == "gds" else placement.slots * chunk_bytes)
    return {
        "device": prediction.target.name,
        "gpus": ranks,
        "compute_dtype": prediction.workload.options.compute_dtype,
        "torch_compile": prediction.workload.options.torch_compile,
        "host_bytes": ranks * placement.host_bytes,
        "cache_bytes": ranks * cache_bytes,
        "full_cache_bytes": ranks * (placement.useful_slots * chunk_bytes + placement.host_tier.nbytes),
        "gpu_bytes": placement.gpu_bytes,
        "gpu_tier_bytes": placement.gpu_tier.nbytes,
    }


def _speed(prediction: Prediction) -> dict[str, Any]:
    step, ranks = prediction.step, prediction.workload.scheduler.ranks
    seconds = step.timing.seconds
    rows = min(prediction.workload.options.batch_size, len(prediction.workload.lengths[0]))
    computing = min(float(step.timing.computing.sum()), seconds - step.disk_wait_seconds)
    rest = seconds - computing - step.disk_wait_seconds
    parts = {"compute": computing, "disk": step.disk_wait_seconds, "copies": rest}
    tokens, written = step.tokens * rows // prediction.rows, ranks * step.traffic.written.total()
    return {
        "tokens": tokens,
        "micro_batches": len(step.micro_batches),
        "passes": step.passes,
        "spilling_gain": prediction.fitting.placement.spilling_gain,
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "compute_seconds": computing,
        "disk_wait_seconds": step.disk_wait_seconds,
        "copy_wait_seconds": rest,
        "bottleneck": max(parts, key=parts.__getitem__),
        "disk_bytes_per_second": round(ranks * prediction.target.speeds.disk_bytes_per_second),
        "disk_read_bytes": ranks * step.traffic.read.total(),
        "disk_write_bytes": written,
    }


def _whole_run(
    prediction: Prediction,
    subject: Subject,
    layout: Layout,
    described: Description,
    step: dict[str, Any],
    steps: int | None,
) -> dict[str, Any]:
    """Predict the checkpoints, the disk's space, and the totals if the number of `steps` is known."""
    options, (_, batch_plan, placement, problems, _) = prediction.workload.options, prediction.fitting
    cache_bytes = placement.slots * layout.chunk_bytes
    demand = Demand.of(placement.scheduler, step_bytes=batch_plan.sizes.step_bytes, cache_bytes=cache_bytes)
    demand = demand._replace(uncached=max(demand.uncached, min(step["disk_write_bytes"], demand.state + demand.spills)))
    # A commit applies the update on its own, which spares the next step that work, and then writes what memory holds.
    written = prediction.step.traffic.written
    evicted = min(demand.state, described.gpus * sum(written[plane] for plane in placement.scheduler.planes))
    read_back = 0 if placement.scheduler.in_backward else evicted
    write_rate = described.gpus * prediction.target.write_bytes_per_second
    writing = (demand.state - evicted + read_back) / write_rate
    commit_seconds = (writing + read_back / step["disk_bytes_per_second"]) / DISK_EFFICIENCY
    if not steps and 0 < (options.save_steps or 0) < 1:
        raise OptionError(
            f"--save-steps {options.save_steps} is a share of the run, so it needs --data or --max-steps."
        )
    by_time = math.ceil(seconds_between_saves(commit_seconds) / step["step_seconds"])
    every = steps_between(options.save_steps, steps or 0) or by_time
    commits_per_step = 0 if options.no_save else 1 / every

    def seconds_and_bytes(steps: float, commits: float) -> tuple[float, int]:
        seconds = steps * step["step_seconds"] + commits * commit_seconds
        return seconds, round(steps * step["disk_write_bytes"] + commits * (demand.state - evicted))

    seconds, nbytes = seconds_and_bytes(1, commits_per_step)
    figures: dict[str, Any] = {
        "checkpoint_seconds": 0.0 if options.no_save else commit_seconds,
        "write_bytes_per_day": round(nbytes * DAY_SECONDS / seconds),
    }
    endurance, per_day = described.endurance_bytes, figures["write_bytes_per_day"]
    figures["drive_life_days"] = endurance / per_day if endurance and per_day else None
    commits = 0 if options.no_save else ceil_div(steps, every) if steps else options.save_total_limit + 1
    if steps:
        seconds, nbytes = seconds_and_bytes(steps, commits)
        figures |= {"total_steps": steps, "total_seconds": seconds, "total_write_bytes": nbytes}

    (store, work_folders), keep = _folders(subject, options), options.save_total_limit + options.keep_best
    first_bytes = subject.first_checkpoint_bytes(layout)
    disk_bytes = first_bytes + sum(demand.by_drive(store, work_folders, commits=commits, keep=keep).values())
    held = len(subject.store.steps()[1:]) if subject.store and not options.output_dir else 0
    added = demand.by_drive(store, work_folders, commits=commits, keep=keep, existing_checkpoints=held)
    added[store] += 0 if subject.store else first_bytes
    fix = space_fix(placement.scheduler)
    full = [
        f"This run needs {format_size(needed)} at {path}, but {format_size(free)} is free. {fix}"
        for path, needed in ({} if described.elsewhere or described.disk_bytes else added).items()
        if needed > (free := free_bytes(path))
    ]
    if disk_bytes > (size := described.disk_bytes or disk_bytes):
        full.append(f"This run needs {format_written(disk_bytes)}, but --disk-size is {format_written(size)}. {fix}")
    return figures | {"disk_bytes": disk_bytes, "problems": problems + full}
