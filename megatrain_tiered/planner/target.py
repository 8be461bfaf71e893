"""The machine that a plan is for: this one, measured, or another that the user describes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatrain_tiered.common import hardware
from megatrain_tiered.common.quantities import GIB, MIB, parse_size
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.errors import OptionError, StoreError, quoted
from megatrain_tiered.model.kernel_choice import has_cudnn
from megatrain_tiered.model.skeleton import DTYPES
from megatrain_tiered.sizing import measure
from megatrain_tiered.sizing.compile_choice import GPU_RUNTIME_BYTES
from megatrain_tiered.sizing.disk import nearest_folder
from megatrain_tiered.sizing.gpus import GpuModel, find_gpu, gpu_named
from megatrain_tiered.sizing.speeds import Speeds
from megatrain_tiered.store.gpudirect import obstacle_to_kvikio

_TRIAL_SECONDS = 0.3
_MOST_GPUS = 1024
_LEAST_AMOUNT = 1_000_000  # of bytes, or of bytes a second. A smaller number has lost its unit
_LOOPBACK_BYTES_PER_SECOND = 1e9  # between ranks on the CPU; assumed


@dataclass(frozen=True)
class Description:
    """What the user says of the machine. With a GPU, a bandwidth or several ranks, it is another than this one."""

    gpu: GpuModel | None
    disk_bytes_per_second: int | None
    gpus: int
    write_bytes_per_second: int | None = None  # that the drives sustain
    disk_bytes: int | None = None
    endurance_bytes: int | None = None

    @classmethod
    def parse(
        cls,
        gpu_model: str | None,
        disk_bandwidth: str | float | None,
        gpus: int,
        write_bandwidth: str | float | None = None,
        size: str | float | None = None,
        endurance: str | float | None = None,
    ) -> "Description":
        if type(gpus) is not int or not 1 <= gpus <= _MOST_GPUS:
            raise OptionError(f"--gpus is {gpus!r}, but must be a whole number from 1 to {_MOST_GPUS}.")
        gpu = None if gpu_model is None else gpu_named(gpu_model)
        rate, write_rate = (
            _bandwidth("--disk-bandwidth", disk_bandwidth),
            _bandwidth("--disk-write-bandwidth", write_bandwidth),
        )
        return cls(
            gpu, rate, gpus, write_rate, _capacity("--disk-size", size), _capacity("--disk-endurance", endurance)
        )

    @property
    def elsewhere(self) -> bool:
        return (self.gpu, self.disk_bytes_per_second, self.gpus) != (None, None, 1)

    def device(self, options: TrainOptions) -> torch.device:
        """Return where the plan's own trials run."""
        if self.gpu and options.device == "cpu":
            raise OptionError("--gpu-model describes a GPU, but --device is cpu. Leave one of them out.")
        if not self.gpu and options.device == "cuda" and not torch.cuda.is_available():
            raise OptionError("--device is cuda, but there is no GPU to measure. Describe one with --gpu-model.")
        return hardware.choose_device("cpu" if self.gpu else options.device)


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # of the device
    on_gpu: bool
    cudnn: bool  # whether the speed of attention is cuDNN's
    gpu_bytes: int  # that torch may reserve on each
    usable_host_bytes: int
    runtime_bytes: int  # of each rank
    speeds: Speeds  # that each rank gets
    link_bytes_per_second: float
    write_bytes_per_second: float  # the most of the disk's speed that writes get

    @classmethod
    def of(cls, described: Description, options: TrainOptions, dtype_name: str, folders: Sequence[Path]) -> "Target":
        """Call it once the model is set up, since on the CPU this process stands in for a rank's."""
        device, gpu, ranks = described.device(options), described.gpu, described.gpus
        on_gpu = bool(gpu) or device.type == "cuda"
        runtime_bytes = GPU_RUNTIME_BYTES if on_gpu else hardware.resident_bytes()
        usable_bytes = (described.elsewhere and options.host_memory) or hardware.usable_host_bytes()
        through_gds = options.io == "gds" and not (gpu or obstacle_to_kvikio(device))
        disk = (described.disk_bytes_per_second or _measure_disk(folders, device if through_gds else None)) / ranks
        if gpu:
            name, gpu_bytes, speeds = gpu.name, options.gpu_memory or gpu.usable_bytes, gpu.speeds(dtype_name, disk)
        else:
            name, gpu_bytes, speeds = _measure_device(device, DTYPES[dtype_name], disk, ranks)
        like = gpu or find_gpu(name)
        unknown_link = speeds.copy_bytes_per_second / 2 if on_gpu else _LOOPBACK_BYTES_PER_SECOND
        return cls(
            name=name,
            on_gpu=on_gpu,
            cudnn=gpu.cudnn if gpu else has_cudnn(device),
            gpu_bytes=min(gpu_bytes, options.gpu_memory or gpu_bytes),
            usable_host_bytes=usable_bytes,
            runtime_bytes=runtime_bytes,
            speeds=speeds,
            link_bytes_per_second=like.link_bytes_per_second if like else unknown_link,
            write_bytes_per_second=min(disk, (described.write_bytes_per_second or math.inf) / ranks),
        )


def _capacity(flag: str, value: str | float | None) -> int | None:
    return _amount(flag, value, suffix="W", wanted="1MB or more, written like 4TB")  # ratings are written as TBW


def _bandwidth(flag: str, value: str | float | None) -> int | None:
    return _amount(flag, value, suffix="/s", wanted="1MB/s or more, written like 7GB/s")


def _amount(flag: str, value: str | float | None, *, suffix: str, wanted: str) -> int | None:
    if value is None:
        return None
    with suppress(OptionError):
        amount = parse_size(f"{value:f}" if isinstance(value, float) else str(value).strip().removesuffix(suffix))
        if amount >= _LEAST_AMOUNT:
            return amount
    raise OptionError(f"{flag} is {quoted(value)}, but must be {wanted}.")


def _measure_disk(folders: Sequence[Path], gds_device: torch.device | None) -> float:
    try:
        existing = list(dict.fromkeys(map(nearest_folder, folders)))
        if gds_device:
            return measure.gds_bytes_per_second(existing, gds_device, seconds=2 * _TRIAL_SECONDS)
        return measure.disk_bytes_per_second(existing, seconds=2 * _TRIAL_SECONDS, memory_bytes=128 * MIB)
    except StoreError as error:
        raise StoreError(f"{error} To plan without measuring the disk, pass --disk-bandwidth.") from error


def _measure_device(device: torch.device, dtype: torch.dtype, disk: float, ranks: int) -> tuple[str, int, Speeds]:
    name, free_bytes, trial_bytes, sharers = "cpu", 0, 64 * MIB, ranks  # ranks on the CPU share its cores
    if device.type == "cuda":
        free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        name, trial_bytes, sharers = torch.cuda.get_device_name(device), min(GIB, free_bytes // 4), 1
    limits: dict[str, Any] = {"seconds": _TRIAL_SECONDS, "memory_bytes": trial_bytes}
    copies = measure.copy_bytes_per_second(device, seconds=_TRIAL_SECONDS, memory_bytes=min(trial_bytes, 128 * MIB))
    speeds = Speeds(
        disk_bytes_per_second=disk,
        copy_bytes_per_second=copies.one_way / sharers,
        duplex_bytes_per_second=copies.duplex / sharers,
        memory_bytes_per_second=measure.memory_bytes_per_second(device, **limits) / sharers,
        matrix_flops=measure.matrix_flops(device, dtype, **limits) / sharers,
        attention_flops=measure.attention_flops(device, dtype, **limits) / sharers,
    )
    return name, free_bytes, speeds
