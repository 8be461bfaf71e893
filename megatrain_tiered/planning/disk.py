"""What a run asks of the disk: its space, and the time of a commit."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from megatrain_tiered.chunks import SPILLS, Mode
from megatrain_tiered.machine import free_bytes, require_space
from megatrain_tiered.quantities import format_size
from megatrain_tiered.schedule import Scheduler, accesses_of
from megatrain_tiered.store import files
from megatrain_tiered.store.backends import IO_THREADS, aligned_buffer
from megatrain_tiered.store.writer import Writer

logger = logging.getLogger(__name__)

_ZARR_SECONDS_PER_UNIT = 0.05


def check_run_space(
    writer: Writer, scheduler: Scheduler, *, step_bytes: int, cache_bytes: int, commits: int | None, keep: int
) -> None:
    """Refuse a run that is sure to fill a drive, and warn of one that may. `commits` is None if it saves by time."""
    accesses = accesses_of(scheduler.step([step_bytes], update=True))
    state = sum(access.nbytes for access in accesses if access.mode is Mode.UPDATE)
    spills = sum(access.nbytes for access in accesses if access.mode is Mode.CREATE and access.chunk.plane in SPILLS)
    uncached = max(0, state + spills - cache_bytes)
    work = uncached if commits == 0 else state + min(spills, uncached)
    store = writer.store
    held = len([step for step in store.steps() if step > 0])

    def by_drive(commits: int) -> dict[Path, int]:
        """A commit renames the work on the store's own drive, and copies the rest."""
        drives = {folder.stat().st_dev: folder for folder in (*writer.work_folders, store.path)}
        needs = dict.fromkeys(drives.values(), 0)
        checkpoints = min(commits, max(1, keep + 1 - held))
        needs[store.path] = checkpoints * state
        for folder in writer.work_folders:
            drive = drives[folder.stat().st_dev]
            needs[drive] += (work - state * (drive == store.path and commits > 0)) // len(writer.work_folders)
        return needs

    fix = "Free some space, add a --work-dir on another drive, or lower --save-total-limit."
    for path, needed in by_drive(1 if commits is None else commits).items():
        require_space(path, needed, "This run", fix)
    if commits is None and (needed := by_drive(keep + 1)[store.path]) > (free := free_bytes(store.path)):
        logger.warning(
            "If it runs long enough to save more than once, this run will need %s at %s, where %s is free.",
            *(format_size(needed), store.path, format_size(free)),
        )


def estimate_commit_seconds(writer: Writer, scheduler: Scheduler) -> float:
    """As if the cache held nothing, from the time that a few chunks take to become durable."""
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
    transfers = sum(1 + (access.mode is Mode.UPDATE) for access in accesses_of(scheduler.update()))
    return transfers * seconds_per_chunk + _ZARR_SECONDS_PER_UNIT * len(layout.units)
