"""What passes between the stages of the data layer: records, examples, and rows of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatrain_tiered.errors import DataError

NOT_TRAINED = -100
MAX_ROW_CHARACTERS = 32_000_000
MAX_ROW_TOKENS = 8_000_000

Message = dict[str, Any]


@dataclass(frozen=True)
class ModelText:
    """What the data layer needs to know of the model."""

    folder: Path  # holds config.json and, maybe, tokenizer files and a chat template
    vocab_size: int  # rows of the embedding
    max_length: int


@dataclass(frozen=True)
class Row:
    """One sequence as the model sees it."""

    input_ids: np.ndarray  # int64
    labels: np.ndarray  # int64, unshifted, so labels[0] is never trained whatever it holds
    document_lengths: tuple[int, ...]  # sums to len(input_ids); several only under isolated packing

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != NOT_TRAINED))


class Record(NamedTuple):
    """One row of the user's data, as it was read."""

    place: str  # such as "train.jsonl, line 7"
    columns: Mapping[Any, Any]


class RowError(Exception):
    """What is wrong with a row, raised by code that does not know where the row came from."""

    def at(self, place: str) -> DataError:
        return DataError(f"{place}: {self}")


def too_large(limit: str = f"{MAX_ROW_CHARACTERS:,} characters") -> RowError:
    return RowError(f"the row is over the limit of {limit}. Cut it into several rows.")


@dataclass(frozen=True)
class Text:
    """Text that is trained after a prompt, which is not. A `text` row has no prompt."""

    text: str
    prompt: str | None = None


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[bool]  # one for each message
    tools: list[Any] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tokens:
    input_ids: np.ndarray
    labels: np.ndarray


Example = Text | Chat | Tokens


def shown(value: Any) -> str:
    """A value of the user's, short and inert enough for a message."""
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."
