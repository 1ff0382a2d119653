"""Batches for training and testing, the same for any number of workers or ranks."""

import logging
import math
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal

import cv2
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader, Dataset, default_collate

from kairkit.config.schema import Options
from kairkit.config.user_code import mount_user_folder, require_importable, user_folders
from kairkit.core.devices import usable_cores
from kairkit.core.errors import InputError, RunError, is_out_of_memory, raised_by
from kairkit.core.ranks import get_dist_info
from kairkit.core.seed import seed_generators
from kairkit.core.signals import STOP_SIGNALS, exit_with_parent, stop_signals_held
from kairkit.core.streams import forgive_unread_output
from kairkit.stream.sampler import Position, Stream

Batch = dict[str, Any]

_NO_SHARED_MEMORY = (
    "The data workers ran out of shared memory. Lower datasets.train.dataloader_num_workers (0 needs none), "
    "or enlarge /dev/shm (docker run --shm-size)."
)
_WORKER_DIED = (
    "A data worker died, most often for lack of memory. Lower datasets.train.dataloader_num_workers, "
    "or set it to 0 to see the cause."
)

logger = logging.getLogger("train")


class LoaderOptions(Options):
    unused_keys = frozenset({"phase", "scale", "n_channels"})

    name: str | None = None
    """A label for the reader of the file."""
    dataloader_batch_size: PositiveInt | None = None
    """Samples in a step, over all ranks; 16 by default. Restoration tasks are tested one image at a time."""
    dataloader_shuffle: bool = True
    """Take the training samples in a new order in each epoch."""
    dataloader_num_workers: NonNegativeInt = 0
    """Loading processes, over the ranks of one run. 0 loads in the training process. The samples do not change."""
    dataloader_start_method: Literal["fork", "spawn", "forkserver"] | None = None
    """How workers start. By default as is usual on the system."""


class _Batches(Dataset):
    """A dataset of whole batches, each made from its number alone."""

    def __init__(self, dataset: Any, block: Mapping[str, Any]) -> None:
        self.dataset = dataset
        self.options = LoaderOptions.read(block)
        self.rank, self.world_size = get_dist_info()

    def samples(self, number: int) -> Iterator[Any]:
        raise NotImplementedError

    def __getitem__(self, number: int) -> Batch | Exception:
        """A known failure is returned. Raised in a worker, it would arrive as a text with its traceback."""
        try:
            return getattr(self.dataset, "collate", _collate)(list(self.samples(number)))
        except (InputError, RunError) as error:
            return error
        except Exception as error:
            if advice := advice_on_workers(error):
                return RunError(f"{advice}\n({error})")
            if is_out_of_memory(error):
                return MemoryError(str(error))
            raise

    @contextmanager
    def load(self, numbers: Iterable[int], pin_memory: bool = False) -> Iterator[Iterator[Batch]]:
        workers = min(math.ceil(self.options.dataloader_num_workers / self.world_size), 4 * usable_cores())
        if workers and self._start_method() != "fork":
            require_importable(type(self.dataset), "spawned data workers", "set dataloader_num_workers to 0")
        others = set(multiprocessing.active_children())
        with stop_signals_held(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            warnings.filterwarnings("ignore", "This DataLoader will create")  # workers may well wait for a disk
            loader = DataLoader(
                self,
                batch_size=None,
                sampler=numbers,
                collate_fn=_unchanged,
                num_workers=workers,
                worker_init_fn=_prepare_worker,
                multiprocessing_context=self.options.dataloader_start_method if workers else None,
                pin_memory=pin_memory,
            )
            started = iter(loader)
        ours = set(multiprocessing.active_children()) - others
        try:
            yield _raising(started, ours)
        finally:
            if workers:
                _end(started, ours)

    def _start_method(self) -> str:
        usual = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return self.options.dataloader_start_method or usual

    def __getstate__(self) -> tuple[list["_Mount"], dict[str, Any]]:
        return [_Mount(folder) for folder in user_folders()], vars(self)

    def __setstate__(self, state: tuple[list[str], dict[str, Any]]) -> None:
        vars(self).update(state[1])


class TrainLoader(_Batches):
    """This rank's share of each step's batch. Its whole state is the stream's position."""

    def __init__(self, dataset: Any, block: Mapping[str, Any], seed: int, world_size: int | None = None) -> None:
        super().__init__(dataset, block)
        self.world_size = world_size or self.world_size
        batch_size = self.options.dataloader_batch_size or 16
        if batch_size % self.world_size:
            raise InputError(
                f"datasets.train.dataloader_batch_size: {batch_size} samples do not divide among {self.world_size} "
                f"processes. {self.world_size * math.ceil(batch_size / self.world_size)} would."
            )
        self.stream = Stream(len(dataset), batch_size, seed, self.options.dataloader_shuffle)
        logger.info(f"Number of train images: {len(dataset):,d}, iters: {self.stream.steps_for(1):,d}")
        if self.world_size > 1:
            share = batch_size // self.world_size
            logger.info(f"The batch of {batch_size} is shared: {share} for each rank, on {self.world_size} processes.")
        if len(dataset) < batch_size:
            logger.info(f"A batch of {batch_size} is larger than the training set, so images repeat within it.")

    def plan(self, lengths: dict[str, Any], position: Position | None = None) -> None:
        """Go on from a checkpoint's `position`, and restate the `train` section's lengths in steps."""
        stream = self.stream
        if position:
            stream.go_on_from(position)
        lengths["iters_per_epoch"] = stream.size / stream.batch_size
        lengths["iters_head_start"] = stream.offset / stream.batch_size
        if lengths["total_epoch"] is not None:
            steps = max(stream.steps_for(lengths["total_epoch"]), 0)
            lengths["total_iter"] = steps if lengths["total_iter"] is None else min(steps, lengths["total_iter"])
            if position and (position.batch_size, position.size or stream.size) != (stream.batch_size, stream.size):
                logger.info(
                    f"{stream.position(position.step).drawn / stream.size:.4g} of {lengths['total_epoch']:g} epochs "
                    f"are done. With batches of {stream.batch_size} from {stream.size:,} samples, the last ends at "
                    f"step {max(steps, position.step):,}."
                )

    def samples(self, number: int) -> Iterator[Any]:
        if hasattr(self.dataset, "set_step"):
            self.dataset.set_step(self.stream.seed, number)
        for sample in self.stream.samples(number, self.rank, self.world_size):
            index = self.stream.index(sample)
            seed_generators(self.stream.seed, "sample", sample)
            yield self.dataset[index]

    def steps(self, first: int, last: int | None, pin_memory: bool = False) -> AbstractContextManager[Iterator[Batch]]:
        """The batches of the steps from `first` to `last`, or without end."""
        return self.load(range(first, sys.maxsize if last is None else last + 1), pin_memory)


class TestLoader(_Batches):
    """A test set in order. The ranks take its batches in turn, so each sample is seen once."""

    __test__ = False
    batch_size = 1

    def samples(self, number: int) -> Iterator[Any]:
        for index in range(number * self.batch_size, min((number + 1) * self.batch_size, len(self.dataset))):
            seed_generators("test", index)
            yield self.dataset[index]

    def rounds(self, batch_size: int = 1, limit: int | None = None) -> Iterator[Batch | None]:
        """This rank's batches, then None until every rank has had as many turns. `limit` caps the batches."""
        self.batch_size = 1 if batch_size == 1 else self.options.dataloader_batch_size or batch_size
        count = min(math.ceil(len(self.dataset) / self.batch_size), limit or sys.maxsize)
        with self.load(range(self.rank, count, self.world_size)) as batches:
            for _ in range(0, count, self.world_size):
                yield next(batches, None)


class _Mount:
    """Unpickles to a call that makes a user's folder importable, before the dataset that needs it is unpickled."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return mount_user_folder, (self.folder,)


def advice_on_workers(error: BaseException) -> str | None:
    """For torch's reports of shared memory that cannot be had, and of a worker's death."""
    source = raised_by(error)
    if source.startswith("torch.storage:") and "share" in source:
        return _NO_SHARED_MEMORY
    if source.startswith("torch.utils.data._utils.signal_handling:"):
        return _NO_SHARED_MEMORY if "Bus error" in str(error) else _WORKER_DIED
    return None


def _collate(samples: list[Any]) -> Batch:
    try:
        return default_collate(samples)
    except RuntimeError:
        mappings = (sample for sample in samples if isinstance(sample, Mapping))
        shapes = {str({k: shape for k, v in sample.items() if (shape := _shape(v))}) for sample in mappings}
        if len(shapes) < 2:
            raise
        raise InputError(f"The samples of a batch must have one size, but there are {sorted(shapes)[:3]}.") from None


def _shape(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        return [_shape(item) for item in (value.values() if isinstance(value, Mapping) else value)]
    return tuple(getattr(value, "shape", ()))


def _raising(batches: Iterator[Batch | Exception], workers: set[BaseProcess]) -> Iterator[Batch]:
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except (OSError, EOFError, RuntimeError) as error:
            handed_on = raised_by(error) == "torch._utils:reraise"  # a living worker has raised it
            if not handed_on and (death := _death_among(workers)):
                raise RunError(death) from error
            raise
        if isinstance(batch, Exception):
            raise batch
        yield batch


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


def _end(torch_batches: Any, workers: set[BaseProcess]) -> None:
    """Left to itself, torch would watch the workers for as long as a traceback lives, and raise when one ends."""
    with suppress(RuntimeError):  # one died meanwhile, but no batch of it is wanted any more
        torch_batches._shutdown_workers()
    for worker in workers:  # they ignore the SIGTERM with which torch ends a stuck one
        if worker.is_alive():
            worker.kill()


def _unchanged(batch: Any) -> Any:
    return batch


def _prepare_worker(_: int) -> None:
    for number in STOP_SIGNALS:  # the trainer decides when to stop, and needs the current batch to get there
        signal.signal(number, signal.SIG_IGN)
    forgive_unread_output()
    exit_with_parent()
    cv2.setNumThreads(0)
