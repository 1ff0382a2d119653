"""Doing numbered jobs in order, in this process or in data workers, and what can go wrong with those."""

import logging
import multiprocessing
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import cv2
from torch.utils.data import DataLoader, Dataset

from kairkit.config.user_code import mount_user_folder, user_folders
from kairkit.core.cache import seconds_without_room
from kairkit.core.errors import InputError, RunError, is_out_of_memory, raised_by
from kairkit.core.project import blamed
from kairkit.core.signals import STOP_SIGNALS, exit_with_parent, stop_signals_held
from kairkit.core.streams import forgive_unread_output

_NO_SHARED_MEMORY = (
    "The data workers ran out of shared memory. Lower datasets.train.dataloader_num_workers (0 needs none), "
    "or enlarge /dev/shm (docker run --shm-size)."
)
_WORKER_DIED = (
    "A data worker died, most often for lack of memory. Lower datasets.train.dataloader_num_workers, "
    "or set it to 0 to see the cause."
)

logger = logging.getLogger("train")


class Result(NamedTuple):
    value: Any
    """A known failure is a value too. Raised in a worker, it would arrive as a text with its traceback."""
    uncached_seconds: float
    """Spent on arrays that the cache has no room for."""
    messages: dict[str, int]
    """What a worker logged, with the levels."""


class _Messages(logging.Handler):
    """Takes a worker's log, for the training process to write: once for all workers, however they were started."""

    def __init__(self) -> None:
        super().__init__()
        self._logged: dict[str, int] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._logged[record.getMessage()] = record.levelno

    def take(self) -> dict[str, int]:
        logged, self._logged = self._logged, {}
        return logged


_MESSAGES = _Messages()


class _Jobs(Dataset[Result]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, job: Any) -> Result:
        before = seconds_without_room()
        value = attempt(self.work, job)
        return Result(value, seconds_without_room() - before, _MESSAGES.take())

    def __getstate__(self) -> tuple[list["_Mount"], Any]:
        return [_Mount(folder) for folder in user_folders()], self.work

    def __setstate__(self, state: tuple[list[str], Any]) -> None:
        self.work = state[1]


class _Mount:
    """Unpickles to a call that makes a user's folder importable, before the dataset that needs it is unpickled."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return mount_user_folder, (self.folder,)


@contextmanager
def results_of(
    work: Callable[[Any], Any],
    jobs: Iterable[Any],
    workers: int = 0,
    start_method: str | None = None,
    pin_memory: bool = False,
) -> Iterator[Iterator[Result]]:
    """`work` of each job, in order. The workers take the jobs in turn, and run up to two jobs ahead."""
    done = _Jobs(work)
    if not (workers or pin_memory):  # a DataLoader would add a profiler's mark to each job, and nothing else
        yield _raising((done[job] for job in jobs), set())
        return
    others = set(multiprocessing.active_children())
    with stop_signals_held(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        warnings.filterwarnings("ignore", "This DataLoader will create")  # workers may well wait for a disk
        loader = DataLoader(
            done,
            batch_size=None,
            sampler=jobs,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=_prepare_worker,
            multiprocessing_context=start_method if workers else None,
            pin_memory=pin_memory,
        )
        started = iter(loader)
    ours = set(multiprocessing.active_children()) - others
    try:
        yield _raising(started, ours)
    finally:
        if workers:
            _end(started, ours)


def attempt(work: Callable[[Any], Any], job: Any) -> Any:
    """The result, or else a failure that has a message for the user."""
    try:
        return work(job)
    except (InputError, RunError) as error:
        return error
    except Exception as error:
        if advice := advice_on_workers(error):
            return RunError(f"{advice}\n({error})")
        if is_out_of_memory(error):
            return MemoryError(str(error))
        if known := blamed(error):
            return known
        raise


def advice_on_workers(error: BaseException) -> str | None:
    """For torch's reports of shared memory that cannot be had, and of a worker's death."""
    source = raised_by(error)
    if source.startswith("torch.storage:") and "share" in source:
        return _NO_SHARED_MEMORY
    if source.startswith("torch.utils.data._utils.signal_handling:"):
        return _NO_SHARED_MEMORY if "Bus error" in str(error) else _WORKER_DIED
    return None


def _raising(results: Iterator[Result], workers: set[BaseProcess]) -> Iterator[Result]:
    warned: set[str] = set()
    while True:
        try:
            result = next(results)
        except StopIteration:
            return
        except (OSError, EOFError, RuntimeError) as error:
            handed_on = raised_by(error) == "torch._utils:reraise"  # a living worker has raised it
            if not handed_on and (death := _death_among(workers)):
                raise RunError(death) from error
            raise
        for message, level in result.messages.items():
            if message not in warned:
                logger.log(level, message)
            if level == logging.WARNING:
                warned.add(message)
        if isinstance(result.value, Exception):
            raise result.value
        yield result


def _death_among(workers: set[BaseProcess]) -> str | None:
    """How a worker died. Its connection breaks a moment before it is seen dead, and torch then reports only that."""
    ended = wait([worker.sentinel for worker in workers], timeout=2) if workers else []
    for worker in workers:
        if worker.sentinel in ended:
            worker.join()
        if status := worker.exitcode:
            cause = f"was killed by signal: {signal.strsignal(-status)}" if status < 0 else f"exited with {status}"
            advice = _NO_SHARED_MEMORY if -status == getattr(signal, "SIGBUS", None) else _WORKER_DIED
            return f"{advice}\n(Process {worker.pid} {cause}.)"
    return None


def _end(torch_results: Any, workers: set[BaseProcess]) -> None:
    """Left to itself, torch would watch the workers for as long as a traceback lives, and raise when one ends."""
    with suppress(RuntimeError):  # one died meanwhile, but no batch of it is wanted any more
        torch_results._shutdown_workers()
    for worker in workers:  # they ignore the SIGTERM with which torch ends a stuck one
        if worker.is_alive():
            worker.kill()


def _unchanged(result: Any) -> Any:
    return result


def _prepare_worker(_: int) -> None:
    for number in STOP_SIGNALS:  # the trainer decides when to stop, and needs the current batch to get there
        signal.signal(number, signal.SIG_IGN)
    forgive_unread_output()
    exit_with_parent()
    cv2.setNumThreads(0)
    logger.handlers, logger.propagate = [_MESSAGES], False
