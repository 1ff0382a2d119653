"""Batches for training and testing, the same for any number of workers or ranks."""

import logging
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import default_collate

from kairkit.config.schema import Options
from kairkit.config.user_code import require_importable
from kairkit.core.devices import usable_cores
from kairkit.core.errors import InputError
from kairkit.core.ranks import get_dist_info
from kairkit.core.seed import seed_generators
from kairkit.media.depth import EIGHT_BITS, SAMPLE_KEY
from kairkit.stream.sampler import BalancedStream, Position, Stream
from kairkit.stream.starvation import watch_for_starvation
from kairkit.stream.visits import VisitingStream, Visitor
from kairkit.stream.workers import Result, attempt, results_of

Batch = dict[str, Any]

logger = logging.getLogger("train")


class LoaderOptions(Options):
    unused_keys = frozenset({"phase", "scale", "n_channels"})

    name: str | None = None
    """A label, which `main_test.py` shows beside the scores."""
    results_dir: str | None = None
    """Where `main_test.py` writes this set's pictures, unless `--output` is given. By default nowhere."""
    optional: bool = False
    """Leave this test set out as long as none of its `dataroot` keys names a folder."""
    dataloader_batch_size: PositiveInt | None = None
    """Samples in a step, over all ranks; 16 by default. Restoration tasks are tested one image at a time."""
    dataloader_shuffle: bool = True
    """Take the training samples in a new order in each epoch."""
    dataloader_balanced: bool = False
    """Train on each class equally often, by repeating the samples of rare ones. An epoch keeps its length."""
    dataloader_num_workers: NonNegativeInt = 0
    """Loading processes, over the ranks of one run. 0 loads in the training process. The samples do not change."""
    dataloader_reuse: PositiveInt = 1
    """Take this many patches from each decode of a training image, for a set that is larger than the cache. It changes
    which samples a run sees, but not how many."""
    dataloader_start_method: Literal["fork", "spawn", "forkserver"] | None = None
    """How workers start. By default as is usual on the system."""


class _Batches:
    """Whole batches, each made from its number alone."""

    def __init__(self, dataset: Any, block: Mapping[str, Any]) -> None:
        self.dataset = dataset
        self.options = LoaderOptions.read(block)
        self.rank, self.world_size = get_dist_info()

    def samples(self, number: int) -> Iterator[Any]:
        raise NotImplementedError

    def __getitem__(self, number: int) -> Batch | Exception:
        """A known failure is returned."""
        return attempt(self._batch, number)

    @contextmanager
    def load(self, numbers: Iterable[int], pin_memory: bool = False) -> Iterator[Iterator[Batch]]:
        with self._results_of(self._batch, numbers, pin_memory) as results:
            yield (result.value for result in results)

    def _batch(self, number: int) -> Batch:
        return self._collate(list(self.samples(number)))

    def _collate(self, samples: list[Any]) -> Batch:
        return getattr(self.dataset, "collate", _collate)(samples)

    @property
    def _workers(self) -> int:
        return min(math.ceil(self.options.dataloader_num_workers / self.world_size), 4 * usable_cores())

    def _results_of(
        self, work: Callable[[Any], Any], jobs: Iterable[Any], pin_memory: bool = False
    ) -> AbstractContextManager[Iterator[Result]]:
        usual = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        if self._workers and (self.options.dataloader_start_method or usual) != "fork":
            require_importable(type(self.dataset), "spawned data workers", "set dataloader_num_workers to 0")
        return results_of(work, jobs, self._workers, self.options.dataloader_start_method, pin_memory)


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
        self.stream = self._stream(batch_size, seed)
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
        if isinstance(stream, VisitingStream):
            self._announce_visits(stream, lengths["total_iter"])

    def samples(self, number: int) -> Iterator[Any]:
        return (self._sample(sample) for sample in self._begin_step(number))

    @contextmanager
    def steps(self, first: int, last: int | None, pin_memory: bool = False) -> Iterator[Iterator[Batch]]:
        """The batches of the steps from `first` to `last`, or without end."""
        steps = range(first, sys.maxsize if last is None else last + 1)
        watched = partial(watch_for_starvation, workers=self._workers, remedy=self._remedy_for_starvation(steps))
        if not isinstance(self.stream, VisitingStream):
            with self._results_of(self._batch, steps, pin_memory) as batches:
                yield watched(batches, period=4 * (self._workers or 1))
            return
        visitor = Visitor(
            self.dataset, self.stream, steps, self._begin_step, self._sample, self.rank, self.world_size, self._workers
        )
        with self._results_of(visitor.work, visitor.jobs()) as parts:
            gathered = visitor.gather(watched(parts, period=visitor.jobs_in_a_group))
            with results_of(self._gathered_batch, gathered, pin_memory=pin_memory) as batches:
                yield (batch.value for batch in batches)

    @property
    def _can_reuse(self) -> bool:
        return getattr(self.dataset, "cuts_patches", False) and hasattr(self.dataset, "keep_decoded")

    def _stream(self, batch_size: int, seed: int) -> Stream:
        size, shuffle, reuse = len(self.dataset), self.options.dataloader_shuffle, self.options.dataloader_reuse
        if self.options.dataloader_balanced:
            return BalancedStream(size, batch_size, seed, shuffle, members=self._members_of_classes())
        if reuse == 1:
            return Stream(size, batch_size, seed, shuffle)
        if not self._can_reuse:
            raise InputError(
                f"datasets.train.dataloader_reuse is for datasets that cut patches, and {type(self.dataset).__name__} "
                "is not known as one. Remove the key. A dataset of your own gets it by deriving from "
                "RestorationDataset, or from FileDataset with cuts_patches = True."
            )
        per_image = self.dataset.indices_per_image
        return VisitingStream(size, batch_size, seed, shuffle, reuse=reuse, indices_per_image=per_image)

    def _members_of_classes(self) -> list[list[int]]:
        if self.options.dataloader_reuse > 1:
            raise InputError("datasets.train: dataloader_balanced and dataloader_reuse exclude each other. Remove one.")
        targets = np.asarray(getattr(self.dataset, "targets", ()))
        if targets.shape != (len(self.dataset),):
            raise InputError(
                f"datasets.train.dataloader_balanced needs classes, which {type(self.dataset).__name__} does not "
                "state. Set it to false, or give the dataset `targets`: a list with the class of each sample."
            )
        order = targets.argsort(kind="stable")
        return [part.tolist() for part in np.split(order, np.unique(targets[order], return_index=True)[1][1:])]

    def _announce_visits(self, stream: VisitingStream, last_step: int | None) -> None:
        steps = math.ceil(stream.n_images * stream.reuse / stream.batch_size)
        logger.info(f"Each decode gives {stream.reuse:,} patches, so a pass over the images takes {steps:,} steps.")
        if last_step and (seen := stream.group(stream.samples(last_step)[-1]).stop) < stream.n_images:
            logger.warning(
                f"In its {last_step:,} steps the run visits at most {seen:,} of the {stream.n_images:,} images. "
                "Lower datasets.train.dataloader_reuse, or train for longer."
            )

    def _remedy_for_starvation(self, steps: range) -> str:
        usual = "Raise that budget, or datasets.train.dataloader_num_workers."
        if not self._can_reuse:
            return usual
        reuse = self.options.dataloader_reuse
        most = (steps.stop - 1) * self.stream.batch_size * self.dataset.indices_per_image // len(self.dataset)
        if most <= reuse:
            return f"{usual} A higher datasets.train.dataloader_reuse helps too, but this run would then miss images."
        if reuse > 1:
            return f"Raise that budget, datasets.train.dataloader_reuse (now {reuse:,}), or the number of workers."
        return (
            f"Set datasets.train.dataloader_reuse to {min(most, 64)}, for as many patches from each decode, "
            "or raise that budget."
        )

    def _gathered_batch(self, job: tuple[int, list[Any]]) -> Batch:
        step, samples = job
        self._begin_step(step)
        seed_generators(self.stream.seed, "collate", step, self.rank)
        return self._collate(samples)

    def _begin_step(self, step: int) -> range:
        """Tell the dataset, and give the numbers of this rank's samples."""
        if hasattr(self.dataset, "set_step"):
            self.dataset.set_step(self.stream.seed, step)
        return self.stream.samples(step, self.rank, self.world_size)

    def _sample(self, number: int) -> Any:
        index = self.stream.index(number)
        seed_generators(self.stream.seed, "sample", number)
        return self.dataset[index]


class TestLoader(_Batches):
    """A test set in order. The ranks take its batches in turn, so each sample is seen once."""

    __test__ = False
    batch_size = 1

    def __init__(self, dataset: Any, block: Mapping[str, Any]) -> None:
        super().__init__(dataset, block)
        for key in ("dataloader_reuse", "dataloader_balanced"):
            if getattr(self.options, key) != LoaderOptions.model_fields[key].default:
                logger.warning(f"{key} does nothing in a test set. It belongs in datasets.train.")

    def samples(self, number: int) -> Iterator[Any]:
        for index in range(number * self.batch_size, min((number + 1) * self.batch_size, len(self.dataset))):
            seed_generators("test", index)
            yield self.dataset[index]

    def _collate(self, samples: list[Any]) -> Batch:
        if any(isinstance(sample, dict) and SAMPLE_KEY in sample for sample in samples):
            samples = [{SAMPLE_KEY: EIGHT_BITS.text, **sample} for sample in samples]
        return super()._collate(samples)

    def rounds(self, batch_size: int = 1, limit: int | None = None) -> Iterator[Batch | None]:
        """This rank's batches, then None until every rank has had as many turns. `limit` caps the batches."""
        self.batch_size = 1 if batch_size == 1 else self.options.dataloader_batch_size or batch_size
        count = min(math.ceil(len(self.dataset) / self.batch_size), limit or sys.maxsize)
        with self.load(range(self.rank, count, self.world_size)) as batches:
            for _ in range(0, count, self.world_size):
                yield next(batches, None)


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
