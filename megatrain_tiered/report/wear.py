"""How much a run writes to its drives, and what would save some of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatrain_tiered.cache.simulation import Sample
from megatrain_tiered.common.quantities import format_size, format_written
from megatrain_tiered.schedule import Scheduler

DAY_SECONDS = 86400


def forecast_writes(scheduler: Scheduler, *, shape: list[int], cache_bytes: int, policy: str) -> dict[str, int]:
    """Predict what a steady step writes: as it is, with twice the cache, and for the same tokens in half the steps.

    `shape` has the bytes of each micro-batch's hidden states.
    """
    scheduler, slots = replace(scheduler, joined=1), cache_bytes // scheduler.chunk_bytes
    step, doubled = (Sample(scheduler, each) for each in (shape, 2 * shape))
    return {
        "step_write_bytes": step.traffic(slots, policy).written.total(),
        "step_write_bytes_twice_the_cache": step.traffic(2 * slots, policy).written.total(),
        "step_write_bytes_twice_the_batch": doubled.traffic(slots, policy).written.total() // 2,
    }


def lean_saving(
    scheduler: Scheduler, lean_planes: Sequence[str], *, shape: list[int], memory_bytes: int, policy: str
) -> float:
    """Predict how many times fewer bytes a step would move with --lean, if cache and tier have `memory_bytes`."""
    now = replace(scheduler, joined=1, tier_chunks=frozenset())
    lean, slots = replace(now, planes=lean_planes, in_backward=True), memory_bytes // scheduler.chunk_bytes
    moved = [
        Sample(each, shape).traffic(max(slots, each.smallest_cache_slots), policy).disk_bytes for each in (now, lean)
    ]
    return moved[0] / moved[1] if moved[1] else math.inf


def savings(facts: dict[str, Any]) -> str:
    """Say what would save writes, from the forecast and the cache's sizes. It is empty if steps write nothing."""
    if not facts.get("step_write_bytes"):
        return ""

    def saved(key: str) -> str:
        return format_written(max(0, facts["step_write_bytes"] - facts[key]) * facts["total_steps"])

    return (
        f"Twice the --batch-size would save {saved('step_write_bytes_twice_the_batch')}, "
        f"{format_size(facts['cache_bytes'])} more cache {saved('step_write_bytes_twice_the_cache')}, "
        f"and a cache of {format_size(facts['full_cache_bytes'])} all but the checkpoints."
    )
