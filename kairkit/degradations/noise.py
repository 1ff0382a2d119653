"""Fast draws of noise."""

import functools

import numpy as np
import torch
from numpy.random import Generator

_BINS = 1024


def standard_normal(shape: tuple[int, ...], rng: Generator) -> np.ndarray:
    """float32, several times as fast as NumPy's own."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(rng.integers(2**32)))).numpy()


def poisson_of_levels(levels: np.ndarray, white: int, rng: Generator) -> np.ndarray:
    """Photon counts for a uint8 image, where level 255 has `white` of them on average.

    With only 256 means, a table of their quantiles gives most counts at once, several times as fast as NumPy's draw.
    """
    ladder, table = _quantiles(white)
    levels, shape = levels.ravel(), levels.shape
    bins = rng.integers(_BINS, size=len(levels), dtype=np.uint16)
    counts = table.take(levels.astype(np.intp) * _BINS + bins)
    undecided = np.flatnonzero(counts < 0)
    chances = levels[undecided] + (bins[undecided] + rng.random(len(undecided))) / _BINS
    counts[undecided] = ladder.searchsorted(chances, "right") % (len(ladder) // 256)
    return counts.reshape(shape)


@functools.cache
def _quantiles(white: int) -> tuple[np.ndarray, np.ndarray]:
    """Each level's distribution function, raised by the level so that all make one rising row. And for each level and
    bin of probability the count, or -1 where the bin holds several."""
    from scipy.special import pdtr

    levels, n_counts = np.arange(256)[:, None], white + 8 * int(white**0.5) + 16
    ladder = (pdtr(np.arange(n_counts), levels * white / 255) + levels).ravel()
    starts = (levels + np.arange(_BINS) / _BINS).ravel()
    first, last = ladder.searchsorted(starts, "right"), ladder.searchsorted(starts + 1 / _BINS, "left")
    return ladder, np.where(first == last, first % n_counts, -1).astype(np.int16)
