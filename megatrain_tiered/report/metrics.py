"""The files in which a run reports on itself. Other processes may read them at any time."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from megatrain_tiered.store import files

METRICS, STATUS, TIMELINE = "metrics.jsonl", "status.json", "timeline.json"
_LONGEST_LINE = 1 << 22  # a rank adds 250 bytes


def _lines(store: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each step with the offset at which its line ends. A line that a crash tore, and all after it, are left out."""
    if not (store / METRICS).exists():
        return
    with (store / METRICS).open("rb") as file:
        end = 0
        while line := file.readline(_LONGEST_LINE):
            try:
                metrics = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n") or not isinstance(metrics, dict) or not isinstance(metrics.get("step"), int):
                return
            end += len(line)
            yield metrics, end


def read_metrics(store: Path) -> Iterator[dict[str, Any]]:
    return (metrics for metrics, _ in _lines(store))


def cut_metrics(store: Path, step: int) -> None:
    """Drop the steps after `step`, which are about to be done again."""
    with files.explained("write", store / METRICS):
        end = max((end for metrics, end in _lines(store) if metrics["step"] <= step), default=0)
        with _appending(store / METRICS) as file:
            file.truncate(end)


def append_metrics(store: Path, metrics: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in metrics.items()}
    with files.explained("write", store / METRICS), _appending(store / METRICS) as file:
        file.write(json.dumps(plain).encode() + b"\n")


def _appending(path: Path) -> BinaryIO:
    """A store may come from anyone, so a link in it is not followed to a file outside."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666), "ab")


def sync_metrics(store: Path) -> None:
    with files.explained("write", store / METRICS):
        files.sync(store / METRICS)
        files.sync(store)


def replace_json(path: Path, document: Any) -> None:
    draft = path.with_name(f".{path.name}")
    with files.explained("write", path):
        draft.unlink(missing_ok=True)
        draft.write_text(json.dumps(document))
        draft.replace(path)


def read_json(path: Path) -> Any:
    """None if it is not there or was lost in a crash. These files are not synced, and no run depends on them."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
