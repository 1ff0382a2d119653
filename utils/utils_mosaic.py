"""DPIR's `utils_mosaic`: to the RGGB Bayer pattern and back."""

import numpy as np
from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.core.lending import lent_names
from kairkit.degradations.bayer import bayer_mask, demosaic

__getattr__ = lent_names(__name__)


def mosaic_CFA_Bayer(RGB: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The raw h x w image, the same as h/2 x w/2 x 4, the RGB image with unrecorded values at 0, and its mask."""
    h, w = RGB.shape[:2]
    if RGB.shape[2:] != (3,) or h % 2 or w % 2:
        raise InputError(f"A Bayer mosaic needs an RGB image with even sides, not one of shape {RGB.shape}.")
    mask = bayer_mask(h, w)
    raw = RGB[mask].reshape(h, w)
    sites = np.stack([raw[row::2, column::2] for row in (0, 1) for column in (0, 1)], axis=2)
    return raw, sites, RGB * mask, mask


def dm_matlab(imgs: Tensor) -> Tensor:
    """MATLAB's `demosaic`: N x 4 x h/2 x w/2 to N x 3 x h x w, unclipped."""
    return demosaic(imgs)
