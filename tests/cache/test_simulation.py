"""The traffic bounds at the sizes of real models, which only a simulation can afford."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

import pytest

from megatrain_tiered.cache.residency import Residency, prefetch_depth
from megatrain_tiered.cache.simulation import Sample, slots_to_hold
from megatrain_tiered.chunks import Mode
from megatrain_tiered.common.quantities import MIB, ceil_div
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.operations import UnitShape, accesses_of, course_of
from megatrain_tiered.optim.optimizer import planes_of
from megatrain_tiered.planes import DEFAULT_PLANES, MOMENT_SCALES, smallest_cache_slots
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.store.threads import IO_THREADS
from tests.cache.support import steady_traffic

CHUNK, LAYERS = 16 * MIB, 8
SIZES = [114_688_000, *[233_062_400] * LAYERS, 114_692_096]  # Qwen2 at the 7B width
SHAPE = [16384 * 3584 * 2] * 2


def scheduler_of(sizes):
    units = [UnitShape(f"unit-{index}", size, ((0, size),)) for index, size in enumerate(sizes)]
    return Scheduler(units, chunk_bytes=CHUNK, item_bytes=2, tied=False)


SCHEDULER = scheduler_of(SIZES)


@pytest.mark.parametrize("slots", [8, 9, 30, 100, 250, 500, 1000, 1500, 1740, 1800])
def test_lookahead_meets_its_bound_and_never_loses_to_lru(slots):
    found, lru = (steady_traffic(SCHEDULER, SHAPE, slots=slots, policy=policy) for policy in ("lookahead", "lru"))
    activations = (LAYERS - 1) * ceil_div(sum(SHAPE), CHUNK)
    left = (slots - prefetch_depth(slots) - smallest_cache_slots(DEFAULT_PLANES, CHUNK) - activations) * CHUNK
    assert found.disk_bytes <= min(30 * sum(SIZES) - 2 * left, lru.disk_bytes)


@pytest.mark.parametrize("policy", ["lookahead", "lru"])
def test_slots_to_hold_is_enough_and_tight(policy):
    slots = slots_to_hold(SCHEDULER.step(SHAPE, update=True))
    assert steady_traffic(SCHEDULER, SHAPE, slots=slots + prefetch_depth(slots), policy=policy).disk_bytes == 0
    assert steady_traffic(SCHEDULER, SHAPE, slots=slots - 1, policy=policy).disk_bytes > 0


@pytest.mark.parametrize("policy", ["lookahead", "lru"])
def test_a_sample_of_a_deep_step_gives_the_traffic_of_the_whole(policy):
    deep = scheduler_of([SIZES[0], *[SIZES[1]] * 40, SIZES[-1]])
    sample, enough = Sample(deep, SHAPE, most=2000), slots_to_hold(deep.step(SHAPE, update=True)) + 32
    assert sum(len(operation.accesses) for operation in sample.operations) == pytest.approx(2000, rel=0.03)
    uncached = steady_traffic(deep, SHAPE, slots=8, policy=policy).disk_bytes
    for slots in (8, 2000, 6000):
        whole = steady_traffic(deep, SHAPE, slots=slots, policy=policy).disk_bytes
        assert sample.traffic(slots, policy).disk_bytes == pytest.approx(whole, abs=0.02 * uncached)
    assert sample.traffic(enough, policy).disk_bytes == 0


DEEP = scheduler_of([SIZES[0], *[SIZES[1] // 4] * 24, SIZES[-1]])
LEAN = replace(DEEP, planes=planes_of(TrainOptions(lean=True)), in_backward=True)
FROZEN = replace(DEEP, units=[DEEP.units[0], *(replace(unit, trained=()) for unit in DEEP.units[1:])])
TOP = replace(DEEP, units=[*(replace(unit, trained=()) for unit in DEEP.units[:20]), *DEEP.units[20:]])


def follow(residency, operations, forecast):
    """Each read, with the number of transfers that were issued and not yet used when it was."""
    residency.plan(course_of(operations, forecast))
    reads, waiting = [], set()
    for count in filter(None, (len(each.accesses) for each in operations)):
        transfers = residency.admit(count)
        used = set(residency.release(count))
        waiting = (waiting | {slot for slot, _, _ in transfers}) - used
        transfers += (later := residency.admit(0))
        waiting |= {slot for slot, _, _ in later}
        reads += [(read.chunk, len(waiting)) for _, _, read in transfers if read]
    return reads


def longest_shallow_run(reads):
    return max(
        (len(list(run)) for deep, run in groupby(reads, lambda read: read[1] > IO_THREADS // 4) if not deep), default=0
    )


def warmed(scheduler, share):
    step = scheduler.step([16 * MIB], update=True)
    residency = Residency(int(share * slots_to_hold(step)), "lookahead")
    for operations in (scheduler.step([16 * MIB], update=False), step, step):
        follow(residency, operations, step)
    return residency, step


@pytest.mark.parametrize("scheduler", [DEEP, LEAN, FROZEN], ids=["default", "lean", "frozen"])
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_lookahead_spreads_its_misses_over_the_layers_and_keeps_the_queue_full(scheduler, share):
    """Lying together, they would leave the disk idle while the other layers compute."""
    residency, step = warmed(scheduler, share)
    reads = follow(residency, step, step)
    by_unit = Counter(chunk.unit for chunk, _ in reads)
    middle = [by_unit[f"unit-{index}"] for index in range(4, 20)]
    fours = [sum(middle[start : start + 4]) for start in range(0, 16, 4)]
    assert min(fours) >= 0.75 * max(fours) > 0
    assert longest_shallow_run(reads) <= 4


@pytest.mark.parametrize("scheduler", [DEEP, LEAN, TOP], ids=["default", "lean", "top"])
def test_the_queue_stays_full_through_many_evaluations_and_the_step_after_them(scheduler):
    residency, step = warmed(scheduler, 0.1 + 0.1 * (scheduler is TOP))
    evaluations = [scheduler.evaluation([16 * MIB], [1], update=not (n or scheduler.in_backward)) for n in range(25)]
    for operations in (step, *evaluations, scheduler.step([16 * MIB], update=False)):
        assert longest_shallow_run(follow(residency, operations, step)) <= 4


def test_a_lean_cache_that_nearly_fits_moves_little_more_than_scales():
    step = LEAN.step(SHAPE, update=True)
    found = steady_traffic(LEAN, SHAPE, slots=int(0.92 * slots_to_hold(step)), policy="lookahead", steps=8)
    assert found.written.total() == found.written[MOMENT_SCALES] > 0


@pytest.mark.parametrize("policy", ["lookahead", "lru"])
def test_nothing_is_written_if_all_that_a_step_changes_fits(policy):
    changed = {each.chunk for each in accesses_of(FROZEN.step(SHAPE, update=True)) if each.mode is not Mode.READ}
    fitting, tight = (steady_traffic(FROZEN, SHAPE, slots=len(changed) + more, policy=policy) for more in (30, -30))
    assert fitting.read.total() > 0 == fitting.written.total() < tight.written.total()
