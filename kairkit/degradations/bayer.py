"""The RGGB colour filter of a camera, and its linear inverse."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Malvar, He and Cutler, High-Quality Linear Interpolation for Demosaicing of Bayer-Patterned Color Images, 2004.
# Each is the top-left quarter of a symmetric 5 x 5 filter, in sixteenths, named for where the missing colour is known.
_QUARTERS = {
    "here": [[0, 0, 0], [0, 0, 0], [0, 0, 16]],
    "around": [[0, 0, -2], [0, 0, 4], [-2, 4, 8]],
    "beside": [[0, 0, 1], [0, -2, 0], [-2, 8, 10]],
    "above": [[0, 0, -2], [0, -2, 8], [1, 0, 10]],
    "diagonal": [[0, 0, -3], [0, 4, 0], [-3, 0, 12]],
}
# For red, green and blue, the filter at each of a cell's four sites.
_FILTERS = (
    ("here", "beside", "above", "diagonal"),
    ("around", "here", "here", "around"),
    ("diagonal", "above", "beside", "here"),
)


def bayer_mask(height: int, width: int) -> np.ndarray:
    """h x w x 3, true for the one colour that each pixel records."""
    return np.add.outer(np.arange(height) % 2, np.arange(width) % 2)[..., None] == np.arange(3)


def demosaic(sites: Tensor) -> Tensor:
    """N x 4 x h x w, the sites of each cell row by row, to RGB of N x 3 x 2h x 2w."""
    quarters = sites.new_tensor([_QUARTERS[name] for colour in _FILTERS for name in colour]) / 16
    mirrored = torch.tensor([0, 1, 2, 1, 0])
    filters = quarters[:, mirrored][:, :, mirrored]
    # A stride of one cell, with each filter moved to its site within 6 x 6.
    moved = [F.pad(taps, (i % 2, 1 - i % 2, i // 2 % 2, 1 - i // 2 % 2)) for i, taps in enumerate(filters)]
    raw = F.pad(F.pixel_shuffle(sites, 2), (2, 2, 2, 2), mode="reflect")
    return F.pixel_shuffle(F.conv2d(raw, torch.stack(moved)[:, None], stride=2), 2)
