"""Standard output and error that nobody reads any more: a pipe whose reader has ended, or a terminal that has gone."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_UNREAD = (errno.EPIPE, errno.EIO, errno.EBADF, errno.EINVAL)  # Windows gives the last for a closed pipe


class _Forgiving:
    """A stream that turns to the null device when its reader is gone. Any other failure, such as a full disk, shows."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _UNREAD:
                raise
            _point_at_nothing(self._stream.fileno())


def forgive_unread_output() -> None:
    """From now on no `print`, of ours or of a task's, fails for want of a reader."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        try:
            os.fstat(number)
        except OSError:  # closed from the start: the next file to be opened would get this number, and our output
            _point_at_nothing(number)
        stream = getattr(sys, name) or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        setattr(sys, name, stream if isinstance(stream, _Forgiving) else _Forgiving(stream))


@contextmanager
def unread_output_forgiven() -> Iterator[None]:
    before = sys.stdout, sys.stderr
    forgive_unread_output()
    try:
        yield
        sys.stdout.flush()  # Python's own flush, at its exit, would fail and change the status
    finally:
        sys.stdout, sys.stderr = before


def _point_at_nothing(number: int) -> None:
    nothing = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, number)
    os.set_inheritable(number, True)
    if nothing != number:
        os.close(nothing)
