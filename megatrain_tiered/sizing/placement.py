"""Shares out the memory that a step's buffers leave: to the tier, to held layers and to the cache. No result changes.

Under LoRA little is written, so that gets room first, on the GPU and in host memory. Only the base is then evicted, and
a step writes nothing.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from megatrain_tiered.cache.residency import keeps_all_changed
from megatrain_tiered.common.machine import uncollected
from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.operations import accesses_of
from megatrain_tiered.planes import ACTIVATION, SPILLS
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing import choices, passes
from megatrain_tiered.sizing.choices import GPU_WORKSPACE_BYTES, QUEUE_SLOTS, BatchPlan, Resources, slots_for_all
from megatrain_tiered.sizing.speeds import Speeds
from megatrain_tiered.sizing.tier_choice import Filled, Pool
from megatrain_tiered.sizing.tier_sharing import TierSharing
from megatrain_tiered.sizing.workload import Workload


class WarmUpResult(NamedTuple):
    """What a trial of the largest micro-batch has shown. The estimates count where they are higher."""

    compiled: bool
    gpu_bytes: int = 0
    held_bytes_per_token: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Placement:
    scheduler: Scheduler
    slots: int  # of the cache
    useful_slots: int  # with which a step would not touch the disk
    gpu_tier: Filled
    host_tier: Filled  # if the cache is on the GPU, or under LoRA
    tier_room_bytes: int  # the most that the two tiers could have taken
    host_bytes: int  # of this rank
    gpu_bytes: int
    spilling_gain: float | None = None  # how many times as fast this is as passes, which would write nothing
    sparing_rows: int = 0  # in a micro-batch, with which passes would fit although they do not now

    @property
    def advice(self) -> list[str]:
        sparing = f"With --micro-batch-size {self.sparing_rows}, a step could run in passes that write nothing."
        return [sparing] * bool(self.sparing_rows)


@uncollected()
def place(workload: Workload, resources: Resources, plan: BatchPlan, tried: WarmUpResult | None = None) -> Placement:
    """Place a run's chunks. Raises BudgetError if no cache fits."""
    placed = partial(_placed, workload, resources, plan, tried or WarmUpResult(bool(workload.options.torch_compile)))
    whole = placed(plan.scheduler)
    if not plan.scheduler.adapters or workload.router_loss or _writes_nothing(whole, plan):
        return whole
    options: list[Placement] = []
    for largest in passes.pass_sizes(workload, plan, whole.tier_room_bytes):
        tries = (placed(passes.in_passes(plan, size)) for size in passes.shrinking(largest, workload, plan))
        options += filter(None, [next((each for each in tries if _writes_nothing(each, plan)), None)])
    if not options:  # a smaller micro-batch rounds differently, so memory for the cache must not choose it
        return replace(whole, sparing_rows=passes.fitting_rows(workload, plan, whole.tier_room_bytes))
    seconds = partial(rough_seconds, workload, own_speeds(resources), plan)
    gain = seconds(best := min(options, key=seconds)) / seconds(whole)
    return replace(whole, spilling_gain=gain) if gain > passes.SPILLING_GAIN else best


def own_speeds(resources: Resources) -> Speeds:
    """Return the machine's speeds, with this rank's share of the disk."""
    speeds = resources.speeds()
    return replace(speeds, disk_bytes_per_second=speeds.disk_bytes_per_second / resources.host.sharers)


def rough_seconds(workload: Workload, speeds: Speeds, plan: BatchPlan, placed: Placement) -> float:
    return passes.step_seconds(workload, plan, placed.scheduler, placed.slots, placed.host_tier.nbytes, speeds)


def _shape(scheduler: Scheduler, plan: BatchPlan) -> list[int]:
    """Return the hidden states of a step that touches all chunks. Two passes touch as many as any number."""
    return [2 * scheduler.pass_bytes or plan.sizes.step_bytes]


def _writes_nothing(placement: Placement, plan: BatchPlan) -> bool:
    step = placement.scheduler.step(_shape(placement.scheduler, plan), update=True)
    return placement.slots >= placement.useful_slots or keeps_all_changed(accesses_of(step), placement.slots)


def _placed(
    workload: Workload, resources: Resources, plan: BatchPlan, tried: WarmUpResult, scheduler: Scheduler
) -> Placement:
    chunk_bytes, shape, everything = scheduler.chunk_bytes, _shape(scheduler, plan), (*scheduler.planes, *SPILLS)
    planes = {"all": everything, "activations": (ACTIVATION,), "off": ()}[workload.options.gpu_tier]
    compiled, tried_bytes, token_bytes = tried
    needs = plan.needs[compiled := compiled and resources.on_gpu]
    device_bytes, beside_bytes = needs.plus(max(0, tried_bytes - needs.recomputing))

    # The GPU: first the tier, then held layers in what is left.
    spare = choices.spare_gpu_bytes(resources, device_bytes) if planes else 0
    on_gpu = Pool(spare and spare + choices.further_tier_bytes(resources, device_bytes), planes)
    placed, gpu_tier, host_tier = (sharing := TierSharing(scheduler, shape, on_gpu)).filled()
    # A byte in the tier saves more time than one that spares a recompute, so that comes second.
    shape_of_rows = plan.step_tokens, workload.filled_rows, workload.longest
    layer_bytes = workload.footprint.held_bytes(compiled, *shape_of_rows, token_bytes)
    held = (spare - gpu_tier.nbytes + device_bytes - beside_bytes) // layer_bytes
    if spare and held > 0 and not (plan.layer_slice_tokens or scheduler.pane_bytes):
        scheduler = replace(scheduler, held_layers=min(held, len(scheduler.backward_layers)))
        placed, gpu_tier, _ = (sharing := replace(sharing, scheduler=scheduler)).filled()

    # The host: the cache gets the rest. With gds it is a second tier, and the cache lies on the GPU.
    useful_slots = slots_for_all(placed, shape)
    chunks = useful_slots + gpu_tier.nbytes // chunk_bytes + passes.repeated_chunks(scheduler, plan)
    runtime_bytes = choices.runtime_bytes_of(workload, resources, chunks)
    compute_bytes = 0 if resources.on_gpu else device_bytes
    slots_for = partial(resources.host.slots, runtime_bytes=runtime_bytes, compute_bytes=compute_bytes)
    slots = slots_for(useful_slots=useful_slots)
    # A cache that evicts needs its slots for the disk's queue, and there the disk sets the pace.
    if slots == useful_slots and (most := choices.most_joined(placed, resources)) > 1:
        joined = replace(placed, joined=most)
        if (needed := slots_for_all(joined, shape)) <= slots_for(useful_slots=needed):
            placed, slots, useful_slots = joined, needed, needed
    host_bytes, room_bytes = runtime_bytes + compute_bytes + slots * chunk_bytes, 0
    if resources.io == "gds":
        tiered = sharing.filled(Pool(room_bytes := slots * chunk_bytes, everything))
        placed, gpu_tier, host_tier = sharing.with_lodgers(tiered)
        useful_slots = slots_for_all(placed, shape)
        slots = min(max(QUEUE_SLOTS, scheduler.smallest_cache_slots), useful_slots)
    elif slots < useful_slots and (scheduler.adapters or scheduler.in_backward):
        room_bytes = sharing.host_room_bytes(slots) if scheduler.adapters else 0
        share = sharing.under_lora if scheduler.adapters else sharing.updating_in_backward
        placed, gpu_tier, host_tier = sharing.with_lodgers(share(slots))
        useful_slots = slots_for_all(placed, shape)
        slots = min(slots - ceil_div(host_tier.nbytes, chunk_bytes), useful_slots)
        host_bytes = runtime_bytes + compute_bytes + slots * chunk_bytes + host_tier.nbytes
    gpu_bytes = max(device_bytes, beside_bytes + scheduler.held_layers * layer_bytes) + gpu_tier.nbytes
    return Placement(
        scheduler=placed,
        slots=slots,
        useful_slots=useful_slots,
        gpu_tier=gpu_tier,
        host_tier=host_tier,
        tier_room_bytes=on_gpu.nbytes + room_bytes,
        host_bytes=host_bytes,
        gpu_bytes=gpu_bytes + GPU_WORKSPACE_BYTES if resources.on_gpu else 0,
    )
