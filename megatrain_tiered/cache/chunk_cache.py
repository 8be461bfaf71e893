"""The host cache: carries out the disk transfers that `Residency` decides on, in a pool of threads.

All bookkeeping happens in the caller's thread. A worker only waits for what came before it, then writes and reads.
It waits for nothing but earlier transfers and device work that is already queued, and the pool starts transfers in
order, so the oldest unfinished one can always run. Early writes have threads of their own, and wait for no transfer.
"""

import threading
import time
from _thread import LockType
from collections.abc import Callable, Iterable
from functools import cache
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np
import torch

from megatrain_tiered.cache.arena import Arena, DeviceArena
from megatrain_tiered.cache.leases import Fence, Lease, Lender
from megatrain_tiered.cache.residency import ComingWrite, Residency, Transfer
from megatrain_tiered.cache.write_ahead import WriteAhead
from megatrain_tiered.chunks import Access, Chunk, Course
from megatrain_tiered.common.counters import DISK_WAIT, Interval, Traffic
from megatrain_tiered.store.threads import IO_THREADS

_MOST_TRANSFER_INTERVALS = 20_000  # of a step, for its timeline


class Disk(Protocol):
    def is_zero(self, chunk: Chunk) -> bool:
        """Whether the chunk has no file, because nothing but zeros was ever in it."""

    def read(self, chunk: Chunk, buffer: np.ndarray) -> None: ...

    def write(self, chunk: Chunk, buffer: np.ndarray) -> None: ...


# A transfer is a lock, held from when it is queued until it has ended. A Future would cost more than all the rest.
_Job = tuple[Transfer, LockType, tuple[LockType | None, ...], Fence | None]  # the last two are what it waits for


class ChunkCache:
    def __init__(self, disk: Disk, arena: Arena | DeviceArena, policy: str) -> None:
        self._disk, self._arena = disk, arena
        slots, self._slot_bytes = map(int, arena.arrays.shape)
        self._residency = Residency(slots, policy, disk.is_zero)
        self._lender = Lender([piece.view(-1) for piece in arena.tensors.split(arena.piece_slots)])
        self._fences: list[Fence | None] = [None] * slots
        self._slot_io: list[LockType | None] = [None] * slots  # the last transfer through each slot
        self._chunk_io: dict[Chunk, LockType] = {}  # the last transfer of each chunk, until it is long done
        self._prune_at = 0
        self._failure: BaseException | None = None
        self._intervals: list[Interval] = []
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._moving: set[int] = set()  # the slots that workers are writing or reading
        self._ahead = WriteAhead(self._write_early, lambda: bool(self._moving))
        self._workers = [threading.Thread(target=self._work, name=f"disk_{n}", daemon=True) for n in range(IO_THREADS)]
        for worker in self._workers:
            worker.start()

    def plan(self, course: Course) -> None:
        """Begin a schedule. `acquire` and `release` then walk along it."""
        self._ahead.cancel()
        self._residency.plan(course)
        self._admit(0)

    def write_ahead(self, counts: Iterable[int]) -> None:
        """Use the disk's idle time for the evictions of the next operations, which will acquire so many chunks each."""
        self._ahead.cancel()
        under_way = {chunk for chunk, running in self._chunk_io.items() if running.locked()}  # it must not be overtaken
        self._ahead.expect(each for each in self._residency.coming_writes(counts) if each.access.chunk not in under_way)
        self._ahead.reach(self._residency.place)

    def acquire(self, count: int) -> list[Lease]:
        """Return the next `count` chunks of the schedule. Blocks until they have arrived."""
        self._admit(count)
        located, slot_io = [], self._slot_io
        for access, slot in self._residency.current(count):
            if (running := slot_io[slot]) and running.locked():
                self._wait(running, _label("", *access.chunk[:2]))
            piece, index = divmod(slot, self._arena.piece_slots)
            located.append((access, piece, index * self._slot_bytes, self._fences[slot]))
        self.raise_failure()
        return self._lender.lend(located)

    def release(self, count: int, fence: Fence | None) -> None:
        """Give back what `acquire` returned. The device may go on using it until `fence`."""
        for slot in self._residency.release(count):
            self._fences[slot] = fence
        self._ahead.reach(self._residency.place)
        self._admit(0)

    def flush(self) -> None:
        """Write every dirty chunk of the state, and wait until no transfer is under way."""
        self._ahead.cancel()
        self._start(self._residency.clean())
        for running in self._slot_io:
            if running and running.locked():
                self._wait(running, "flush")
        self.raise_failure()

    def take_counters(self) -> tuple[Traffic, list[Interval]]:
        """Return the traffic and the disk's intervals since the last call.

        Bytes count when their transfer is queued.
        """
        intervals = self._intervals[:]
        del self._intervals[: len(intervals)]  # workers may be appending
        return self._residency.take_traffic(), intervals

    def raise_failure(self) -> None:
        """Raise what went wrong in a worker, if anything did."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._ahead.close()
        for _ in self._workers:
            self._jobs.put(None)
        for worker in self._workers:
            worker.join()
        self._lender = Lender([])  # its views would keep the arena alive

    def _admit(self, count: int) -> None:
        number = self._residency.evicted_writes
        if transfers := self._residency.admit(count):
            self._start(transfers, number)

    def _start(self, transfers: Iterable[Transfer], number: int | None = None) -> None:
        """Queue the transfers. `number` is that of their first write, if they are evictions."""
        slot_io, chunk_io = self._slot_io, self._chunk_io
        for transfer in transfers:
            slot, written, fetched = transfer
            running, early = threading.Lock(), None
            running.acquire()
            if written and number is not None:
                early, number = self._ahead.claim(number), number + 1
            earlier = (
                slot_io[slot],
                early,
                chunk_io.get(written.chunk) if written else None,
                chunk_io.get(fetched.chunk) if fetched else None,
            )
            self._jobs.put(((slot, None, fetched) if early else transfer, running, earlier, self._fences[slot]))
            slot_io[slot] = running
            if written:
                chunk_io[written.chunk] = running
            if fetched:
                chunk_io[fetched.chunk] = running
        if len(chunk_io) >= self._prune_at:
            self._chunk_io = {chunk: each for chunk, each in chunk_io.items() if each.locked()}
            self._prune_at = 2 * len(self._chunk_io) + 1024

    def _work(self) -> None:
        self._enter_device()
        while job := self._jobs.get():
            (slot, written, fetched), running, earlier, fence = job
            try:
                for each in earlier:
                    if each and each.locked():
                        with each:
                            pass
                if fence:
                    fence.synchronize()
                self._moving.add(slot)
                if written and self._failure is None:  # after one failure, nothing more is written
                    self._move("write ", self._disk.write, slot, written)
                if fetched and self._failure is None:
                    self._move("read ", self._disk.read, slot, fetched)
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                self._moving.discard(slot)
                running.release()

    def _write_early(self, write: ComingWrite) -> None:
        try:
            self._enter_device()
            if fence := self._fences[write.slot]:  # that of its last change, or of a later read
                fence.synchronize()
            if self._failure is None:
                self._move("write ", self._disk.write, write.slot, write.access)
        except BaseException as error:
            self._failure = self._failure or error

    def _enter_device(self) -> None:
        if self._gpu is not None:  # or waiting for a fence would make a context on GPU 0, whichever this rank has
            torch.cuda.set_device(self._gpu)

    def _move(self, verb: str, move: Callable[[Chunk, Any], None], slot: int, access: Access) -> None:
        chunk, _, nbytes = access
        start = time.perf_counter()
        move(chunk, self._arena.arrays[slot, :nbytes])
        if len(self._intervals) < _MOST_TRANSFER_INTERVALS:
            track, label = threading.current_thread().name, _label(verb, chunk.unit, chunk.plane)
            self._intervals.append(Interval(track, label, start, time.perf_counter()))

    def _wait(self, running: LockType, label: str) -> None:
        start = time.perf_counter()
        with running:
            self._intervals.append(Interval(DISK_WAIT, label, start, time.perf_counter()))


@cache
def _label(verb: str, unit: str, plane: str) -> str:
    return f"{verb}{unit} {plane}"
