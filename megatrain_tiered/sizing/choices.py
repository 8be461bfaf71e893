"""Cuts a step into micro-batches and slices, from sizes alone. `train` and `plan` both take their choice from here.

It affects rounding, unlike the sharing out of the memory that is left, which placement.py does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from megatrain_tiered.cache.residency import prefetch_depth
from megatrain_tiered.cache.simulation import slots_to_hold
from megatrain_tiered.cache.write_ahead import WRITE_AHEAD_THREADS
from megatrain_tiered.common.quantities import GIB, MIB, ceil_div, format_size, round_up
from megatrain_tiered.data.batches import Grouping
from megatrain_tiered.engine.buffers import BufferSizes
from megatrain_tiered.errors import BudgetError
from megatrain_tiered.model.layer_shapes import bytes_of
from megatrain_tiered.model.slices import attention_bytes, workspace_bytes
from megatrain_tiered.planes import GRADIENT, parameter_bytes
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing.budget import HostBudget
from megatrain_tiered.sizing.footprint import Needs
from megatrain_tiered.sizing.speeds import Speeds
from megatrain_tiered.sizing.workload import Workload
from megatrain_tiered.store.threads import IO_THREADS

MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # enough for the matrix kernels to reach their speed
_EXPERT_TOKENS = 2048  # of a micro-batch, for each expert on a GPU. With fewer, its products wait for its weights
_NARROW_WORK = 1 << 40  # a layer's parameters times its tokens. Below it, a GPU runs the layer faster than it is issued
_FACTORS = (4, 2)  # by which a micro-batch may grow for either
_SMALL_STEP_TOKENS = 65536  # such a step waits for its transfers, so memory does more in the tier than in a micro-batch
_WIDE_WORK = 3 << 40  # which then shrinks by those factors, while a dense layer has this much work on it
_SMALLEST_SLICE_TOKENS = 1024
_LOGITS_PER_TOKEN = {"cpu": 1 << 13, "cuda": 1 << 14}  # of a micro-batch, so the head needs about what a layer does
_FEWEST_LOGITS = 1 << 24
# What the process still grows by after it is measured: code paged in, kernels loaded, thread stacks, the heap's slack.
_HEADROOM_BYTES = {"cpu": 96 * MIB, "cuda": 256 * MIB}
_VARIANT_BYTES = 256 * MIB  # to compile one that is first needed once the cache is full
_GPU_SHARE, GPU_WORKSPACE_BYTES = 0.95, 160 * MIB  # the rest goes to cuBLAS, and to the allocator's pages of 20 MiB
_LEAST_MARGIN_BYTES = 2 * GIB  # that a large GPU keeps free beside its tier, for the libraries that CUDA loads late
_BYTES_PER_CHUNK = 2048  # its checksum, its manifest entry, its places in two schedules and in the timeline
_BYTES_PER_SEQUENCE = 16
QUEUE_SLOTS = 40  # enough to keep every disk thread busy. A cache that lies on the GPU has so many
JOINED_BYTES = {"cpu": MIB // 4, "cuda": 8 * MIB}  # of a copy. A smaller one takes less time than the host's call
_GPU_BYTES_PER_JOINED = 512  # staging takes 32 times a copy, and so at most a sixteenth of a small GPU budget


@dataclass(frozen=True, kw_only=True)
class Resources:
    device: str  # cpu or cuda
    gpu_bytes: int
    host: HostBudget
    resident_bytes: int  # of host memory, by this rank before it has buffers or a cache
    io: str
    speeds: Callable[[], Speeds]  # a trial, so called only for a choice that rests on it

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    grouping: Grouping
    loss_slice_tokens: int
    layer_slice_tokens: int | None  # a longer micro-batch runs in slices
    swap_from: int | None  # the token from which such slices keep their attention's output
    in_pieces: bool  # whether quantised experts are widened a few at a time for each product, and not once a layer
    step_tokens: int  # the most, padding included
    scheduler: Scheduler
    sizes: BufferSizes
    needs: dict[bool, Needs]  # the buffers, the largest operation and a cache that lies there, eager and compiled

    @property
    def device_bytes(self) -> int:
        """The memory that must fit on the device. It is that of an eager run, since compiling may fail."""
        return self.needs[False].recomputing

    @property
    def notices(self) -> list[str]:
        pieces = "Each micro-batch widens the experts anew, a few at a time. That costs compute, but saves memory."
        return [pieces] * self.in_pieces

    @property
    def rounding(self) -> dict[str, Any]:
        """What `plan_batches` needs to cut the work in the same way again."""
        return {
            "micro_batch_size": self.grouping.sequences,
            "micro_batch_tokens": self.grouping.tokens,
            "joined_rows": self.grouping.joined,
            "loss_slice_tokens": self.loss_slice_tokens,
            "layer_slice_tokens": self.layer_slice_tokens,
        }


def plan_batches(
    workload: Workload, resources: Resources, earlier: Mapping[str, Any], *, in_pieces: bool = False
) -> BatchPlan:
    """Cut a step into micro-batches and slices, as in `earlier`, the `rounding` of a resumed run.

    May raise BudgetError.
    """
    batch_plan = cut_step(workload, resources, earlier, in_pieces=in_pieces)
    saves = batch_plan.layer_slice_tokens and workload.scheduler.trains
    return _with_saved_attention(workload, resources, batch_plan) if saves else batch_plan


def cut_step(
    workload: Workload, resources: Resources, earlier: Mapping[str, Any], *, in_pieces: bool = False
) -> BatchPlan:
    """Do all of `plan_batches` that decides whether a step fits. Saved attention takes only what is then left."""
    batch_plan = _cut(workload, resources, earlier, in_pieces)
    if workload.has_pieces and not in_pieces:
        pieced = _cut(workload, resources, earlier, True)
        batch_plan = pieced if _needs_pieces(workload, resources, earlier, batch_plan, pieced) else batch_plan
    if resources.on_gpu and batch_plan.sizes.nbytes > resources.gpu_bytes:
        allowed = format_size(resources.gpu_bytes)
        raise BudgetError(
            f"This run needs about {format_size(batch_plan.device_bytes)} on the GPU, but --gpu-memory and the free "
            f"memory allow {allowed}. Raise --gpu-memory, or lower --batch-size or --max-length."
        )
    return batch_plan


def _needs_pieces(
    workload: Workload, resources: Resources, earlier: Mapping[str, Any], whole: BatchPlan, pieced: BatchPlan
) -> bool:
    """Whether a widened layer leaves no room for a step, for an earlier rounding, or for half a usual micro-batch."""

    def repeats(batch_plan: BatchPlan) -> bool:
        return bool(earlier) and all(earlier.get(key, value) == value for key, value in batch_plan.rounding.items())

    if not _fits(workload, resources, whole):
        return _fits(workload, resources, pieced) or pieced.device_bytes < whole.device_bytes
    tokens = min(pieced.grouping.tokens, MICRO_BATCH_TOKENS[resources.device])
    return not repeats(whole) and (repeats(pieced) or tokens > 2 * whole.grouping.tokens)


def _cut(workload: Workload, resources: Resources, earlier: Mapping[str, Any], in_pieces: bool) -> BatchPlan:
    options, longest, most = workload.options, workload.longest, MICRO_BATCH_TOKENS[resources.device]
    sequences = options.micro_batch_size or earlier.get("micro_batch_size")
    tokens = earlier.get("micro_batch_tokens") or (
        min(most, sequences * longest) if sequences else _usual_tokens(workload, resources)
    )
    isolated = options.packing == "isolated" or (workload.paired and workload.joinable)
    joins = workload.joinable and sequences != 1 and (earlier.get("joined_rows", False) if earlier else workload.uneven)

    def cut(tokens: int, sliced: bool, window: bool) -> BatchPlan:
        logits = max(_FEWEST_LOGITS, min(tokens, most) * _LOGITS_PER_TOKEN[resources.device])
        same = tokens == earlier.get("micro_batch_tokens")
        loss_tokens = earlier["loss_slice_tokens"] if same else max(64, logits // workload.footprint.vocabulary)
        # Several long rows would lose the fused kernels in slices, if they were joined.
        grouping = Grouping(sequences, tokens, joined=isolated or (joins and not (sequences and sliced)))
        slice_tokens = tokens if sliced else None
        return _sized(
            workload, resources, grouping, loss_tokens, slice_tokens, None, window=window, in_pieces=in_pieces
        )

    def best(tokens: int, window: bool) -> BatchPlan:
        whole = cut(tokens, False, window)
        if tokens >= longest or not workload.attention:
            return whole
        if tokens == earlier.get("micro_batch_tokens"):
            sliced = earlier.get("layer_slice_tokens") is not None
        else:  # only plain attention is as fast in slices
            sliced = all(each.fused(on_gpu=resources.on_gpu) for each in workload.attention) and not isolated
        return cut(tokens, True, window) if sliced or not _fits(workload, resources, whole) else whole

    def halved_to_fit(tokens: int, window: bool) -> BatchPlan:
        batch_plan = best(tokens, window)
        while not (sequences or _fits(workload, resources, batch_plan)):
            if tokens <= longest and not (tokens >= 2 * _SMALLEST_SLICE_TOKENS and workload.attention):
                break
            batch_plan = best(tokens := max(tokens // 2, longest if tokens > longest else 0), window)
        return batch_plan

    # A window of hidden states changes no result, but costs copies. So it is taken only where the step would not fit
    # without, or only in micro-batches of under half the size.
    batch_plan = halved_to_fit(tokens, window=False)
    fits = _fits(workload, resources, batch_plan)
    if not fits or batch_plan.grouping.tokens < tokens:
        paged = halved_to_fit(tokens, window=True)
        if not fits:
            batch_plan = (
                paged
                if _fits(workload, resources, paged) or paged.device_bytes < batch_plan.device_bytes
                else batch_plan
            )
        elif paged.grouping.tokens > batch_plan.grouping.tokens * (1 if earlier else 2):
            batch_plan = paged
    return batch_plan


def spare_gpu_bytes(resources: Resources, device_bytes: int) -> int:
    return max(0, int(_GPU_SHARE * resources.gpu_bytes) - GPU_WORKSPACE_BYTES - device_bytes)


def further_tier_bytes(resources: Resources, device_bytes: int) -> int:
    """Return how much of a large GPU's margin the tier may take too. Its size is exact, unlike that of the rest."""
    return max(0, int((1 - _GPU_SHARE) * (resources.gpu_bytes - device_bytes)) - _LEAST_MARGIN_BYTES)


def host_bytes_to_spare(workload: Workload, resources: Resources) -> int:
    """Return what is left of this rank's share beside the runtime, and a cache that can keep the disk busy."""
    scheduler = workload.scheduler
    trained_bytes = parameter_bytes((*scheduler.planes, GRADIENT))
    state_bytes = sum(
        unit.elements * (trained_bytes if unit.trained else scheduler.item_bytes) for unit in scheduler.units
    )
    saved_bytes = len(scheduler.backward_layers) * workload.fullest[0].tokens * workload.footprint.hidden_bytes
    chunks, host = int(state_bytes + saved_bytes) // scheduler.chunk_bytes // scheduler.ranks, resources.host
    slots = max(host.least_slots(chunks), min(chunks, QUEUE_SLOTS) if host.cache_bytes is None else 0)
    return host.share_bytes - runtime_bytes_of(workload, resources, chunks) - slots * scheduler.chunk_bytes


def most_joined(scheduler: Scheduler, resources: Resources) -> int:
    """Return how many chunks may travel together. Ranks own no two tiles in a row, and gds has too few slots."""
    joins, nbytes = scheduler.ranks == 1 and resources.io != "gds", JOINED_BYTES[resources.device]
    nbytes = min(nbytes, resources.gpu_bytes // _GPU_BYTES_PER_JOINED) if resources.on_gpu else nbytes
    return max(1, joins * nbytes // (2 * scheduler.tile_elements))


def _usual_tokens(workload: Workload, resources: Resources) -> int:
    tokens = MICRO_BATCH_TOKENS[resources.device]
    larger = [factor * tokens for factor in _FACTORS if resources.on_gpu and workload.longest <= tokens]
    widest = max(plan.computed_elements for plan in workload.plans[1:-1])
    wanted = max(_EXPERT_TOKENS / workload.footprint.expert_share, _NARROW_WORK / widest)
    shrinks = workload.footprint.expert_share == 1 and workload.rows * workload.lengths[0].mean() <= _SMALL_STEP_TOKENS
    least = max(workload.longest, _WIDE_WORK / widest) if resources.on_gpu and shrinks else tokens
    smaller = (tokens // factor for factor in _FACTORS if tokens // factor >= least)
    return next((each for each in larger if each <= wanted), next(smaller, tokens))


def _sized(
    workload: Workload,
    resources: Resources,
    grouping: Grouping,
    loss_tokens: int,
    slice_tokens: int | None,
    swap_from: int | None,
    *,
    window: bool,
    in_pieces: bool,
) -> BatchPlan:
    bounds = [grouping.most_tokens(each, workload.rows) for each in workload.fullest]
    micro_tokens, step_tokens = map(max, zip(*bounds, strict=True))
    scheduler, length, layer_tokens = workload.scheduler, workload.longest, micro_tokens
    step_bytes, chunk_bytes = step_tokens * workload.footprint.hidden_bytes, scheduler.chunk_bytes
    if window:  # each micro-batch may leave its last chunk nearly empty, and two neighbours overfill one pane
        scheduler = replace(scheduler, pane_bytes=round_up(micro_tokens * workload.footprint.hidden_bytes, chunk_bytes))
        count = (
            ceil_div(workload.rows, grouping.sequences) if grouping.sequences else 2 * step_tokens // micro_tokens + 1
        )
        step_bytes = round_up(step_bytes, chunk_bytes) + min(count, workload.rows) * chunk_bytes
    keys_bytes, block_bytes, side_by_side = 0, 0, 2 if workload.paired and not grouping.joined else 1
    if slice_tokens:
        shapes, batch = workload.attention, ceil_div(micro_tokens, length)
        layer_tokens = slice_tokens * (grouping.sequences or 1) * side_by_side
        keys_bytes = workspace_bytes(shapes, batch, length)
        block_bytes = workload.footprint.block_bytes(shapes, layer_tokens, on_gpu=resources.on_gpu)
        # Joined rows are one sequence, all of whose later tokens save their attention.
        rows = workload.filled_rows
        rows, reach = (ceil_div(rows, batch), batch * length) if grouping.joined else (rows, length)
        saved_bytes = rows * attention_bytes(shapes, 1, reach, slice_tokens, swap_from)
        scheduler = replace(scheduler, attention_bytes=saved_bytes)
    sizes = BufferSizes.of(
        scheduler,
        step_bytes=step_bytes,
        workspace_bytes=keys_bytes,
        overlapped=resources.on_gpu,
        optimizer_bytes=workload.optimizer_bytes,
        joined=most_joined(scheduler, resources),
    )
    if in_pieces:
        sizes = replace(sizes, widened=max(plan.pieced_elements for plan in workload.plans))
    working = partial(
        workload.footprint.working,
        micro_tokens=micro_tokens,
        micro_rows=side_by_side * max(grouping.most_rows(lengths, workload.rows) for lengths in workload.lengths),
        layer_tokens=layer_tokens,
        step_tokens=step_tokens,
        length=length,
        loss_tokens=loss_tokens,
        window=window,
        in_pieces=in_pieces,
    )
    cache_bytes = max(QUEUE_SLOTS, scheduler.smallest_cache_slots) * chunk_bytes if resources.io == "gds" else 0
    return BatchPlan(
        grouping=grouping,
        loss_slice_tokens=loss_tokens,
        layer_slice_tokens=slice_tokens,
        swap_from=swap_from,
        in_pieces=in_pieces,
        step_tokens=step_tokens,
        scheduler=scheduler,
        sizes=sizes,
        needs={each: working(each).plus(sizes.nbytes + block_bytes + cache_bytes) for each in (False, True)},
    )


def _with_saved_attention(workload: Workload, resources: Resources, plain: BatchPlan) -> BatchPlan:
    """Keep a token's attention output where moving it out and back takes less time than recomputing it."""
    size = plain.layer_slice_tokens
    assert size

    def swapping(first: int) -> BatchPlan:
        alike = {"window": bool(plain.scheduler.pane_bytes), "in_pieces": plain.in_pieces}
        return _sized(workload, resources, plain.grouping, plain.loss_slice_tokens, size, first, **alike)

    first = 0
    if len(workload.scheduler.backward_layers) > 2:  # what the last two save never moves
        speeds, everything = resources.speeds(), swapping(0)
        slots = slots_for_all(everything.scheduler, [everything.sizes.step_bytes])
        in_memory = slots <= _fitting_slots(workload, resources, everything, slots)
        in_memory &= resources.host.cache_bytes is None or resources.host.least_slots(slots) == slots
        rate = speeds.copy_bytes_per_second if in_memory else speeds.disk_bytes_per_second / resources.host.sharers
        shape = max(workload.attention, key=lambda each: each.window or workload.longest)
        keys = 2 * bytes_of(shape.saved_attention(1, size)) / size / rate * speeds.attention_flops / shape.pair_flops
        if keys >= (shape.window or workload.longest):
            return plain
        first = round_up(max(0, int(keys) - size // 2), size)
    candidates = map(swapping, range(first, workload.longest, size))
    return next((each for each in candidates if _fits(workload, resources, each)), plain)


def _fits(workload: Workload, resources: Resources, batch_plan: BatchPlan) -> bool:
    if resources.on_gpu:
        return spare_gpu_bytes(resources, batch_plan.device_bytes) > 0
    slots = slots_for_all(batch_plan.scheduler, [batch_plan.sizes.step_bytes])
    return resources.host.least_slots(slots) <= _fitting_slots(workload, resources, batch_plan, slots)


def _fitting_slots(workload: Workload, resources: Resources, batch_plan: BatchPlan, slots: int) -> int:
    """Return how many slots the host has room for, beside the runtime of a step that uses `slots`."""
    other_bytes = runtime_bytes_of(workload, resources, slots) + (0 if resources.on_gpu else batch_plan.device_bytes)
    return (resources.host.share_bytes - other_bytes) // workload.scheduler.chunk_bytes


def slots_for_all(scheduler: Scheduler, activation_bytes: Sequence[int]) -> int:
    slots = slots_to_hold(scheduler.step(activation_bytes, update=True))
    passing = 2 * IO_THREADS if scheduler.tier_chunks else 0  # the tier's chunks, at the start and at a commit
    return slots + max(scheduler.smallest_cache_slots, prefetch_depth(2 * slots), passing)


def runtime_bytes_of(workload: Workload, resources: Resources, chunks: int) -> int:
    """Estimate the host memory beside the cache and the compute, for a step that touches so many chunks."""
    mapped = min(IO_THREADS + WRITE_AHEAD_THREADS, chunks) * workload.scheduler.chunk_bytes * (resources.io == "mmap")
    growth = _HEADROOM_BYTES[resources.device] + _VARIANT_BYTES * bool(workload.options.torch_compile)
    bookkeeping = _BYTES_PER_CHUNK * chunks + _BYTES_PER_SEQUENCE * len(workload.lengths[0])
    return resources.resident_bytes + mapped + growth + bookkeeping
