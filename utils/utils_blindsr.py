"""KAIR's `utils_blindsr`: a randomly degraded patch of an RGB image in [0, 1], and the clean patch.

The degradations have KAIR's distribution, but not its draws. `random.seed` fixes them.
"""

import numpy as np

from kairkit.core.errors import InputError
from kairkit.core.lending import lent_names
from kairkit.degradations.bsrgan import bsrgan, bsrgan_plus, sharpen
from kairkit.media.arrays import to_float
from kairkit.media.patches import View, sample_rng

from .utils_image import modcrop

__getattr__ = lent_names(__name__)


def degradation_bsrgan(
    img: np.ndarray, sf: int = 4, lq_patchsize: int = 72, isp_model: None = None
) -> tuple[np.ndarray, np.ndarray]:
    clean = _checked(img, sf, lq_patchsize, isp_model)
    return _patches(bsrgan(clean, sample_rng(), sf), clean, sf, lq_patchsize)


def degradation_bsrgan_plus(
    img: np.ndarray,
    sf: int = 4,
    shuffle_prob: float = 0.5,
    use_sharp: bool = False,
    lq_patchsize: int = 64,
    isp_model: None = None,
) -> tuple[np.ndarray, np.ndarray]:
    clean = _checked(img, sf, lq_patchsize, isp_model)
    clean = sharpen(clean) if use_sharp else clean
    return _patches(bsrgan_plus(clean, sample_rng(), sf, shuffle_prob), clean, sf, lq_patchsize)


def _checked(img: np.ndarray, sf: int, lq_patchsize: int, isp_model: object) -> np.ndarray:
    """A float32 copy with sides that `sf` divides."""
    if isp_model is not None:
        raise InputError("isp_model must be None: the degradations have no step for a camera's sensor noise.")
    if img.shape[2:] != (3,):
        raise InputError(f"BSRGAN's degradations need an RGB image of h x w x 3, not one of shape {img.shape}.")
    if min(img.shape[:2]) < lq_patchsize * sf:
        raise InputError(
            f"An image of {img.shape[0]} x {img.shape[1]} is too small for lq_patchsize {lq_patchsize} at the scale "
            f"{sf}: each side needs {lq_patchsize * sf} pixels."
        )
    return to_float(modcrop(img, sf))


def _patches(small: np.ndarray, clean: np.ndarray, sf: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    window = View.draw().window(small, side)
    return window.cut(small), window.scaled(sf).cut(clean)
