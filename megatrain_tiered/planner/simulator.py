"""Predicts the time of a steady step, by following its operations through the host, the disk and the streams.

Each operation waits for what the engine's would: its stream, the buffers that it reads and writes, and its chunks. The
host issues them in order, and the cache's own code says which transfers each one starts. On the CPU nothing overlaps.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np

from megatrain_tiered.actions import STAGED, STAGINGS, VISITS, Action, Dependencies, Place, Role
from megatrain_tiered.cache.residency import Transfer
from megatrain_tiered.cache.simulation import Sample
from megatrain_tiered.chunks import Access, Chunk, Mode
from megatrain_tiered.common.counters import COMPUTE, DOWNLOAD, EXCHANGE, RESTORE, SAVE, UPDATE, UPLOAD, Traffic
from megatrain_tiered.operations import Operation
from megatrain_tiered.planes import ACTIVATION, GRADIENT
from megatrain_tiered.planner.costs import Costs
from megatrain_tiered.schedule import Scheduler, slice_shares
from megatrain_tiered.sizing.speeds import Speeds

DISK_EFFICIENCY, COPY_EFFICIENCY = 0.9, 0.88  # in a step, against a trial that does nothing else
_ISSUE_SECONDS = {  # of the host's Python
    **dict.fromkeys(Action, 5e-5),
    **dict.fromkeys(VISITS, 1.4e-3),  # and as much for a recompute
    Action.HOLD: 1.8e-3,
    Action.BACKWARD: 3e-3,
    **dict.fromkeys(STAGED, 5e-4),
    Action.FINISH: 2e-4,
}
_BETWEEN_STEPS_SECONDS = 0.015  # for the metrics of one, and the rows and the schedule of the next
_SHARES_HARDWARE = {UPDATE: COMPUTE, SAVE: DOWNLOAD, RESTORE: UPLOAD}
_FINISH_BYTES = 14  # moved for each parameter: its norm, its rounding, and clearing the total


class Move(NamedTuple):
    """An operation, with its slots and the transfers that start before and after it."""

    operation: Operation
    slots: list[int]
    before: list[Transfer]
    after: list[Transfer]


def record(sample: Sample, slots: int, policy: str) -> tuple[list[Move], Traffic]:
    residency, moves = sample.warmed(slots, policy), []
    for operation in sample.operations:
        count = len(operation.accesses)
        before, held = residency.admit(count), [slot for _, slot in residency.current(count)]
        residency.release(count)
        moves.append(Move(operation, held, before, residency.admit(0)))
    return moves, sample.scaled(residency.take_traffic())


class _Stream:
    """A queue of work. Work in one that `shares` another's hardware delays that one, if both are busy."""

    def __init__(self, shares: "_Stream | None" = None) -> None:
        self.shares, self.free, self.busy = shares, 0.0, 0.0


class Timing(NamedTuple):
    seconds: float
    computing: np.ndarray  # seconds in each stage's turn, forward and then backward
    disk: np.ndarray  # the same for the disk, whether or not anything waits for it
    state_bytes: np.ndarray  # that the disk would move in each, activations aside, if the cache held nothing


@dataclass(kw_only=True)
class StepSimulator:
    """Times one step, once. `speeds` are those that one rank gets."""

    scheduler: Scheduler
    costs: Costs
    speeds: Speeds
    link_bytes_per_second: float  # to the other ranks
    write_bytes_per_second: float
    weight: float  # of the operations that touch the cache
    on_gpu: bool
    gpu_tier: Collection[Chunk]
    cache_on_gpu: bool

    def __post_init__(self) -> None:
        self._now = 0.0
        self._disk, self._streams = _Stream(), {name: _Stream() for name in (COMPUTE, UPLOAD, DOWNLOAD, EXCHANGE)}
        self._streams |= {name: _Stream(self._streams[other]) for name, other in _SHARES_HARDWARE.items()}
        self._written: dict[Place, float] = defaultdict(float)  # when each buffer's last write ends
        self._read: dict[Place, float] = defaultdict(float)
        self._stagings = cycle(range(STAGINGS))
        self._arrived: dict[int, float] = {}  # by slot
        self._fences: dict[int, float] = {}
        self._end = 0.0
        self._done = 0  # micro-batches of earlier passes

    def time(self, moves: list[Move]) -> Timing:
        turns, state_bytes = [(0.0, 0.0, 0.0)], 0.0
        for operation, slots, before, after in moves:
            if operation.action in VISITS and operation.micro_batch == operation.part == 0:
                turns.append((*self._busy(), state_bytes))
            if slots and operation.accesses[0].chunk.plane != ACTIVATION:
                state_bytes += self.weight * sum(_directions(operation.accesses))
            self._start(before)
            self._now = max([self._now, *(self._arrived.get(slot, 0.0) for slot in slots)])
            weight = self.weight if slots else 1.0
            self._now += weight * _ISSUE_SECONDS[operation.action]
            if operation.action is Action.BACKWARD and self._recomputes(operation.stage or 0):
                self._now += _ISSUE_SECONDS[Action.FORWARD]
            fence = self._issue(operation, weight, max((self._fences.get(slot, 0.0) for slot in slots), default=0.0))
            self._fences |= dict.fromkeys(slots, fence)
            self._start(after)
        by_turn = np.diff([*turns, (*self._busy(), state_bytes)], axis=0).T
        return Timing(max(max(self._now, self._end) + _BETWEEN_STEPS_SECONDS, self._disk.free), *by_turn)

    def _recomputes(self, stage: int) -> bool:
        return stage < self.scheduler.head - self.scheduler.held_layers

    def _busy(self) -> tuple[float, float]:
        return self._streams[COMPUTE].busy + self._streams[UPDATE].busy, self._disk.busy

    def _start(self, transfers: list[Transfer]) -> None:
        disk, rate = self._disk, DISK_EFFICIENCY * self.speeds.disk_bytes_per_second
        for slot, written, fetched in transfers:
            writing = written.nbytes / (DISK_EFFICIENCY * self.write_bytes_per_second) if written else 0
            seconds = self.weight * (writing + (fetched.nbytes / rate if fetched else 0))
            self._arrived[slot] = disk.free = max(disk.free, self._now, self._fences.get(slot, 0.0)) + seconds
            disk.busy += seconds

    def _run(self, phase: Dependencies, seconds: float, after: float) -> float:
        stream, (_, reads, writes) = self._streams[phase.stream], phase
        earlier = [self._written[place] for place in reads + writes] + [self._read[place] for place in writes]
        start = max(self._now, stream.free, after, *earlier)
        stop = stream.free = start + seconds
        stream.busy += seconds
        if not self.on_gpu:
            self._now = stop
        elif stream.shares and stream.shares.free > start:
            stream.shares.free += seconds
        self._read |= {place: max(self._read[place], stop) for place in reads}
        self._written |= dict.fromkeys(writes, stop)
        self._end = max(self._end, stop)
        return stop

    def _issue(self, operation: Operation, weight: float, after: float) -> float:
        """Run the operation's phases, and return when it has finished with its slots."""
        moved = {each.chunk.plane for each in self._far_and_near(operation)[0]} if operation.action in STAGED else set()
        staging = next(self._stagings) if moved else None
        pane = self.scheduler.pane(operation.micro_batch)
        phases = self.scheduler.buffer_map.phases(
            operation.action, operation.stage, staging, pane, state=moved != {GRADIENT}
        )
        for phase, seconds in zip(phases, self._seconds(operation), strict=True):
            if seconds is not None:
                after = self._run(phase, weight * seconds, after)
        return after

    def _seconds(self, operation: Operation) -> Sequence[float | None]:
        """Return the time of each phase of the operation, or None for one that does not run."""
        action, stage, scheduler = operation.action, operation.stage or 0, self.scheduler
        elements = operation.span[1] - operation.span[0]
        if action in VISITS:
            index, backward = self._done + operation.micro_batch, action is Action.BACKWARD
            cost = self.costs.visits[stage][index]
            slices = self.costs.slices[index] if 0 < stage < scheduler.head else 1
            shares, recomputes = slice_shares(slices, backward=backward), self._recomputes(stage)
            share, (whole, pieces) = shares[operation.part] / sum(shares), self.costs.widening_seconds(stage)
            widening = whole * (operation.micro_batch == operation.part == 0) + pieces * (1 + (backward and recomputes))
            if not backward:
                return [widening + share * cost.forward]
            copies_input = recomputes and stage and operation.part == 0
            return [0.0 if copies_input else None, widening + share * (cost.backward + recomputes * cost.recompute)]
        if action is Action.BEGIN_PASS:
            self._done = operation.micro_batch
            return []
        if action is Action.CLEAR_SUM:
            return [4 * scheduler.units[operation.unit].elements / self.speeds.memory_bytes_per_second]
        if action is Action.CLIP:  # the host waits for the unit's gradient
            self._now = max(self._now, self._written[scheduler.buffer_map.place(Role.ACCUMULATOR, stage)])
            return []
        if action is Action.ORTHOGONALISE:
            return [self.costs.orthogonalising_seconds(operation.unit)]
        if action is Action.GATHER:
            return [self._exchanging(elements * scheduler.item_bytes)]
        if action is Action.FINISH:
            elements = scheduler.units[operation.unit].elements
            return [self._exchanging(4 * elements), _FINISH_BYTES * elements / self.speeds.memory_bytes_per_second]
        up, down = self._copying(operation)
        return [up, elements * self.costs.update_seconds_per_element, down] if action in STAGED else [up or down]

    def _far_and_near(self, operation: Operation) -> tuple[list[Access], list[Access]]:
        """Return the operation's accesses to host memory, and to the device's."""
        far: list[Access] = [access for access in operation.tier_accesses if access.chunk not in self.gpu_tier]
        near = [access for access in operation.tier_accesses if access.chunk in self.gpu_tier]
        (near if self.cache_on_gpu else far).extend(operation.accesses)
        return far, near

    def _copying(self, operation: Operation) -> tuple[float, float]:
        """Return the seconds of the operation's copies to the device, and from it."""
        far, near = self._far_and_near(operation)
        (up, down), speeds = _directions(far), self.speeds
        both = (up + down) / speeds.duplex_bytes_per_second if self.on_gpu and up and down else 0.0
        efficiency = COPY_EFFICIENCY if self.on_gpu else 1.0
        up_seconds, down_seconds = (
            max(crossing / speeds.copy_bytes_per_second, both) / efficiency + 2 * local / speeds.memory_bytes_per_second
            for crossing, local in zip((up, down), _directions(near), strict=True)
        )
        return up_seconds, down_seconds

    def _exchanging(self, nbytes: int) -> float:
        return nbytes * (1 - 1 / self.scheduler.ranks) / self.link_bytes_per_second


def _directions(accesses: Sequence[Access]) -> tuple[int, int]:
    up = sum(access.nbytes for access in accesses if access.mode is not Mode.CREATE)
    return up, sum(access.nbytes for access in accesses if access.mode in (Mode.CREATE, Mode.UPDATE))
