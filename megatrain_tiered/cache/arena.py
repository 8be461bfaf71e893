"""The cache's memory: one mapping of the exact size, cut into slots and registered with CUDA.

torch's own pinned allocator rounds each request up to a power of two, which would break the budget.
"""

import logging
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from megatrain_tiered.errors import BudgetError
from megatrain_tiered.quantities import format_size
from megatrain_tiered.store.backends import Buffer, aligned_buffer
from megatrain_tiered.store.gds import aligned_tensor

logger = logging.getLogger(__name__)


class Arena:
    """`arrays[slot]` and `tensors[slot]` are the same bytes, for the disk and for the device."""

    def __init__(self, slots: int, slot_bytes: int, *, pin: bool) -> None:
        self.nbytes = slots * slot_bytes
        try:
            self.arrays = aligned_buffer(self.nbytes).reshape(slots, slot_bytes)
        except OSError as error:
            raise BudgetError(
                f"Could not reserve {format_size(self.nbytes)} for the cache: {error.strerror}. "
                "Lower --host-memory or --cache-size."
            ) from error
        self.tensors = torch.from_numpy(self.arrays)
        self.pinned = pin and self._pin()

    def close(self) -> None:
        if self.pinned:
            torch.cuda.cudart().cudaHostUnregister(self.tensors.data_ptr())
            self.pinned = False
        self.arrays = np.empty((0, 0), dtype=np.uint8)
        self.tensors = torch.from_numpy(self.arrays)

    def _pin(self) -> bool:
        with ThreadPoolExecutor() as pool:  # registering would fault the pages in from a single thread
            list(pool.map(lambda slot: slot[:: mmap.PAGESIZE].fill(0), self.arrays))
        status = int(torch.cuda.cudart().cudaHostRegister(self.tensors.data_ptr(), self.nbytes, 0))
        if status != 0:
            with suppress(RuntimeError):  # CUDA reports the failure once more, at the next kernel launch
                torch.zeros(1, device="cuda")
            logger.warning(
                "Could not pin the %s cache (CUDA error %d). It runs unpinned, so copies are slower and do not "
                "overlap compute. A smaller --cache-size, or a higher `ulimit -l`, may help.",
                format_size(self.nbytes),
                status,
            )
        return status == 0


class DeviceArena:
    """The same for the `gds` backend, in device memory: the disk gets tensors too."""

    pinned = False

    def __init__(self, slots: int, slot_bytes: int, device: torch.device) -> None:
        self.nbytes = slots * slot_bytes
        self.tensors = aligned_tensor(self.nbytes, device).view(slots, slot_bytes)
        self.arrays: Buffer = self.tensors

    def close(self) -> None:
        self.arrays = self.tensors = torch.empty((0, 0), dtype=torch.uint8)
