"""Runs schedules. The host only issues work, in the schedule's order; it blocks for late chunks and at a pass's end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.counters import Interval, Traffic
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.engine.lanes import Lanes
from megatrain_tiered.engine.transfers import Transfers
from megatrain_tiered.optim.adamw import Update
from megatrain_tiered.schedule import Action, Operation, Scheduler, accesses_of


class Interrupted(Exception):
    """The pass was given up. The state is that of the last whole step, once `settle` has run."""


class StepResult(NamedTuple):
    loss: float
    grad_norm: float


class Engine:
    """A step leaves its gradient in the cache. `defer` decides the update, which the next pass applies on its way."""

    def __init__(
        self, scheduler: Scheduler, lanes: Lanes, compute: Compute, transfers: Transfers, cache: ChunkCache
    ) -> None:
        self._scheduler, self._lanes, self._compute, self._cache = scheduler, lanes, compute, cache
        self._transfers = transfers
        self._pending: Update | None = None
        self._applied = 0  # operations of the pending update that have run
        self._shape: Sequence[int] = [1]
        self.should_stop: Callable[[], bool] = lambda: False

    def step(self, micro_batches: Sequence[MicroBatch], *, seed: int, step: int) -> StepResult:
        self._shape = self._compute.begin(micro_batches, (seed, step))
        steady = self._scheduler.step(self._shape, update=True)
        self._run(steady if self._pending else self._scheduler.step(self._shape, update=False), steady)
        return StepResult(*self._compute.end())

    def defer(self, update: Update) -> None:
        self._pending, self._applied = update, 0

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> float:
        """The mean loss of the target tokens, with the pending update applied."""
        self._compute.begin(micro_batches, None)
        self._run(self._scheduler.evaluation(len(micro_batches), update=self._pending is not None))
        return self._compute.end()[0]

    def settle(self) -> None:
        """Apply what is left of the pending update, and write every changed chunk to the disk."""
        self._run(self._scheduler.update()[self._applied :] if self._pending else [], interruptible=False)
        self._cache.flush()

    def take_counters(self) -> tuple[Traffic, list[Interval]]:
        traffic, intervals = self._cache.take_counters()
        return traffic, intervals + self._lanes.take_intervals()

    def _run(
        self, operations: list[Operation], forecast: list[Operation] | None = None, *, interruptible: bool = True
    ) -> None:
        compute, transfers = self._compute, self._transfers
        passes = {Action.FORWARD: compute.forward, Action.HEAD: compute.head, Action.BACKWARD: compute.backward}
        moves = {
            Action.LOAD: transfers.load,
            Action.OFFLOAD: transfers.offload,
            Action.SAVE: transfers.save,
            Action.RESTORE: transfers.restore,
        }
        self._cache.plan(
            accesses_of(operations), accesses_of(forecast or self._scheduler.step(self._shape, update=False))
        )
        devices = [self._lanes.device] if self._lanes.overlapped else []
        with torch.random.fork_rng(devices):
            for operation in operations:
                if interruptible and self.should_stop():
                    raise Interrupted
                self._cache.raise_failure()
                if operation.action in passes:
                    assert operation.stage is not None
                    passes[operation.action](operation.stage, operation.micro_batch)
                elif operation.action is Action.FINISH:
                    compute.finish(operation.unit)
                else:
                    leases = self._cache.acquire(count := len(operation.accesses))
                    if operation.action is Action.UPDATE:
                        assert self._pending is not None
                        fence = transfers.update(operation, leases, self._pending)
                        self._applied += 1
                    else:
                        fence = moves[operation.action](operation, leases)
                    self._cache.release(count, fence)
        self._pending = None
