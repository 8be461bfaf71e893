"""What the GPU tier keeps, at the size of a real model."""

from dataclasses import replace

import pytest

from megatrain_tiered.cache.residency import prefetch_depth
from megatrain_tiered.chunks import Mode
from megatrain_tiered.common.quantities import GIB, MIB
from megatrain_tiered.operations import accesses_of
from megatrain_tiered.planes import ACTIVATION, DEFAULT_PLANES, SPILLS
from megatrain_tiered.sizing.tier_choice import Pool, fill_pools
from tests.cache.support import steady_traffic
from tests.cache.test_simulation import SCHEDULER, SHAPE, SIZES

PLANES = (*DEFAULT_PLANES, *SPILLS)
STEP = SCHEDULER.step(SHAPE, update=True)


def crossing(step):
    return sum(access.nbytes * (1 + (access.mode is Mode.UPDATE)) for access in accesses_of(step))


@pytest.mark.parametrize("room", [GIB, 5 * GIB, 14 * GIB, 26 * GIB])
def test_each_byte_saves_at_least_two_of_copies_and_of_the_disk(room):
    ((used, offsets),) = fill_pools(STEP, [Pool(room, PLANES)])
    placed = replace(SCHEDULER, tier_chunks=frozenset(offsets))
    assert room - 16 * MIB < used <= room
    assert crossing(STEP) - crossing(placed.step(SHAPE, update=True)) >= 2 * used + min(used, 2 * sum(SIZES))
    before, after = (steady_traffic(each, SHAPE, slots=64, policy="lookahead") for each in (SCHEDULER, placed))
    assert before.disk_bytes - after.disk_bytes >= 2 * used


def test_it_saves_as_much_as_looking_ahead_would_with_the_same_memory():
    ((_, offsets),) = fill_pools(STEP, [Pool(14 * GIB, PLANES)])
    slots = 64 + prefetch_depth(64) // 2  # a large cache begins a step with hits, and this one with the disk's queue
    fixed = steady_traffic(replace(SCHEDULER, tier_chunks=frozenset(offsets)), SHAPE, slots=slots, policy="lookahead")
    assert fixed.disk_bytes <= steady_traffic(SCHEDULER, SHAPE, slots=64 + 14 * 64, policy="lookahead").disk_bytes


def test_chunks_that_share_bytes_are_never_alive_together():
    ((used, offsets),) = fill_pools(STEP, [Pool(40 * GIB, PLANES)])
    alive = {}
    for chunk, mode, nbytes in accesses_of(SCHEDULER.step(SHAPE, update=False) + STEP):
        if chunk not in alive:
            start, stop = offsets[chunk], offsets[chunk] + nbytes
            assert stop <= used and not any(start < high and stop > low for low, high in alive.values())
            alive[chunk] = start, stop
        if mode is Mode.CONSUME:
            del alive[chunk]
    assert used == 14 * sum(SIZES)  # the activations took nothing


def test_a_later_pool_gets_what_the_earlier_may_not_or_cannot_take():
    first, second = fill_pools(STEP, [Pool(GIB, [ACTIVATION]), Pool(40 * GIB, PLANES)])
    assert {chunk.plane for chunk in first.offsets} == {ACTIVATION}
    assert first.offsets.keys() ^ second.offsets.keys() == {access.chunk for access in accesses_of(STEP)}
