"""The bytes that things take in a page, and keeping them within a budget."""

import numbers
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from kairkit.run.report.records import to_json

T = TypeVar("T")

_LONGEST_TEXT = 1000


def size_of(value: Any) -> int:
    """With a separator, and with "<" as the page escapes it."""
    text = to_json(value)
    return len(text) + 5 * text.count("<") + 2


def within(budget: int, parts: Iterable[T]) -> list[T]:
    """Each of `parts` for which there is still room."""
    kept = []
    for part in parts:
        if (size := size_of(part)) <= budget:
            kept.append(part)
            budget -= size
    return kept


def clipped(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def is_cell(value: Any) -> bool:
    return isinstance(value, str | numbers.Real)


def rows_of(values: Mapping[Any, Any], most: int) -> list[list[Any]]:
    """The first texts and numbers, each after its key."""
    cells = ((key, value) for key, value in values.items() if is_cell(value))
    return [[clipped(str(k)), clipped(v) if isinstance(v, str) else float(v)] for k, v in islice(cells, most)]
