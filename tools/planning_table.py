"""Rewrites the projections at the end of docs/planning.md: `python -m tools.planning_table`. It takes a few minutes."""

import json
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import megatrain_tiered as mt
from benchmarks.depth import MODELS

PAGE = Path(__file__).parent.parent / "docs" / "planning.md"
MARKER = "<!-- The rest of this page is written by tools/planning_table.py. -->\n"
CONFIGS = MODELS | {
    "gpt-oss-120b": {"model_type": "gpt_oss", "dtype": "bfloat16"}
}  # transformers' defaults are its sizes
_COLUMNS = "seconds a step | tokens a second | waiting for the disk | tokens to hide it | TB written a day | TB of disk"


def projected(model: str, host_memory: str, disk_bandwidth: str, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIGS[model]))
        machine = {"gpu_model": "H200", "host_memory": host_memory, "disk_bandwidth": disk_bandwidth}
        return mt.plan(folder, torch_compile=True, **machine, **options)


def _row(labels: tuple[object, ...], plan: dict[str, Any]) -> str:
    if not plan["fits"]:
        raise SystemExit(f"{labels} does not fit: {plan['problems']}")
    seconds, hiding = plan["step_seconds"], plan["hiding_tokens"]
    too_many = ", too many for the GPU" * any("does not fit" in sentence for sentence in plan["advice"])
    cells = (
        *labels,
        f"{seconds:,.0f}",
        f"{plan['tokens_per_second']:,.0f}",
        f"{plan['disk_wait_seconds'] / seconds:.0%}",
        "never" if hiding is None else f"{hiding / 1000:,.0f}k{too_many}" if hiding else "no disk",
        f"{plan['write_bytes_per_day'] / 1e12:,.0f}",
        f"{plan['disk_bytes'] / 1e12:.1f}",
    )
    return f"| {' | '.join(map(str, cells))} |\n"


def _heading(title: str, labels: str) -> str:
    columns = f"{labels} | {_COLUMNS}"
    return f"\n### {title}\n\n| {columns} |\n|{' --- |' * (columns.count('|') + 1)}\n"


def page() -> str:
    text = PAGE.read_text().partition(MARKER)[0] + MARKER
    text += _heading("One H200, 131k tokens a step (projected)", "model | RAM | disk")
    for case in product(MODELS, ("64GB", "256GB", "1.5TB"), ("7GB/s", "28GB/s")):
        text += _row(case, projected(*case))
    text += _heading("Eight H200 with 1.5TB of RAM and 28GB/s of disk (projected)", "model | batch size")
    for model, batch_size in product(("123B", "gpt-oss-120b"), (64, 512)):
        text += _row((model, batch_size), projected(model, "1.5TB", "28GB/s", gpus=8, batch_size=batch_size))
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
