"""What the commands that move a model ask of the machine: free disk space, and a heap that stays small and quiet."""

import ctypes
import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatrain_tiered.errors import BudgetError
from megatrain_tiered.quantities import MIB, format_size


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())).free


def require_space(
    path: Path, needed_bytes: int, what: str, fix: str = "Free some space, or use another drive."
) -> None:
    if needed_bytes > (free := free_bytes(path)):
        raise BudgetError(f"{what} needs {format_size(needed_bytes)} at {path}, but {format_size(free)} is free. {fix}")


def return_freed_memory() -> None:
    """Make glibc hand large blocks back as they are freed.

    By default it raises the size up to which it keeps them to 32 MiB, and its heaps then fragment without bound.
    """
    trim_threshold, mmap_threshold = -1, -3
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_threshold, MIB)
        libc.mallopt(trim_threshold, 16 * MIB)
        libc.malloc_trim(0)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keep the garbage collector off what exists now. Walking torch and transformers would idle the GPU for 0.4 s."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
