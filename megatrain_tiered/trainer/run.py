"""train: from a store, data and options to a loop that is ready to run."""

import dataclasses
import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.batches import Batches
from megatrain_tiered.data.dataset import Dataset, DataSource, load_dataset
from megatrain_tiered.errors import OptionError, StoreError
from megatrain_tiered.machine import frozen_heap, keep_heap_small
from megatrain_tiered.optim.learning_rate import learning_rates
from megatrain_tiered.planning.disk import check_run_space, estimate_commit_seconds
from megatrain_tiered.planning.hardware import choose_device
from megatrain_tiered.progress import Progress, no_progress
from megatrain_tiered.quantities import ceil_div
from megatrain_tiered.report import metrics as reports
from megatrain_tiered.report.trackers import open_trackers
from megatrain_tiered.store import creation, files
from megatrain_tiered.store.locks import locked
from megatrain_tiered.store.store import DESCRIPTION, Store
from megatrain_tiered.store.verification import advising
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer import record as records
from megatrain_tiered.trainer.assembly import assemble
from megatrain_tiered.trainer.inputs import checked_attention, model_text, note_length_dependence, stored_config
from megatrain_tiered.trainer.loop import Loop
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

    `options` are those of the command, with underscores. `on_step` gets each step's line of metrics.jsonl.
    On SIGINT the run is saved and KeyboardInterrupt raised; on SIGTERM, SIGUSR1 and SIGHUP, SystemExit.
    """
    settings = TrainOptions.from_mapping(options)
    deadline = None if settings.max_time is None else time.monotonic() + settings.max_time
    if settings.eval_steps and eval_data is None:
        raise OptionError("--eval-steps needs --eval-data.")
    keep_heap_small()
    signals = Signals()
    with ExitStack() as stack:
        with _run_store(Store.open(store), settings, progress) as target, ExitStack() as preparing:
            preparing.enter_context(advising(target, progress))
            preparing.enter_context(locked(target))
            writer = Writer(target, io=settings.io, work_dirs=settings.work_dir, device=choose_device(settings.device))
            preparing.callback(writer.close)
            inputs = _Inputs.load(preparing, writer, settings, data, eval_data, progress)
            step, last_step = writer.checkpoint.step, min(inputs.total_steps, settings.stop_after or inputs.total_steps)
            if step >= last_step:
                logger.info("%s is already at step %d of %d.", target.path, step, inputs.total_steps)
                return TrainResult(target.path, step, inputs.total_steps, out_of_time=False)
            loop = _prepare(preparing, writer, settings, inputs, last_step, deadline, on_step)
            stack.enter_context(preparing.pop_all())
        loop.assembly.engine.should_stop = lambda: signals.received is not None or loop.clock.time_up()
        with signals, frozen_heap():
            loop.run(last_step)
    signals.pass_on()
    return TrainResult(target.path, loop.step, inputs.total_steps, out_of_time=loop.step < last_step)


@contextmanager
def _run_store(source: Store, options: TrainOptions, progress: Progress) -> Iterator[Store]:
    """The store to train in. One that is made here is taken away again if the run is refused."""
    if options.output_dir is None:
        yield source
        return
    path = Path(options.output_dir)
    if (path / DESCRIPTION).exists():
        target = Store.open(path)
        _check_origin(source, target, options.init_step)
        yield target
        return
    before = set(path.iterdir()) if path.is_dir() else None
    with advising(source, progress):
        target = creation.fork(source, options.init_step, path)
    try:
        yield target
    except BaseException:
        with locked(target):
            for entry in [path / DESCRIPTION, *([path] if before is None else set(path.iterdir()) - before)]:
                files.remove(entry)
        raise


def _check_origin(source: Store, target: Store, init_step: int | None) -> None:
    if target.path.samefile(source.path):
        raise OptionError(f"--output-dir is {target.path}, the store itself. Leave it out to train in place.")
    with target.checkpoint(0) as checkpoint:
        origin = checkpoint.run.get("origin")
    same = origin is not None and target.layout == source.layout and init_step in (None, origin["step"])
    if origin is not None and same and origin["step"] in source.steps():
        with source.checkpoint(origin["step"]) as checkpoint:
            same = creation.weights_checksum(checkpoint) == origin["weights"]
    if not same:
        raise StoreError(
            f"--output-dir {target.path} is a store that did not start from these weights of {source.path}. "
            f"Choose a new folder, or resume it with `megatrain-tiered train {target.path}`."
        )


@dataclasses.dataclass(frozen=True)
class _Inputs:
    config: Any
    attention: str
    datasets: list[Dataset]  # for training, then for evaluation
    total_steps: int

    @classmethod
    def load(
        cls,
        stack: ExitStack,
        writer: Writer,
        options: TrainOptions,
        data: DataSource,
        eval_data: DataSource | None,
        progress: Progress,
    ) -> "_Inputs":
        store, step, earlier = writer.store, writer.checkpoint.step, writer.checkpoint.run
        records.check_shape(writer.checkpoint)
        if step:
            records.check_options(store.path, step, earlier, options)
        config = stored_config(store, options)
        attention = checked_attention(store, config, options)
        model, datasets = model_text(store, config, options), []
        for name, source in (("training", data), ("evaluation", eval_data)):
            if source is not None:
                dataset = load_dataset(source, model, options, store.path / "tokens" / name, progress)
                datasets.append(stack.enter_context(dataset))
                logger.info("Data for %s: %s", name, dataset.summary.describe())
        if step:
            records.check_data(store.path, step, earlier, options, datasets[0].fingerprint)
        note_length_dependence(config, int(datasets[0].lengths.max()))
        by_epochs = math.ceil(options.num_train_epochs * ceil_div(len(datasets[0]), options.batch_size))
        return cls(config, attention, datasets, options.max_steps if options.max_steps > 0 else by_epochs)


def _prepare(
    stack: ExitStack,
    writer: Writer,
    options: TrainOptions,
    inputs: _Inputs,
    last_step: int,
    deadline: float | None,
    on_step: OnStep | None,
) -> Loop:
    path, step, earlier = writer.store.path, writer.checkpoint.step, writer.checkpoint.run
    dataset, run_id = inputs.datasets[0], earlier.get("id") or uuid.uuid4().hex
    learning_rate = learning_rates(options, inputs.total_steps)
    children = set(psutil.Process().children(recursive=True))
    config = dataclasses.asdict(options)
    report = open_trackers(stack, options.report_to, path, run_id=run_id, first_step=step + 1, config=config)
    other_bytes = sum(child.memory_info().rss for child in set(psutil.Process().children(recursive=True)) - children)
    keep_heap_small()
    rounding = earlier.get("rounding", {})
    assembly = assemble(
        stack,
        writer,
        inputs.config,
        inputs.attention,
        options,
        inputs.datasets,
        earlier=rounding,
        other_bytes=other_bytes,
    )
    batches = Batches(dataset, options.batch_size, None if options.no_shuffle else options.seed)
    step_bytes = assembly.token_bytes * assembly.grouping.most_tokens(dataset.lengths, options.batch_size)[1]
    commits = ceil_div(last_step - step, options.save_steps) if options.save_steps else None
    check_run_space(
        writer,
        assembly.scheduler,
        step_bytes=step_bytes,
        cache_bytes=assembly.cache_bytes,
        commits=0 if options.no_save else commits,
        keep=options.save_total_limit,
    )
    if step:
        logger.info("Resuming at step %d of %d.", step, inputs.total_steps)
        records.note_new_length(earlier, options, inputs.total_steps)
        records.note_new_rounding(rounding, assembly.rounding)
    serving = {"chat_template": dataset.chat_template, "stop_token_ids": list(dataset.stop_token_ids)}
    record = earlier | {
        "id": run_id,
        "updates": earlier.get("updates", 0),
        "total_steps": inputs.total_steps,
        "options": records.fixed_options(options),
        "data": {"fingerprint": dataset.fingerprint, "options": records.data_options(options)},
        "rounding": assembly.rounding,
        "serving": serving if any(serving.values()) else earlier.get("serving", {}),
    }
    step_tokens = dataset.summary.tokens // batches.steps_per_epoch
    reports.cut_metrics(path, step)

    def after_step(metrics: dict[str, Any]) -> None:
        report(metrics)
        if on_step:
            on_step(metrics)

    return Loop(
        writer=writer,
        assembly=assembly,
        options=options,
        batches=batches,
        eval_batches=Batches(inputs.datasets[1], options.batch_size, None) if inputs.datasets[1:] else None,
        learning_rate=learning_rate,
        clock=Clock(deadline, lambda: 0.0 if options.no_save else estimate_commit_seconds(writer, assembly.scheduler)),
        on_step=after_step,
        record=record,
        status=announce(writer, options, assembly, total_steps=inputs.total_steps, step_tokens=step_tokens),
        step=step,
    )
