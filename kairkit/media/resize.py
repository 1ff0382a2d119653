"""MATLAB's bicubic resize, with which super-resolution benchmarks are made. Libraries' bicubic modes all differ."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch


def imresize_np(img: np.ndarray, scale: float, antialiasing: bool = True) -> np.ndarray:
    """Resize h x w (x C) by `scale`. The result is float32, neither clipped nor rounded."""
    if scale <= 0:
        raise ValueError(f"The scale of a resize must be positive, not {scale}.")
    resized = np.asarray(img, dtype=np.float32)
    for _ in range(2):  # each pass resizes the first axis, then swaps it with the second
        length, *rest = resized.shape
        matrix = _resize_matrix(length, float(scale), antialiasing)
        resized = (matrix @ resized.reshape(length, -1)).reshape(-1, *rest).swapaxes(0, 1)
    return np.ascontiguousarray(resized)


def imresize(img: torch.Tensor, scale: float, antialiasing: bool = True) -> torch.Tensor:
    """Resize (C x) h x w by `scale`, as `imresize_np` does. No gradient passes."""
    array = img.detach().movedim((-2, -1), (0, 1)).float().cpu().numpy()
    resized = torch.from_numpy(imresize_np(array, scale, antialiasing))
    return resized.movedim((0, 1), (-2, -1)).contiguous().to(img.device)


@lru_cache(maxsize=256)
def _resize_matrix(length: int, scale: float, antialiasing: bool) -> Any:
    """Output length x input length, sparse. Taps are summed in order, so a crop gives the bits of the whole."""
    from scipy.sparse import csr_array

    stretch = scale if antialiasing and scale < 1 else 1.0
    outputs = math.ceil(length * scale - 1e-9)  # 30 * 0.1 is a little over 3
    taps = math.ceil(4 / stretch)
    centres = (np.arange(outputs)[:, None] + 0.5) / scale - 0.5
    sources = np.floor(centres - 2 / stretch).astype(np.int64) + 1 + np.arange(taps)  # outputs x taps
    weights = _keys_cubic(stretch * (centres - sources))
    weights /= weights.sum(axis=1, keepdims=True)
    sources %= 2 * length
    mirrored = np.minimum(sources, 2 * length - 1 - sources)
    row_starts = np.arange(outputs + 1) * taps
    return csr_array((weights.astype(np.float32).ravel(), mirrored.ravel(), row_starts), shape=(outputs, length))


def _keys_cubic(distance: np.ndarray) -> np.ndarray:
    t = np.abs(distance)
    near = (1.5 * t - 2.5) * t**2 + 1
    far = ((-0.5 * t + 2.5) * t - 4) * t + 2
    return np.select([t <= 1, t < 2], [near, far])
