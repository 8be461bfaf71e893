"""The kinds of value that options take, each read from text or from a Python value."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from megatrain_tiered.common.nesting import MAX_DEPTH, nests_too_deeply
from megatrain_tiered.common.quantities import NUMBER_LIMIT, parse_size

_REGEX_SIGNS = re.compile(r"[*+?|()\[\]{}^$\\]")


@dataclass(frozen=True)
class Kind:
    """A type of value. `parse` takes it as text or as a Python value, and raises ValueError with what it must be."""

    metavar: str
    parse: Callable[[Any], Any]


def number_kind(convert: type, accepts: Callable[[float], bool], requirement: str) -> Kind:
    def parse(value: Any) -> Any:
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise ValueError(requirement) from None
        except OverflowError:
            number = math.inf
        if number > NUMBER_LIMIT and (convert is int or math.isinf(number)):
            raise ValueError(f"{requirement}, and below {'2^63' if convert is int else '1e308'}")
        if isinstance(value, bool) or not math.isfinite(number) or convert(number) != number or not accepts(number):
            raise ValueError(requirement)
        return min(int(number), NUMBER_LIMIT - 1) if convert is int else number  # a float rounds sys.maxsize up

    return Kind("N" if convert is int else "X", parse)


def _interval(value: Any) -> float:
    requirement = "a whole number of 1 or more, or a share between 0 and 1"
    number = number_kind(float, lambda x: x > 0 and (x < 1 or x.is_integer()), requirement).parse(value)
    return number if number < 1 else int(number)


def choice_kind(*choices: str) -> Kind:
    def parse(value: Any) -> str:
        value = "off" if value is False else value  # YAML reads a bare `off` as false
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value

    return Kind("|".join(choices) if len(choices) <= 4 else "NAME", parse)


def text_kind(metavar: str) -> Kind:
    def parse(value: Any) -> str:
        if not isinstance(value, str | os.PathLike) or value == "":
            raise ValueError("text that is not empty")
        return os.path.expanduser(value)  # noqa: PTH111 (Path would rewrite patterns and names that are no paths)

    return Kind(metavar, parse)


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _mapping(value: Any) -> dict[str, Any]:
    try:
        mapping = dict(json.loads(value) if isinstance(value, str) else value)
        if not nests_too_deeply(mapping):
            return {key: _as_number(each) for key, each in json.loads(json.dumps(mapping)).items()}
    except (TypeError, ValueError):
        raise ValueError('a JSON object, such as {"min_lr_rate": 0.1}') from None
    except RecursionError:
        pass
    raise ValueError(f"a JSON object that nests at most {MAX_DEPTH} levels")


def _as_number(value: Any) -> Any:
    """Convert text that spells a number, and leave other values alone. YAML 1.1 reads 1e-1 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


SWITCH = Kind("", _switch)
SIZE = Kind("SIZE", parse_size)
COUNT = number_kind(int, lambda n: n >= 1, "a whole number of 1 or more")
WHOLE = number_kind(int, lambda n: n >= 0, "a whole number of 0 or more")
INTERVAL = Kind("N", _interval)
POSITIVE = number_kind(float, lambda x: x > 0, "a number above 0")
NON_NEGATIVE = number_kind(float, lambda x: x >= 0, "a number of 0 or more")
FRACTION = number_kind(float, lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")
SHARE_OR_COUNT = Kind("X", _interval)
MAPPING = Kind("JSON", _mapping)


def is_pattern(value: str) -> bool:
    return bool(_REGEX_SIGNS.search(value))


def split_names(values: Iterable[str]) -> tuple[str, ...]:
    """Split lists that are typed as one value, such as q_proj,v_proj. A regular expression stays whole."""
    names = ([value] if is_pattern(value) else re.findall(r"[^\s,]+", value) for value in values)
    return tuple(dict.fromkeys(chain.from_iterable(names)))
