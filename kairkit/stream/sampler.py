"""Which samples make up the batch of a step: a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kairkit.core.seed import derive_seed


@dataclass(frozen=True)
class Position:
    """How far a stream had come after a step."""

    step: int
    drawn: int
    size: int | None
    batch_size: int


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
    offset: int = 0
    """Added to each number, if earlier steps had another batch size or dataset."""

    def position(self, step: int) -> Position:
        return Position(step, self._drawn(step), self.size, self.batch_size)

    def go_on_from(self, position: Position) -> None:
        """The epochs that are done stay done."""
        self.offset = position.drawn * self.size // (position.size or self.size) - position.step * self.batch_size

    def samples(self, step: int, rank: int = 0, world_size: int = 1) -> range:
        share = self.batch_size // world_size
        first = self._drawn(step - 1) + rank * share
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
        return max(self._drawn(max(step - 1, 0)), 0) // self.size

    def steps_for(self, epochs: float) -> int:
        """The step that completes so many passes."""
        return math.ceil((epochs * self.size - self.offset) / self.batch_size)

    def _drawn(self, step: int) -> int:
        return step * self.batch_size + self.offset


@dataclass
class BalancedStream(Stream):
    """The classes take turns, and each passes over its own samples again and again. An epoch keeps its length."""

    members: Sequence[Sequence[int]] = ()
    """For each class, its indices in the dataset."""

    def __post_init__(self) -> None:
        sizes = len(self.members), *map(len, self.members)
        self._classes, *self._within = (
            Stream(size, 1, derive_seed(self.seed, "balanced", number), self.shuffle)
            for number, size in enumerate(sizes)
        )

    def index(self, sample: int) -> int:
        label = self._classes.index(sample)
        return self.members[label][self._within[label].index(sample // len(self.members))]
