"""Which samples make up the batch of a step: a pure function of the seed and the step."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kairkit.core.seed import derive_seed


@dataclass
class Stream:
    """An endless run of samples, numbered from 0, that passes over a dataset again and again.

    Step n (from 1) takes the next `batch_size` numbers, and each rank a consecutive share of those.
    """

    size: int
    batch_size: int
    seed: int
    shuffle: bool = True
    _order: tuple[int, NDArray[np.int64]] | None = field(default=None, repr=False)

    def samples(self, step: int, rank: int = 0, world_size: int = 1) -> range:
        share = self.batch_size // world_size
        first = (step - 1) * self.batch_size + rank * share
        return range(first, first + share)

    def index(self, sample: int) -> int:
        """The dataset's index for a sample. Each pass shows every index once."""
        epoch, position = divmod(sample, self.size)
        if not self.shuffle:
            return position
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng(derive_seed(self.seed, "epoch", epoch)).permutation(self.size)
        return int(self._order[1][position])

    def epoch(self, step: int) -> int:
        """The pass, from 0, in which a step begins."""
        return max(step - 1, 0) * self.batch_size // self.size

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self.size / self.batch_size)
