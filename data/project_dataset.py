"""A dataset of a project built on KAIR, with what its training script would do for it."""

import copy
import inspect
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kairkit.core.project import SAMPLE_KEY, place_of
from kairkit.core.project_import import selector
from kairkit.core.seed import seed_generators

from . import patch_pool

# KAIR's way to draw once for each batch, as USRNet does its scale.
_COUNTS_A_BATCH = re.compile(r"if self\.(\w+) *%.*batch.*== *0")

logger = logging.getLogger("train")


class ProjectDataset:
    """What the project's `define_Dataset` gives. Its attributes are hidden, as some may be named like our hooks."""

    def __init__(self, block: Mapping[str, Any], folder: Path) -> None:
        self._dataset = selector(folder, "data.select_dataset", "define_Dataset")(block)
        self._has_pool = block.get("dataset_type") == "dnpatch" and hasattr(self._dataset, "update_data")
        self._pool = 0
        self._counters: list[str] = []
        with suppress(OSError, TypeError):  # it has no source
            self._counters = _COUNTS_A_BATCH.findall(inspect.getsource(self._dataset.__getitem__))
        if block["phase"] == "train" and not self._repeats_itself():
            logger.warning(
                f"{place_of(self._dataset.__getitem__)}: the same index and seeds give different samples, so a resume "
                "will not be exact. The dataset keeps a state, or has a generator of its own."
            )

    def set_step(self, seed: int, step: int) -> None:
        """Make the batch a function of the step, whichever worker has made the ones before."""
        for name in self._counters:
            setattr(self._dataset, name, 0)
        if self._has_pool and (pool := step // patch_pool.STEPS_PER_POOL) != self._pool:  # when KAIR's scripts do
            seed_generators(seed, "pool", pool)
            self._dataset.update_data()
            self._pool = pool

    def _repeats_itself(self) -> bool:
        trial, samples = copy.copy(self), []
        with suppress(Exception):  # the loader will meet it again, and report it
            trial._dataset = copy.copy(self._dataset)  # a file that it opens late must not be open in the workers
            for _ in range(2):
                trial.set_step(0, 1)
                seed_generators("repeat")
                samples.append(_pixels(trial[0]))
        return len(samples) < 2 or samples[0] == samples[1]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        sample = self._dataset[index]
        return sample if isinstance(sample, Mapping) else {"index": index, SAMPLE_KEY: sample}


def _pixels(value: Any) -> Any:
    """Its arrays as bytes, in which NaN equals NaN."""
    if isinstance(value, Mapping | list | tuple):
        return [_pixels(member) for member in (value.values() if isinstance(value, Mapping) else value)]
    return np.asarray(value).tobytes() if isinstance(value, Tensor | np.ndarray) else None
