"""Working in someone else's process, and leaving it as it was. A command owns its process and needs none of this."""

import logging
import os
import random
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kairkit.config.user_code import user_code_forgotten
from kairkit.core.environment import environment_kept
from kairkit.core.errors import InputError, RunError
from kairkit.core.logs import Terminal
from kairkit.core.signals import signals_passed_on
from kairkit.run.failures import failures_explained

# Calls seed the global generators, so two at once would each spoil the other's draws.
_TURN = threading.RLock()

# Messages advise in the commands' terms.
_IN_PYTHON = {
    r"--set ([\w.]+)=(\w+)": r'changes={"\1": \2}',
    r"--query ": "query=",
    r"--project\b": "`project`",
    r"--opt\b": "`options`",
    r"--model_path\b": "`weights`",
    r"--(output|crop|html|figure|csv|markdown|latex|all_steps|scale|border|suffix|metrics|names)\b": r"`\1`",
    r"--no_targets\b": "targets=None",
    r"give --input\b": "use kairkit.load",
}

logger = logging.getLogger("train")


@contextmanager
def visit() -> Iterator[None]:
    """For a call that builds a task."""
    with (
        signals_passed_on(),
        _turn(),
        brief_visit(),
        _working_folder_kept(),
        _signal_handlers_kept(),
        _logging(),
        _generators_and_settings_kept(),
        user_code_forgotten(),
    ):
        yield


@contextmanager
def brief_visit() -> Iterator[None]:
    """For running a loaded model, which draws nothing and so need not wait for a training."""
    try:
        with environment_kept(), failures_explained(), _torchs_usual_modes():  # libraries set variables, some on import
            yield
    except (InputError, RunError) as error:
        for flag, argument in _IN_PYTHON.items():
            error.args = (re.sub(rf"(?<!\S){flag}", argument, str(error)),)
        raise


@contextmanager
def _torchs_usual_modes() -> Iterator[None]:
    """Under the caller's autocast, every step would run on half-precision copies of the first step's weights."""
    import torch

    from kairkit.core.backends import BACKENDS

    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, BACKENDS):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        with torch.inference_mode(False), torch.enable_grad():
            yield


@contextmanager
def _turn() -> Iterator[None]:
    if not _TURN.acquire(blocking=False):
        logging.getLogger("kairkit").warning("Waiting for the call of kairkit that another thread has begun.")
        _TURN.acquire()
    try:
        yield
    finally:
        _TURN.release()


@contextmanager
def _working_folder_kept() -> Iterator[None]:
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """torch watches its data workers by a handler that it never takes away."""
    from torch.utils.data._utils import signal_handling

    watched = signal_handling._SIGCHLD_handler_set
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    try:
        yield
    finally:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if handler is not None and in_main_thread and signal_handling._SIGCHLD_handler_set != watched:
            signal.signal(signal.SIGCHLD, handler)
            signal_handling._SIGCHLD_handler_set = watched


class _ToProgram(Terminal):
    """The program's own logging gets the lines that its level admits. Without any, they go to the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        root = logging.getLogger()
        if root.handlers and root.isEnabledFor(record.levelno) and not getattr(record, "file_only", False):
            root.handle(record)


@contextmanager
def _logging() -> Iterator[None]:
    if any(isinstance(handler, Terminal) for handler in logger.handlers):  # called by a task, in a call or a command
        yield
        return
    before, handler = (logger.level, logger.propagate, logger.disabled), _ToProgram(quiet=logger.hasHandlers())
    logger.setLevel(logging.INFO)  # train.log is whole, whatever the program shows
    logger.propagate = logger.disabled = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate, logger.disabled = before[1:]


@contextmanager
def _generators_and_settings_kept() -> Iterator[None]:
    import numpy as np
    import torch

    from kairkit.core.settings import ARITHMETIC, Setting, kept

    cuda = torch.cuda
    settings: list[Setting] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        *ARITHMETIC,
        (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        (lambda: cuda.current_device() if cuda.is_initialized() else 0, cuda.set_device),
    ]
    with kept(settings) as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(cuda.device_count()) if cuda.is_initialized() else []))
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        torch.set_default_dtype(torch.float32)
        yield
