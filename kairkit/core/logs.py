"""The text log, in KAIR's format."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from kairkit.core.errors import RunError
from kairkit.core.files import StrPath, open_to_append

FILE_ONLY = {"file_only": True}
"""Pass as `extra` for a long record that belongs in `train.log` but would flood the terminal."""


class _Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s.%(msecs)03d : %(message)s", datefmt="%y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno == logging.WARNING:
            record.message = f"Warning: {record.message}"
        return super().formatMessage(record)


class Terminal(logging.Handler):
    """Writes above the progress bar, and keeps its records until there is a log file to take them."""

    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self.quiet = quiet
        self.backlog: list[logging.LogRecord] = []
        self.setFormatter(_Formatter())

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.backlog) < 1000:
            self.backlog.append(record)
        if not self.quiet and not getattr(record, "file_only", False):
            try:
                tqdm.write(self.format(record), file=sys.stderr, nolock=True)
            except OSError:  # a closed terminal or pipe must not end a run
                self.quiet = True


class LogFile(logging.FileHandler):
    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        self.setFormatter(_Formatter())

    def _open(self) -> io.TextIOWrapper:
        return open_to_append(self.baseFilename)

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, OSError):
            raise RunError(f"Cannot write {self.baseFilename}: {error.strerror}.") from error
        super().handleError(record)


@contextmanager
def log_to_terminal(quiet: bool = False) -> Iterator[None]:
    logger, handler = logging.getLogger("train"), Terminal(quiet)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def log_to_file(path: StrPath) -> Iterator[None]:
    """Append the run's log to `path`, beginning with what the terminal has already shown."""
    logger, handler = logging.getLogger("train"), LogFile(path)
    for terminal in logger.handlers:
        for record in getattr(terminal, "backlog", []):
            handler.handle(record)
    logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        logger.error(f"Stopped by an error: {error}", extra=FILE_ONLY)
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
