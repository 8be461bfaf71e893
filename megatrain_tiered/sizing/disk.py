"""What a run asks of the disk: its space, and the time of a commit."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatrain_tiered.actions import Action
from megatrain_tiered.chunks import Mode
from megatrain_tiered.common.machine import free_bytes, require_space
from megatrain_tiered.common.quantities import format_size
from megatrain_tiered.operations import accesses_of
from megatrain_tiered.planes import DEFAULT_PLANES, SPILLS
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.store import files
from megatrain_tiered.store.backends import aligned_buffer
from megatrain_tiered.store.threads import IO_THREADS
from megatrain_tiered.store.writer import Writer

logger = logging.getLogger(__name__)

_ZARR_SECONDS_PER_UNIT = 0.05
SPACE_FIX = "Free some space, add a --work-dir on another drive, or lower --save-total-limit."


class Demand(NamedTuple):
    """The bytes that a step changes, over all ranks."""

    state: int
    spills: int  # that pass through the cache
    uncached: int  # of both, that no memory has room for

    @classmethod
    def of(cls, scheduler: Scheduler, *, step_bytes: int, cache_bytes: int) -> "Demand":
        """Work out the demand from one rank's schedule and cache, since the ranks' shares are about equal."""
        operations = [each for each in scheduler.step([step_bytes], update=True) if each.action is not Action.FILL]
        accesses, in_tier = accesses_of(operations), (each for op in operations for each in op.tier_accesses)
        state, kept = (sum(each.nbytes for each in part if each.changes_state) for part in (accesses, in_tier))
        spills = sum({chunk: nbytes for chunk, _, nbytes in accesses if chunk.plane in SPILLS}.values())
        return cls(*(scheduler.ranks * each for each in (state + kept, spills, max(0, state + spills - cache_bytes))))

    def by_drive(
        self, store: Path, work_folders: Sequence[Path], *, commits: int, keep: int, existing_checkpoints: int = 0
    ) -> dict[Path, int]:
        """Return the most that a run adds to each drive. `existing_checkpoints` does not count step 0.

        A commit renames the work on the store's own drive, and copies the rest.
        """
        work = self.uncached if commits == 0 else self.state + min(self.spills, self.uncached)
        drives = {_drive(folder): folder for folder in (*work_folders, store)}
        needs = dict.fromkeys(drives.values(), 0)
        needs[store] = min(commits, max(1, keep + 1 - existing_checkpoints)) * self.state
        for folder in work_folders:
            drive = drives[_drive(folder)]
            needs[drive] += (work - self.state * (drive == store and commits > 0)) // len(work_folders)
        return needs


def space_fix(scheduler: Scheduler) -> str:
    exact = tuple(scheduler.planes) == DEFAULT_PLANES and not scheduler.adapters
    return SPACE_FIX + " With --lean and no --optim, a checkpoint takes 5 bytes a parameter instead of 12." * exact


def nearest_folder(path: Path) -> Path:
    """Return the path, or the nearest folder above it that exists."""
    return next(each for each in (path, *path.absolute().parents) if each.is_dir())


def _drive(path: Path) -> int:
    return nearest_folder(path).stat().st_dev


def check_run_space(
    writer: Writer,
    scheduler: Scheduler,
    *,
    step_bytes: int,
    cache_bytes: int,
    commits: int | None,
    keep: int,
    local_ranks: int,
) -> None:
    """Refuse a run that is sure to fill a drive, and warn of one that may. `commits` is None if it saves by time.

    A drive other than the store's is taken to be this machine's own, and to hold the work of its `local_ranks`.
    """
    store, demand = writer.store, Demand.of(scheduler, step_bytes=step_bytes, cache_bytes=cache_bytes)
    existing_checkpoints = len([step for step in store.steps() if step > 0])
    by_drive = partial(
        demand.by_drive, store.path, writer.work_folders, keep=keep, existing_checkpoints=existing_checkpoints
    )
    for path, needed in by_drive(commits=1 if commits is None else commits).items():
        share = needed if path == store.path else needed * local_ranks // scheduler.ranks
        require_space(path, share, "This run", space_fix(scheduler))
    if commits is None and (needed := by_drive(commits=keep + 1)[store.path]) > (free := free_bytes(store.path)):
        logger.warning(
            "If it runs long enough to save more than once, this run will need %s at %s, where %s is free.",
            *(format_size(needed), store.path, format_size(free)),
        )


def estimate_commit_seconds(writer: Writer, scheduler: Scheduler) -> float:
    """Estimate a commit's time as if the cache held nothing, from the time that a few chunks take to become durable."""
    layout = writer.store.layout
    buffer = aligned_buffer(layout.chunk_bytes)
    paths = [writer.work_folders[0] / f"trial.{number}" for number in range(IO_THREADS)]

    def write(path: Path) -> None:
        writer.backend.write(path, buffer, len(buffer))
        files.sync(path)

    with files.explained("write", paths[0]), ThreadPoolExecutor(IO_THREADS) as pool:
        start = time.perf_counter()
        list(pool.map(write, paths))
        seconds_per_chunk = (time.perf_counter() - start) / len(paths)
        list(pool.map(Path.unlink, paths))
    accesses = (
        access for operation in scheduler.update() for access in (*operation.accesses, *operation.tier_accesses)
    )
    transfers = sum(1 + (access.mode is Mode.UPDATE) for access in accesses)
    return transfers * seconds_per_chunk + _ZARR_SECONDS_PER_UNIT * len(layout.units)
