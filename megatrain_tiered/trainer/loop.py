"""The steps of a run, with its evaluations and commits."""

import dataclasses
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from logging import INFO, WARNING
from typing import Any

import torch

from megatrain_tiered.common.counters import Interval, Traffic, split_time
from megatrain_tiered.common.hardware import peak_resident_bytes
from megatrain_tiered.common.progress import EVALUATING, WITHIN_STEP, Progress, part_of
from megatrain_tiered.common.quantities import format_written
from megatrain_tiered.config import TrainOptions, steps_between
from megatrain_tiered.data.batches import Batches, MicroBatch
from megatrain_tiered.data.dataset import Row
from megatrain_tiered.distributed.ranks import Ranks
from megatrain_tiered.engine.engine import Interrupted, StepResult
from megatrain_tiered.errors import DivergenceError, StopTraining
from megatrain_tiered.optim.optimizer import Update, clip_factor
from megatrain_tiered.planes import WEIGHT, master_planes
from megatrain_tiered.report import metrics as reports
from megatrain_tiered.report.evaluations import best_of, is_out_of_patience
from megatrain_tiered.report.wear import DAY_SECONDS
from megatrain_tiered.store import files
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer import divergence
from megatrain_tiered.trainer.assembly import Assembly
from megatrain_tiered.trainer.data_parallel import add_up, deal
from megatrain_tiered.trainer.stopping import Clock

logger = logging.getLogger(__name__)

SAVE_NOW = "save-now"
"""A file of this name in the store asks for a checkpoint after the step that is under way."""

_TIMELINE_SECONDS = 60
_TIMELINE_INTERVALS = 100_000


def evaluation_due(options: TrainOptions, step: int, total_steps: int) -> bool:
    every = steps_between(options.eval_steps, total_steps)
    return step == total_steps or (every is not None and step % every == 0)


@dataclasses.dataclass(kw_only=True)
class Loop:
    """The training loop. Every rank runs it and decides alike, and rank 0 alone reports."""

    writer: Writer
    ranks: Ranks
    assembly: Assembly
    options: TrainOptions
    batches: Batches
    eval_batches: Batches | None
    learning_rate: Callable[[int], float]
    clock: Clock
    on_step: Callable[[dict[str, Any]], None]
    record: dict[str, Any]  # goes into each checkpoint
    status: dict[str, Any]  # goes to `stats`
    step: int  # the last whole one
    unevaluated: dict[str, Any] | None  # that step's metrics, while they lack an evaluation that is due
    eval_losses: dict[int, float]  # by step
    progress: Progress

    def __post_init__(self) -> None:
        self._path, self._engine = self.writer.store.path, self.assembly.engine
        self._timeline: tuple[int, list[Interval]] | None = None
        self._timeline_written_at = time.monotonic()
        self._lookups = Traffic()  # of an update that ran between steps; they count for the step that was spared them
        self._eval_finite = True
        self._told_to_stop = False

    def run(self, last_step: int, prepare: Callable[[Assembly], None]) -> None:
        """Train up to `last_step`, or until the engine is told to stop, and commit. `prepare` may be stopped too."""
        self._write(reports.STATUS, self.status)
        try:
            prepare(self.assembly)
            if self.unevaluated:
                self._catch_up(self.unevaluated)
            if self.options.eval_on_start and not self.step:
                self._evaluate_on_start()
            while self.step < last_step and self._unsound < divergence.MOST_UNSOUND and not self.stops_early:
                self._advance(last_step)
            if doubtful := self._unsound > 0:
                self._end_unsound()
        except Interrupted:
            doubtful = self._unsound > 0
            self.step = max(self.record["last_updated"], self.writer.checkpoint.step)  # skipped steps changed nothing
            self._say(INFO, "Stopping after step %d. Another signal ends the process at once, unsaved.", self.step)
        self._commit(self.step, doubtful=doubtful)
        self._write_timeline()

    @property
    def stops_early(self) -> bool:
        return self._told_to_stop or is_out_of_patience(self.eval_losses, self.options.early_stopping_patience)

    @property
    def _unsound(self) -> int:
        """The steps since the last finite one. They were skipped, unless backward updated some of their layers."""
        return self.step - self.record["last_finite"]

    def _advance(self, last_step: int) -> None:
        """Run one step, with the evaluation and the commit that are due after it."""
        metrics = self._train(self.step + 1)
        self.step += 1
        if self.eval_batches is not None and evaluation_due(self.options, self.step, self.record["total_steps"]):
            try:
                metrics |= self._evaluate()
            except Interrupted:  # the step itself is whole, and the next one stops at once
                self.unevaluated = metrics
                self._say(WARNING, "The evaluation after step %d was cut short. Resuming repeats it.", self.step)
        if self.ranks.leads:
            reports.append_metrics(self._path, metrics)
        self._tell(metrics)
        if self.step == min(self.status["first_step"] + 1, last_step) and self.status["step_write_bytes"]:
            per_day = self.status["step_write_bytes"] * DAY_SECONDS / metrics["seconds"]
            self._say(INFO, "At this speed, the run writes %s per day.", format_written(per_day))
        if self.step < last_step and not self._unsound and self._save_due():
            self._commit(self.step)
        if time.monotonic() - self._timeline_written_at > _TIMELINE_SECONDS:
            self._write_timeline()

    def _catch_up(self, metrics: dict[str, Any]) -> None:
        """Run the evaluation that was cut short before this checkpoint was saved."""
        evaluation, self.unevaluated = self._evaluate(), None
        if self.ranks.leads:
            reports.cut_metrics(self._path, self.step, evaluation)
        self._tell({key: math.nan if value is None else value for key, value in metrics.items()} | evaluation)

    def _evaluate_on_start(self) -> None:
        start, evaluation = time.perf_counter(), self._evaluate()
        metrics = {"step": 0, "total_steps": self.record["total_steps"], "epoch": 0.0, "loss": math.nan, "tokens": 0}
        metrics |= {"seconds": time.perf_counter() - start} | evaluation
        if self.ranks.leads:
            reports.append_metrics(self._path, metrics)
        self._tell(metrics)

    def _tell(self, metrics: dict[str, Any]) -> None:
        try:
            if self.ranks.leads:
                self.on_step(metrics)
        except StopTraining:
            self._told_to_stop = True
        self._told_to_stop = self.ranks.any(self._told_to_stop)

    def _end_unsound(self) -> None:
        """Raise DivergenceError, unless a few steps that were not finite may stand at a pause or at the run's end.

        The last finite step's rows tell the two causes apart: bad rows leave those finite, and divergence does not.
        """
        store, finite, updated = self.writer.store, self.record["last_finite"], self.record["last_updated"]
        paused = self.step < self.record["total_steps"]
        if ends_updated := updated == self.step and not paused:
            # A stop would save it unchecked, and no later start would check it.
            self._engine.should_stop = lambda: False
        sound = finite > 0 and all(map(math.isfinite, self._pass(finite)[0][:2]))
        may_pause, may_end = paused and (sound or not finite), ends_updated and sound
        if (may_pause or may_end) and self._unsound < divergence.MOST_UNSOUND:
            return
        trouble = divergence.unsound_steps(finite + 1, self.step)
        if not sound:
            kept = self.writer.checkpoint.step
            raise divergence.diverged(store, trouble, kept, last_finite=finite)
        self._commit(updated, doubtful=True)
        raise divergence.bad_rows(store, trouble, self.writer.checkpoint.step)

    def _pass(self, step: int, update: Update | None = None) -> tuple[StepResult, list[Row], list[MicroBatch]]:
        """Run forward and backward over this rank's rows of a step."""
        rows = self._own(self.batches.rows(step))
        micro_batches = self.assembly.grouping.split(rows)
        seed, max_norm = self.options.seed, self.options.max_grad_norm
        self._engine.on_progress = partial(self.progress, f"{WITHIN_STEP} {step}")
        result = self._engine.step(micro_batches, seed=seed, step=step, update=update, max_norm=max_norm)
        return result, rows, micro_batches

    def _train(self, step: int) -> dict[str, Any]:
        options, start = self.options, time.perf_counter()
        in_backward = self.assembly.scheduler.in_backward
        update = Update(
            count=self.record["updates"] + 1,
            learning_rate=self.learning_rate(step),
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
            weight_decay=options.weight_decay,
            clip_factor=1.0,
            seed=options.seed,
        )
        with self.clock.unstoppable_step() if in_backward else nullcontext():
            (loss, norm, figures, units), rows, micro_batches = self._pass(step, update if in_backward else None)
        finite = math.isfinite(loss) and math.isfinite(norm)
        if updated := units > 0 if in_backward else finite:
            self.record["last_updated"] = step
            self.record["updates"] += 1
        if finite:
            self.record["last_finite"] = step
        if finite and not in_backward:
            self._engine.defer(dataclasses.replace(update, clip_factor=clip_factor(norm, options.max_grad_norm)))
        elif not finite:
            outcome = (
                "the layers whose gradient is not finite stay as they were" if updated else "its update is skipped"
            )
            self._say(WARNING, "Step %d has loss %g and gradient norm %g, so %s.", step, loss, norm, outcome)
        return {
            "step": step,
            "total_steps": self.record["total_steps"],
            "epoch": step / self.batches.steps_per_epoch,
            "loss": loss,
            **figures,
            "grad_norm": norm,
            "learning_rate": self.learning_rate(step),
            "skipped": not updated,
            **add_up(self.ranks.gather(self._share(step, start, rows, micro_batches))),
        }

    def _own(self, rows: list[Row]) -> list[Row]:
        return deal(rows, self.ranks.size)[self.ranks.rank]

    def _share(self, step: int, start: float, rows: list[Row], micro_batches: list[MicroBatch]) -> dict[str, Any]:
        """Return this rank's figures for the step that has just ended."""
        traffic, intervals = self._engine.take_counters()
        traffic.hit += self._lookups.hit
        traffic.miss += self._lookups.miss
        self._lookups, self._timeline = Traffic(), (step, intervals)
        seconds, device = time.perf_counter() - start, self.assembly.device
        return {
            "machine": self.ranks.machine,
            "tokens": sum(len(row.input_ids) for row in rows),
            "trained_tokens": sum(len(batch.targets) for batch in micro_batches),
            "padded_tokens": sum(batch.input_ids.size for batch in micro_batches),
            "micro_batches": len(micro_batches),
            "seconds": seconds,
            **split_time(intervals, start, start + seconds),
            "disk_read_bytes": traffic.read.total(),
            "disk_write_bytes": traffic.written.total(),
            "hit_bytes": traffic.hit.total(),
            "miss_bytes": traffic.miss.total(),
            "peak_host_bytes": peak_resident_bytes(),
            "peak_gpu_bytes": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0,
            "peak_gpu_allocated_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0,
            "planes": traffic.by_plane(),
        }

    def _evaluate(self) -> dict[str, float]:
        """Return the mean loss and figures of all the evaluation data, however it falls into batches."""
        assert self.eval_batches is not None
        sums: dict[str, float] = defaultdict(float)
        divisor, batches = 0, self.eval_batches.steps_per_epoch
        for number in range(batches):
            start, rows = time.perf_counter(), self.eval_batches.rows(number + 1)
            self._engine.on_progress = part_of(self.progress, EVALUATING, number, batches)
            divisor += (count := self._engine.compute.objective.count(rows))
            for name, mean in self._engine.evaluate(self.assembly.grouping.split(self._own(rows))).items():
                sums[f"eval_{name}"] += mean * count
            self._account("evaluation", start)
        self._eval_finite = math.isfinite(sums["eval_loss"])
        if not self._eval_finite:
            self._say(WARNING, "The evaluation loss is %g, so earlier checkpoints are kept.", sums["eval_loss"])
        self.eval_losses[self.step] = sums["eval_loss"] / divisor
        return {name: total / divisor for name, total in sums.items()}

    def _save_due(self) -> bool:
        every = steps_between(self.options.save_steps, self.record["total_steps"])
        if self.options.no_save:
            return False
        asked = self.ranks.leads and ((self._path / SAVE_NOW).exists() or self._best(self.step) == self.step)
        return self.ranks.any(asked or (self.step % every == 0 if every else self.clock.save_due()))

    def _best(self, step: int) -> int | None:
        """Return the checkpoint that --keep-best keeps, if `step` gets one."""
        return best_of(self.eval_losses, [*self.writer.store.steps(), step]) if self.record.get("keep_best") else None

    def _commit(self, step: int, *, doubtful: bool = False) -> None:
        """Save a checkpoint. A `doubtful` one, which may already have diverged, displaces no earlier checkpoint."""
        if self.options.no_save or step <= self.writer.checkpoint.step:
            return
        start = time.perf_counter()
        self._engine.settle()
        if self.ranks.leads:
            reports.sync_metrics(self._path)
        epoch, batch = divmod(step, self.batches.steps_per_epoch)
        position = {"position": {"epoch": epoch, "batch": batch}}
        keep = self.options.save_total_limit if self._eval_finite and not doubtful else None
        try:
            self.writer.commit(step, self.record | position, keep=keep, best=self._best(step))
        except DivergenceError as error:
            kept = self.writer.checkpoint.step
            raise divergence.diverged(self.writer.store, str(error), kept, last_finite=step) from None
        if self.ranks.leads:
            with files.explained("write", self._path):
                files.remove(self._path / SAVE_NOW)
        self.clock.saved(seconds := self._account("checkpoint", start))
        self._say(INFO, "Saved step %d in %.1f s.", step, seconds)

    def _account(self, part: str, start: float) -> float:
        """Add what was done since `start` to the totals of a part of the run that is no step."""
        traffic, _ = self._engine.take_counters()
        loaded = master_planes(self.writer.planes) if self.assembly.scheduler.item_bytes == 4 else (WEIGHT,)
        for plane in {*traffic.hit, *traffic.miss} - {*loaded}:  # the next step looks those up itself
            self._lookups.hit[plane] += traffic.hit[plane]
            self._lookups.miss[plane] += traffic.miss[plane]
        own = [time.perf_counter() - start, traffic.read.total(), traffic.written.total()]
        seconds, read, written = zip(*self.ranks.gather(own), strict=True)
        added = {"seconds": max(seconds), "read_bytes": sum(read), "write_bytes": sum(written)}
        self.status[part] = {key: self.status.get(part, {}).get(key, 0) + value for key, value in added.items()}
        self._write(reports.STATUS, self.status)
        return added["seconds"]

    def _write_timeline(self) -> None:
        if self._timeline:
            step, intervals = self._timeline
            first = sorted(intervals, key=lambda interval: interval.start)[:_TIMELINE_INTERVALS]
            self._write(reports.TIMELINE, {"step": step, "intervals": first})
        self._timeline_written_at = time.monotonic()

    def _write(self, name: str, document: dict[str, Any]) -> None:
        if self.ranks.leads:
            reports.replace_json(self._path / name, document)

    def _say(self, level: int, message: str, *values: object) -> None:
        if self.ranks.leads:
            logger.log(level, message, *values)
