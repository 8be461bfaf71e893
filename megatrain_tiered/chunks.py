"""The names that every tier uses for a piece of data."""

from enum import Enum
from typing import NamedTuple

WEIGHT, REMAINDER, EXP_AVG, EXP_AVG_SQ = "weight", "remainder", "exp_avg", "exp_avg_sq"
GRADIENT, ACTIVATION = "gradient", "activation"

ITEM_BYTES = {WEIGHT: 2, REMAINDER: 2, EXP_AVG: 4, EXP_AVG_SQ: 4}
"""The planes of a checkpoint, and the bytes of one element in each."""

MASTER_PLANES = (WEIGHT, REMAINDER)
SPILLS = (GRADIENT, ACTIVATION)
"""These travel like planes, but live for less than a step and are in no checkpoint."""

ALIGNMENT = 4096
"""Tensors start at a multiple of this many elements, and disk requests span a multiple of this many bytes."""

Span = tuple[int, int]
"""Start and stop of a range."""


class Chunk(NamedTuple):
    unit: str
    plane: str
    number: int


class Mode(Enum):
    READ = "read"
    UPDATE = "update"  # read, then overwritten
    CREATE = "create"  # written, with no earlier contents
    CONSUME = "consume"  # read for the last time


class Access(NamedTuple):
    chunk: Chunk
    mode: Mode
    nbytes: int


def overlaps(spans: tuple[Span, ...], start: int, stop: int) -> list[Span]:
    """The parts of `spans` that lie between `start` and `stop`."""
    return [(max(low, start), min(high, stop)) for low, high in spans if low < stop and high > start]


def cut(stop: int, size: int, start: int = 0) -> list[Span]:
    return [(low, min(low + size, stop)) for low in range(start, stop, size)]
