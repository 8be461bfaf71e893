"""The steps of a run, with its evaluations and commits."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from logging import INFO, WARNING
from typing import Any

import torch

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.counters import Interval, split_time
from megatrain_tiered.data.batches import Batches, MicroBatch
from megatrain_tiered.data.dataset import Row
from megatrain_tiered.engine.engine import Interrupted
from megatrain_tiered.errors import MegatrainError
from megatrain_tiered.optim.adamw import Update, clip_factor
from megatrain_tiered.planning.hardware import peak_resident_bytes
from megatrain_tiered.quantities import format_written
from megatrain_tiered.ranks import Ranks
from megatrain_tiered.report import metrics as reports
from megatrain_tiered.report.wear import DAY_SECONDS
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer.assembly import Assembly
from megatrain_tiered.trainer.sharing import add_up, deal
from megatrain_tiered.trainer.stopping import Clock

logger = logging.getLogger(__name__)

MOST_SKIPS = 10
_TIMELINE_SECONDS = 60
_TIMELINE_INTERVALS = 100_000


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Every rank runs it, and decides alike. Rank 0 alone reports."""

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

    def __post_init__(self) -> None:
        self._path, self._engine = self.writer.store.path, self.assembly.engine
        self._skips = 0
        self._timeline: tuple[int, list[Interval]] | None = None
        self._timeline_written_at = time.monotonic()

    def run(self, last_step: int) -> None:
        """Train up to `last_step`, or until the engine is told to stop, and commit."""
        self._write(reports.STATUS, self.status)
        try:
            while self.step < last_step:
                metrics = self._train(self.step + 1)
                self.step += 1
                if self._evaluation_due():
                    try:
                        metrics["eval_loss"] = self._evaluate()
                    except Interrupted:  # the step itself is whole, and the next one stops at once
                        self._say(
                            WARNING, "The evaluation after step %d was cut short, and is not reported.", self.step
                        )
                if self.ranks.leads:
                    reports.append_metrics(self._path, metrics)
                    self.on_step(metrics)
                if self.step == min(self.status["first_step"] + 1, last_step) and self.status["step_write_bytes"]:
                    per_day = self.status["step_write_bytes"] * DAY_SECONDS / metrics["seconds"]
                    self._say(INFO, "At this speed, the run writes %s per day.", format_written(per_day))
                if self._skips >= MOST_SKIPS:
                    raise MegatrainError(
                        f"The gradient was not finite in {MOST_SKIPS} steps in a row, up to step {self.step}. The "
                        f"checkpoint of step {self.writer.checkpoint.step} is kept. Check the data, or start from it "
                        "with --output-dir and a lower --learning-rate."
                    )
                if self.step < last_step and not self._skips and self._save_due():
                    self._commit()
                if time.monotonic() - self._timeline_written_at > _TIMELINE_SECONDS:
                    self._write_timeline()
        except Interrupted:
            self._say(INFO, "Stopping after step %d. Another signal ends the process at once, unsaved.", self.step)
        self._commit()
        self._write_timeline()

    def _train(self, step: int) -> dict[str, Any]:
        options, start = self.options, time.perf_counter()
        rows = self._own(self.batches.rows(step))
        micro_batches = self.assembly.grouping.split(rows)
        loss, norm = self._engine.step(micro_batches, seed=options.seed, step=step)
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            self._skips = 0
            self.record["updates"] += 1
            update = Update(
                count=self.record["updates"],
                learning_rate=self.learning_rate(step),
                beta1=options.adam_beta1,
                beta2=options.adam_beta2,
                epsilon=options.adam_epsilon,
                weight_decay=options.weight_decay,
                clip_factor=clip_factor(norm, options.max_grad_norm),
            )
            self._engine.defer(update)
        else:
            self._skips += 1
            self._say(WARNING, "Step %d has loss %g and gradient norm %g, so its update is skipped.", step, loss, norm)
        return {
            "step": step,
            "total_steps": self.record["total_steps"],
            "epoch": step / self.batches.steps_per_epoch,
            "loss": loss,
            "grad_norm": norm,
            "learning_rate": self.learning_rate(step),
            "skipped": not finite,
            **add_up(self.ranks.gather(self._share(step, start, rows, micro_batches))),
        }

    def _own(self, rows: list[Row]) -> list[Row]:
        return deal(rows, self.ranks.size)[self.ranks.rank]

    def _share(self, step: int, start: float, rows: list[Row], micro_batches: list[MicroBatch]) -> dict[str, Any]:
        """This rank's figures for the step that has just ended."""
        traffic, intervals = self._engine.take_counters()
        self._timeline = step, intervals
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

    def _evaluation_due(self) -> bool:
        every = self.options.eval_steps
        due = self.step == self.record["total_steps"] or (every is not None and self.step % every == 0)
        return due and self.eval_batches is not None

    def _evaluate(self) -> float:
        """The mean over all target tokens, however they fall into batches."""
        assert self.eval_batches is not None
        total, targets = 0.0, 0
        for number in range(1, self.eval_batches.steps_per_epoch + 1):
            start = time.perf_counter()
            rows = self.eval_batches.rows(number)
            count = sum(row.trained_tokens for row in rows)
            total += self._engine.evaluate(self.assembly.grouping.split(self._own(rows))) * count
            targets += count
            self._account("evaluation", start)
        return total / targets

    def _save_due(self) -> bool:
        every = self.options.save_steps
        return not self.options.no_save and (self.step % every == 0 if every else self.ranks.any(self.clock.save_due()))

    def _commit(self) -> None:
        if self.options.no_save or self.step == self.writer.checkpoint.step:
            return
        start = time.perf_counter()
        self._engine.settle()
        if self.ranks.leads:
            reports.sync_metrics(self._path)
        epoch, batch = divmod(self.step, self.batches.steps_per_epoch)
        position = {"position": {"epoch": epoch, "batch": batch}}
        self.writer.commit(self.step, self.record | position, keep=self.options.save_total_limit)
        self.clock.saved(seconds := self._account("checkpoint", start))
        self._say(INFO, "Saved step %d in %.1f s.", self.step, seconds)

    def _account(self, part: str, start: float) -> float:
        """Add what was done since `start` to the totals of a part of the run that is no step."""
        traffic, _ = self._engine.take_counters()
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
