"""Which chunk is in which slot, decided from the schedule alone, and the traffic that follows from it.

Two cursors move along the schedule. The engine's takes and releases accesses in order. The prefetch cursor runs ahead
of it, gives each chunk a slot, and names the disk transfers that this takes. Chunks between the two cannot be evicted.
Slots are given out in schedule order, so a prefetch never holds a slot that an earlier access lacks.

Nothing here depends on when a transfer ends, so a simulation moves exactly the bytes that a run does.

A step of a 405B model has half a million accesses. So chunks are looked up by name only in `plan`, which links each
access to the next one of its chunk, and all that is known of a slot lies in lists. Those as long as the schedule are
arrays, which the garbage collector does not search.
"""

import pickle
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from heapq import heappop, heappush
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from megatrain_tiered.cache.policy import POLICIES, Lru
from megatrain_tiered.chunks import Access, Chunk, Course, Mode
from megatrain_tiered.common.counters import Traffic
from megatrain_tiered.planes import SPILLS

_FEW_PREFETCHED, _MOST_PREFETCHED = 20, 32  # for 16 disk threads. Each is a slot that caches nothing
_REACH = 8  # how far the cursor looks past hits for the next miss, in multiples of the prefetch depth
_READ, _UPDATE, _CREATE, _CONSUME = Mode.READ, Mode.UPDATE, Mode.CREATE, Mode.CONSUME
_NO_SLOT = -1

Transfer = tuple[int, Access | None, Access | None]
"""A slot, the chunk to write back from it, and the chunk to read into it after that."""


class ComingWrite(NamedTuple):
    """The write that an eviction will need."""

    number: int  # as `Residency.evicted_writes` counts them
    ready_at: int  # the place in the schedule from which the chunk no longer changes
    slot: int
    access: Access


def prefetch_depth(slots: int) -> int:
    return min(slots // 2, _FEW_PREFETCHED + slots // 128, _MOST_PREFETCHED)


def keeps_all_changed(accesses: Iterable[Access], slots: int) -> bool:
    """Whether a cache has room for all that the accesses change, and to prefetch. It then evicts only the others."""
    changed, room = set(), slots - prefetch_depth(slots)
    for chunk, mode, _ in accesses:
        if mode is _CREATE or mode is _UPDATE:
            changed.add(chunk)
            if len(changed) > room:
                return False
    return True


class Residency:
    """Assigns chunks to slots along a schedule. A chunk for which `is_zero` holds has no file, and costs no read."""

    def __init__(self, slots: int, policy: str, is_zero: Callable[[Chunk], bool] = lambda chunk: False) -> None:
        self._new_policy, self._is_zero = POLICIES[policy], is_zero
        self._policy = self._new_policy(slots, [0], ())
        # If all that the schedule changes can stay, dirty chunks with a use before `_kept_until` are offered here.
        self._last_resort, self._kept_until = Lru(slots, [0], ()), 0
        self._depth = prefetch_depth(slots)
        self._free = list(range(slots))  # a heap, so that chunks which come in a row tend to lie in a row
        self._written: set[Chunk] = set()  # since the last `clean`, for the first time; `is_zero` may not know yet
        self._traffic = Traffic()
        self._was_full = False
        self.evicted_writes = 0  # how many `admit` has named
        # By slot:
        self._slot_contents: list[Access | None] = [None] * slots
        self._dirty = [False] * slots
        self._fresh = [False] * slots  # its chunk has not been used since it came
        self._missed = [False] * slots  # it was read from a file, and did not begin as zeros or empty
        self._filed = [False] * slots  # it is sure to have a file
        self._due = [0] * slots  # the place of its chunk's first access beyond the prefetch cursor
        self._last_used, self._clock = [0] * slots, 0
        # By place in the schedule:
        self._schedule: list[Access] = []
        self._next_use, self._slot_at = array("q"), array("q")
        self._certain = 0  # accesses that will happen; the rest of the schedule is a forecast
        self._released = self._admitted = 0
        self._prefetched: deque[int] = deque()  # places between the cursors that needed a slot

    def plan(self, course: Course) -> None:
        """Start on a schedule, dropping what is left of the last."""
        (accesses, forecast, turns, exposed), slots = course, len(self._slot_contents)
        self._schedule = [*accesses, *forecast[: _REACH * self._depth]]  # the prefetch cursor gets no further
        self._certain, self._released, self._admitted = len(accesses), 0, 0
        self._prefetched.clear()
        near, count = len(self._schedule), len(accesses) + len(forecast)
        never, self._slot_at = 2 * count, array("q", [_NO_SLOT]) * near
        far = map(itemgetter(0), reversed(forecast))
        first_use: dict[Chunk, int] = dict(zip(far, range(count - 1, near - 1, -1), strict=False))
        self._next_use = next_use = array("q", [never]) * near
        for place, (chunk, _, _) in zip(range(near - 1, -1, -1), reversed(self._schedule), strict=True):
            next_use[place] = first_use.get(chunk) or never + place
            first_use[chunk] = place

        outlook = slots, sorted({0, *turns, len(accesses), count}), exposed
        self._policy, self._last_resort = self._new_policy(*outlook), Lru(*outlook)
        residents = list(self._residents())
        dirty = (each._replace(mode=_UPDATE) for slot, each in residents if self._dirty[slot])
        self._kept_until = count * keeps_all_changed(chain(accesses, dirty), slots)
        for slot, (chunk, mode, _) in residents:
            place = first_use.get(chunk, never)
            following = (
                None if place >= count else accesses[place] if place < len(accesses) else forecast[place - count]
            )
            replaced = following is not None and following.mode is _CREATE
            unwanted = (replaced or not following) if chunk.plane in SPILLS else (replaced and not self._dirty[slot])
            if unwanted or (self._fresh[slot] and mode is _CREATE):  # the second has a slot, but no contents yet
                self._slot_contents[slot] = None  # left by a step that was cut short, a skipped update or a commit
                heappush(self._free, slot)
                continue
            self._due[slot] = place
            self._offer(slot, -1, place, chunk)
            if place < near:
                self._slot_at[place] = slot

    def admit(self, needed: int) -> list[Transfer]:
        """Give slots to the next `needed` accesses, and to as many later ones as prefetching allows."""
        transfers: list[Transfer] = []
        place, required = self._admitted, self._released + needed
        if needed and place >= required:
            return transfers
        slot_at, next_use, prefetched, depth = self._slot_at, self._next_use, self._prefetched, self._depth
        stop = min(near := len(slot_at), required + _REACH * depth)
        # `slot_at` already has the slot of an access whose chunk is resident. Every other access needs a new one.
        while place < stop:
            slot = slot_at[place]
            if slot == _NO_SLOT and place >= required and len(prefetched) >= depth:
                break
            if place >= self._certain and self._schedule[place].mode is _CREATE:  # a forecast may read, but not create
                break
            if slot == _NO_SLOT:
                needed_now = place < required or (place < self._certain and len(prefetched) < depth // 2)
                found = heappop(self._free) if self._free else self._policy.evict(place, needed=needed_now)
                if found is None and place >= required:
                    break
                if found is None and (found := self._last_resort.evict(place, needed=True)) is None:
                    raise RuntimeError(f"{needed} chunks are needed at once, but the cache has fewer slots")
                slot = slot_at[place] = found
                self._hand_over(slot, self._schedule[place], transfers)
                prefetched.append(place)
            due = self._due[slot] = next_use[place]  # the chunk's next access inherits the slot, unless it is evicted
            if due < near:
                slot_at[due] = slot
            place += 1
        self._admitted = place
        return transfers

    def current(self, count: int) -> list[tuple[Access, int]]:
        """Return the next `count` accesses, and the slots that `admit` has given them."""
        place = self._released
        if count == 1:  # as for most operations
            return [(self._schedule[place], self._slot_at[place])]
        return [(self._schedule[each], self._slot_at[each]) for each in range(place, place + count)]

    def release(self, count: int) -> Sequence[int]:
        """Returns the slots of the accesses."""
        place, dirty, fresh, traffic = self._released, self._dirty, self._fresh, self._traffic
        slots = self._slot_at[place : place + count]
        for slot in slots:
            chunk, mode, nbytes = self._slot_contents[slot] = self._schedule[place]
            if fresh[slot]:
                fresh[slot] = False
                if self._missed[slot] and mode is not _CREATE:  # a chunk that starts out as zeros is no hit and no miss
                    traffic.miss[chunk.plane] += nbytes
            elif mode is not _CREATE:
                traffic.hit[chunk.plane] += nbytes
            self._last_used[slot] = self._clock = self._clock + 1
            if mode is not _READ:
                dirty[slot] = mode is not _CONSUME
            # A chunk that the prefetch cursor has already passed again stays. Any other may leave from now on.
            if (next_use := self._next_use[place]) >= self._admitted:
                if mode is _CONSUME:
                    self._slot_contents[slot] = None
                    heappush(self._free, slot)
                    if next_use < len(self._slot_at):
                        self._slot_at[next_use] = _NO_SLOT
                else:
                    self._offer(slot, place, next_use, chunk)
            place += 1
        self._released, prefetched = place, self._prefetched
        while prefetched and prefetched[0] < place:
            prefetched.popleft()
        return slots

    @property
    def place(self) -> int:
        """How many accesses of the schedule have been released."""
        return self._released

    def coming_writes(self, counts: Iterable[int]) -> list[ComingWrite]:
        """Predict the writes that the next operations will cause and that could be made much earlier.

        `counts` has each operation's number of accesses.
        """
        if not self._was_full:
            return []
        trial = copy(self)
        vars(trial).update({name: copy(value) for name, value in vars(self).items()})
        policies = pickle.loads(pickle.dumps((self._policy, self._last_resort)))  # deepcopy is slow
        (trial._policy, trial._last_resort), trial._traffic = policies, Traffic()
        writes: list[ComingWrite] = []
        changed: dict[int, int] = {}  # by slot

        def admit(count: int) -> None:
            number = trial.evicted_writes
            for slot, written, _ in trial.admit(count):
                if written:
                    if (ready_at := changed.get(slot, self._released)) + self._depth <= trial._released:
                        writes.append(ComingWrite(number, ready_at, slot, written))
                    number += 1

        for count in filter(None, counts):
            admit(count)
            for access, slot in trial.current(count):
                if access.mode is not _READ:
                    changed[slot] = trial._released + count
            trial.release(count)
            admit(0)
        return writes

    def clean(self) -> list[Transfer]:
        """Mark the dirty chunks of the state as clean, and return their writes. The caller must complete those."""
        writes: list[Transfer] = []
        for slot, access in self._residents():
            if self._dirty[slot] and access.chunk.plane not in SPILLS:
                self._dirty[slot] = False
                self._traffic.written[access.chunk.plane] += access.nbytes
                writes.append((slot, access, None))
        self._written.clear()
        self._filed = [False] * len(self._filed)  # a checkpoint has no file for a chunk of zeros
        return writes

    def take_traffic(self) -> Traffic:
        """Return the traffic since the last call."""
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def _offer(self, slot: int, now: int, next_use: int, chunk: Chunk) -> None:
        dirty = self._dirty[slot]
        (self._last_resort if dirty and next_use < self._kept_until else self._policy).add(
            slot, now, next_use, chunk, dirty
        )

    def _residents(self) -> Iterator[tuple[int, Access]]:
        """Yield each occupied slot with its chunk, the least recently used first."""
        slots = sorted(range(len(self._slot_contents)), key=self._last_used.__getitem__)
        return ((slot, access) for slot in slots if (access := self._slot_contents[slot]))

    def _hand_over(self, slot: int, access: Access, transfers: list[Transfer]) -> None:
        evicted, (chunk, mode, nbytes) = self._slot_contents[slot], access
        if evicted:
            self._was_full = True
            if (due := self._due[slot]) < len(self._slot_at):
                self._slot_at[due] = _NO_SLOT
            if self._dirty[slot]:
                self._traffic.written[evicted.chunk.plane] += evicted.nbytes
                self.evicted_writes += 1
                if not self._filed[slot]:
                    self._written.add(evicted.chunk)
            else:
                evicted = None
        self._slot_contents[slot], self._dirty[slot], self._fresh[slot] = access, False, True
        self._last_used[slot] = self._clock = self._clock + 1
        fetched = None if mode is _CREATE else access
        filed = fetched is not None and (not self._is_zero(chunk) or chunk in self._written)
        self._missed[slot] = self._filed[slot] = filed
        if filed:
            self._traffic.read[chunk.plane] += nbytes
        if evicted or fetched:
            transfers.append((slot, evicted, fetched))
