"""Whether quantised experts are widened in pieces although a whole layer fits.

Pieces are widened for every micro-batch. But the memory that they free keeps more of a step off the disk.
"""

from dataclasses import replace
from functools import cache

from megatrain_tiered.errors import BudgetError
from megatrain_tiered.sizing.choices import BatchPlan, Resources, plan_batches
from megatrain_tiered.sizing.placement import own_speeds, place, rough_seconds
from megatrain_tiered.sizing.workload import Workload


def with_quicker_widening(workload: Workload, resources: Resources, whole: BatchPlan) -> BatchPlan:
    """Return the plan, or one in pieces that rounds alike, since the choice rests on a timing."""
    if whole.in_pieces or not (workload.has_pieces and workload.scheduler.trains):
        return whole
    resources = replace(resources, speeds=cache(resources.speeds))  # one trial for both
    pieced = plan_batches(workload, resources, whole.rounding, in_pieces=True)
    if pieced.rounding != whole.rounding:
        return whole
    try:
        placed = place(workload, resources, whole)
        if placed.slots >= placed.useful_slots:
            return whole
        options = (whole, placed), (pieced, place(workload, resources, pieced))
    except BudgetError:  # the caller says so, if it is still true of the memory that it has
        return whole
    return min(options, key=lambda each: rough_seconds(workload, own_speeds(resources), *each))[0]
