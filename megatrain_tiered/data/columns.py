"""Which column holds which field, and which layout the fields make up."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megatrain_tiered.data.records import RowError, shown
from megatrain_tiered.errors import OptionError

# Each layout with its required and its optional fields. Of several that match, the first is used.
PREFERENCE, WEIGHT = "preference", "weight"
LAYOUTS = {
    PREFERENCE: (
        ("chosen", "rejected"),
        (
            "prompt",
            "messages",
            "conversations",
            "instruction",
            "input",
            "system",
            "tools",
            "functions",
            "chat_template_kwargs",
        ),
    ),
    "input_ids": (("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    "messages": (("messages",), ("system", "tools", "functions", "chat_template_kwargs")),
    "ShareGPT": (("conversations",), ("system", "tools", "functions", "chat_template_kwargs")),
    "prompt/completion": (("prompt", "completion"), ("system", "tools", "functions", "chat_template_kwargs")),
    "Alpaca": (("instruction", "output"), ("input", "system", "history", "tools", "functions")),
    "text": (("text",), ()),
}
FIELDS = tuple(dict.fromkeys(name for required, optional in LAYOUTS.values() for name in required + optional))
NEEDS_DPO = (
    "the columns chosen and rejected hold preference data, which `train` takes with --objective dpo. To use one answer "
    "alone, name its column: --column completion=chosen, or for whole chats messages=chosen or messages=messages."
)


def plain_name(column: Any) -> str:
    """Normalise a column's name: case, padding, and spaces or dashes for underscores make no difference."""
    return _plain(str(column))


@functools.lru_cache  # each message of each row asks for the same few
def _plain(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").replace("-", " ").casefold().split())


class Columns:
    """Finds a row's fields, under their own names or those that --column gives.

    Rows must be preference pairs if `pairs` is true, may be if it is None, and else are not. Rows that are `unanswered`
    need only their prompts.
    """

    def __init__(self, mappings: Sequence[str] = (), *, pairs: bool | None = False, unanswered: bool = False) -> None:
        self._pairs = pairs
        self._mapped: dict[str, str] = {}
        for mapping in mappings:
            name, _, column = mapping.partition("=")
            name = plain_name(name)
            if name not in (*FIELDS, WEIGHT) or not column.strip():
                raise OptionError(
                    f"--column is {mapping!r}, but must be FIELD=COLUMN, such as prompt=question. "
                    f"The fields are {', '.join(FIELDS)} and {WEIGHT}."
                )
            if self._mapped.setdefault(name, column) != column:
                raise OptionError(f"--column maps {name} to both {self._mapped[name]!r} and {column!r}. Keep one.")
        paired, own = set(LAYOUTS[PREFERENCE][0]), self._mapped.keys() - {WEIGHT}
        if pairs is False and own & paired:
            raise OptionError(f"--column maps {min(own & paired)}, which only --objective dpo reads.")
        self.names_its_answer = any(own & set(required) for required, _ in LAYOUTS.values())
        self._layouts = {
            layout: required[:1] if unanswered else required
            for layout, (required, optional) in LAYOUTS.items()
            if own <= {*required, *optional} and pairs in (None, layout == PREFERENCE)
        }
        if pairs and not self._layouts:
            raise OptionError(f"--column maps {' and '.join(sorted(own))}, but DPO reads prompt, chosen and rejected.")
        if not self._layouts:
            raise OptionError(
                f"--column maps {' and '.join(self._mapped)}, which belong to different layouts. Map those of one."
            )
        taken = {plain_name(column) for column in self._mapped.values()}
        self._wanted = {
            name: name for name in FIELDS if name not in taken and (pairs is not False or name not in paired)
        }
        self._wanted |= {name: plain_name(column) for name, column in self._mapped.items()}
        self._locate = functools.lru_cache(maxsize=256)(self._find)

    @property
    def has_weights(self) -> bool:
        return WEIGHT in self._mapped

    def is_field(self, name: Any) -> bool:
        return plain_name(name) in self._wanted.values()

    def has_layout(self, names: Iterable[Any]) -> bool:
        present = {plain_name(name) for name in names}
        return bool(self._matches({name for name, column in self._wanted.items() if column in present}))

    def used(self, names: Iterable[Any]) -> list[Any]:
        """Return those of `names` that hold a field. Raises RowError unless they make up a layout."""
        return list(dict.fromkeys(self._locate(tuple(names))[1].values()))

    def read(self, row: Mapping[Any, Any]) -> tuple[str, dict[str, Any]]:
        """Return the row's layout and its fields.

        A table has every column in every row, so empty ones do not decide.
        """
        layouts, located = self._locate(tuple(row))
        fields = {name: row[column] for name, column in located.items() if not _is_null(row[column])}
        for layout in layouts:
            if any(not isinstance(value := fields.get(name, ""), str) or value for name in self._layouts[layout]):
                return layout, fields
        return layouts[0], fields

    def unread(self, row: Mapping[Any, Any], layout: str) -> dict[Any, Any]:
        """Return the columns of a row that its layout has no use for."""
        required, optional = LAYOUTS[layout]
        located = self._locate(tuple(row))[1]
        read = {located[name] for name in (*required, *optional, WEIGHT) if name in located}
        return {column: value for column, value in row.items() if column not in read}

    def _matches(self, fields: set[str]) -> list[str]:
        return [layout for layout, required in self._layouts.items() if fields.issuperset(required)]

    def _find(self, names: tuple[Any, ...]) -> tuple[list[str], dict[str, Any]]:
        located = {}
        for name, wanted in self._wanted.items():
            found = [column for column in names if plain_name(column) == wanted]
            if len(found) > 1:
                found = [column for column in found if column == self._mapped.get(name)] or found
            if len(found) > 1:
                raise RowError(f"the columns {_listed(found)} could each be the field {name}. Rename or remove one.")
            if found:
                located[name] = found[0]
        for name, column in self._mapped.items():
            if name not in located:
                raise RowError(
                    f"--column {name}={column} names a column that is not here. The columns are {_listed(names)}."
                )
        layouts = self._matches(set(located))
        if not layouts and self._pairs:
            raise RowError(
                f"--objective dpo needs the columns chosen and rejected, and these are {_listed(names)}. "
                "Map other names with --column, such as --column chosen=better --column rejected=worse."
            )
        if not layouts and {"chosen", "rejected"} <= set(map(plain_name, names)):
            raise RowError(NEEDS_DPO)
        if not layouts:
            raise RowError(
                f"the columns ({_listed(names)}) match no layout. A row needs text; prompt and completion; messages; "
                "conversations; instruction and output; or input_ids. Map other names with --column, such as "
                "--column prompt=question --column completion=answer."
            )
        return layouts, located


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for a missing cell


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(map(shown, names[:12])) + (", ..." if len(names) > 12 else "") or "none"
