"""Times the store and the cache alone: real schedules, policy, checksums and files, with no model and no device.

    python -m benchmarks.store_cache FOLDER

Each case prints a line of JSON, and the last line has the ratios. It needs no GPU.
"""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np

from megatrain_tiered.cache.arena import Arena
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.chunks import Mode
from megatrain_tiered.common.machine import frozen_heap, require_space
from megatrain_tiered.common.quantities import KIB, MIB
from megatrain_tiered.errors import MegatrainError
from megatrain_tiered.operations import Operation, UnitShape, accesses_of, course_of
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing.measure import disk_speeds
from megatrain_tiered.store import creation
from megatrain_tiered.store.layout import Layout, Tensor, Unit
from megatrain_tiered.store.locks import locked
from megatrain_tiered.store.store import Store
from megatrain_tiered.store.writer import Writer

_SLOTS = 64  # the least with which the cache prefetches to its full depth
_BARE_FILES = 512  # removing a file can take longer than writing it
_NO_MODEL = {
    "attention": "eager",
    "isolates": False,
    "transformers": "",
    "remote_code": False,
    "buffers": {},
    "fp32": [],
}


def measure(folder: Path, *, units: int, tiles: int, chunk_bytes: int, slots: int, seconds: float) -> dict[str, Any]:
    """Steady steps for about `seconds`. If they touch the disk, it is timed bare before and after, on like files.

    A unit's weights have `tiles` chunks, and its state and gradient seven times as many.
    """
    chunks, elements = 7 * units * tiles, tiles * chunk_bytes // 2
    require_space(folder, 2 * (chunks + units) * chunk_bytes, "The benchmark")
    names = [f"unit-{number}" for number in range(units)]
    layout = Layout(chunk_bytes, tuple(Unit.packed(name, [Tensor(name, (elements,), "bf16")]) for name in names))
    shapes = [UnitShape(name, elements, ((0, elements),)) for name in names]
    scheduler = Scheduler(shapes, chunk_bytes=chunk_bytes, item_bytes=2, tied=False)
    first, steady = (scheduler.step([chunk_bytes], update=update) for update in (False, True))
    pattern = np.random.default_rng(0).integers(0, 256, chunk_bytes, dtype=np.uint8)  # a disk may skip zeros

    with TemporaryDirectory(prefix="benchmark-", dir=folder) as name:
        with creation.creating(Path(name, "store")) as scratch, creation.filling(scratch, layout, _NO_MODEL, run={}):
            pass
        store = Store.open(Path(name, "store"))
        with (
            locked(store),
            closing(Writer(store, io="auto")) as writer,
            closing(Arena(slots, chunk_bytes, pin=False)) as arena,
            closing(ChunkCache(writer, arena, "lookahead")) as cache,
        ):

            def bare() -> list[float]:
                sizes = {"memory_bytes": 2 * chunk_bytes, "space_bytes": min(chunks, _BARE_FILES) * chunk_bytes}
                on_disk = slots < chunks
                return [disk_speeds([folder], seconds=seconds / 2, **sizes).bytes_per_second] if on_disk else []

            rates = bare()
            for operations in (first, steady):
                _step(cache, operations, steady, pattern)
            cache.flush()  # makes the last of the files, since first writes are slower
            _step(cache, steady, steady, None)
            cache.take_counters()
            steps, moved, start, cpu_start = 0, 0, time.perf_counter(), time.process_time()
            with frozen_heap():
                while not steps or time.perf_counter() - start < seconds:
                    _step(cache, steady, steady, None)
                    steps, moved = steps + 1, moved + cache.take_counters()[0].disk_bytes
            elapsed, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            if rates:
                cache.flush()  # so that the disk is quiet
            rates += bare()

    accesses, transfers = steps * len(accesses_of(steady)), moved // chunk_bytes
    result = {
        "io": writer.backend.name,
        "chunk_bytes": chunk_bytes,
        "chunks": chunks,
        "slots": slots,
        "steps": steps,
        "step_disk_bytes": moved // steps,
        "microseconds_per_access": 1e6 * elapsed / accesses,
        "cpu_microseconds_per_access": 1e6 * cpu / accesses,
    }
    if not rates:
        return result
    rate = sum(rates) / len(rates)
    return result | {
        "bytes_per_second": moved / elapsed,
        "bare_bytes_per_second": rates,
        "share_of_bare": moved / elapsed / rate,
        "overhead_microseconds_per_transfer": 1e6 * (elapsed - moved / rate) / transfers,
    }


def _step(
    cache: ChunkCache, operations: Sequence[Operation], forecast: Sequence[Operation], pattern: np.ndarray | None
) -> None:
    """As the engine does, with a device that takes no time."""
    cache.plan(course_of(operations, forecast))
    for operation in operations:
        if count := len(operation.accesses):
            for lease in cache.acquire(count):
                if pattern is not None and lease.access.mode in (Mode.CREATE, Mode.UPDATE):
                    lease.data.numpy().reshape(-1, len(pattern))[:] = pattern
            cache.release(count, None)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True, help="Timed, in each case.")
@click.option("--units", type=click.IntRange(5), default=12, show_default=True, help="Of 224 MiB, for the bandwidth.")
def main(folder: Path, seconds: float, units: int) -> None:
    small = {"tiles": 10, "chunk_bytes": 16 * KIB, "seconds": seconds}
    cases: dict[str, dict[str, Any]] = {
        "bandwidth": {"units": units, "tiles": 2, "chunk_bytes": 16 * MIB, "slots": _SLOTS, "seconds": seconds},
        "overhead": small | {"units": 10, "slots": 70},
        "overhead-10x": small | {"units": 100, "slots": 700},
        "hits": small | {"units": 10, "slots": 1400},
        "hits-10x": small | {"units": 100, "slots": 14000},
    }
    results = {}
    for name, case in cases.items():
        try:
            results[name] = measure(folder, **case)
        except MegatrainError as error:
            raise click.ClickException(str(error)) from error
        click.echo(json.dumps({"case": name} | results[name]))
    each = {name: result["microseconds_per_access"] for name, result in results.items()}
    growth = {f"{name}_growth": each[f"{name}-10x"] / each[name] for name in ("overhead", "hits")}
    click.echo(json.dumps({"share_of_bare": results["bandwidth"]["share_of_bare"]} | growth))


if __name__ == "__main__":
    main()
