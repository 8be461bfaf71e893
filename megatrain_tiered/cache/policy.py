"""Which chunk leaves a full cache.

A policy is offered each slot as it falls out of use, with the place in the schedule where its chunk is next used. The
offer lapses by itself once the prefetch cursor has passed that place, so a hit costs the policy nothing. Offers are
single integers, `next_use * slots + slot`, since a step of a large model makes half a million of them.
"""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Protocol


class Policy(Protocol):
    def add(self, slot: int, next_use: int, dirty: bool) -> None:
        """The slot's chunk may leave until the cursor reaches `next_use`. Slots come in the order of their last use."""

    def evict(self, now: int) -> int | None:
        """Take up the offer of the slot whose chunk should leave, if any still stands at the place `now`."""


class Lru:
    """The chunk used longest ago. In a cyclic scan, that is about to be the one needed next."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._offers: deque[int] = deque()

    def add(self, slot: int, next_use: int, dirty: bool) -> None:
        self._offers.append(next_use * self._slots + slot)

    def evict(self, now: int) -> int | None:
        while self._offers:
            next_use, slot = divmod(self._offers.popleft(), self._slots)
            if next_use >= now:
                return slot
        return None


class Lookahead:
    """The chunk that frees its slot for longest per byte of traffic. A dirty one costs a write as well as a read."""

    DIRTY_COST = 2

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._heaps: tuple[list[int], list[int]] = ([0], [0])  # clean and dirty, negated; lapsed offers sink

    def add(self, slot: int, next_use: int, dirty: bool) -> None:
        heappush(self._heaps[dirty], -next_use * self._slots - slot)

    def evict(self, now: int) -> int | None:
        (clean, dirty), slots = self._heaps, self._slots
        clean_distance, dirty_distance = -clean[0] // slots - now, -dirty[0] // slots - now
        if clean_distance <= 0 and dirty_distance <= 0:
            return None
        return -heappop(clean if self.DIRTY_COST * clean_distance >= dirty_distance else dirty) % slots


POLICIES: dict[str, Callable[[int], Policy]] = {"lookahead": Lookahead, "lru": Lru}
