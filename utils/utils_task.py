"""What the scripts hand to a task. The machinery in `utils` drives a `ModelBase` without importing it."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Task: TypeAlias = Any


@dataclass(frozen=True)
class Request:
    """The user's own files, from `main_test.py --input`."""

    input: str
    output: str | None = None
    query: str | None = None
