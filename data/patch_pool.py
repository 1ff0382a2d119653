"""Training from a limited pool of patches, as DnCNN was. The pool is a function of one number and is never stored."""

import functools
import random
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

from kairkit.config.schema import Options
from kairkit.core.seed import derive_seed
from kairkit.media.patches import View

from .dataset_base import Sample
from .dataset_restoration import RestorationDataset

STEPS_PER_POOL = 20_000


class PoolOptions(Options):
    num_sampled: PositiveInt = 3000
    """How many images the pool is cut from. It is drawn anew every 20,000 steps."""
    num_patches_per_image: PositiveInt = 40
    """How many patches each of those images gives."""


class PatchPool(RestorationDataset):
    """In training, an index names a fixed place in an image. Orientation and noise are new at each access."""

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.num_sampled: int = min(self.options.num_sampled, self.n_items)
        self.num_patches_per_image: int = self.options.num_patches_per_image
        self.indices_per_image = self.num_patches_per_image
        self._pool = 0

    def set_step(self, seed: int, step: int) -> None:
        self._pool = derive_seed(seed, "pool", step // STEPS_PER_POOL)

    def update_data(self) -> None:
        """Draw a new pool. For loops that do not call `set_step`."""
        self._pool = random.getrandbits(63)

    def __len__(self) -> int:
        return self.num_sampled * self.num_patches_per_image if self.training else self.n_items

    def item_of(self, index: int) -> int:
        return _pool_items(self._pool, self.n_items, self.num_sampled)[index // self.num_patches_per_image]

    def __getitem__(self, index: int) -> Sample:
        if not self.training:
            return super().__getitem__(index)
        index = range(len(self))[index]
        down, across = divmod(derive_seed(self._pool, index) % 2**62, 2**31)
        return self.make_sample(
            *self.load(self.item_of(index)), View(down / 2**31, across / 2**31, random.choice(self.options.flip_modes))
        )


@functools.lru_cache(maxsize=4)
def _pool_items(pool: int, n_items: int, count: int) -> list[int]:
    return random.Random(pool).sample(range(n_items), count)
