"""Tokenises the user's data once into a cache on disk, and reads sequences from its memory map."""

import dataclasses
import errno
import logging
import math
import mmap
import operator
import shutil
import uuid
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from megatrain_tiered.common.machine import frozen_heap
from megatrain_tiered.common.progress import Progress, no_progress
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data import token_cache
from megatrain_tiered.data.pipeline import Pipeline
from megatrain_tiered.data.records import ModelText, Row
from megatrain_tiered.data.sources import DataSource
from megatrain_tiered.data.summary import Summary
from megatrain_tiered.errors import BudgetError, DataError, OptionError

__all__ = [
    "DataSource",
    "Dataset",
    "InMemory",
    "ModelText",
    "Row",
    "Selection",
    "Sequences",
    "Summary",
    "load_dataset",
    "split_off",
]

logger = logging.getLogger(__name__)

# A page fault maps its neighbours too, but never beyond one page table.
_FAULT_REACH_BYTES = mmap.PAGESIZE * (mmap.PAGESIZE // 8)


class Sequences(Protocol):
    """What a run needs of its data."""

    lengths: np.ndarray
    longest_answer: int

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Selection:
    """Some sequences of a dataset, in the order of `indices`, and numbered anew."""

    def __init__(self, source: Sequences, indices: np.ndarray) -> None:
        self._source, self._indices = source, indices
        self.lengths, self.longest_answer = source.lengths[indices], source.longest_answer

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Row:
        return dataclasses.replace(self._source[int(self._indices[index])], number=index)


class InMemory:
    """Sequences of one document each, kept end to end in 8 bytes a token."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._elements, lengths = array("i"), array("q")
        for row in rows:
            self._elements.frombytes(np.concatenate([row.input_ids, row.labels], dtype=np.intc).tobytes())
            lengths.append(len(row.input_ids))
        self.lengths, self.longest_answer = np.array(lengths), 0
        self._ends = 2 * np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        length, end = int(self.lengths[index]), int(self._ends[index])
        elements = np.array(self._elements[end - 2 * length : end], dtype=np.int64)
        return Row(elements[:length], elements[length:], (length,), number=index)


def held_out_count(split: float, sequences: int) -> int:
    """Return how many sequences --eval-split holds out. A share is rounded up, as in `datasets`."""
    count = math.ceil(split * sequences if split < 1 else split)
    if count >= sequences:
        raise OptionError(f"--eval-split {split:g} leaves none of the {sequences:,} sequences to train on. Lower it.")
    return count


def split_off(dataset: Sequences, split: float, seed: int) -> list[Sequences]:
    """Return the sequences to train on and those to evaluate on, each in the order of the data."""
    return [Selection(dataset, numbers) for numbers in split_numbers(len(dataset), split, seed)]


def split_numbers(sequences: int, split: float, seed: int) -> list[np.ndarray]:
    # RandomState, since numpy promises that its stream never changes, and resuming relies on that.
    order, count = np.random.RandomState(seed).permutation(sequences), held_out_count(split, sequences)
    return [np.sort(order[count:]), np.sort(order[:count])]


class Dataset:
    """The sequences of one cache. Reading them leaves no pages resident."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder = folder
        self.fingerprint: str = token_cache.digest(manifest["hashes"])
        self.summary = Summary(**manifest["summary"])
        self.chat_template: str | None = manifest["chat_template"]
        self.stop_token_ids: tuple[int, ...] = tuple(manifest["stop_token_ids"])
        self.revised: bool = manifest["revised"]  # whether readers of revision 1 may have made other tokens of it
        self.longest_answer: int = manifest["longest_answer"]  # with its prompt, if the rows are pairs; else 0
        self._weighted: bool = manifest["weighted"]
        self._sequences, self._ends, self._lengths = (_map(folder / name) for name in token_cache.FILES)
        # A map of its own, which lives as long as the array does.
        self.lengths: np.ndarray = np.frombuffer(_map(folder / token_cache.LENGTHS), token_cache.INDEX)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[operator.index(index)]
        ends = _read(self._ends, token_cache.INDEX, max(index - 1, 0), index + 1)
        (length,) = _read(self._lengths, token_cache.INDEX, index, index + 1)
        elements = _read(self._sequences, token_cache.ELEMENT, int(ends[0]) if index else 0, int(ends[-1]))
        documents, weights = (
            np.split(elements[2 * length :], 2) if self._weighted else (elements[2 * length :], elements[:0])
        )
        described = tuple(documents.tolist()), tuple(weights.astype(np.int32).view(np.float32).tolist())
        return Row(
            elements[:length], elements[length : 2 * length], *described, bool(self.longest_answer), number=index
        )

    def close(self) -> None:
        for mapped in (self._sequences, self._ends, self._lengths):
            mapped.close()

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_dataset(
    source: DataSource,
    model: ModelText,
    options: TrainOptions,
    cache_folder: Path,
    progress: Progress = no_progress,
    *,
    workers: int = 0,
) -> Dataset:
    """Return the data's sequences, from the cache in `cache_folder` if it is current.

    Other caches there are removed.
    """
    pipeline = Pipeline(source, model, options, workers)
    identity = pipeline.identity()
    key = uuid.uuid4().hex if identity is None else token_cache.digest(identity)
    folder = cache_folder / f"tokens-{key}"
    try:
        with token_cache.locked(cache_folder):
            manifest = token_cache.verified_manifest(folder, key)
            if manifest is None:
                if folder.exists():
                    logger.warning("The token cache %s is damaged, so the data is tokenised again.", folder)
                    shutil.rmtree(folder)
                manifest = _build(pipeline, folder, key, progress)
            else:
                Summary(**manifest["summary"]).warn_again()
            token_cache.remove_others(folder)
            return Dataset(folder, manifest)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BudgetError(
                f"There is no room for the token cache in {cache_folder} ({error.strerror}). "
                f"It takes 8 bytes a token, and had reached {pipeline.tally.tokens:,} tokens. Free some space."
            ) from None
        raise DataError(f"The token cache cannot be written to {cache_folder}: {error.strerror}.") from None
    except _SourceFailed as failed:
        raise failed.args[0] from None


class _SourceFailed(Exception):
    """Carries an OSError of the caller's own iterable past the handling of the cache's."""


def _rows(pipeline: Pipeline, progress: Progress) -> Iterator[Row]:
    try:
        yield from pipeline.rows(progress)
    except OSError as error:
        raise _SourceFailed(error) from None


def _build(pipeline: Pipeline, folder: Path, key: str, progress: Progress) -> dict[str, Any]:
    staging = folder.with_name(token_cache.STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        with frozen_heap():
            hashes = token_cache.write_sequences(staging, _rows(pipeline, progress))
        manifest = {
            "key": key,
            "hashes": hashes,
            "summary": dataclasses.asdict(pipeline.tally.summary()),
            "chat_template": pipeline.encoder.maker.chat_template,
            "stop_token_ids": sorted(pipeline.encoder.stop_ids),
            "longest_answer": pipeline.longest_answer,
            "weighted": pipeline.weighted,
            "revised": pipeline.tally.revised,
        }
        token_cache.write_manifest(staging, manifest)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return manifest


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read(mapped: mmap.mmap, dtype: np.dtype[Any], start: int, end: int) -> np.ndarray:
    """Return a copy of the elements from `start` to `end`, as int64."""
    first, last = start * dtype.itemsize, end * dtype.itemsize
    values = np.frombuffer(mapped[first:last], dtype).astype(np.int64)
    low = max(0, first - first % mmap.PAGESIZE - _FAULT_REACH_BYTES)
    mapped.madvise(mmap.MADV_DONTNEED, low, min(last + _FAULT_REACH_BYTES, len(mapped)) - low)
    return values
