"""What the commands that move a model ask of the machine: free disk space, and a heap that stays small and quiet."""

import ctypes
import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from megatrain_tiered.common.quantities import MIB, format_size
from megatrain_tiered.errors import BudgetError


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())).free


def require_space(
    path: Path, needed_bytes: int, what: str, fix: str = "Free some space, or use another drive."
) -> None:
    if needed_bytes > (free := free_bytes(path)):
        raise BudgetError(f"{what} needs {format_size(needed_bytes)} at {path}, but {format_size(free)} is free. {fix}")


def keep_heap_small() -> None:
    """Rein in the two libraries that would otherwise hoard memory.

    glibc comes to keep freed blocks of up to 32 MiB, and its heaps then fragment without bound. oneDNN, which does bf16
    products on the CPU, keeps a kernel for each of 1024 shapes: 300 MiB, once lengths vary.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at its first use
        os.environ.setdefault(name, "64")
    trim_threshold, mmap_threshold = -1, -3
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_threshold, MIB)
        libc.mallopt(trim_threshold, 16 * MIB)
    trim_heap()


def trim_heap() -> None:
    """Give the system back the free pages that lie between blocks in use."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keep the garbage collector off what exists now. Each walk through torch and transformers takes 0.4 s."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector.

    A deep model's schedules are millions of tuples, and searching them doubles their cost.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def mount_of(path: Path) -> Any:
    """Return psutil's entry for the mount that holds `path`, or None. A later mount hides an earlier."""
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    return next((mounts[each] for each in (path.resolve(), *path.resolve().parents) if each in mounts), None)
