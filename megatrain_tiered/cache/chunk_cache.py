"""The host cache: carries out the disk transfers that `Residency` decides on, in a pool of threads.

All bookkeeping happens in the caller's thread. A worker only waits for what came before it, then writes and reads.
It waits for nothing but earlier transfers and device work that is already queued, and the pool starts transfers in
order, so the oldest unfinished one can always run.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch

from megatrain_tiered.cache.arena import Arena
from megatrain_tiered.cache.residency import Residency, Resident, Transfer
from megatrain_tiered.chunks import Access, Chunk, Mode
from megatrain_tiered.counters import DISK_WAIT, Interval, Traffic
from megatrain_tiered.store.backends import IO_THREADS


class Disk(Protocol):
    def is_zero(self, chunk: Chunk) -> bool:
        """Whether the chunk has no file, because nothing but zeros was ever in it."""

    def read(self, chunk: Chunk, buffer: np.ndarray) -> None: ...

    def write(self, chunk: Chunk, buffer: np.ndarray) -> None: ...


class Fence(Protocol):
    """Marks the end of the device's last use of a slot."""

    def synchronize(self) -> None: ...


class Lease(NamedTuple):
    """A chunk's bytes. The device must wait for `fence` before it touches them."""

    access: Access
    data: torch.Tensor
    fence: Fence | None


class ChunkCache:
    def __init__(self, disk: Disk, arena: Arena, policy: str) -> None:
        self._disk, self._arena = disk, arena
        slots = len(arena.arrays)
        self._residency = Residency(slots, policy)
        self._pool = ThreadPoolExecutor(IO_THREADS, thread_name_prefix="disk")
        self._fences: list[Fence | None] = [None] * slots
        self._slot_io: list[Future[None] | None] = [None] * slots  # the last transfer through each slot
        self._chunk_io: dict[Chunk, Future[None]] = {}  # the last transfer of each chunk, until it is long done
        self._prune_at = 0
        self._from_disk = [False] * slots
        self._failure: BaseException | None = None
        self._traffic = Traffic()
        self._intervals: list[Interval] = []

    def plan(self, accesses: Sequence[Access], forecast: Sequence[Access] = ()) -> None:
        """Begin a schedule. `acquire` and `release` then walk along it."""
        self._residency.plan(accesses, forecast)
        self._start(self._residency.admit(0))

    def acquire(self, count: int) -> list[Lease]:
        """The next `count` chunks of the schedule. Blocks until they have arrived."""
        self._start(self._residency.admit(count))
        leases = []
        for access, resident in self._residency.current(count):
            slot = resident.slot
            self._wait(self._slot_io[slot], access.chunk)
            self._slot_io[slot] = None
            if access.mode is not Mode.CREATE:
                if not resident.fresh:
                    self._traffic.hit[access.chunk.plane] += access.nbytes
                elif self._from_disk[slot]:  # a chunk that starts out as zeros is neither
                    self._traffic.miss[access.chunk.plane] += access.nbytes
            leases.append(Lease(access, self._arena.tensors[slot, : access.nbytes], self._fences[slot]))
        return leases

    def release(self, count: int, fence: Fence | None) -> None:
        """Give back what `acquire` returned. The device may go on using it until `fence`."""
        for _, resident in self._residency.current(count):
            self._fences[resident.slot] = fence
        self._residency.release(count)
        self._start(self._residency.admit(0))

    def flush(self) -> None:
        """Write every dirty chunk of the state, and wait until no transfer is under way."""
        for resident in self._residency.clean():
            self._submit(resident.slot, resident, None)
        for future in self._slot_io:
            self._wait(future, None)

    def take_counters(self) -> tuple[Traffic, list[Interval]]:
        """What happened since the last call. Bytes count when their transfer is queued."""
        traffic, self._traffic = self._traffic, Traffic()
        intervals = self._intervals[:]
        del self._intervals[: len(intervals)]  # workers may be appending
        return traffic, intervals

    def raise_failure(self) -> None:
        """Raise what went wrong in a worker, if anything did."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._pool.shutdown()

    def _start(self, transfers: list[Transfer]) -> None:
        for slot, evicted, admitted in transfers:
            fetched = None if admitted.mode is Mode.CREATE else admitted
            if evicted or fetched:
                self._submit(slot, evicted, fetched)

    def _submit(self, slot: int, written: Resident | None, fetched: Access | None) -> None:
        chunks = [each.chunk for each in (written, fetched) if each]
        earlier = [each for each in (self._slot_io[slot], *map(self._chunk_io.get, chunks)) if each]
        future = self._pool.submit(self._transfer, slot, earlier, self._fences[slot], written, fetched)
        self._slot_io[slot] = future
        if fetched:
            self._from_disk[slot] = fetched.chunk in self._chunk_io or not self._disk.is_zero(fetched.chunk)
            if self._from_disk[slot]:
                self._traffic.read[fetched.chunk.plane] += fetched.nbytes
                self._chunk_io[fetched.chunk] = future
        if written:
            self._traffic.written[written.chunk.plane] += written.nbytes
            self._chunk_io[written.chunk] = future
        if len(self._chunk_io) >= self._prune_at:
            self._chunk_io = {chunk: each for chunk, each in self._chunk_io.items() if not each.done()}
            self._prune_at = 2 * len(self._chunk_io) + 64

    def _transfer(
        self,
        slot: int,
        earlier: list[Future[None]],
        fence: Fence | None,
        written: Resident | None,
        fetched: Access | None,
    ) -> None:
        try:
            for future in earlier:
                future.result()
            if fence:
                fence.synchronize()
            for verb, move, what in (("write", self._disk.write, written), ("read", self._disk.read, fetched)):
                if what and self._failure is None:  # after one failure, nothing more is written
                    start = time.perf_counter()
                    move(what.chunk, self._arena.arrays[slot, : what.nbytes])
                    track, label = threading.current_thread().name, f"{verb} {what.chunk.unit} {what.chunk.plane}"
                    self._intervals.append(Interval(track, label, start, time.perf_counter()))
        except BaseException as error:
            self._failure = self._failure or error

    def _wait(self, future: Future[None] | None, chunk: Chunk | None) -> None:
        if future and not future.done():
            start = time.perf_counter()
            future.result()
            label = f"{chunk.unit} {chunk.plane}" if chunk else "flush"
            self._intervals.append(Interval(DISK_WAIT, label, start, time.perf_counter()))
        self.raise_failure()
