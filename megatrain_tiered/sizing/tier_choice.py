"""Which chunks get a fixed place outside the cache.

A step repeats, so looking ahead comes down to one choice for the whole run: the chunks that save the most traffic for
the bytes that they take. A layer's input waits from its forward to its backward, and its gradient from then until the
next forward, so those two share a place and count together.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from megatrain_tiered.chunks import Access, Chunk, Mode
from megatrain_tiered.operations import Operation, exposed_units
from megatrain_tiered.planes import SPILLS


class Pool(NamedTuple):
    """Memory on offer, and the planes that may have it."""

    nbytes: int
    planes: Collection[str]
    only_written: bool = False  # whether it leaves out the chunks that a step only reads


class Filled(NamedTuple):
    nbytes: int
    offsets: dict[Chunk, int]


def fill_pools(
    step: Sequence[Operation], pools: Iterable[Pool], *, first: Container[Chunk] = (), never: Container[Chunk] = ()
) -> list[Filled]:
    """Choose the chunks for each pool, in order. `step` is the largest steady step, with everything in the cache.

    The chunks in `first` come before all others, and those in `never` are left to the cache.
    """
    filled: list[Filled] = []
    exposed = exposed_units(step)
    for pool in pools:
        accesses = (
            access
            for operation in (step if pool.nbytes > 0 else ())
            for access in operation.accesses
            if access.chunk.plane in pool.planes and access.chunk not in never
            if not any(access.chunk in each.offsets for each in filled)
        )
        filled.append(_fill(accesses, pool, exposed, first))
    return filled


def _fill(accesses: Iterable[Access], pool: Pool, exposed: set[str], first: Container[Chunk]) -> Filled:
    sizes: dict[Chunk, int] = defaultdict(int)
    saved: Counter[Chunk] = Counter()
    counts: dict[tuple[str, str], int] = defaultdict(int)
    spills: dict[Chunk, set[Chunk]] = defaultdict(set)
    written, early = set[Chunk](), set[Chunk]()
    for chunk, mode, nbytes in accesses:
        place = chunk
        if chunk.plane in SPILLS:
            spills[place := chunk._replace(plane="")].add(chunk)
        sizes[place] = max(sizes[place], nbytes)
        saved[place] += nbytes * (2 if mode is Mode.UPDATE else 1)
        counts[place[:2]] = max(counts[place[:2]], place.number + 1)
        if mode is not Mode.READ:
            written.add(place)
        if chunk in first:
            early.add(place)

    def order(place: Chunk) -> tuple[bool, float, bool, bool, float]:
        """Rank a chunk by the traffic that it saves.

        Among equals state goes first, and then a like share of every layer.

        That share is the layer's end. Its beginning then crosses PCIe while the layer before it computes.
        """
        share = place.number / counts[place[:2]]
        return place not in early, -saved[place] / sizes[place], place in spills, place.unit not in exposed, -share

    chosen, room_bytes = [], pool.nbytes
    for place in sorted(sorted(written) if pool.only_written else sizes, key=order):
        if sizes[place] <= room_bytes:
            chosen.append(place)
            room_bytes -= sizes[place]
    used, offsets = 0, dict[Chunk, int]()
    for place in sorted(chosen):  # a plane's chunks lie end to end, so that a tile can be updated where it is
        offsets |= dict.fromkeys(spills.get(place, [place]), used)
        used += sizes[place]
    return Filled(used, offsets)
