"""The choices that `train` would make. Where it would refuse: why, and its choices with the least that would do."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from megatrain_tiered.common.quantities import GIB, format_size, size_flag
from megatrain_tiered.errors import BudgetError
from megatrain_tiered.planner.target import Target
from megatrain_tiered.sizing.budget import HostBudget
from megatrain_tiered.sizing.choices import BatchPlan, Resources, cut_step, plan_batches, spare_gpu_bytes
from megatrain_tiered.sizing.compile_choice import decided, lack_of_room, once_warmed_up, wants_compiling
from megatrain_tiered.sizing.placement import Placement, place
from megatrain_tiered.sizing.widening_choice import with_quicker_widening
from megatrain_tiered.sizing.workload import Workload

_GPU_SIZES = range(0, 1 << 50, GIB // 16)
_SHORT_TOKENS = 2048  # a sequence of so many takes little beside a layer's weights
_BOUNDLESS = 1 << 60


class Fitting(NamedTuple):
    resources: Resources
    batch_plan: BatchPlan
    placement: Placement
    problems: list[str]
    notices: tuple[str, ...] = ()


def fit(workload: Workload, target: Target, earlier: Mapping[str, Any], steps: int | None) -> tuple[Workload, Fitting]:
    """Fit a run of so many `steps` to the target. The workload comes back with the choice of compiling made."""
    options, scheduler, ranks, problems = workload.options, workload.scheduler, workload.scheduler.ranks, []
    host = HostBudget(
        options.host_memory, target.usable_host_bytes, None, scheduler.chunk_bytes, ranks, scheduler.planes
    )
    try:
        host = replace(host, cache_bytes=options.cache_size)
    except BudgetError as error:
        problems.append(str(error))
        host = replace(host, cache_bytes=host.smallest_cache_bytes)
    resources = Resources(
        device="cuda" if target.on_gpu else "cpu",
        gpu_bytes=target.gpu_bytes,
        host=host,
        resident_bytes=target.runtime_bytes,
        io="direct" if options.io == "auto" else options.io,
        speeds=lambda: replace(target.speeds, disk_bytes_per_second=ranks * target.speeds.disk_bytes_per_second),
    )
    wanted = wants_compiling(workload, target.name if target.on_gpu else None, steps, earlier)
    lack = lack_of_room(workload, resources) if wanted else None
    workload = decided(workload, compiles=wanted and not lack)
    resources = once_warmed_up(resources, compiles=bool(workload.options.torch_compile))
    fitting = fit_into(workload, resources, earlier)
    return workload, fitting._replace(problems=problems + fitting.problems, notices=(lack,) if lack else ())


def fit_into(workload: Workload, resources: Resources, earlier: Mapping[str, Any]) -> Fitting:
    host, problems = resources.host, []
    if not fits_gpu(workload, resources, earlier):
        needed_bytes = _least_gpu_bytes(workload, resources, earlier)
        problems.append(_gpu_problem(workload, resources, earlier, needed_bytes))
        resources = replace(resources, gpu_bytes=needed_bytes)
    batch_plan = with_quicker_widening(workload, resources, plan_batches(workload, resources, earlier))
    try:
        return Fitting(resources, batch_plan, place(workload, resources, batch_plan), problems)
    except BudgetError as error:
        cache_bytes = host.cache_bytes or host.smallest_cache_bytes
        ample = replace(host, given_bytes=None, usable_bytes=_BOUNDLESS, cache_bytes=cache_bytes)
        placement = place(workload, replace(resources, host=ample), batch_plan)
        return Fitting(resources, batch_plan, placement, [*problems, str(error)])


def fits_gpu(workload: Workload, resources: Resources, earlier: Mapping[str, Any]) -> bool:
    try:
        return (
            not resources.on_gpu or spare_gpu_bytes(resources, cut_step(workload, resources, earlier).device_bytes) > 0
        )
    except BudgetError:
        return False


def with_batch(workload: Workload, batch_size: int) -> Workload:
    """Return the same workload in steps of another size, as if the data had enough for them."""
    lengths = [np.resize(each, max(len(each), batch_size)) for each in workload.lengths]
    options = replace(workload.options, batch_size=batch_size)
    return replace(workload, options=options, lengths=lengths, find_attention=lambda: workload.attention)


def _least_gpu_bytes(workload: Workload, resources: Resources, earlier: Mapping[str, Any]) -> int:
    def fits(gpu_bytes: int) -> bool:
        return fits_gpu(workload, replace(resources, gpu_bytes=gpu_bytes), earlier)

    return _GPU_SIZES[bisect_left(_GPU_SIZES, True, key=fits)]


def _gpu_problem(workload: Workload, resources: Resources, earlier: Mapping[str, Any], needed_bytes: int) -> str:
    options, sizes = workload.options, range(1, workload.options.batch_size)
    largest = bisect_left(sizes, True, key=lambda size: not fits_gpu(with_batch(workload, size), resources, earlier))
    fixes = [f"raise --gpu-memory to {size_flag(needed_bytes)}"] if options.gpu_memory == resources.gpu_bytes else []
    fixes += [f"lower --batch-size to {largest}"] if largest else []
    fixes += ["lower --max-length"] if not largest and workload.longest > _SHORT_TOKENS else []
    fixes += ["lower --micro-batch-size"] if (options.micro_batch_size or 1) > 1 else []
    return (
        f"This run needs {format_size(needed_bytes)} on the GPU, and has {format_size(resources.gpu_bytes)}. "
        f"{', or '.join(['Take a larger GPU', *fixes])}."
    )
