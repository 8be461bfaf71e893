"""The chunks that have a fixed place outside the cache: in spare GPU memory, or under GPUDirect in host memory too.

They pass through the cache only on their way in, once, and on their way to a checkpoint. A lodger, a chunk of a
LoRA's base in the place of an activation, comes in again whenever that has left.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

import torch

from megatrain_tiered.actions import Action
from megatrain_tiered.cache.leases import Fence, Lease, Lender
from megatrain_tiered.chunks import Access, Chunk, Mode
from megatrain_tiered.common.counters import Traffic
from megatrain_tiered.operations import Operation, tier_move
from megatrain_tiered.planes import SPILLS

TierPool = tuple[torch.Tensor, Mapping[Chunk, int]]
"""A tensor of bytes, with the offset of each of its chunks. Chunks that share an offset take turns."""


class Tier:
    def __init__(self, pools: Sequence[TierPool], lodgers: Iterable[Chunk], in_place: Callable[[Chunk], bool]) -> None:
        """A chunk that is `in_place` has its values in its pool already."""
        self._lender = Lender([memory for memory, _ in pools])
        self._places = {
            chunk: (pool, offset) for pool, (_, offsets) in enumerate(pools) for chunk, offset in offsets.items()
        }
        self._fences: dict[tuple[int, int], Fence] = {}
        state = {chunk for chunk in self._places if chunk.plane not in SPILLS}
        self._fresh = set(filter(in_place, state))  # or just filled. The first use of these is no hit
        self._absent = state - self._fresh
        self._lodgers = {self._places[chunk]: chunk for chunk in lodgers}
        self._dirty: dict[Chunk, int] = {}  # with its bytes
        self._hits = Counter[str]()

    def fills(self, operations: Iterable[Operation]) -> list[Operation]:
        """Return the operations that bring into the tier what these operations need and it lacks."""
        if not self._absent:
            return []
        sizes = {chunk: size for each in operations for chunk, _, size in each.tier_accesses if chunk in self._absent}
        # A lodger is needed from the cache again.
        modes = {chunk: Mode.READ if self._places[chunk] in self._lodgers else Mode.CONSUME for chunk in sizes}
        return [tier_move(Action.FILL, Access(chunk, modes[chunk], size), Mode.CREATE) for chunk, size in sizes.items()]

    def drains(self, operations: Iterable[Operation]) -> list[Operation]:
        """Return the operations that, after these, give the cache the tier's newest state."""
        changed = {each.chunk: each.nbytes for op in operations for each in op.tier_accesses if each.changes_state}
        sizes = self._dirty | changed
        return [tier_move(Action.DRAIN, Access(chunk, Mode.CREATE, size), Mode.READ) for chunk, size in sizes.items()]

    def acquire(self, operation: Operation) -> list[Lease]:
        places = ((access, self._places[access.chunk]) for access in operation.tier_accesses)
        return self._lender.lend([(access, *place, self._fences.get(place)) for access, place in places])

    def release(self, operation: Operation, fence: Fence) -> None:
        for chunk, mode, nbytes in operation.tier_accesses:
            self._fences[place := self._places[chunk]] = fence
            assert mode is not Mode.READ or chunk not in self._absent
            if chunk.plane in SPILLS and place in self._lodgers:
                self._absent.add(self._lodgers[place])
            if operation.action is Action.FILL:
                self._absent.discard(chunk)
                self._fresh.add(chunk)
            elif operation.action is Action.DRAIN:
                del self._dirty[chunk]
            elif chunk in self._fresh:
                self._fresh.remove(chunk)
            elif mode is not Mode.CREATE:
                self._hits[chunk.plane] += nbytes
            if mode is not Mode.READ and chunk.plane not in SPILLS and operation.action is not Action.FILL:
                self._dirty[chunk] = nbytes

    def add_hits(self, traffic: Traffic) -> None:
        """Add the tier's hit bytes to `traffic`, and reset the count."""
        traffic.hit.update(self._hits)
        self._hits.clear()


def split_pool(memory: torch.Tensor, offsets: Mapping[Chunk, int], pieces: Sequence[range]) -> list[TierPool]:
    """Make a pool of each piece in which `memory` is pinned, so that no copy spans two."""
    inside: list[dict[Chunk, int]] = [{} for _ in pieces]
    for chunk, offset in offsets.items():
        index = bisect_right(pieces, offset, key=attrgetter("start")) - 1
        inside[index][chunk] = offset - pieces[index].start
    return [(memory[piece.start : piece.stop], own) for piece, own in zip(pieces, inside, strict=True)]
