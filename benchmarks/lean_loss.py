"""Compares the held-out loss of --lean with the default's, on SmolLM2-135M-Instruct and real chats.

    python -m benchmarks.lean_loss FOLDER

It prints a line of JSON for each run. The exit status is 1 if the means over the seeds differ by more than 0.01.
"""

import json
import sys
from itertools import product
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import click

import megatrain_tiered as mt
from benchmarks.speed import chats
from benchmarks.speed.workloads import WORKLOADS

_HELD_OUT_ROWS, _MOST_GAP = 256, 0.01


def held_out_loss(store: Path, rows: list[dict[str, Any]], steps: int, **options: Any) -> float:
    held_out, rest = rows[:_HELD_OUT_ROWS], rows[_HELD_OUT_ROWS:]
    mt.train(store, rest, max_steps=steps, warmup_steps=0.05, no_save=True, eval_data=held_out, **options)
    return mt.stats(store)["eval_loss"]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--checkpoint", type=click.Path(exists=True, path_type=Path), help="A copy of the model.")
@click.option("--steps", default=400, show_default=True)
@click.option("--seeds", default=2, show_default=True)
@click.option("--batch-size", default=12, show_default=True)
@click.option("--max-length", default=2048, show_default=True)
def main(folder: Path, checkpoint: Path | None, steps: int, seeds: int, **sizes: int) -> None:
    rows, losses = chats.docstring_chats(), {False: [], True: []}
    with TemporaryDirectory(dir=folder) as name:
        chats.write_source(WORKLOADS["small-chats"], Path(name, "source"), checkpoint, tiny=False)
        store = mt.convert(Path(name, "source"), Path(name, "store")).path
        for seed, lean in product(range(seeds), losses):
            losses[lean].append(held_out_loss(store, rows, steps, seed=seed, lean=lean, **sizes))
            print(json.dumps({"seed": seed, "lean": lean, "eval_loss": losses[lean][-1]}), flush=True)
    sys.exit(abs(mean(losses[True]) - mean(losses[False])) > _MOST_GAP)


if __name__ == "__main__":
    main()
