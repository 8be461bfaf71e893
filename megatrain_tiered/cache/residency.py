"""Which chunk is in which slot, decided from the schedule alone, and the traffic that follows from it.

Two cursors move along the schedule. The engine's takes and releases accesses in order. The prefetch cursor runs ahead
of it, gives each chunk a slot, and names the disk transfers that this takes. Chunks between the two cannot be evicted.
Slots are given out in schedule order, so a prefetch never holds a slot that an earlier access lacks.

Nothing here depends on when a transfer ends, so a simulation moves exactly the bytes that a run does.

A step of a 405B model has half a million accesses. So chunks are looked up by name only in `plan`, which links each
access to the next one of its chunk, and all that is known of a slot lies in lists.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

from megatrain_tiered.cache.policy import POLICIES
from megatrain_tiered.chunks import SPILLS, Access, Chunk, Mode
from megatrain_tiered.counters import Traffic

_MOST_PREFETCHED = 32  # enough to keep a disk's queue full; each one is a slot that caches nothing
_REACH = 8  # how far the cursor looks past hits for the next miss, in multiples of the prefetch depth
_READ, _CREATE, _CONSUME = Mode.READ, Mode.CREATE, Mode.CONSUME
_USED, _FETCHED, _BLANK = range(3)  # a slot's next use is a hit, a miss, or neither: its chunk began as zeros

Transfer = tuple[int, Access | None, Access | None]
"""A slot, the chunk to write back from it, and the chunk to read into it after that."""


def prefetch_depth(slots: int) -> int:
    return min(_MOST_PREFETCHED, slots // 2)


class Residency:
    """`is_zero` tells the chunks that have no file, and so cost no read. Bytes count when their transfer is named."""

    def __init__(self, slots: int, policy: str, is_zero: Callable[[Chunk], bool] = lambda chunk: False) -> None:
        self._new_policy, self._is_zero = POLICIES[policy], is_zero
        self._policy = self._new_policy(slots)
        self._depth = prefetch_depth(slots)
        self._free = list(range(slots - 1, -1, -1))
        self._written: set[Chunk] = set()  # since the last `clean`; `is_zero` may not know of them yet
        self._traffic = Traffic()
        # By slot:
        self._held: list[Access | None] = [None] * slots
        self._dirty = [False] * slots
        self._origin = [_USED] * slots
        self._due = [0] * slots  # the place of its chunk's first access beyond the prefetch cursor
        self._last_used, self._clock = [0] * slots, 0
        # By place in the schedule:
        self._schedule: list[Access] = []
        self._next_use: list[int] = []
        self._slot_at: list[int | None] = []
        self._certain = 0  # accesses that will happen; the rest of the schedule is a forecast
        self._released = self._admitted = 0
        self._prefetched: deque[int] = deque()  # places between the cursors that needed a slot

    def plan(self, accesses: Sequence[Access], forecast: Sequence[Access] = ()) -> None:
        """Start on `accesses`, dropping what is left of the last schedule. `forecast` is what will likely follow."""
        self._schedule, self._certain = [*accesses, *forecast], len(accesses)
        self._released = self._admitted = 0
        self._prefetched.clear()
        count = len(self._schedule)
        never, self._slot_at = 2 * count, [None] * count
        near = min(count, self._certain + _REACH * self._depth)  # the prefetch cursor gets no further
        chunks = list(map(itemgetter(0), self._schedule))
        first_use = dict(zip(reversed(chunks[near:]), range(count - 1, near - 1, -1), strict=True))
        self._next_use = next_use = [never] * near
        for place in range(near - 1, -1, -1):
            chunk = chunks[place]
            next_use[place] = first_use.get(chunk) or never + place
            first_use[chunk] = place

        self._policy = self._new_policy(len(self._held))
        for slot, (chunk, _, _) in self._residents():
            place = first_use.get(chunk, never)
            if chunk.plane in SPILLS and (place >= count or self._schedule[place].mode is _CREATE):
                self._held[slot] = None  # left by a step that was cut short, or by an update that was skipped
                self._free.append(slot)
                continue
            self._due[slot] = place
            self._policy.add(slot, place, self._dirty[slot])
            if place < count:
                self._slot_at[place] = slot

    def admit(self, needed: int) -> list[Transfer]:
        """Give slots to the next `needed` accesses, and to as many later ones as prefetching allows."""
        transfers: list[Transfer] = []
        place, required = self._admitted, self._released + needed
        if needed and place >= required:
            return transfers
        slot_at, next_use, prefetched, depth = self._slot_at, self._next_use, self._prefetched, self._depth
        stop, count = min(len(next_use), required + _REACH * depth), len(slot_at)
        while place < stop:
            slot = slot_at[place]
            if slot is None and place >= required and len(prefetched) >= depth:
                break
            if place >= self._certain and self._schedule[place].mode is _CREATE:
                break
            if slot is None:
                slot = slot_at[place] = self._free.pop() if self._free else self._policy.evict(place)
                if slot is None:
                    if place >= required:
                        break
                    raise RuntimeError(f"{needed} chunks are needed at once, but the cache has fewer slots")
                self._hand_over(slot, self._schedule[place], transfers)
                prefetched.append(place)
            due = self._due[slot] = next_use[place]
            if due < count:
                slot_at[due] = slot
            place += 1
        self._admitted = place
        return transfers

    def current(self, count: int) -> Iterable[tuple[Access, int]]:
        """The next `count` accesses, and the slots that `admit` has given them."""
        places = slice(self._released, self._released + count)
        return zip(self._schedule[places], self._slot_at[places], strict=True)  # type: ignore[arg-type]

    def release(self, count: int) -> list[int]:
        """Returns the slots of the accesses."""
        place, dirty, origin, traffic = self._released, self._dirty, self._origin, self._traffic
        slots: list[int] = self._slot_at[place : place + count]  # type: ignore[assignment]
        for slot in slots:
            chunk, mode, nbytes = self._held[slot] = self._schedule[place]
            if mode is not _CREATE and origin[slot] != _BLANK:
                (traffic.miss if origin[slot] else traffic.hit)[chunk.plane] += nbytes
            origin[slot] = _USED
            self._last_used[slot] = self._clock = self._clock + 1
            if mode is not _READ:
                dirty[slot] = mode is not _CONSUME
            if (next_use := self._next_use[place]) >= self._admitted:
                if mode is _CONSUME:
                    self._vacate(slot)
                    self._free.append(slot)
                else:
                    self._policy.add(slot, next_use, dirty[slot])
            place += 1
        self._released, prefetched = place, self._prefetched
        while prefetched and prefetched[0] < place:
            prefetched.popleft()
        return slots

    def clean(self) -> list[Transfer]:
        """The writes of the dirty chunks that belong in a checkpoint. The caller must see them to their end."""
        writes: list[Transfer] = []
        for slot, access in self._residents():
            if self._dirty[slot] and access.chunk.plane not in SPILLS:
                self._dirty[slot] = False
                self._traffic.written[access.chunk.plane] += access.nbytes
                writes.append((slot, access, None))
        self._written.clear()
        return writes

    def take_traffic(self) -> Traffic:
        """What has happened since the last call."""
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def _residents(self) -> Iterator[tuple[int, Access]]:
        """In the order of last use."""
        slots = sorted(range(len(self._held)), key=self._last_used.__getitem__)
        return ((slot, access) for slot in slots if (access := self._held[slot]))

    def _hand_over(self, slot: int, access: Access, transfers: list[Transfer]) -> None:
        evicted, fetched = self._held[slot], None
        if evicted:
            self._vacate(slot)
            if self._dirty[slot]:
                self._traffic.written[evicted.chunk.plane] += evicted.nbytes
                self._written.add(evicted.chunk)
            else:
                evicted = None
        chunk, mode, nbytes = self._held[slot] = access
        self._dirty[slot], self._origin[slot] = False, _BLANK
        self._last_used[slot] = self._clock = self._clock + 1
        if mode is not _CREATE:
            fetched = access
            if chunk in self._written or not self._is_zero(chunk):
                self._origin[slot] = _FETCHED
                self._traffic.read[chunk.plane] += nbytes
        if evicted or fetched:
            transfers.append((slot, evicted, fetched))

    def _vacate(self, slot: int) -> None:
        self._held[slot] = None
        if (due := self._due[slot]) < len(self._slot_at):
            self._slot_at[due] = None
