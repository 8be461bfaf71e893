"""The size of a LoRA step's passes, and a rough time by which to weigh them against spilling.

A pass reads the base twice, and its saved inputs stay in memory. One pass over the whole step reads the base least, but
writes the saved inputs that do not fit, and reads them back.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from megatrain_tiered.chunks import Mode
from megatrain_tiered.common.quantities import ceil_div, round_up
from megatrain_tiered.operations import accesses_of
from megatrain_tiered.planes import ACTIVATION
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing.arithmetic import products_of, widening_traffic
from megatrain_tiered.sizing.choices import BatchPlan
from megatrain_tiered.sizing.speeds import Speeds
from megatrain_tiered.sizing.workload import Workload

SPILLING_GAIN = 1.2
"""A step spills only if that is more than so many times as fast, since it wears the drive."""

_EFFICIENCY = 0.7  # of a step's compute, against its matrix products alone
_SHRINKING = 0.85
_ACCESSES_PER_CHUNK = 8  # a further pass's bookkeeping for so many chunks takes as much memory as a chunk's own


def in_passes(plan: BatchPlan, pass_bytes: int) -> Scheduler:
    """Return the plan's scheduler with passes. All their chunks are whole, so any pass fits their places in a tier."""
    scheduler = plan.scheduler
    attention_bytes = round_up(scheduler.attention_bytes * pass_bytes // plan.sizes.step_bytes, scheduler.chunk_bytes)
    return replace(scheduler, pass_bytes=pass_bytes, attention_bytes=attention_bytes)


def pass_sizes(workload: Workload, plan: BatchPlan, room_bytes: int) -> list[int]:
    """Estimate the hidden states of the largest pass that fits, and of the largest that fits beside the whole base."""
    smallest, count = _smallest(workload, plan), ceil_div(plan.sizes.step_bytes, _smallest(workload, plan))
    # Passes are of like sizes, so room beyond what the largest step's would take is left to the base.
    fewest = (ceil_div(count, most // smallest) for most in _largest(workload, plan, room_bytes) if most >= smallest)
    return list(dict.fromkeys(ceil_div(count, each) * smallest for each in fewest))


def fitting_rows(workload: Workload, plan: BatchPlan, room_bytes: int) -> int:
    """Estimate how many of the longest rows a pass has room for, whatever the size of a micro-batch."""
    row_bytes = round_up(int(workload.lengths[0].max()) * workload.footprint.hidden_bytes, plan.scheduler.chunk_bytes)
    return max(0, _largest(workload, plan, room_bytes)[0] // row_bytes)


def _largest(workload: Workload, plan: BatchPlan, room_bytes: int) -> list[int]:
    scheduler, smallest = plan.scheduler, _smallest(workload, plan)
    step = in_passes(plan, smallest).step([2 * smallest], update=True)
    written = {chunk: nbytes for chunk, mode, nbytes in accesses_of(step) if mode is not Mode.READ}
    base_bytes = sum({chunk: nbytes for chunk, _, nbytes in accesses_of(step) if chunk not in written}.values())
    saved = (len(scheduler.backward_layers) + 1) * (1 + scheduler.attention_bytes / plan.sizes.step_bytes)
    return [smallest + math.floor((room_bytes - sum(written.values()) - taken) / saved) for taken in (0, base_bytes)]


def shrinking(largest: int, workload: Workload, plan: BatchPlan) -> Iterator[int]:
    """Yield sizes of a pass to try, down to that of one micro-batch."""
    size, smallest = largest, _smallest(workload, plan)
    while (size := size // smallest * smallest) > smallest:
        yield size
        size = int(size * _SHRINKING)
    yield smallest


def _smallest(workload: Workload, plan: BatchPlan) -> int:
    tokens = plan.grouping.most_tokens(workload.fullest[0], workload.rows)[0]
    return plan.scheduler.pane_bytes or round_up(tokens * workload.footprint.hidden_bytes, plan.scheduler.chunk_bytes)


def repeated_chunks(scheduler: Scheduler, plan: BatchPlan) -> int:
    """Count the memory that a schedule's further passes take, in chunks' worth of bookkeeping."""
    if not scheduler.pass_bytes:
        return 0
    chunks = sum(ceil_div(unit.elements * scheduler.item_bytes, scheduler.chunk_bytes) for unit in scheduler.units)
    return chunks * (plan.sizes.step_bytes // scheduler.pass_bytes) // _ACCESSES_PER_CHUNK


def step_seconds(
    workload: Workload, plan: BatchPlan, scheduler: Scheduler, slots: int, host_tier_bytes: int, speeds: Speeds
) -> float:
    """Estimate an average step. In forward and in backward, the slowest of compute, disk and copies sets the pace."""
    footprint, lengths = workload.footprint, workload.lengths[0]
    tokens = int(min(workload.rows, len(lengths)) * lengths.mean())
    used = sum(products_of(plan, footprint.needless, footprint.expert_share).used for plan in workload.plans[1:])
    count = ceil_div(step_bytes := tokens * footprint.hidden_bytes, scheduler.pass_bytes or step_bytes)
    forward = 2 * tokens / count * used / (_EFFICIENCY * speeds.matrix_flops)
    if plan.in_pieces:
        sliced = (plan.layer_slice_tokens or 0) * (plan.grouping.sequences or 1)
        at_once = sliced or plan.grouping.most_tokens(workload.fullest[0], workload.rows)[0]
        elements = sum(tensor.elements for unit in workload.plans for tensor in unit.experts)
        moved_bytes = elements * widening_traffic(workload, bool(workload.options.torch_compile))
        forward += ceil_div(tokens // count, at_once) * moved_bytes / speeds.memory_bytes_per_second
    step = scheduler.step([step_bytes // count], update=True)
    sizes, room_bytes = {chunk: size for chunk, _, size in accesses_of(step)}, slots * scheduler.chunk_bytes
    nbytes, saved_bytes = sum(sizes.values()), sum(size for chunk, size in sizes.items() if chunk.plane == ACTIVATION)
    # Forward finds the cache full of the base, and backward finds the saved inputs there too.
    lodged_bytes = sum(sizes[chunk] for chunk in scheduler.lodgers)  # which only backward takes from the cache
    in_forward = max(0, nbytes - saved_bytes - lodged_bytes - room_bytes) + max(0, saved_bytes - room_bytes)
    missed = in_forward, max(0, nbytes - room_bytes)
    copies = (nbytes + host_tier_bytes) / speeds.copy_bytes_per_second
    halves = zip((forward, 2 * forward), missed, strict=True)
    return count * sum(max(computing, disk / speeds.disk_bytes_per_second, copies) for computing, disk in halves)
