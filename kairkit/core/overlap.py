"""A change to the whole process that several threads need at overlapping times."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class WhileAnyInside:
    """Holds the block that `make` gives from the first entry to the last exit, whichever threads make them."""

    def __init__(self, make: Callable[[], AbstractContextManager[object]]) -> None:
        self._make, self._held = make, ExitStack()
        self._turn, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._turn:
            if not self._inside:
                self._held.enter_context(self._make())
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._turn:
            self._inside -= 1
            if not self._inside:
                self._held.close()
