"""What became of the user's rows."""

from collections import Counter
from dataclasses import dataclass, field

EMPTY = "empty"
NO_ANSWER = "no assistant turn to train"
NO_LABEL = "no trained token"
TOO_LONG = "over --max-length"
CUT_OFF = "no trained token within --max-length"


@dataclass(frozen=True)
class Summary:
    rows_read: int
    sequences: int
    tokens: int
    trained_tokens: int
    truncated: int  # rows that were cut to the maximum length and kept
    split: int  # rows that were cut into several pieces
    dropped: dict[str, int]  # rows, by reason
    lost_tokens: int  # of kept rows: truncated ends, pieces with nothing to train, an unfinished last block
    layouts: dict[str, int]  # rows, by layout

    @property
    def layout(self) -> str:
        return " + ".join(self.layouts)

    def describe(self) -> str:
        first = (
            f"{_count(self.rows_read, 'row')} ({self.layout}) gave {_count(self.sequences, 'sequence')}: "
            f"{_count(self.tokens, 'token')}, {self.trained_tokens:,} of them trained."
        )
        changes = [
            f"{_count(n, 'row')} {what}" for what, n in (("truncated", self.truncated), ("split", self.split)) if n
        ]
        changes += [f"{_count(n, 'row')} dropped ({reason})" for reason, n in self.dropped.items()]
        if self.lost_tokens:
            changes.append(f"{_count(self.lost_tokens, 'token')} cut off")
        return f"{first}\n{', '.join(changes)}." if changes else first


@dataclass
class Tally:
    """A Summary while it is being counted."""

    rows_read: int = 0
    sequences: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0
    split: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    lost_tokens: int = 0
    layouts: Counter[str] = field(default_factory=Counter)

    def summary(self) -> Summary:
        return Summary(**{**vars(self), "dropped": dict(self.dropped), "layouts": dict(self.layouts)})


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
