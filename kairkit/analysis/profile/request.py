"""What is asked of a profile, checked before torch is imported."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from kairkit.config.yaml_file import SUFFIXES
from kairkit.core.errors import InputError
from kairkit.core.folders import suffix_of

DEFAULT_SECONDS = 3.0

_OPTION_SUFFIXES = (".json", ".jsonc", *SUFFIXES)
_LARGEST = 10**9


@dataclass(frozen=True)
class Request:
    size: tuple[int, int] | None
    frames: int | None
    seconds: float
    is_for_several: bool = False
    """Then `frames` is meant for those networks that take any."""

    @classmethod
    def of(cls, size: Any, frames: Any, seconds: Any, is_for_several: bool = False) -> "Request":
        if frames is not None and not _is_count(frames):
            raise InputError(f"frames: should be a whole number from 1, not {frames!r}.")
        if not isinstance(seconds, Real) or not 0 <= float(seconds) < math.inf:
            raise InputError(f"seconds: should be a number from 0, not {seconds!r}.")
        return cls(None if size is None else _size(size), frames and int(frames), float(seconds), is_for_several)


def is_option_file(path: str) -> bool:
    return suffix_of(path) in _OPTION_SUFFIXES


def _size(given: Any) -> tuple[int, int]:
    sides = list(given) if isinstance(given, tuple | list) else [given]
    if isinstance(given, str) and re.fullmatch(r"[0-9]{1,10}([xX][0-9]{1,10})?", given):
        sides = [int(side) for side in given.lower().split("x")]
    if len(sides) not in (1, 2) or not all(map(_is_count, sides)):
        raise InputError(f"size: should be a side such as 256, or height and width such as 720x1280, not {given!r}.")
    return int(sides[0]), int(sides[-1])


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) <= _LARGEST
