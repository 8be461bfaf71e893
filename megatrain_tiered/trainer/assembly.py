"""Builds the engine for a store within the memory budgets, or refuses before any work is done."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

from megatrain_tiered.cache.arena import Arena, DeviceArena
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.common import hardware
from megatrain_tiered.common.machine import keep_heap_small
from megatrain_tiered.common.quantities import GIB, MIB, ceil_div, format_size
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.batches import Grouping
from megatrain_tiered.distributed.ranks import ALONE, Ranks
from megatrain_tiered.engine.buffers import Buffers
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.engine.engine import Engine
from megatrain_tiered.engine.exchange import Exchange
from megatrain_tiered.engine.kernels import eager_kernels
from megatrain_tiered.engine.objectives import Objective, objective_of
from megatrain_tiered.engine.streams import Streams
from megatrain_tiered.engine.tier import Tier, TierPool, split_pool
from megatrain_tiered.engine.transfers import Transfers
from megatrain_tiered.engine.weights import StageWeights
from megatrain_tiered.errors import BudgetError
from megatrain_tiered.interchange.tensor_files import read_safetensors
from megatrain_tiered.model.experts import warn_if_looped
from megatrain_tiered.model.kernel_choice import cudnn_only_at
from megatrain_tiered.model.loss import RouterLoss, has_router_loss
from megatrain_tiered.model.probe import can_slice
from megatrain_tiered.model.skeleton import DTYPES, build_skeleton
from megatrain_tiered.model.slices import SlicedLayers
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import UnitPlan, all_units
from megatrain_tiered.optim.optimizer import optimizer_class
from megatrain_tiered.planes import master_planes
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing.arithmetic import products_of
from megatrain_tiered.sizing.budget import HostBudget
from megatrain_tiered.sizing.choices import BatchPlan, Resources, plan_batches
from megatrain_tiered.sizing.compile_choice import decided, lack_of_room, once_warmed_up, wants_compiling
from megatrain_tiered.sizing.measure import measure_speeds
from megatrain_tiered.sizing.placement import Placement, place
from megatrain_tiered.sizing.widening_choice import with_quicker_widening
from megatrain_tiered.sizing.workload import Workload, measure_workload, with_options
from megatrain_tiered.store.metadata import zarr_metadata
from megatrain_tiered.store.reader import ChunkReader
from megatrain_tiered.store.store import CARRIED, MODEL, Store
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer.adapting import write_first_values
from megatrain_tiered.trainer.loading import Inputs
from megatrain_tiered.trainer.warm_up import needs_warm_up, warm_up

logger = logging.getLogger(__name__)

_TRIAL_SECONDS = 0.2
_KERNEL_REVISION = 6  # raise it with any change to how a step rounds


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    scheduler: Scheduler
    grouping: Grouping
    batch_size: int  # that of the options, unless a run that may not write has room only for less
    device: torch.device
    trained_parameters: int
    used_parameters: float  # of the layers' matrices, as far as a token uses them
    token_bytes: int  # of one hidden state
    step_bytes: int  # of the hidden states of the largest step
    cache_bytes: int
    full_cache_bytes: int  # with which a step would not touch the disk
    gpu_tier_bytes: int
    host_tier_bytes: int
    spilling_gain: float | None  # over passes, if the step spills although those would fit
    held_layers: int  # that are not recomputed
    host_limit_bytes: int
    pinned: bool
    rounding: dict[str, Any]  # the choices that affect rounding, which a resumed run repeats


def assemble(
    stack: ExitStack,
    chunks: ChunkReader,
    inputs: Inputs,
    options: TrainOptions,
    *,
    earlier: dict[str, Any],
    other_bytes: int,
    ranks: Ranks = ALONE,
    forward_only: Objective | None = None,
) -> Assembly:
    """Build a run's engine.

    `earlier` is the `rounding` of a resumed run, `other_bytes` the memory of our other processes. With
    `forward_only`, nothing trains, and the engine can only evaluate that objective.
    """
    config, attention, datasets = inputs.config, inputs.verdict.attention, inputs.datasets
    store, device = chunks.store, hardware.choose_device(options.device)
    chunk_bytes, on_gpu = store.layout.chunk_bytes, device.type == "cuda"
    usable_bytes = hardware.usable_host_bytes(sharers=ranks.local_size)
    planes = master_planes(chunks.planes) if forward_only else chunks.planes
    budget = HostBudget(options.host_memory, usable_bytes, options.cache_size, chunk_bytes, ranks.local_size, planes)
    gpu_bytes = stack.enter_context(hardware.gpu_limit(device, options.gpu_memory))
    dtype_name = options.compute_dtype or earlier.get("compute_dtype")
    dtype_name = dtype_name or ("bf16" if all(ranks.gather(hardware.has_native_bf16(device))) else "fp32")
    dtype = DTYPES[dtype_name]

    staged = _staged_model(store, config, attention, dtype, device)
    warn_if_looped(config, dtype, device)
    workload = measure_workload(
        *(store.layout, staged, dtype, options, [dataset.lengths for dataset in datasets]),
        sliceable=partial(can_slice, config, attention, bool(store.model["remote_code"])),
        joinable=inputs.verdict.joins,
        adapter=inputs.adapter,
        router_loss=has_router_loss(config),
        longest_answer=max(dataset.longest_answer for dataset in datasets),
        only_reads=planes if forward_only else (),
        rank=ranks.rank,
        ranks=ranks.size,
    )
    if inputs.adapter:
        chunks.adapt(inputs.adapter)
    if not (options.no_save or forward_only):
        zarr_metadata(chunks.layout, chunks.planes)  # a commit needs it and Zarr, so they belong in the runtime

    def resources() -> Resources:
        trial_bytes = min(GIB, gpu_bytes // 4) if on_gpu else 32 * MIB
        return Resources(
            device=device.type,
            gpu_bytes=gpu_bytes - chunks.backend.device_bytes,
            host=budget,
            resident_bytes=hardware.resident_bytes() + other_bytes + chunks.backend.host_bytes,
            io=chunks.backend.name,
            speeds=partial(
                measure_speeds, chunks.work_folders, device, dtype, seconds=_TRIAL_SECONDS, memory_bytes=trial_bytes
            ),
        )

    gpu_name = torch.cuda.get_device_name(device) if on_gpu else None
    compiles = wants_compiling(workload, gpu_name, inputs.total_steps, earlier)
    workload = _agreed_compiling(workload, first_resources := resources(), compiles, ranks)
    batch_plan = _agreed_batch_plan(workload, first_resources, earlier, ranks)
    while batch_plan.scheduler.pane_bytes and not isinstance(chunks, Writer):  # a window would spill
        if workload.filled_rows == 1:
            raise BudgetError(f"A row of {workload.longest:,} tokens does not fit. Allow more memory, or shorter rows.")
        workload = with_options(workload, batch_size=workload.filled_rows // 2)
        batch_plan = plan_batches(workload, first_resources, earlier)
    expected = once_warmed_up(first_resources, compiles=bool(workload.options.torch_compile))
    batch_plan = with_quicker_widening(workload, expected, batch_plan)
    placement = place(workload, first_resources, batch_plan)
    if isinstance(chunks, Writer):
        _prepare_masters(chunks, inputs, workload.scheduler, options.seed)
    hardware.release_cached(device)
    compute = _compute(staged, config, workload, batch_plan, dtype, ranks=ranks)
    compute.objective = forward_only or objective_of(options)
    stack.callback(compute.release)
    stack.enter_context(cudnn_only_at(batch_plan.layer_slice_tokens or int(datasets[0].lengths.max())))  # as warmed up
    if needs_warm_up(device, workload.options):
        with hardware.growing_segments(device):
            compute.kernels, tried = warm_up(compute, workload, batch_plan, datasets[0])
        keep_heap_small()
        # On the CPU the buffers are resident by now, and `place` counts them itself.
        last_resources = replace(
            now := resources(), resident_bytes=now.resident_bytes - (0 if on_gpu else batch_plan.sizes.nbytes)
        )
        placement = place(workload, last_resources, batch_plan, tried)
    for sentence in (*batch_plan.notices, *placement.advice) if ranks.leads else ():
        logger.info("%s", sentence)
    engine, cache_bytes, pinned = _engine(stack, chunks, options, all_units(workload.plans), placement, compute)
    stack.enter_context(hardware.growing_segments(device))
    rounding = {
        "compute_dtype": dtype_name,
        **batch_plan.rounding,
        "kernels": "compiled" if compute.kernels.compiled else "eager",
        "kernel_revision": _KERNEL_REVISION,
        "device": gpu_name or f"cpu with {torch.get_num_threads()} threads",
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    return Assembly(
        engine=engine,
        scheduler=placement.scheduler,
        grouping=batch_plan.grouping,
        batch_size=workload.options.batch_size,
        device=device,
        trained_parameters=sum(plan.trained_parameters for plan in workload.plans),
        used_parameters=sum(
            products_of(plan, frozenset(), workload.footprint.expert_share).used for plan in workload.plans[1:-1]
        ),
        token_bytes=workload.footprint.hidden_bytes,
        step_bytes=batch_plan.sizes.step_bytes,
        cache_bytes=cache_bytes,
        full_cache_bytes=placement.useful_slots * chunk_bytes,
        gpu_tier_bytes=placement.gpu_tier.nbytes,
        host_tier_bytes=placement.host_tier.nbytes,
        spilling_gain=placement.spilling_gain,
        held_layers=placement.scheduler.held_layers,
        host_limit_bytes=budget.limit_bytes,
        pinned=pinned,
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


def _prepare_masters(writer: Writer, inputs: Inputs, scheduler: Scheduler, seed: int) -> None:
    """Write this rank's masters, where the run begins with others than its checkpoint has."""
    if not inputs.adapter:
        writer.narrow_remainders(scheduler.owned_chunks(writer.planes[1]))
    elif not writer.checkpoint.adapter:
        units = scheduler.adapters.values()
        tiles = [(scheduler.units[unit].name, tile) for unit in units for tile in scheduler.owned_tiles(unit)]
        write_first_values(writer, inputs.adapter, inputs.adapter_start, tiles, seed)


def _agreed_compiling(workload: Workload, resources: Resources, wanted: bool, ranks: Ranks) -> Workload:
    """Settle on compiling only if every rank can, since a checkpoint records one way for all."""
    wanted = all(ranks.gather(wanted))
    lack = next(filter(None, ranks.gather(lack_of_room(workload, resources) if wanted else None)), None)
    if lack and ranks.leads:
        logger.warning("%s", lack)
    return decided(workload, compiles=wanted and not lack)


def _agreed_batch_plan(workload: Workload, resources: Resources, earlier: dict[str, Any], ranks: Ranks) -> BatchPlan:
    """Plan the batches as the rank with least memory does, since a checkpoint records one way for all."""
    batch_plan = plan_batches(workload, resources, earlier)
    least = min(
        ranks.gather(batch_plan.rounding), key=lambda each: (each["micro_batch_tokens"], not each["layer_slice_tokens"])
    )
    return batch_plan if least == batch_plan.rounding else plan_batches(workload, resources, least)


def _compute(
    staged: StagedModel, config: Any, workload: Workload, batch_plan: BatchPlan, dtype: torch.dtype, *, ranks: Ranks
) -> Compute:
    plans = all_units(workload.plans)
    buffers, sliced = Buffers(batch_plan.sizes, batch_plan.scheduler, plans, staged.device, dtype), None
    if batch_plan.layer_slice_tokens:
        size, first = batch_plan.layer_slice_tokens, batch_plan.swap_from
        sliced = SlicedLayers(staged, slice_tokens=size, swap_from=first, workspace=buffers.workspace)
        kept = "is recomputed" if first is None else f"is not recomputed from token {first:,} on"
        logger.info("Long sequences run in slices of %s tokens, and their attention %s.", f"{size:,}", kept)
    return Compute(
        staged=staged,
        router=RouterLoss.of(staged, config),
        sliced=sliced,
        kernels=eager_kernels(optimizer_class(workload.options)(batch_plan.sizes.staged, staged.device)),
        weights=StageWeights(buffers, plans, workload.footprint.needless, in_pieces=batch_plan.in_pieces),
        streams=Streams(staged.device),
        buffers=buffers,
        ranks=ranks,
        labels=[plan.unit.name for plan in workload.plans],
        loss_slice_tokens=batch_plan.loss_slice_tokens,
    )


def _engine(
    stack: ExitStack,
    chunks: ChunkReader,
    options: TrainOptions,
    plans: list[UnitPlan],
    placement: Placement,
    compute: Compute,
) -> tuple[Engine, int, bool]:
    """Build the engine, and return it with the bytes of its cache, and whether that is pinned."""
    streams, buffers, scheduler = compute.streams, compute.buffers, placement.scheduler
    device, chunk_bytes, direct = streams.device, scheduler.chunk_bytes, chunks.backend.name == "gds"
    on_device = torch.zeros(placement.gpu_tier.nbytes, dtype=torch.uint8, device=device)
    pools: list[TierPool] = [(on_device, placement.gpu_tier.offsets)]
    pin, tier = device.type == "cuda", placement.host_tier
    arena = (
        DeviceArena(placement.slots, chunk_bytes, device) if direct else Arena(placement.slots, chunk_bytes, pin=pin)
    )
    stack.callback(arena.close)
    if tier.nbytes:
        host = Arena(ceil_div(tier.nbytes, chunk_bytes), chunk_bytes, pin=pin, starts=tier.offsets.values())
        stack.callback(host.close)
        pools += split_pool(host.tensors.flatten(), tier.offsets, host.pieces)
    stack.callback(streams.synchronize)
    if direct:
        logger.info("With gds the cache is on the GPU, and %s of chunks stay in host memory.", format_size(tier.nbytes))
    cache = ChunkCache(chunks, arena, options.cache_policy)
    stack.callback(cache.close)
    engine = Engine(
        scheduler=scheduler,
        streams=streams,
        compute=compute,
        transfers=Transfers(streams, buffers, plans, chunk_bytes, compute.kernels.optimizer),
        exchange=Exchange(scheduler, streams, buffers, compute.ranks),
        cache=cache,
        tier=Tier(
            pools, scheduler.lodgers, lambda chunk: chunk in placement.gpu_tier.offsets and chunks.is_zero(chunk)
        ),
        ranks=compute.ranks,
    )
    stack.callback(engine.close)
    streams.synchronize()  # the buffers were filled on the default stream
    return engine, arena.nbytes, arena.pinned
