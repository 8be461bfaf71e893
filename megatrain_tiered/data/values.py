"""Checks of the values in a row."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from megatrain_tiered.data.records import MAX_ROW_CHARACTERS, MAX_ROW_TOKENS, RowError, shown, too_large


def as_text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"{name} is {shown(value)}, but must be a string.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_large()
    return value


def parsed(value: Any, name: str) -> Any:
    """`value`, or what it spells if it is a string: a table's cell holds a list as JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not as_text(value, name).strip():
        return None
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise RowError(f"{name} is the string {shown(value)}, which is not valid JSON ({error}).") from None


def as_list(value: Any, name: str) -> list[Any]:
    items = parsed(value, name)
    if not isinstance(items, list | tuple | None):
        raise RowError(f"{name} is {shown(value)}, but must be a list.")
    return list(items or ())


def as_object(value: Any, name: str) -> dict[str, Any]:
    members = parsed(value, name)
    if not isinstance(members, Mapping | None):
        raise RowError(f"{name} is {shown(value)}, but must be an object.")
    return dict(members or {})


def as_integers(value: Any, name: str, *, allow_bool: bool = False) -> np.ndarray:
    items = as_list(value, name)
    if len(items) > MAX_ROW_TOKENS:
        raise too_large(f"{MAX_ROW_TOKENS:,} tokens")
    kinds = set(map(type, items))
    if float in kinds:  # pandas writes 5 as 5.0
        items = [int(item) if type(item) is float and item.is_integer() else item for item in items]
        kinds = set(map(type, items))
    for kind in kinds:
        if not issubclass(kind, int | np.integer) or (kind is bool and not allow_bool):
            index = next(index for index, item in enumerate(items) if type(item) is kind)
            raise RowError(f"{name}[{index}] is {shown(items[index])}, but must be a whole number.")
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        raise RowError(f"{name} holds {shown(max(items, key=abs))}, which is far outside any vocabulary.") from None
