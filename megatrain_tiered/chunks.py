"""A chunk, and an access to one: the terms that the store, the cache and the schedule share."""

from collections.abc import Container, Sequence
from enum import Enum
from typing import NamedTuple

from megatrain_tiered.planes import SPILLS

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

    @property
    def changes_state(self) -> bool:
        """Whether it changes a chunk that belongs in a checkpoint."""
        return self.mode is not Mode.READ and self.chunk.plane not in SPILLS


class Course(NamedTuple):
    """What the cache knows of a schedule."""

    accesses: Sequence[Access]
    forecast: Sequence[Access] = ()  # what will likely follow
    turns: Sequence[int] = ()  # the places within those two, end to end, where forward or a pass ends
    exposed: Container[str] = ()  # the units whose misses no compute would hide


def overlaps(spans: tuple[Span, ...], start: int, stop: int) -> list[Span]:
    """Return the parts of `spans` that lie between `start` and `stop`."""
    return [(max(low, start), min(high, stop)) for low, high in spans if low < stop and high > start]


def cut(stop: int, size: int, start: int = 0) -> list[Span]:
    return [(low, min(low + size, stop)) for low in range(start, stop, size)]
