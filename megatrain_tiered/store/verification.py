"""verify: every file of a store against its checksum, at the speed of the disk."""

import logging
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from megatrain_tiered.chunks import Chunk
from megatrain_tiered.errors import CorruptionError, ModelFileError, StoreError
from megatrain_tiered.progress import Meter, Progress, no_progress
from megatrain_tiered.store import files
from megatrain_tiered.store.backends import aligned_buffer, reading_backend
from megatrain_tiered.store.checkpoint import MANIFEST, Checkpoint, chunk_path
from megatrain_tiered.store.metadata import metadata_names
from megatrain_tiered.store.store import Store
from megatrain_tiered.store.threads import in_threads

logger = logging.getLogger(__name__)

_THREADS = 8  # each holds one chunk


@dataclass(frozen=True)
class Verification:
    intact: list[int]  # the steps of the checkpoints that are whole
    problems: list[str]  # a sentence for each file that is not


def verify(store: str | os.PathLike[str], *, progress: Progress = no_progress) -> Verification:
    """Read every checkpoint and the model's files. It changes nothing, and works during a run."""
    opened, intact, problems = Store.open(store), [], []
    try:
        opened.model_folder()
    except CorruptionError as error:
        problems.append(str(error))
    seen: set[int] = set()
    again = True
    while again:
        again = False
        for step in sorted(set(opened.steps()) - seen):
            seen.add(step)
            found = list(checkpoint_problems(opened, step, progress))
            if found and step not in opened.steps():
                again = True  # it was retired meanwhile, so it has a successor
                continue
            problems += found
            intact += [] if found else [step]
    if 0 not in seen:
        problems.append(f"{opened.checkpoint_path(0)} is missing.")
    return Verification(intact, problems)


def checkpoint_problems(store: Store, step: int, progress: Progress = no_progress) -> Iterator[str]:
    try:
        checkpoint = store.checkpoint(step)
    except StoreError as error:
        yield str(error)
        return
    with checkpoint:
        for name in metadata_names(store.layout, checkpoint.planes):
            path = checkpoint.path / name
            if not path.is_file() or files.file_checksum(path) != checkpoint.metadata.get(name):
                yield f"{path} is missing or damaged."
        yield from _chunk_problems(checkpoint, progress)


def _chunk_problems(checkpoint: Checkpoint, progress: Progress) -> Iterator[str]:
    layout, backend, own = checkpoint.layout, reading_backend(checkpoint.path / MANIFEST), threading.local()
    meter = Meter(progress, f"Verifying step {checkpoint.step}", sum(map(layout.used_bytes, checkpoint.checksums)))

    def check(chunk: Chunk) -> str | None:
        path = chunk_path(checkpoint.path, chunk)
        if chunk not in checkpoint.checksums:
            return f"{path} should not exist: that chunk is all zero." if path.exists() else None
        if not hasattr(own, "buffer"):
            own.buffer = aligned_buffer(layout.chunk_bytes)
        try:
            checkpoint.read(chunk, own.buffer[: layout.used_bytes(chunk)], backend)
        except StoreError as error:
            return str(error)
        size = path.stat().st_size
        return None if size == layout.chunk_bytes else f"{path} has {size} bytes instead of {layout.chunk_bytes}."

    problems = in_threads(check, layout.chunks(checkpoint.planes), _THREADS)
    with closing(problems):
        for chunk, problem in zip(layout.chunks(checkpoint.planes), problems, strict=True):
            if chunk in checkpoint.checksums:
                meter.advance(layout.used_bytes(chunk))
            if problem:
                yield problem


def advice(store: Store, intact: int | None) -> str:
    """What to do about a damaged checkpoint, given the newest one that is whole."""
    if intact is None:
        return "No checkpoint is intact. Restore the file from a copy, or convert the model again."
    if intact == store.steps()[-1]:
        return f"The newest intact checkpoint is step {intact}, from which `train` resumes."
    command = f"megatrain-tiered rollback {shlex.quote(str(store.path))} --step {intact}"
    return f"The newest intact checkpoint is step {intact}. Go back to it with `{command}`."


@contextmanager
def advising(store: Store, progress: Progress) -> Iterator[None]:
    """Add the newest intact checkpoint to the message of a CorruptionError."""
    try:
        yield
    except ModelFileError:
        raise
    except CorruptionError as error:
        logger.warning("%s Looking for the newest intact checkpoint.", error)
        whole = (step for step in reversed(store.steps()) if not any(checkpoint_problems(store, step, progress)))
        raise CorruptionError(f"{error} {advice(store, next(whole, None))}") from error
