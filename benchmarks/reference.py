"""Times the reference workload through the command line, at several amounts of host memory.

    python benchmarks/reference.py FOLDER --host-memory 3.5GiB --host-memory 40GiB

The workload is Qwen2 at the 7B width with 8 layers and a vocabulary of 32000, untied: 2.09B random parameters, 3.9 GiB
in bf16 and 23.4 GiB of state. Sequences have 2048 tokens. FOLDER needs 35 GB. Each case prints one line of JSON.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from megatrain_tiered.report.metrics import read_metrics
from megatrain_tiered.report.stats import TIME_LABELS
from megatrain_tiered.store.backends import IO_THREADS, Direct, aligned_buffer

CONFIG = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
LENGTH = 2048
WARM_STEPS = 2  # the first has no update to apply, and the second makes the files that later steps overwrite


def run(*arguments: object) -> int:
    """Runs a command of the product, and returns its peak resident bytes as the kernel counted them."""
    process = subprocess.Popen([sys.executable, "-m", "megatrain_tiered", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{arguments[0]} failed")
    return usage.ru_maxrss * 1024


def disk_bytes_per_second(folder: Path) -> float:
    """Reads and overwrites of 16 MiB files in equal parts, as a step makes them."""
    size, backend = 16 << 20, Direct()

    def work(thread: int, first: bool) -> None:
        buffer = aligned_buffer(size)
        buffer.fill(1)
        for path in (folder / f"disk.{thread}.{number}" for number in range(12)):
            if not first:
                backend.read(path, buffer)
            backend.write(path, buffer, size)

    with ThreadPoolExecutor(IO_THREADS) as pool:
        list(pool.map(work, range(IO_THREADS), [True] * IO_THREADS))
        start = time.perf_counter()
        list(pool.map(work, range(IO_THREADS), [False] * IO_THREADS))
        seconds = time.perf_counter() - start
    for path in folder.glob("disk.*"):
        path.unlink()
    return 2 * 12 * IO_THREADS * size / seconds


def summary(store: Path) -> dict[str, Any]:
    lines = list(read_metrics(store))
    keys = ("seconds", *TIME_LABELS, "disk_read_bytes", "disk_write_bytes", "cache_hit_rate")
    status = json.loads((store / "status.json").read_text())
    return {
        "device": status["device"],
        "cache_bytes": status["cache_bytes"],
        "tokens": lines[-1]["tokens"],
        **{key: round(statistics.mean(line[key] for line in lines[WARM_STEPS:]), 3) for key in keys},
        "each_step_seconds": [round(line["seconds"], 3) for line in lines],
        "each_loss": [round(line["loss"], 5) for line in lines],
        "peak_gpu_bytes": lines[-1]["peak_gpu_bytes"],
    }


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, exists=True, path_type=Path))
@click.option("--host-memory", "budgets", multiple=True, default=["3.5GiB", "40GiB"], help="One case for each.")
@click.option("--sequences", default=16, help="In a step. 16 makes 32k tokens.")
@click.option("--steps", default=3, help="Timed steps, after two that warm up.")
@click.option("--traces", type=click.Path(file_okay=False, exists=True, path_type=Path), help="Folder for timelines.")
def main(folder: Path, budgets: tuple[str, ...], sequences: int, steps: int, traces: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        store, data = scratch / "store", scratch / "rows.jsonl"
        (scratch / "config.json").write_text(json.dumps(CONFIG))
        rows = np.random.default_rng(0).integers(0, 32000, (sequences * (WARM_STEPS + steps), LENGTH))
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
        print(json.dumps({"disk_bytes_per_second": round(disk_bytes_per_second(scratch))}), flush=True)
        print(json.dumps({"convert_peak_host_bytes": run("convert", scratch, store, "--random-init")}), flush=True)
        for budget in budgets:
            peak = run("train", store, "--data", data, "--batch-size", sequences, "--host-memory", budget, "--no-save")
            print(json.dumps({"host_memory": budget, "peak_host_bytes": peak} | summary(store)), flush=True)
            if traces:
                run("stats", store, "--trace", traces / f"trace-{budget}.json")


if __name__ == "__main__":
    main()
