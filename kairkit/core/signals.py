"""Stopping when asked: at the end of a step, and without leaving a process behind."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


_OWED: ContextVar[list[int] | None] = ContextVar("signals owed to the calling program", default=None)


class StopRequest:
    """While in use, a stop signal sets `status` and the work goes on. A second Ctrl-C exits at once."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self.status = 0
        self._on_signal = on_signal
        self._interrupted = False
        self._owed = _OWED.get()

    def __enter__(self) -> "StopRequest":
        ours = filter(_is_ours_to_handle, STOP_SIGNALS)
        self._before = {number: signal.signal(number, self._handle) for number in ours}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted and self._owed is not None:
                raise KeyboardInterrupt
            if self._interrupted:
                os._exit(130)
            self._interrupted = True
            with suppress(OSError):  # the same Ctrl-C has ended a `tee`
                os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to stop at once.\n")
        if self._owed is not None:
            self._owed.append(number)
        self.status = self.status or (130 if number == signal.SIGINT else 143)
        self._on_signal()


def _is_ours_to_handle(number: signal.Signals) -> bool:
    """A handler that Python did not set could not be put back, and under `nohup` a run is meant to go on."""
    handler = signal.getsignal(number)
    under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
    return threading.current_thread() is threading.main_thread() and handler is not None and not under_nohup


@contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    """For a long wait in native code, where Python's handler cannot run. Someone else's process is never ended."""
    if _OWED.get() is not None or not _is_ours_to_handle(signal.SIGINT):
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def signals_passed_on() -> Iterator[None]:
    """For work in someone else's process: a stop signal goes to its own handler once the work has stopped."""
    owed: list[int] = []
    token = _OWED.set(owed)
    try:
        yield
    finally:
        _OWED.reset(token)
    for number in dict.fromkeys(owed):
        signal.raise_signal(number)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Processes started inside inherit the mask, so a signal to the whole group cannot end them as they start."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_with_parent() -> None:
    """End this child process as soon as its parent ends, even by `kill -9`."""
    parent = multiprocessing.parent_process()

    def watch(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent is not None:
        threading.Thread(target=watch, args=(parent,), daemon=True).start()
