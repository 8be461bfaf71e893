"""Reads the keys of a recipe, and gathers what there is to say about them instead of stopping at the first."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from megatrain_tiered.errors import quoted

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CLOSE = 0.82  # difflib's ratio. Below it, names that only share a prefix are suggested
_MOST_SUGGESTIONS = 100


@dataclass
class Findings:
    """What a recipe's reader must be told."""

    problems: list[str] = field(default_factory=list)  # each refuses the recipe
    differences: list[str] = field(default_factory=list)  # where the run is not quite that of the other tool
    ignored: list[str] = field(default_factory=list)  # names of keys


@dataclass(frozen=True)
class Table:
    """The keys of a tool that no option stands for."""

    ignored: tuple[str, ...] = ()  # patterns of keys that do not change the result
    lacking: tuple[str, ...] = ()  # patterns of keys that do, unless they are false or 0
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # keys that are harmless with these values

    def __or__(self, other: "Table") -> "Table":
        return Table(self.ignored + other.ignored, self.lacking + other.lacking, {**self.only, **other.only})


def is_empty(value: Any) -> bool:
    return value is None or value in ("", "None", "null", [], {})


def truth(value: Any) -> Any:
    """Convert text that spells true or false, and leave other values alone."""
    return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value


def suggestion(name: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(names), n=1, cutoff=_CLOSE)
    return f" Did you mean {close[0]}?" if close else ""


class Keys:
    """A mapping of a recipe. Each key is taken once, and a bad value gives a problem and the default."""

    def __init__(self, values: Mapping[Any, Any], findings: Findings, prefix: str = "") -> None:
        self.findings, self._prefix = findings, prefix
        self._values = {str(key): value for key, value in values.items() if not is_empty(value)}
        self._known: set[str] = set()
        self._empty_lists = {key for key, value in values.items() if value == []}
        findings.ignored += [f"{prefix}{key}" for key, value in values.items() if is_empty(value)]

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def take(self, key: str, default: Any = None) -> Any:
        self._known.add(key)
        return self._values.pop(key, default)

    def take_empty_list(self, key: str) -> bool:
        """Whether the key is `[]`, where that does not mean the same as leaving it out."""
        if found := key in self._empty_lists:
            self.findings.ignored.remove(self._prefix + key)
        return found

    def spelling(self, *keys: str) -> str:
        """Return the first of several names for one thing that is there. The others are then ignored."""
        found = next((key for key in keys if key in self), keys[0])
        self.ignore(*(key for key in keys if key != found))
        return found

    def ignore(self, *keys: str) -> None:
        self.findings.ignored += [self._prefix + key for key in keys if self.take(key) is not None]

    def refuse(self, key: str, reason: str) -> None:
        self.findings.problems.append(f"{self._prefix}{key} {reason}")

    def invalid(self, key: str, value: Any, requirement: str) -> None:
        self.refuse(key, f"is {quoted(value)}, but must be {requirement}.")

    def require(self, key: str) -> None:
        if key not in self:
            self.refuse(key, "is missing. Add it.")

    def switch(self, key: str, default: Any = False) -> Any:
        value = truth(self.take(key, default))
        if value is default or value in (True, False):
            return value if value is default else bool(value)
        self.invalid(key, value, "true or false")
        return default

    def number(self, key: str, default: Any = None) -> Any:
        """Take a number of 0 or more. A whole one comes as an int."""
        if (value := self.take(key)) is None:
            return default
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if 0 <= number < 2**63:
            return int(number) if number.is_integer() else number
        self.invalid(key, value, "a number of 0 or more")
        return default

    def count(self, key: str, default: Any = None) -> Any:
        value = self.peek(key)
        problems = len(self.findings.problems)
        number = self.number(key)
        if value is None or (isinstance(number, int) and number >= 1):
            return number or default
        del self.findings.problems[problems:]
        self.invalid(key, value, "a whole number of 1 or more")
        return default

    def text(self, key: str, default: Any = None) -> Any:
        value = self.take(key)
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return str(value)
        if value is not None:
            self.invalid(key, value, "text")
        return default

    def choice(self, key: str, choices: Collection[str], default: Any = None) -> Any:
        value = self.take(key)
        value = "no" if value is False and "no" in choices else value  # YAML reads a bare `no` as false
        if isinstance(value, str) and value in choices:
            return value
        if value is not None:
            self.invalid(key, value, f"one of {', '.join(choices)}")
        return default

    def names(self, key: str, *, commas: bool = False) -> list[str]:
        """Take one name or a list of them. With `commas`, a text may list several."""
        value = self.take(key, [])
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) and name for name in names):
            self.invalid(key, value, "a name or a list of names")
            return []
        return [part.strip() for name in names for part in name.split(",") if part.strip()] if commas else names

    def mapping(self, key: str) -> dict[Any, Any]:
        if isinstance(value := self.take(key, {}), dict):
            return value
        self.invalid(key, value, "a mapping of keys to values")
        return {}

    def section(self, key: str) -> "Keys":
        return Keys(self.mapping(key), self.findings, f"{self._prefix}{key}.")

    def sections(self, key: str) -> list["Keys"]:
        value = self.take(key, [])
        if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
            self.invalid(key, value, "a list of mappings")
            return []
        return [Keys(each, self.findings, f"{self._prefix}{key}[{index}].") for index, each in enumerate(value)]

    def finish(self, table: Table | None = None) -> None:
        """Sort the keys that nothing has taken into those that are ignored and those that are refused."""
        table = table or Table()
        known = self._known | {name for name in (*table.ignored, *table.lacking, *table.only) if "*" not in name}
        for key, value in self._values.items():
            lacking = any(fnmatchcase(key, pattern) for pattern in table.lacking)
            if key in table.only and truth(value) not in table.only[key]:
                allowed = " or ".join(_as_yaml(each) for each in table.only[key] if not isinstance(each, list))
                self.refuse(key, f"is {quoted(value)}, but only {allowed} is supported.")
            elif lacking and truth(value) not in (False, "0"):
                self.refuse(key, f"is {quoted(value)}, which would change the result and is not supported. Remove it.")
            elif lacking or key in table.only or any(fnmatchcase(key, pattern) for pattern in table.ignored):
                self.findings.ignored.append(self._prefix + key)
            else:
                hint = suggestion(key, known) if len(self.findings.problems) < _MOST_SUGGESTIONS else ""
                self.refuse(key[:100], f"is not a known key.{hint}")
        self._values = {}


def _as_yaml(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
