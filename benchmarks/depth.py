"""Measures the bookkeeping of models that are too large to run: the real code, over a disk that moves no bytes.

    python -m benchmarks.depth [MODEL]...

Each model is fitted to a described machine on which steps are short, so that bookkeeping weighs most. Its schedule then
drives the cache, with its threads, and a manifest of all its chunks is written and read back. Times are CPU seconds of
the whole process. Each model runs in a process of its own, and prints one line of JSON.
"""

import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from megatrain_tiered.actions import Action
from megatrain_tiered.cache.arena import Arena
from megatrain_tiered.cache.chunk_cache import ChunkCache, Disk
from megatrain_tiered.chunks import Chunk
from megatrain_tiered.common.counters import split_time
from megatrain_tiered.common.hardware import peak_resident_bytes, resident_bytes
from megatrain_tiered.common.machine import frozen_heap, keep_heap_small
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.operations import course_of
from megatrain_tiered.planes import DEFAULT_PLANES
from megatrain_tiered.planner.plan import predict
from megatrain_tiered.planner.prediction import Prediction
from megatrain_tiered.planner.subject import Subject
from megatrain_tiered.planner.target import Description
from megatrain_tiered.store import files
from megatrain_tiered.store.checkpoint import MANIFEST, Checkpoint, folder_name
from megatrain_tiered.store.layout import Layout
from megatrain_tiered.store.metadata import zarr_metadata
from megatrain_tiered.store.staging import Staging


def _dense(model_type: str, hidden: int, intermediate: int, heads: int, layers: int, vocabulary: int) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    counts = {"num_attention_heads": heads, "num_key_value_heads": 8, "num_hidden_layers": layers}
    return {"model_type": model_type, "dtype": "bfloat16", "tie_word_embeddings": False, **widths, **counts}


MODELS = {
    "70B": _dense("llama", 8192, 28672, 64, 80, 128256),
    "123B": _dense("mistral", 12288, 28672, 96, 88, 32768) | {"sliding_window": None},
    "405B": _dense("llama", 16384, 53248, 128, 126, 128256),
}
_SLOT_BYTES = 64  # stand for a chunk's
_WARM_STEPS = 2


class NoFiles:
    """A disk for the cache, and a backend for a manifest. It checksums the few bytes that it gets, and keeps none."""

    def __init__(self) -> None:
        self._checksums: dict[Chunk, str] = {}

    def is_zero(self, chunk: Chunk) -> bool:
        return False

    def read(self, chunk: Chunk, buffer: np.ndarray) -> None:
        self._checksums.get(chunk)

    def write(self, chunk: Any, buffer: np.ndarray, file_bytes: int | None = None) -> None:
        if file_bytes is None:
            self._checksums[chunk] = files.checksum(buffer)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def time_steps(prediction: Prediction, disk: Disk, steps: int) -> dict[str, Any]:
    """What the engine does for a step, without the device. No two steps have the same size, as with real data."""
    placement, token_bytes = prediction.fitting.placement, prediction.workload.footprint.hidden_bytes
    sizes = [batch.input_ids.size * token_bytes for batch in prediction.step.micro_batches]
    cache = ChunkCache(disk, Arena(placement.slots, _SLOT_BYTES, pin=False), "lookahead")
    found: dict[str, Any] = {}

    def step(number: int) -> None:
        shape = [sizes[0] - number * token_bytes, *sizes[1:]]
        steady = placement.scheduler.step(shape, update=True)
        operations = steady if number else placement.scheduler.step(shape, update=False)
        cache.plan(course_of(operations, steady))
        for index, operation in enumerate(operations):
            cache.raise_failure()
            if operation.action is Action.HEAD and operation.micro_batch == 0:
                cache.write_ahead(len(each.accesses) for each in operations[index:])
            if count := len(operation.accesses):
                cache.acquire(count)
                cache.release(count, None)
        traffic, intervals = cache.take_counters()
        split_time(intervals, 0, time.perf_counter())
        found.update(accesses=sum(len(operation.accesses) for operation in operations), disk_bytes=traffic.disk_bytes)

    with frozen_heap():
        seconds = [cpu_seconds(lambda number=number: step(number)) for number in range(_WARM_STEPS + steps)]
    cache.close()
    return found | {"step_cpu_seconds": round(statistics.mean(seconds[_WARM_STEPS:]), 2)}


def time_manifest(layout: Layout, folder: Path) -> dict[str, Any]:
    planes, path = DEFAULT_PLANES, folder / folder_name(1)
    zarr_metadata(layout, planes)  # a run does this once, as it starts
    staging, backend, buffer = Staging(path, layout, planes), NoFiles(), np.ones(_SLOT_BYTES, dtype=np.uint8)
    staging.create()

    def write_and_read() -> None:
        for chunk in layout.chunks(planes):
            staging.write(chunk, buffer, backend)
        staging.seal(1, {})
        with Checkpoint(path, layout) as checkpoint:
            if len(checkpoint.checksums) != sum(1 for _ in layout.chunks(planes)):
                raise click.ClickException("the manifest has lost chunks")

    seconds = cpu_seconds(write_and_read)
    return {"manifest_cpu_seconds": round(seconds, 2), "manifest_bytes": (path / MANIFEST).stat().st_size}


def measure(config: dict[str, Any], host_memory: str, disk_bandwidth: str, steps: int, **more: Any) -> dict[str, Any]:
    options = TrainOptions.from_mapping({"host_memory": host_memory, "torch_compile": True} | more)
    keep_heap_small()
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(config))
        subject, before_bytes = Subject.open(name, options), resident_bytes()
        layout, prediction = predict(subject, options, Description.parse("H200", disk_bandwidth, 1))
        predicted = prediction.step
        with frozen_heap():
            found = time_steps(prediction, NoFiles(), steps) | time_manifest(layout, Path(name))
    return {
        "parameters": layout.parameters,
        "predicted_step_seconds": round(predicted.timing.seconds, 1),
        "predicted_disk_bytes": predicted.traffic.disk_bytes,
        **found,
        "share_of_a_step": round(found["step_cpu_seconds"] / predicted.timing.seconds, 4),
        "memory_bytes": peak_resident_bytes() - before_bytes,
    }


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--host-memory", default="1.5TB", show_default=True)
@click.option("--disk-bandwidth", default="28GB/s", show_default=True)
@click.option("--steps", default=2, help="Timed steps, after two that fill the cache.")
def main(models: tuple[str, ...], host_memory: str, disk_bandwidth: str, steps: int) -> None:
    for model in models or ("123B", "405B"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found = pool.apply(measure, (MODELS[model], host_memory, disk_bandwidth, steps))
        print(json.dumps({"model": model} | found), flush=True)


if __name__ == "__main__":
    main()
