"""What the user asks of a trained task."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """The user's own files, from `main_test.py --input`."""

    input: str
    output: str | None = None
    query: str | None = None
    skip_existing: bool = False
    strip_metadata: bool = False
