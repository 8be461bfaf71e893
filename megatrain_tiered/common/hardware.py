"""What this machine has: its device and its memory."""

import multiprocessing
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from megatrain_tiered.common.quantities import MIB, format_size
from megatrain_tiered.errors import BudgetError, OptionError

_MOST_TOKENISING_WORKERS = 12  # more would wait for the process that reads the rows
_TOKENISING_WORKER_BYTES = 128 * MIB  # its batch, and the pages of its parent that it comes to write to
_TOKENIZER_BYTES = 512 * MIB  # with a vocabulary of 256k, while it loads


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "PyTorch finds no GPU" if torch.version.cuda else f"PyTorch {torch.__version__} is built without CUDA"
        raise OptionError(f"--device cuda cannot work: {why}. Use --device cpu.")
    return torch.device("cuda", torch.cuda.current_device())


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", _text(Path("/proc/cpuinfo"))))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """Return this process's peak resident memory. getrusage's figure would include the peak of its parent."""
    found = re.search(r"VmHWM:\s*(\d+) kB", _text(Path("/proc/self/status")))
    return int(found[1]) * 1024 if found else resident_bytes()


def usable_host_bytes(root: Path = Path("/"), *, sharers: int = 1) -> int:
    """How large `sharers` processes like this could grow together: by free RAM, and by the limit of each cgroup."""
    own = psutil.Process().memory_info()
    private = sharers * (own.rss - getattr(own, "shared", 0))
    return private + min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups(root))])


def tokenising_workers(host_memory: int | None) -> int:
    """Return how many processes can tokenise beside this one, by the cores and by the memory that is left."""
    cores, usable_bytes = len(os.sched_getaffinity(0)), usable_host_bytes()
    if cores == 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        return 0
    spare_bytes = min(usable_bytes, host_memory or usable_bytes) - resident_bytes() - _TOKENIZER_BYTES
    workers = min(cores, _MOST_TOKENISING_WORKERS, spare_bytes // _TOKENISING_WORKER_BYTES)
    return workers if workers > 1 else 0


def cgroup_limit_bytes(root: Path = Path("/")) -> int | None:
    """Return the tightest cgroup limit on memory, if there is one. Version 1 writes a huge number for none."""
    return min((limit for limit, _ in _cgroups(root) if limit < 1 << 62), default=None)


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Return the limit and what cannot be reclaimed, for each cgroup above this process, in version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            mount, limit_file, used = root / "sys/fs/cgroup", "memory.max", "anon|shmem"
        elif "memory" in controllers.split(","):
            mount, limit_file, used = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss|total_shmem"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / each for each in (group, *group.parents)):
            if (limit := _text(folder / limit_file).strip()).isdigit():
                counts = re.findall(rf"^(?:{used}) (\d+)$", _text(folder / "memory.stat"), re.MULTILINE)
                yield int(limit), sum(map(int, counts))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def release_cached(device: torch.device) -> int:
    """Give back the GPU memory that torch's allocator keeps unused. Returns its peak since the last call."""
    if device.type != "cuda":
        return 0
    peak_bytes = torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return peak_bytes


@contextmanager
def growing_segments(device: torch.device) -> Iterator[None]:
    """Have torch serve temporaries from one range that grows, so that it reserves little more than they use.

    What lasts is allocated outside this, as plain memory, which GPUDirect and NCCL are sure to take. A user who has
    configured the allocator keeps those settings.
    """
    if device.type != "cuda" or any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        yield
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


@contextmanager
def gpu_limit(device: torch.device, given_bytes: int | None) -> Iterator[int]:
    """Hold torch's allocator to `given_bytes`, and yield what it can have. Running out becomes a BudgetError."""
    if device.type != "cuda":
        yield 0
        return
    release_cached(device)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    usable_bytes = min(
        free_bytes + torch.cuda.memory_reserved(device), total_bytes if given_bytes is None else given_bytes
    )
    previous = torch.cuda.get_per_process_memory_fraction(device)
    if given_bytes is not None:
        torch.cuda.set_per_process_memory_fraction(min(1.0, given_bytes / total_bytes), device)
    try:
        yield usable_bytes
    except torch.OutOfMemoryError as error:
        more = "" if given_bytes is None else ", or raise --gpu-memory"
        raise BudgetError(
            f"The GPU ran out of its {format_size(usable_bytes)}. "
            f"Lower --micro-batch-size, --max-length or --batch-size{more}, or leave it more with --gpu-tier off."
        ) from error
    finally:
        torch.cuda.set_per_process_memory_fraction(previous, device)
