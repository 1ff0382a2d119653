"""KAIR's `utils_logger`: a script's own log."""

import logging
import sys
from datetime import datetime
from typing import Any

from kairkit.core.files import StrPath
from kairkit.core.logs import FILE_ONLY, LogFile, Terminal, log_to_file, log_to_terminal

__all__ = ["FILE_ONLY", "log", "log_to_file", "log_to_terminal", "logger_info", "logger_print"]


def logger_info(logger_name: str, log_path: StrPath = "default_logger.log") -> None:
    """Make the named logger append to `log_path` and echo to stderr."""
    logger = logging.getLogger(logger_name)
    if not logger.handlers:
        logger.setLevel(logging.INFO)
        logger.addHandler(LogFile(log_path))
        logger.addHandler(Terminal(quiet=False))


def log(*args: Any, **kwargs: Any) -> None:
    """`print`, after the time."""
    print(f"{datetime.now():%Y-%m-%d %H:%M:%S}:", *args, **kwargs)


class logger_print:
    """A stand-in for `sys.stdout` that also appends to a file."""

    def __init__(self, log_path: StrPath = "default.log") -> None:
        self.terminal = sys.stdout
        self.log_path = log_path

    def write(self, message: str) -> None:
        self.terminal.write(message)
        with open(self.log_path, "a", encoding="utf-8") as file:
            file.write(message)

    def flush(self) -> None:
        self.terminal.flush()
