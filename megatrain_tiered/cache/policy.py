"""Which chunk leaves a full cache. A policy knows only the chunks that may leave: those not in use or about to be."""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from megatrain_tiered.chunks import Chunk


class Policy(Protocol):
    def add(self, chunk: Chunk, next_use: int, dirty: bool) -> None:
        """The chunk may leave. Chunks come in the order of their last use; `next_use` is a place in the schedule."""

    def remove(self, chunk: Chunk) -> None:
        """The chunk may no longer leave."""

    def evict(self, now: int) -> Chunk | None:
        """Remove and return the chunk that should leave, if any may."""


class Lru:
    """The chunk used longest ago. In a cyclic scan, that is about to be the one needed next."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[Chunk, None] = OrderedDict()

    def add(self, chunk: Chunk, next_use: int, dirty: bool) -> None:
        self._chunks[chunk] = None

    def remove(self, chunk: Chunk) -> None:
        del self._chunks[chunk]

    def evict(self, now: int) -> Chunk | None:
        return self._chunks.popitem(last=False)[0] if self._chunks else None


class Lookahead:
    """The chunk that frees its slot for longest per byte of traffic. A dirty one costs a write as well as a read."""

    DIRTY_COST = 2.0

    def __init__(self) -> None:
        self._heaps: tuple[list[tuple[int, Chunk]], ...] = ([], [])  # clean, dirty; entries go stale in place
        self._entries: dict[Chunk, tuple[int, Chunk]] = {}

    def add(self, chunk: Chunk, next_use: int, dirty: bool) -> None:
        self._entries[chunk] = entry = (-next_use, chunk)
        heapq.heappush(self._heaps[dirty], entry)

    def remove(self, chunk: Chunk) -> None:
        del self._entries[chunk]

    def evict(self, now: int) -> Chunk | None:
        best, best_worth = None, float("-inf")
        for heap, cost in zip(self._heaps, (1.0, self.DIRTY_COST), strict=True):
            while heap and self._entries.get(heap[0][1]) is not heap[0]:
                heapq.heappop(heap)
            if heap and (worth := (-heap[0][0] - now) / cost) > best_worth:
                best, best_worth = heap, worth
        if best is None:
            return None
        _, chunk = heapq.heappop(best)
        del self._entries[chunk]
        return chunk


POLICIES: dict[str, Callable[[], Policy]] = {"lookahead": Lookahead, "lru": Lru}
