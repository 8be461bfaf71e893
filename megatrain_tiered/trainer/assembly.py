"""Builds the engine for a store within the memory budgets, or refuses before any work is done."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from megatrain_tiered.cache.arena import Arena
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.cache.residency import prefetch_depth
from megatrain_tiered.cache.simulation import slots_to_hold
from megatrain_tiered.chunks import ITEM_BYTES
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.batches import Grouping
from megatrain_tiered.data.dataset import Dataset, Row
from megatrain_tiered.engine.buffers import Buffers, BufferSizes
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.engine.engine import Engine
from megatrain_tiered.engine.lanes import Lanes
from megatrain_tiered.engine.transfers import Transfers
from megatrain_tiered.errors import BudgetError
from megatrain_tiered.interchange.tensor_files import read_safetensors
from megatrain_tiered.model.loss import RouterLoss
from megatrain_tiered.model.skeleton import DTYPES, build_skeleton
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import UnitPlan, is_tied, plan_units
from megatrain_tiered.planning import hardware
from megatrain_tiered.planning.budget import HostBudget, kept_stages
from megatrain_tiered.planning.footprint import measure_footprint
from megatrain_tiered.quantities import MIB, format_size
from megatrain_tiered.schedule import SMALLEST_CACHE_SLOTS, Scheduler
from megatrain_tiered.store.backends import IO_THREADS
from megatrain_tiered.store.metadata import zarr_metadata
from megatrain_tiered.store.store import CARRIED, MODEL, Store
from megatrain_tiered.store.writer import Writer

logger = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # enough for the matrix kernels to reach their speed
_SLICE_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
# What the process still grows by after it is measured: code paged in, kernels loaded, thread stacks, the heap's slack.
_HEADROOM_BYTES = {"cpu": 96 * MIB, "cuda": 256 * MIB}
_GPU_SHARE, _GPU_WORKSPACE_BYTES = 0.9, 128 * MIB  # the rest goes to the allocator's rounding, and to cuBLAS
_BYTES_PER_CHUNK = 2048  # its checksum, its manifest entry, its places in two schedules and in the timeline
_BYTES_PER_SEQUENCE = 16


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    scheduler: Scheduler
    grouping: Grouping
    device: torch.device
    token_bytes: int  # of one hidden state
    cache_bytes: int
    full_cache_bytes: int  # with which a step would not touch the disk
    host_limit_bytes: int
    pinned: bool
    rounding: dict[str, Any]  # the choices that affect rounding, which a resumed run repeats


def assemble(
    stack: ExitStack,
    writer: Writer,
    config: Any,
    attention: str,
    options: TrainOptions,
    datasets: list[Dataset],
    *,
    earlier: dict[str, Any],
    other_bytes: int,
) -> Assembly:
    """`earlier` is the `rounding` of the run being resumed, and `other_bytes` the memory of our other processes."""
    store, device = writer.store, hardware.choose_device(options.device)
    chunk_bytes, on_gpu = store.layout.chunk_bytes, device.type == "cuda"
    budget = HostBudget(options.host_memory, hardware.usable_host_bytes(), options.cache_size, chunk_bytes)
    gpu_bytes = stack.enter_context(hardware.gpu_limit(device, options.gpu_memory))
    dtype_name = options.compute_dtype or earlier.get("compute_dtype")
    dtype_name = dtype_name or ("bf16" if hardware.has_native_bf16(device) else "fp32")
    dtype = DTYPES[dtype_name]

    staged = _staged_model(store, config, attention, dtype, device)
    plans = plan_units(store.layout, staged, options.freeze, dtype)
    shapes, tied = [plan.shape for plan in plans], is_tied(store.layout, staged)
    scheduler = Scheduler(shapes, chunk_bytes=chunk_bytes, item_bytes=dtype.itemsize, tied=tied)
    length = max(int(dataset.lengths.max()) for dataset in datasets)
    with torch.random.fork_rng([device] if on_gpu else []):
        footprint = measure_footprint(staged, plans, dtype, length)
    slice_tokens = earlier.get("loss_slice_tokens") or max(64, _SLICE_LOGITS[device.type] // footprint.vocabulary)
    if not options.no_save:
        zarr_metadata(store.layout, tuple(ITEM_BYTES))  # a commit needs it and Zarr, so they belong in the runtime

    def needs(grouping: Grouping) -> tuple[BufferSizes, int, int]:
        """The buffers, the bytes on the device in all, and the slots that would hold a whole step."""
        bounds = [grouping.most_tokens(dataset.lengths, options.batch_size) for dataset in datasets]
        micro_tokens, step_tokens = map(max, zip(*bounds, strict=True))
        sizes = BufferSizes.of(scheduler, step_bytes=step_tokens * footprint.hidden_bytes, overlapped=on_gpu)
        working = footprint.working_bytes(
            micro_tokens=micro_tokens, step_tokens=step_tokens, length=length, slice_tokens=slice_tokens
        )
        slots = slots_to_hold(scheduler.step([sizes.hidden_bytes], update=True))
        return sizes, sizes.nbytes + working, slots + max(SMALLEST_CACHE_SLOTS, prefetch_depth(2 * slots))

    def runtime_bytes(slots: int) -> int:
        mapped = min(IO_THREADS, slots) * chunk_bytes if writer.backend.name == "mmap" else 0
        growth = _HEADROOM_BYTES[device.type] + _BYTES_PER_CHUNK * slots + _BYTES_PER_SEQUENCE * len(datasets[0])
        return hardware.resident_bytes() + other_bytes + mapped + growth

    sequences = options.micro_batch_size or earlier.get("micro_batch_size")
    tokens = earlier.get("micro_batch_tokens") or _MICRO_BATCH_TOKENS[device.type]
    gpu_room = _GPU_SHARE * gpu_bytes - _GPU_WORKSPACE_BYTES
    while True:
        grouping = Grouping(sequences, tokens, isolated=options.packing == "isolated")
        sizes, device_bytes, useful_slots = needs(grouping)
        host_room = budget.limit_bytes - runtime_bytes(useful_slots) - budget.least_slots(useful_slots) * chunk_bytes
        if sequences or tokens <= length or device_bytes <= (gpu_room if on_gpu else host_room):
            break
        tokens //= 2
    if on_gpu and sizes.nbytes > gpu_bytes:
        raise BudgetError(
            f"This run needs about {format_size(device_bytes)} on the GPU, but --gpu-memory and the free memory allow "
            f"{format_size(gpu_bytes)}. Raise --gpu-memory, or lower --batch-size or --max-length."
        )
    if kept := kept_stages(gpu_room - device_bytes, sizes.hidden_bytes):
        scheduler = Scheduler(shapes, chunk_bytes=chunk_bytes, item_bytes=dtype.itemsize, tied=tied, kept=kept)
        sizes, device_bytes, useful_slots = needs(grouping)

    def cache_slots() -> int:
        compute_bytes = 0 if on_gpu else device_bytes
        return budget.slots(
            runtime_bytes=runtime_bytes(useful_slots), compute_bytes=compute_bytes, useful_slots=useful_slots
        )

    slots = cache_slots()
    lanes, buffers = Lanes(device), Buffers(sizes, scheduler, plans, device, dtype)
    lanes.synchronize()
    compute = Compute(staged, RouterLoss.of(staged, config), lanes, buffers, plans, slice_tokens=slice_tokens)
    if on_gpu:
        _warm_up(compute, lanes, plans, grouping, datasets[0], options.batch_size)
        slots = cache_slots()

    arena = Arena(slots, chunk_bytes, pin=on_gpu)
    stack.callback(arena.close)
    stack.callback(lanes.synchronize)
    cache = ChunkCache(writer, arena, options.cache_policy)
    stack.callback(cache.close)
    engine = Engine(scheduler, lanes, compute, Transfers(lanes, buffers, plans, chunk_bytes), cache)
    rounding = {
        "compute_dtype": dtype_name,
        "micro_batch_size": sequences,
        "micro_batch_tokens": tokens,
        "loss_slice_tokens": slice_tokens,
        "device": torch.cuda.get_device_name(device) if on_gpu else f"cpu with {torch.get_num_threads()} threads",
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    return Assembly(
        engine=engine,
        scheduler=scheduler,
        grouping=grouping,
        device=device,
        token_bytes=footprint.hidden_bytes,
        cache_bytes=arena.nbytes,
        full_cache_bytes=useful_slots * chunk_bytes,
        host_limit_bytes=budget.limit_bytes,
        pinned=arena.pinned,
        rounding=rounding,
    )


def _staged_model(store: Store, config: Any, attention: str, dtype: torch.dtype, device: torch.device) -> StagedModel:
    model = build_skeleton(config, dtype, attention=attention, trust_remote_code=bool(store.model["remote_code"]))
    carried = read_safetensors(store.path / MODEL / CARRIED) if store.model["buffers"] else {}
    for name, stored_name in store.model["buffers"].items():
        model.get_buffer(name).copy_(carried[stored_name].load())
    for module in model.modules():
        module._buffers |= {name: buffer.to(device) for name, buffer in module.named_buffers(recurse=False)}
    return StagedModel(model, device)


def _warm_up(
    compute: Compute, lanes: Lanes, plans: list[UnitPlan], grouping: Grouping, dataset: Dataset, batch_size: int
) -> None:
    """Run the largest micro-batch through each kind of stage, on weights of zero.

    CUDA's libraries load their kernels on first use, into host memory that the cache must not count on. And a
    micro-batch that is too large for the GPU fails now.
    """
    rows: list[Row] = [dataset[int(index)] for index in np.argsort(dataset.lengths)[-batch_size:]]
    head = len(plans) - 1
    kinds = {tuple(tensor.shape for tensor in plans[stage].unit.tensors): stage for stage in range(1, head)}
    stages = [0, *kinds.values()]
    with torch.random.fork_rng([lanes.device]):
        compute.begin([max(grouping.split(rows), key=lambda batch: batch.input_ids.size)], seed=(0, 0))
        for stage in stages:
            compute.forward(stage, 0)
        compute.head(head, 0)
        for stage in reversed(stages):
            compute.backward(stage, 0)
        compute.end()
    lanes.take_intervals()
