"""A dataset of a project built on KAIR, with what its training script would do for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kairkit.core.project_import import selector
from kairkit.core.seed import seed_generators

from . import patch_pool


def define_project_dataset(block: Mapping[str, Any], folder: Path) -> Any:
    """What the project's `define_Dataset` gives."""
    dataset = selector(folder, "data.select_dataset", "define_Dataset")(block)
    if block["phase"] == "train" and block.get("dataset_type") == "dnpatch" and hasattr(dataset, "update_data"):
        return _RedrawnPool(dataset)
    return dataset


class _RedrawnPool:
    """Calls `update_data` when KAIR's scripts do, but so that each worker and each resume draws the same pool."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.pool = 0

    def set_step(self, seed: int, step: int) -> None:
        if (pool := step // patch_pool.STEPS_PER_POOL) != self.pool:
            seed_generators(seed, "pool", pool)
            self.dataset.update_data()
            self.pool = pool

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]
