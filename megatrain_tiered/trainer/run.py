"""train: from a store, data and options to a loop that is ready to run."""

import dataclasses
import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from megatrain_tiered.common.hardware import choose_device
from megatrain_tiered.common.machine import frozen_heap, keep_heap_small
from megatrain_tiered.common.progress import Progress, no_progress
from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.common.torch_state import default_torch_state
from megatrain_tiered.config import TrainOptions, flag, flags_for_lean, steps_between
from megatrain_tiered.data.batches import Batches
from megatrain_tiered.data.dataset import DataSource
from megatrain_tiered.distributed.ranks import ALONE, Ranks, launched
from megatrain_tiered.engine.objectives import check_function
from megatrain_tiered.errors import OptionError
from megatrain_tiered.optim.learning_rate import learning_rates
from megatrain_tiered.optim.optimizer import planes_of
from megatrain_tiered.report import metrics as reports
from megatrain_tiered.report.evaluations import is_out_of_patience, read_losses
from megatrain_tiered.report.trackers import open_trackers
from megatrain_tiered.sizing.disk import check_run_space, estimate_commit_seconds
from megatrain_tiered.store.locks import locked
from megatrain_tiered.store.verification import advising
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer import record as records
from megatrain_tiered.trainer.agreement import check_same_options
from megatrain_tiered.trainer.assembly import assemble
from megatrain_tiered.trainer.inputs import check_eval_source
from megatrain_tiered.trainer.loading import Inputs, load_inputs
from megatrain_tiered.trainer.loop import Loop, evaluation_due
from megatrain_tiered.trainer.output_dir import run_store
from megatrain_tiered.trainer.reference import References
from megatrain_tiered.trainer.status import announce
from megatrain_tiered.trainer.stopping import Clock, Signals

logger = logging.getLogger(__name__)

OnStep = Callable[[dict[str, Any]], object]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    store: Path  # where the run is: the `output_dir`, if one was given
    step: int
    total_steps: int
    out_of_time: bool  # `max_time` stopped it early
    stopped_early: bool = False  # by `early_stopping_patience`, or by StopTraining


class _Steering(NamedTuple):
    last_step: int
    deadline: float | None
    on_step: OnStep | None
    progress: Progress
    unevaluated: dict[str, Any] | None  # the metrics of the checkpoint's step, if they lack an evaluation
    eval_losses: dict[int, float]
    lean_flags: str | None  # to advise


@default_torch_state()
def train(
    store: str | os.PathLike[str],
    data: DataSource,
    *,
    eval_data: DataSource | None = None,
    on_step: OnStep | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> TrainResult:
    """Train the store on `data`, or resume the run that it holds.

    `options` are those of the command, with underscores. `on_step` gets each step's line of metrics.jsonl, and may
    raise StopTraining. `objective` may be a function of a row's log-probabilities, or of a pair's two.
    On SIGINT the run is saved and KeyboardInterrupt raised; on SIGTERM, SIGUSR1 and SIGHUP, SystemExit.
    Under torchrun every rank calls this alike, and only rank 0 calls `on_step` and `progress`.
    """
    settings = TrainOptions.from_mapping(options)
    deadline = None if settings.max_time is None else time.monotonic() + settings.max_time
    _check_evaluation(settings, eval_data)
    keep_heap_small()
    signals = Signals(forwarded=launched() is not None)
    with _joined(settings) as ranks, ExitStack() as stack:
        check_same_options(ranks, settings)
        progress = progress if ranks.leads else no_progress
        with run_store(store, settings, ranks, progress) as target, ExitStack() as preparing:
            preparing.enter_context(advising(target, progress))
            preparing.enter_context(locked(target, ranks))
            device = choose_device(settings.device)
            planes = planes_of(settings)
            writer = Writer(
                target, io=settings.io, planes=planes, work_dirs=settings.work_dir, ranks=ranks, device=device
            )
            preparing.callback(writer.close)
            inputs = load_inputs(preparing, writer, settings, ranks, data, eval_data, progress)
            check_function(settings, paired=bool(inputs.datasets[0].longest_answer))
            step, last_step = writer.checkpoint.step, min(inputs.total_steps, settings.stop_after or inputs.total_steps)
            unevaluated = _unevaluated(writer, settings, ranks, inputs)
            eval_losses = dict(ranks.gather([*read_losses(target.path, step or -1).items()] if ranks.leads else [])[0])
            impatient = step < inputs.total_steps and is_out_of_patience(eval_losses, settings.early_stopping_patience)
            if (step >= last_step or impatient) and not unevaluated:
                if ranks.leads:
                    if reports.describe_damage(target.path, step):
                        reports.cut_metrics(target.path, step)
                    logger.info("%s is already at step %d of %d.", target.path, step, inputs.total_steps)
                return TrainResult(target.path, step, inputs.total_steps, out_of_time=False, stopped_early=impatient)
            records.check_state(target.path, writer.checkpoint, planes)
            seeds = (None if settings.no_shuffle else settings.seed, None)
            batches = [
                Batches(each, settings.batch_size, seed) for each, seed in zip(inputs.datasets, seeds, strict=False)
            ]
            references = References(writer, inputs, batches, settings, ranks, progress)
            if not references.complete_apart(deadline):
                return TrainResult(target.path, step, inputs.total_steps, out_of_time=True)
            steering = _Steering(
                last_step, deadline, on_step, progress, unevaluated, eval_losses, flags_for_lean(options)
            )
            loop = _prepare(preparing, writer, settings, ranks, inputs, batches, steering)
            ranks.wait()  # until it is too late for any of them to refuse
            stack.enter_context(preparing.pop_all())
        loop.assembly.engine.should_stop = lambda: signals.received is not None or loop.clock.time_up()
        with signals, frozen_heap():
            loop.run(last_step, prepare=references.complete)
            signals.agree(ranks)
    signals.pass_on()
    early = loop.stops_early and loop.step < inputs.total_steps
    unfinished = (loop.step < last_step and not early) or loop.unevaluated is not None
    return TrainResult(target.path, loop.step, inputs.total_steps, out_of_time=unfinished, stopped_early=early)


def _check_evaluation(options: TrainOptions, eval_data: DataSource | None) -> None:
    check_eval_source(options, eval_data)
    for name in ("eval_steps", "eval_on_start", "keep_best"):
        if getattr(options, name) and eval_data is None and not options.eval_split:
            raise OptionError(f"{flag(name)} needs --eval-data or --eval-split.")


def _joined(options: TrainOptions) -> AbstractContextManager[Ranks]:
    if not launched():
        return nullcontext(ALONE)
    from megatrain_tiered.distributed.joining import joined

    return joined(options.device)


def _unevaluated(writer: Writer, options: TrainOptions, ranks: Ranks, inputs: Inputs) -> dict[str, Any] | None:
    """Return the metrics of the checkpoint's step, if they lack an evaluation that was due."""
    step = writer.checkpoint.step
    if not (step and inputs.datasets[1:] and evaluation_due(options, step, inputs.total_steps)):
        return None
    lines = reports.read_metrics(writer.store.path) if ranks.leads else ()
    return ranks.gather(next((line for line in lines if line["step"] == step and "eval_loss" not in line), None))[0]


def _prepare(
    stack: ExitStack,
    writer: Writer,
    options: TrainOptions,
    ranks: Ranks,
    inputs: Inputs,
    all_batches: list[Batches],
    steering: _Steering,
) -> Loop:
    (last_step, deadline, on_step, progress, unevaluated, eval_losses, lean_flags), batches = steering, all_batches[0]
    path, step, earlier = writer.store.path, writer.checkpoint.step, writer.checkpoint.run
    dataset, run_id = inputs.caches[0], earlier.get("id") or uuid.uuid4().hex
    learning_rate = learning_rates(options, inputs.total_steps)
    children = set(psutil.Process().children(recursive=True))
    config = options.as_json()
    trackers = options.report_to if ranks.leads else ()
    first_reported = step if unevaluated or (options.eval_on_start and not step) else step + 1
    report = open_trackers(stack, trackers, path, run_id=run_id, first_step=first_reported, config=config)
    other_bytes = sum(child.memory_info().rss for child in set(psutil.Process().children(recursive=True)) - children)
    keep_heap_small()
    before = earlier.get("rounding", {})
    assembly = assemble(stack, writer, inputs, options, earlier=before, other_bytes=other_bytes, ranks=ranks)
    rounding = assembly.rounding | {"ranks": ranks.size}
    save_steps = steps_between(options.save_steps, inputs.total_steps)
    keep_best = options.keep_best or earlier.get("keep_best", False)  # a resumed run must not retire it
    commits = ceil_div(last_step - step, save_steps) if save_steps else None
    if keep_best and (eval_steps := steps_between(options.eval_steps, inputs.total_steps)):
        commits = (commits or 0) + ceil_div(last_step - step, eval_steps)
    if ranks.local_rank == 0:
        check_run_space(
            writer,
            assembly.scheduler,
            step_bytes=assembly.step_bytes,
            cache_bytes=assembly.cache_bytes,
            commits=0 if options.no_save or step >= last_step else commits,
            keep=options.save_total_limit + keep_best,
            local_ranks=ranks.local_size,
        )
    if step and ranks.leads:
        logger.info("Resuming at step %d of %d.", step, inputs.total_steps)
        records.note_new_length(earlier, options, inputs.total_steps)
        records.note_new_rounding({"ranks": 1, "kernel_revision": 1} | before, rounding)
    serving = {"chat_template": dataset.chat_template, "stop_token_ids": list(dataset.stop_token_ids)}
    record = earlier | {
        "id": run_id,
        "updates": earlier.get("updates", 0),
        "last_updated": earlier.get("last_updated", step),
        "last_finite": earlier.get("last_finite", earlier.get("last_updated", step)),
        "total_steps": inputs.total_steps,
        "options": records.fixed_options(options),
        "data": records.data_record(options, dataset),
        "rounding": rounding,
        "keep_best": keep_best,
        "serving": serving if any(serving.values()) else earlier.get("serving", {}),
    }
    step_tokens = int(batches.dataset.lengths.sum()) // batches.steps_per_epoch
    if ranks.leads:
        reports.cut_metrics(path, step or -1)  # a run that begins has no evaluation of step 0 yet

    @default_torch_state()  # which undoes what a callback sets
    def after_step(metrics: dict[str, Any]) -> None:
        report(metrics)
        if on_step:
            on_step(metrics)

    return Loop(
        writer=writer,
        ranks=ranks,
        assembly=assembly,
        options=options,
        batches=batches,
        eval_batches=all_batches[1] if all_batches[1:] else None,
        learning_rate=learning_rate,
        clock=Clock(deadline, lambda: 0.0 if options.no_save else estimate_commit_seconds(writer, assembly.scheduler)),
        on_step=after_step,
        record=record,
        status=announce(
            writer,
            options,
            ranks,
            assembly,
            total_steps=inputs.total_steps,
            step_tokens=step_tokens,
            lean_flags=lean_flags,
        ),
        step=step,
        unevaluated=unevaluated,
        eval_losses=eval_losses,
        progress=progress,
    )
