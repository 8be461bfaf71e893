"""Which activations a tier leaves to a cache that evicts, at the size of a real model."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from megatrain_tiered.cache.residency import prefetch_depth
from megatrain_tiered.common.quantities import GIB, ceil_div
from megatrain_tiered.operations import UnitShape, accesses_of
from megatrain_tiered.planes import ACTIVATION, SPILLS
from megatrain_tiered.sizing.choices import further_tier_bytes, slots_for_all
from megatrain_tiered.sizing.disk import Demand
from megatrain_tiered.sizing.tier_choice import Pool
from megatrain_tiered.sizing.tier_sharing import TierSharing
from tests.cache.support import steady_traffic
from tests.cache.test_simulation import CHUNK, DEEP, LEAN

SHAPE, SAVED_BYTES = [4 * CHUNK], 23 * 4 * CHUNK
ADAPTERS = [UnitShape(f"adapter-{stage}", 1 << 18, ((0, 1 << 18),), beside=stage) for stage in range(1, DEEP.head)]
LORA = replace(DEEP, units=[*(replace(unit, trained=()) for unit in DEEP.units), *ADAPTERS])


def sharing_of(scheduler, gpu_bytes):
    return TierSharing(scheduler, SHAPE, Pool(gpu_bytes, (*scheduler.planes, *SPILLS)))


@pytest.mark.parametrize(("gpu_bytes", "slots"), [(GIB, 130), (GIB, 90), (0, 150)])
def test_under_lora_the_base_borrows_the_room_of_activations_and_nothing_is_written(gpu_bytes, slots):
    sharing = sharing_of(LORA, gpu_bytes)
    fixed = sharing.filled(Pool(sharing.host_room_bytes(slots), (*LORA.planes, *SPILLS), only_written=True))
    before, after = (
        steady_traffic(each.scheduler, SHAPE, slots=slots - ceil_div(each.host.nbytes, CHUNK), policy="lookahead")
        for each in (fixed, sharing.under_lora(slots))
    )
    assert before.written.total() == after.written.total() == 0
    assert before.read.total() - after.read.total() >= 0.5 * SAVED_BYTES


def test_lodgers_spare_forward_a_read_for_each_activation_on_the_gpu():
    sharing = sharing_of(LORA, 2 * GIB)
    plain = sharing.under_lora(40)
    lodged = sharing.with_lodgers(plain)
    before, after = (steady_traffic(each.scheduler, SHAPE, slots=40, policy="lookahead") for each in (plain, lodged))

    lowest = [unit.name for unit in LORA.units[1:3]]  # below them is only the first layer, which is in the tier anyway
    on_gpu = [chunk for chunk in plain.gpu.offsets if chunk.plane == ACTIVATION and chunk.unit not in lowest]
    assert len(lodged.scheduler.lodgers) == len(on_gpu) > 60
    # Forward would have found the last chunks of backward's queue in the cache anyway.
    assert 0 <= len(on_gpu) - (before.read.total() - after.read.total()) / CHUNK <= prefetch_depth(40)
    assert (after.written.total(), lodged.gpu.nbytes) == (0, plain.gpu.nbytes)
    assert len({Demand.of(each.scheduler, step_bytes=SHAPE[0], cache_bytes=0) for each in (plain, lodged)}) == 1


def test_lodgers_stay_in_a_cache_that_has_room():
    sharing = sharing_of(LORA, 2 * GIB)
    lodged = sharing.with_lodgers(sharing.under_lora(40)).scheduler
    assert steady_traffic(lodged, SHAPE, slots=slots_for_all(lodged, SHAPE), policy="lookahead").disk_bytes == 0


def test_a_tier_for_activations_takes_no_lodgers():
    sharing = TierSharing(LORA, SHAPE, Pool(2 * GIB, (ACTIVATION,)))
    assert not sharing.with_lodgers(sharing.under_lora(40)).scheduler.lodgers


def test_in_backward_the_cache_gets_activations_for_a_quarter_of_the_traffic():
    sharing, slots = sharing_of(LEAN, 5 * GIB), 150
    plain, shared = sharing.filled().scheduler, sharing.updating_in_backward(slots).scheduler
    before, after = (steady_traffic(each, SHAPE, slots=slots, policy="lookahead") for each in (plain, shared))
    cached = {each.chunk for each in accesses_of(shared.step(SHAPE, update=True)) if each.chunk.plane == ACTIVATION}
    assert len(cached) * CHUNK == pytest.approx(after.disk_bytes / 4, rel=0.2)
    assert len(cached) * CHUNK < 0.7 * SAVED_BYTES
    assert after.disk_bytes == pytest.approx(before.disk_bytes, rel=0.05)


@pytest.mark.parametrize(("gpu_gib", "needed_gib", "further_gib"), [(24, 8, 0), (140, 20, 4), (140, 110, 0)])
def test_the_tier_takes_only_the_margin_that_no_estimate_needs(gpu_gib, needed_gib, further_gib):
    resources = SimpleNamespace(gpu_bytes=gpu_gib * GIB)
    assert further_tier_bytes(resources, needed_gib * GIB) == pytest.approx(further_gib * GIB)
