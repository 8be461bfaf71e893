"""Which chunk leaves a full cache.

A policy is offered each slot as it falls out of use, with the place in the schedule where its chunk is next used. The
offer lapses by itself once the prefetch cursor has passed that place, so a hit costs the policy nothing. Offers are
single integers, since a step of a large model makes half a million of them.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Container, Sequence
from functools import cache
from heapq import heappop, heappush
from typing import Protocol
from zlib import crc32

from megatrain_tiered.chunks import Chunk
from megatrain_tiered.planes import MOMENT_SCALES, SPILLS, WEIGHT

_SPARE, _CLEAN, _STATE, _WEIGHTS, _SPILLS = _KINDS = range(5)
"""In the order in which they leave, which is that of the traffic that a slot of them saves."""
_DIRTY_KINDS = {MOMENT_SCALES: _SPARE, WEIGHT: _WEIGHTS} | dict.fromkeys(SPILLS, _SPILLS)  # scales barely fill a slot
_RANKS, _GOLDEN = 987, 610  # neighbouring Fibonacci numbers: multiples of the second, modulo the first, spread evenly


class Policy(Protocol):
    def add(self, slot: int, now: int, next_use: int, chunk: Chunk, dirty: bool) -> None:
        """Offer a slot that was used at the place `now`, until the cursor reaches `next_use`. They come in order."""

    def evict(self, now: int, *, needed: bool) -> int | None:
        """Take up the offer of the slot whose chunk should leave, if any still stands at the place `now`.

        Unless it is `needed`, the slot would only lengthen a queue of prefetches that is long enough.
        """


class Lru:
    """The chunk used longest ago. In a cyclic scan, that is about to be the one needed next."""

    def __init__(self, slots: int, turns: Sequence[int], exposed: Container[str]) -> None:
        self._slots = slots
        self._offers: deque[int] = deque()

    def add(self, slot: int, now: int, next_use: int, chunk: Chunk, dirty: bool) -> None:
        self._offers.append(next_use * self._slots + slot)

    def evict(self, now: int, *, needed: bool) -> int | None:
        while self._offers:
            next_use, slot = divmod(self._offers.popleft(), self._slots)
            if next_use >= now:
                return slot
        return None


class Lookahead:
    """Of the chunks that are not needed before the next turn, one of the kind that saves least.

    `turns` are the places where a sweep over the layers ends, from 0 to the end of the schedule. What the cache holds
    there decides the traffic, so within a kind any chunk will do. Taking the one that is needed last would leave the
    cache with a few whole layers, and the disk idle while those compute. So chunks have fixed ranks, by which the cache
    comes to hold a like share of every layer, after all of the `exposed` units.

    A chunk that was kept over a turn and is about to pay for it is given up only for a slot that is `needed`.
    """

    def __init__(self, slots: int, turns: Sequence[int], exposed: Container[str]) -> None:
        self._slots, self._turns, self._places, self._exposed = slots, turns, turns[-1] + 1, exposed
        self._heaps: list[list[int]] = [[] for _ in _KINDS]  # negated: the sweep, the rank, the next use, the slot
        self._short_lived: list[int] = []  # for chunks that cross no turn

    def add(self, slot: int, now: int, next_use: int, chunk: Chunk, dirty: bool) -> None:
        (unit, plane, number), sweep = chunk, bisect_right(self._turns, next_use)
        if self._turns[sweep - 1] <= now:
            heappush(self._short_lived, -next_use * self._slots - slot)
            return
        kind = _DIRTY_KINDS.get(plane, _STATE) if dirty else _CLEAN
        if sweep == len(self._turns):  # it is never used again
            kind, next_use = _SPARE, self._turns[-1]
        rank = 0 if unit in self._exposed else (_first_rank(unit, plane) + number * _GOLDEN) % _RANKS
        heappush(self._heaps[kind], -((sweep * _RANKS + rank) * self._places + next_use) * self._slots - slot)

    def evict(self, now: int, *, needed: bool) -> int | None:
        slots, places = self._slots, self._places
        beyond_turn = (bisect_right(self._turns, now) + 1) * _RANKS * places * slots
        for heap in self._heaps:
            if heap and -heap[0] >= beyond_turn:
                return -heappop(heap) % slots
        for heap in (*self._heaps, self._short_lived) if needed else (self._heaps[_SPARE], self._short_lived):
            while heap:
                order, slot = divmod(-heappop(heap), slots)
                if order % places >= now:
                    return slot
        return None


@cache
def _first_rank(unit: str, plane: str) -> int:
    return crc32(f"{unit} {plane}".encode())


POLICIES: dict[str, Callable[[int, Sequence[int], Container[str]], Policy]] = {"lookahead": Lookahead, "lru": Lru}
