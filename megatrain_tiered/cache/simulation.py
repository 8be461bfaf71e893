"""The traffic of a steady step, from the real schedule and policy, with no data and no disk."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from megatrain_tiered.cache.residency import Residency, prefetch_depth
from megatrain_tiered.chunks import Chunk, Mode
from megatrain_tiered.common.counters import Traffic
from megatrain_tiered.operations import Operation, accesses_of, course_of
from megatrain_tiered.planes import GRADIENT, SPILLS
from megatrain_tiered.schedule import Scheduler

_SAMPLED_ACCESSES = 20_000


def slots_to_hold(operations: Sequence[Operation]) -> int:
    """Count the slots in which a steady step of these operations needs no disk, leaving out those for prefetching."""
    lasting, gradients, live, most = set(), set(), 0, 0
    create, consume = Mode.CREATE, Mode.CONSUME
    for chunk, mode, _ in accesses_of(operations):
        if mode is create and chunk.plane in SPILLS:
            live += 1
            most = max(most, live)
        elif mode is consume:
            live -= 1
        elif chunk.plane not in SPILLS:
            lasting.add(chunk)
        if chunk.plane == GRADIENT:
            gradients.add(chunk)
    return len(lasting) + len(gradients) + most


class Sample:
    """A steady step with only so many of its chunks that it is quick to simulate, in a cache that is as much smaller.

    Chunks are picked evenly along the schedule, with all their accesses, and each operation on them stands for `weight`
    of its kind. Operations that touch no chunk in the cache all stay. A small step is taken whole.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        activation_bytes: Sequence[int],
        most: int = _SAMPLED_ACCESSES,
        attention_bytes: int | None = None,
        slices: Sequence[int] = (),
    ) -> None:
        def step(update: bool) -> list[Operation]:
            return scheduler.step(activation_bytes, update=update, attention_bytes=attention_bytes, slices=slices)

        operations = step(update=True)
        self.weight = max(1.0, sum(len(operation.accesses) for operation in operations) / most)
        if self.weight > 1 and scheduler.joined > 1:  # an operation on many chunks cannot be thinned evenly
            scheduler = replace(scheduler, joined=1)
            operations = step(update=True)
        self.operations = operations if self.weight == 1 else _thinned(operations, self.weight)
        self._share = 1.0 if self.weight == 1 else slots_to_hold(self.operations) / slots_to_hold(operations)
        self._first = step(update=False) if self.weight == 1 else self.operations
        self._course, self._smallest_slots = course_of(self.operations, self.operations), scheduler.smallest_cache_slots

    def warmed(self, slots: int, policy: str) -> Residency:
        """Return the sample's counterpart of a cache of `slots`, after two steps, and planned for the third."""
        working = max(prefetch_depth(slots), min(slots, self._smallest_slots))
        slots = working + ceil((slots - working) * self._share)
        if self.weight > 1 and slots >= working + slots_to_hold(self.operations):
            slots = len(self._course.accesses)  # the cursor sees further in a sample, and would want a few slots more
        residency = Residency(slots, policy)
        for operations in (self._first, self.operations):
            residency.plan(self._course if operations is self.operations else course_of(operations, self.operations))
            _follow(residency, operations)
        residency.plan(self._course)
        return residency

    def traffic(self, slots: int, policy: str) -> Traffic:
        return self.scaled(_follow(self.warmed(slots, policy), self.operations))

    def scaled(self, traffic: Traffic) -> Traffic:
        """Scale the sample's traffic up to that of the whole step."""
        parts = (traffic.hit, traffic.miss, traffic.read, traffic.written)
        return Traffic(*(Counter({plane: round(n * self.weight) for plane, n in part.items()}) for part in parts))


def _thinned(operations: Sequence[Operation], weight: float) -> list[Operation]:
    picked: dict[Chunk, bool] = {}
    owed: dict[str, float] = defaultdict(float)
    thinned = []
    for operation in operations:
        if operation.accesses:
            first = operation.accesses[0].chunk
            if first not in picked:
                owed[first.plane] += 1
                if pick := owed[first.plane] >= weight / 2:
                    owed[first.plane] -= weight
                picked |= {access.chunk: pick for access in operation.accesses}
            if not picked[first]:
                continue
        thinned.append(operation)
    return thinned


def _follow(residency: Residency, operations: Sequence[Operation]) -> Traffic:
    for operation in operations:
        if count := len(operation.accesses):
            residency.admit(count)
            residency.release(count)
            residency.admit(0)
    return residency.take_traffic()
