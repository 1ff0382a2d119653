"""A dataset of a project built on KAIR, with what its training script would do for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kairkit.core.project import SAMPLE_KEY
from kairkit.core.project_import import selector
from kairkit.core.seed import seed_generators

from . import patch_pool


class ProjectDataset:
    """What the project's `define_Dataset` gives. Its attributes are hidden, as some may be named like our hooks."""

    def __init__(self, block: Mapping[str, Any], folder: Path) -> None:
        self._dataset = selector(folder, "data.select_dataset", "define_Dataset")(block)
        self._has_pool = block.get("dataset_type") == "dnpatch" and hasattr(self._dataset, "update_data")
        self._pool = 0

    def set_step(self, seed: int, step: int) -> None:
        """Call `update_data` when KAIR's scripts do, but so that each worker and each resume draws the same pool."""
        if self._has_pool and (pool := step // patch_pool.STEPS_PER_POOL) != self._pool:
            seed_generators(seed, "pool", pool)
            self._dataset.update_data()
            self._pool = pool

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        sample = self._dataset[index]
        return sample if isinstance(sample, Mapping) else {"index": index, SAMPLE_KEY: sample}
