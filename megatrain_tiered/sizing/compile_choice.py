"""Whether a run compiles when neither flag says so.

Compiling affects rounding, so the choice follows from the model, the data and the device, and a resumed run repeats it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatrain_tiered.common.quantities import MIB, format_size, size_flag
from megatrain_tiered.sizing.arithmetic import bytes_spared_by_compiling
from megatrain_tiered.sizing.choices import MICRO_BATCH_TOKENS, Resources, host_bytes_to_spare
from megatrain_tiered.sizing.gpus import memory_bytes_per_second
from megatrain_tiered.sizing.workload import Workload, with_options

_COMPILING_SECONDS = 20  # measured: 30 the first time, and 15 once PyTorch has cached the kernels
# Of host memory, both measured on a GPU: a rank once it has run a layer, and what compiling adds at most.
GPU_RUNTIME_BYTES, COMPILER_BYTES = 1728 * MIB, 512 * MIB


def wants_compiling(
    workload: Workload, gpu_name: str | None, total_steps: int | None, earlier: Mapping[str, Any]
) -> bool:
    """Whether the run should compile.

    A resumed run keeps the choice in `earlier`, and one of unknown length counts as long.
    """
    if workload.options.torch_compile is not None:
        return workload.options.torch_compile
    if "kernels" in earlier:
        return bool(earlier["kernels"] == "compiled")
    if gpu_name is None or total_steps is None:
        return gpu_name is not None
    lengths = workload.lengths[0]
    rows = min(workload.rows, len(lengths))
    whole = lengths[lengths <= MICRO_BATCH_TOKENS["cuda"]]  # slices are not compiled
    spared_bytes = bytes_spared_by_compiling(
        workload, rows * float(lengths.mean()), rows * float(whole.sum()) / len(lengths)
    )
    return total_steps * spared_bytes / memory_bytes_per_second(gpu_name) > _COMPILING_SECONDS


def once_warmed_up(resources: Resources, *, compiles: bool) -> Resources:
    """Estimate the resources once CUDA's libraries have loaded their kernels, and the compiler has run."""
    loaded_bytes = max(resources.resident_bytes, GPU_RUNTIME_BYTES * resources.on_gpu)
    return replace(resources, resident_bytes=loaded_bytes + COMPILER_BYTES * compiles)


def lack_of_room(workload: Workload, resources: Resources) -> str | None:
    """Return a warning if the host's budget has no room for a compiler that the user did not ask for."""
    resources = once_warmed_up(resources, compiles=False)
    lacking = COMPILER_BYTES - host_bytes_to_spare(decided(workload, compiles=True), resources)
    if workload.options.torch_compile is not None or lacking <= 0:
        return None
    enough = size_flag(resources.host.limit_bytes + resources.host.sharers * lacking)
    return (
        f"Compiling would shorten the compute, but the compiler may take {format_size(COMPILER_BYTES)} of host "
        f"memory, so this run is not compiled. That needs --host-memory {enough}, or else pass --no-torch-compile."
    )


def decided(workload: Workload, *, compiles: bool) -> Workload:
    return with_options(workload, torch_compile=compiles)
