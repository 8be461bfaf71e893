"""The cache against a plain dictionary, over random schedules, sizes and delays."""

import random
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain_tiered.cache.arena import Arena
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.chunks import Access, Chunk, Course, Mode
from megatrain_tiered.planes import GRADIENT, WEIGHT

SIZE = 4096


class SlowDisk:
    def __init__(self, seed):
        self.values, self.random, self.writes = {}, random.Random(seed), 0

    def is_zero(self, chunk):
        return chunk not in self.values

    def read(self, chunk, buffer):
        value = self.values.get(chunk, 0)
        time.sleep(self.random.choice([0, 0, 0.001]))
        buffer.fill(value)

    def write(self, chunk, buffer):
        self.writes += 1
        time.sleep(self.random.choice([0, 0, 0.002]))
        self.values[chunk] = int(buffer[-1])


class LateDevice:
    """Like a GPU, it touches a slot some time after the host has released it."""

    def __init__(self, work, after):
        self.work, self.after, self.lock = work, after, threading.Lock()

    def synchronize(self):
        with self.lock:
            if self.work:
                for fence in self.after:
                    fence.synchronize()
                self.work()
                self.work = self.after = None


def valid_operations(raw, live):
    """A spill is created and consumed in turn. `live` holds those that exist."""
    operations = []
    for numbers, writes in raw:
        operation = []
        for number in numbers:
            if number % 3:
                operation.append(Access(Chunk("unit", WEIGHT, number), Mode.UPDATE if writes else Mode.READ, SIZE))
            else:
                chunk = Chunk("unit", GRADIENT, number)
                operation.append(Access(chunk, Mode.CONSUME if chunk in live else Mode.CREATE, SIZE))
                live ^= {chunk}
        operations.append(operation)
    return operations


def chunks_of(lease):
    (unit, plane, first), mode, _ = lease.access
    for number, data in enumerate(lease.data.split(SIZE), start=first):
        yield lease._replace(access=Access(Chunk(unit, plane, number), mode, len(data)), data=data)


raw_operations = st.lists(st.tuples(st.sets(st.integers(0, 23), min_size=1, max_size=4), st.booleans()), max_size=25)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    passes=st.lists(st.tuples(raw_operations, st.booleans()), min_size=1, max_size=4),
    slots=st.integers(4, 26),
    policy=st.sampled_from(["lru", "lookahead"]),
    seed=st.integers(0, 100),
)
def test_no_write_is_lost_and_no_read_is_stale(passes, slots, policy, seed):
    disk, live, expected, stale, fences = SlowDisk(seed), set(), {}, [], []
    cache = ChunkCache(disk, Arena(slots, SIZE, pin=False), policy)
    schedules = [valid_operations(raw, live) for raw, _ in passes]

    def issue(lease, value):
        before, mode = expected.get(lease.access.chunk, 0), lease.access.mode

        def work():
            if mode is not Mode.CREATE and not (lease.data == before).all():
                stale.append(lease.access)
            if mode in (Mode.UPDATE, Mode.CREATE):
                lease.data.fill_(value)

        if mode in (Mode.UPDATE, Mode.CREATE):
            expected[lease.access.chunk] = value
        return work

    for index, (operations, (_, flushes)) in enumerate(zip(schedules, passes, strict=True)):
        later = [access for schedule in schedules[index + 1 :] for operation in schedule for access in operation]
        cache.plan(Course([access for operation in operations for access in operation], later))
        for place, operation in enumerate(operations):
            if place == seed % 4:
                cache.write_ahead(map(len, operations[place:]))
            leases = [chunk for lease in cache.acquire(len(operation)) for chunk in chunks_of(lease)]
            assert [lease.access for lease in leases] == operation
            works = [issue(lease, len(fences) + 1) for lease in leases]
            earlier = [fence for lease in leases for fence in lease.fences if fence]
            fences.append(LateDevice(lambda works=works: [work() for work in works], earlier))
            cache.release(len(operation), fences[-1])
        if flushes or index == len(passes) - 1:
            cache.flush()
            state = {chunk: value for chunk, value in expected.items() if chunk.plane == WEIGHT}
            assert {chunk: disk.values.get(chunk) for chunk in state} == state
    for fence in fences:
        fence.synchronize()
    cache.close()
    assert stale == []


def test_a_failed_write_reaches_the_caller_and_stops_later_ones():
    class FailingDisk(SlowDisk):
        def write(self, chunk, buffer):
            self.writes += 1
            raise OSError("the disk is gone")

    disk = FailingDisk(0)
    cache = ChunkCache(disk, Arena(1, SIZE, pin=False), "lru")
    cache.plan(Course([Access(Chunk("unit", WEIGHT, number), Mode.UPDATE, SIZE) for number in range(5)]))
    cache.acquire(1)
    cache.release(1, None)
    for _ in range(2):
        with pytest.raises(OSError, match="the disk is gone"):
            cache.acquire(1)
    with pytest.raises(OSError, match="the disk is gone"):
        cache.flush()
    cache.close()
    assert disk.writes == 1


def written(count, plane=WEIGHT):
    return [Access(Chunk("unit", plane, number), Mode.CREATE, SIZE) for number in range(count)]


@pytest.fixture
def idling():
    """A full cache of changed chunks, some hits, and then gradients that need half of its slots."""
    disk, hits = SlowDisk(0), [Access(Chunk("unit", WEIGHT, 16), Mode.READ, SIZE)] * 100
    cache = ChunkCache(disk, Arena(16, SIZE, pin=False), "lru")
    cache.plan(Course([*written(17), *hits, *written(8, GRADIENT)]))

    def advance(count):
        for _ in range(count):
            (lease,) = cache.acquire(1)
            if lease.access.mode is Mode.CREATE:
                lease.data.fill_(1 + lease.access.chunk.number)
            cache.release(1, None)

    advance(17)
    yield disk, cache, advance
    cache.close()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_an_idle_disk_writes_what_will_be_evicted_and_nothing_twice(idling):
    disk, cache, advance = idling
    cache.write_ahead([1] * 108)
    wait_until(lambda: len(disk.values) == 9)
    assert disk.values == {Chunk("unit", WEIGHT, number): 1 + number for number in range(9)}
    advance(108)
    cache.flush()
    assert disk.writes == 17 == cache.take_counters()[0].written.total() // SIZE


def test_a_chunk_written_ahead_for_a_dropped_schedule_is_written_again_if_it_changes(idling):
    disk, cache, _ = idling
    cache.write_ahead([1] * 108)
    wait_until(lambda: len(disk.values) == 9)
    cache.plan(Course([Access(chunk := Chunk("unit", WEIGHT, 3), Mode.UPDATE, SIZE), *written(16, GRADIENT)]))
    for value in range(200, 217):
        cache.acquire(1)[0].data.fill_(value)
        cache.release(1, None)
    cache.flush()
    assert disk.values[chunk] == 200


def test_a_failed_early_write_reaches_the_caller(idling):
    disk, cache, advance = idling
    wait_until(lambda: disk.values)
    disk.write = lambda chunk, buffer: 1 / 0
    cache.write_ahead([1] * 108)
    with pytest.raises(ZeroDivisionError):
        wait_until(cache.raise_failure)
    with pytest.raises(ZeroDivisionError):
        advance(1)
