"""Runs schedules. The host only issues work, in the schedule's order; it blocks for late chunks and at a pass's end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from megatrain_tiered.actions import STAGED, VISITS, Action
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.common.counters import Interval, Traffic
from megatrain_tiered.common.machine import trim_heap
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.distributed.ranks import Ranks
from megatrain_tiered.engine.compute import Compute, StepShape
from megatrain_tiered.engine.exchange import Exchange
from megatrain_tiered.engine.streams import Streams
from megatrain_tiered.engine.tier import Tier
from megatrain_tiered.engine.transfers import Transfers
from megatrain_tiered.operations import Operation, course_of
from megatrain_tiered.optim.optimizer import Update, clip_factor
from megatrain_tiered.schedule import Pass, Scheduler

_WORK = dict.fromkeys(VISITS, 1) | {Action.BACKWARD: 3}


class Interrupted(Exception):
    """The pass was given up. The state is that of the last whole step, once `settle` has run."""


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    figures: dict[str, float]  # the objective's
    updated_units: int = 0  # in backward


@dataclass(kw_only=True)
class Engine:
    """A step leaves its gradient in the cache. `defer` decides the update, which the next pass applies on its way.
    If the scheduler updates in backward, a step is given its update instead, and leaves nothing behind.

    Every rank makes the same calls, each with its own micro-batches, and gets the same results.
    """

    scheduler: Scheduler
    streams: Streams
    compute: Compute
    transfers: Transfers
    exchange: Exchange
    cache: ChunkCache
    tier: Tier
    ranks: Ranks

    def __post_init__(self) -> None:
        self.should_stop: Callable[[], bool] = lambda: False
        self.on_progress: Callable[[int, int], None] = _ignore  # gets the work that is issued, and all that there is
        self._pending: Update | None = None
        self._applied = 0  # operations of the pending update that have run
        self._unclipped: Update | None = None  # that backward is to apply
        self._unit_max_norm, self._updated_units = 0.0, 0
        self._shape = StepShape([1], [1], [Pass(1, 0)])
        self._visits: dict[Action, Callable[[int, int, int], None]] = {
            Action.FORWARD: self.compute.forward,
            Action.HOLD: partial(self.compute.forward, hold=True),
            Action.HEAD: lambda stage, index, _: self.compute.head(stage, index),
            Action.BACKWARD: self.compute.backward,
        }
        self._chunkless = {Action.GATHER: self.exchange.gather, Action.FINISH: self.exchange.finish}
        self._chunkless |= {Action.CLIP: self._clip, Action.ORTHOGONALISE: self._orthogonalise}
        self._chunkless |= {Action.BEGIN_PASS: self.compute.begin_pass, Action.CLEAR_SUM: self.compute.clear_sum}
        self._moves = {Action.LOAD: self.transfers.load, Action.OFFLOAD: self.transfers.offload}
        self._moves |= dict.fromkeys((Action.FILL, Action.DRAIN), self.transfers.move)

    def step(
        self,
        micro_batches: Sequence[MicroBatch],
        *,
        seed: int,
        step: int,
        update: Update | None = None,
        max_norm: float = 0.0,
    ) -> StepResult:
        """Run forward, which applies any pending update on its way, then the head and backward.

        `update` is for backward to apply, to each unit with its own share of `max_norm`.
        """
        trained_units = sum(bool(unit.trained) for unit in self.scheduler.units)
        self._unclipped, self._unit_max_norm, self._updated_units = update, max_norm / trained_units**0.5, 0
        self._shape = self.compute.begin(micro_batches, (seed, step), self.scheduler.pass_lengths)
        steady = self._step(update=True)
        self._run(self.tier.fills(steady) + (steady if self._pending else self._step(update=False)), steady)
        return StepResult(*self.compute.end(), self._updated_units)

    def defer(self, update: Update) -> None:
        """Leave the update with the last step's gradient to the next pass, or to `settle`."""
        self._pending, self._applied = update, 0

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Return the mean `loss` and the objective's figures, with the pending update applied."""
        sizes, slices, _ = self.compute.begin(micro_batches, None)
        operations = self.scheduler.evaluation(sizes, slices, update=self._pending is not None)
        self._run(self.tier.fills(operations) + operations, self._step(update=False))
        loss, _, figures = self.compute.end()
        return {"loss": loss} | figures

    def settle(self) -> None:
        """Apply what is left of the pending update, and write every changed chunk to the disk."""
        self.compute.release()
        operations = self.scheduler.update()[self._applied :] if self._pending else []
        drains, forecast = self.tier.drains(operations), self._step(update=False)
        if drains and not self.scheduler.in_backward:  # they must not push out moments that the next step does not use
            forecast += self.scheduler.update()
        self._run(operations + drains, forecast, interruptible=False)
        self.cache.flush()

    def take_counters(self) -> tuple[Traffic, list[Interval]]:
        traffic, intervals = self.cache.take_counters()
        self.tier.add_hits(traffic)
        return traffic, intervals + self.streams.take_intervals()

    def close(self) -> None:
        """Drop the functions that refer back to the engine, and so would keep the GPU's memory alive."""
        self.on_progress = _ignore
        self.should_stop, self._visits, self._chunkless = lambda: True, {}, {}

    def _step(self, *, update: bool) -> list[Operation]:
        activation_bytes, slices, passes = self._shape
        return self.scheduler.step(activation_bytes, update=update, slices=slices, passes=passes)

    def _run(self, operations: list[Operation], forecast: list[Operation], *, interruptible: bool = True) -> None:
        """Issue the operations in order. The cache prefetches along them, and on into the `forecast`."""
        self.cache.plan(course_of(operations, forecast))
        device, wrote_ahead = self.streams.device, False
        done, work = 0, sum(_WORK.get(each.action, 0) for each in operations)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for index, operation in enumerate(operations):
                if interruptible and self._may_stop_at(operation) and self.ranks.any(self.should_stop()):
                    raise Interrupted
                if operation.action is Action.CLIP:  # once a unit may have changed, the step cannot be given up
                    interruptible = False
                self.cache.raise_failure()
                if device.type == "cpu" and _begins_unit(operation):
                    trim_heap()  # each layer's activations leave holes in it, which would add up with the depth
                if operation.action in self._visits:
                    assert operation.stage is not None
                    self._visits[operation.action](operation.stage, operation.micro_batch, operation.part)
                    self.on_progress(done := done + _WORK[operation.action], work)
                    if operation.action is Action.HEAD and not wrote_ahead:  # the disk's busy half is over
                        wrote_ahead = True
                        self.cache.write_ahead(len(each.accesses) for each in operations[index:])
                elif operation.action in self._chunkless:
                    self._chunkless[operation.action](operation)
                else:
                    self._move(operation)
        self._pending = None

    def _may_stop_at(self, operation: Operation) -> bool:
        """Whether a pass may stop before this operation.

        Ranks must stop together, and all have each unit's first gather.
        """
        return self.ranks.size == 1 or _begins_unit(operation)

    def _clip(self, operation: Operation) -> None:
        """Decide the update of the unit whose gradient is complete. It has none if that or the loss is not finite."""
        (loss, norm), self._pending = self.exchange.last_finished(), None
        if self._unclipped and math.isfinite(loss) and math.isfinite(norm):
            self._pending = replace(self._unclipped, clip_factor=clip_factor(norm, self._unit_max_norm))
            self._updated_units += 1

    def _orthogonalise(self, operation: Operation) -> None:
        if self._pending:
            self.transfers.orthogonalise(operation)
        self._applied += 1

    def _move(self, operation: Operation) -> None:
        """Borrow the operation's chunks, issue its copies, and give the chunks back with the event that ends them."""
        count = len(operation.accesses)
        leases = (self.cache.acquire(count) if count else []) + self.tier.acquire(operation)
        if operation.action in STAGED:
            fence = self.transfers.update(operation, leases, self._pending)
            self._applied += 1
        else:
            fence = self._moves.get(operation.action, self.transfers.spill)(operation, leases)
        if count:
            self.cache.release(count, fence)
        self.tier.release(operation, fence)


def _ignore(done: int, work: int) -> None:
    pass


def _begins_unit(operation: Operation) -> bool:
    return operation.action is Action.GATHER and operation.span[0] == 0
