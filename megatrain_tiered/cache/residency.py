"""Which chunk is in which slot, decided from the schedule alone.

Two cursors move along the schedule. The engine's takes and releases accesses in order. The prefetch cursor runs ahead
of it, gives each chunk a slot, and names the disk transfers that this takes. Chunks between the two cannot be evicted.
Slots are given out in schedule order, so a prefetch never holds a slot that an earlier access lacks.

Nothing here depends on when a transfer ends, so a simulation moves exactly the bytes that a run does.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatrain_tiered.cache.policy import POLICIES
from megatrain_tiered.chunks import SPILLS, Access, Chunk, Mode

_MOST_PREFETCHED = 32  # enough to keep a disk's queue full; each one is a slot that caches nothing
_REACH = 8  # how far the cursor looks past hits for the next miss, in multiples of the prefetch depth


def prefetch_depth(slots: int) -> int:
    return min(_MOST_PREFETCHED, slots // 2)


@dataclass(slots=True)
class Resident:
    chunk: Chunk
    slot: int
    nbytes: int
    dirty: bool = False
    fresh: bool = True  # it has not been used since it got its slot
    pins: int = 0


class Transfer(NamedTuple):
    """A slot changes hands: first `evicted` is written back, then the chunk of `admitted` is read unless it is new."""

    slot: int
    evicted: Resident | None
    admitted: Access


class Residency:
    def __init__(self, slots: int, policy: str) -> None:
        self._new_policy = POLICIES[policy]
        self._policy = self._new_policy()
        self._depth = prefetch_depth(slots)
        self._free = list(range(slots - 1, -1, -1))
        self._residents: dict[Chunk, Resident] = {}  # in the order of last use
        self._schedule: list[Access] = []
        self._next_use: list[int] = []
        self._certain = 0  # accesses that will happen; the rest of the schedule is a forecast
        self._released = self._admitted = 0
        self._prefetched: deque[int] = deque()  # places between the cursors that needed a slot

    def plan(self, accesses: Sequence[Access], forecast: Sequence[Access] = ()) -> None:
        """Start on `accesses`, dropping what is left of the last schedule. `forecast` is what will likely follow."""
        self._schedule, self._certain = [*accesses, *forecast], len(accesses)
        self._released = self._admitted = 0
        self._prefetched.clear()
        never = 2 * len(self._schedule)
        self._next_use = [never] * len(self._schedule)
        first_use: dict[Chunk, int] = {}
        for place in range(len(self._schedule) - 1, -1, -1):
            chunk = self._schedule[place].chunk
            self._next_use[place] = first_use.get(chunk, never + place)
            first_use[chunk] = place
        self._policy = self._new_policy()
        for resident in list(self._residents.values()):
            resident.pins = 0
            place = first_use.get(resident.chunk, never)
            if resident.chunk.plane in SPILLS and (place == never or self._schedule[place].mode is Mode.CREATE):
                self._drop(resident)  # left by a step that was cut short, or by an update that was skipped
            else:
                self._policy.add(resident.chunk, place, resident.dirty)

    def admit(self, needed: int) -> list[Transfer]:
        """Give slots to the next `needed` accesses, and to as many later ones as prefetching allows."""
        transfers = []
        stop = min(len(self._schedule), self._released + needed + _REACH * self._depth)
        while self._admitted < stop:
            access = self._schedule[self._admitted]
            optional = self._admitted >= self._released + needed
            if self._admitted >= self._certain and access.mode is Mode.CREATE:
                break
            resident = self._residents.get(access.chunk)
            if resident is None:
                if optional and len(self._prefetched) >= self._depth:
                    break
                transfer = self._find_slot(access)
                if transfer is None:
                    if optional:
                        break
                    raise RuntimeError(f"{needed} chunks are needed at once, but the cache has fewer slots")
                transfers.append(transfer)
                resident = self._residents[access.chunk] = Resident(access.chunk, transfer.slot, access.nbytes)
                self._prefetched.append(self._admitted)
            elif resident.pins == 0:
                self._policy.remove(access.chunk)
            resident.pins += 1
            self._admitted += 1
        return transfers

    def current(self, count: int) -> list[tuple[Access, Resident]]:
        """The next `count` accesses, which `admit` has given slots."""
        accesses = self._schedule[self._released : self._released + count]
        return [(access, self._residents[access.chunk]) for access in accesses]

    def release(self, count: int) -> None:
        for access, resident in self.current(count):
            resident.pins -= 1
            resident.fresh = False
            resident.nbytes = access.nbytes
            resident.dirty = access.mode is not Mode.CONSUME and (resident.dirty or access.mode is not Mode.READ)
            if access.mode is Mode.CONSUME and not resident.pins:
                self._drop(resident)
            else:
                self._residents[access.chunk] = self._residents.pop(access.chunk)
                if not resident.pins:
                    self._policy.add(access.chunk, self._next_use[self._released], resident.dirty)
            self._released += 1
        while self._prefetched and self._prefetched[0] < self._released:
            self._prefetched.popleft()

    def clean(self) -> list[Resident]:
        """The dirty chunks that belong in a checkpoint. They stay, and the caller must write them."""
        dirty = [each for each in self._residents.values() if each.dirty and each.chunk.plane not in SPILLS]
        for resident in dirty:
            resident.dirty = False
        return dirty

    def _find_slot(self, access: Access) -> Transfer | None:
        if self._free:
            return Transfer(self._free.pop(), None, access)
        chunk = self._policy.evict(self._admitted)
        if chunk is None:
            return None
        victim = self._residents.pop(chunk)
        return Transfer(victim.slot, victim if victim.dirty else None, access)

    def _drop(self, resident: Resident) -> None:
        del self._residents[resident.chunk]
        self._free.append(resident.slot)
