"""KAIR's `utils_sisr`: the kernels and degradations of super-resolution, with DPIR's data step.

Arrays are h x w (x C) and tensors N x C x h x w. No function changes its argument.
"""

import math
import random
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from torch import Tensor

from kairkit.core.lending import lent_names
from kairkit.degradations.kernels import anisotropic_gaussian, gaussian_at
from kairkit.degradations.operations import shift_up_left
from kairkit.media.resize import imresize_np
from kairkit.nn.deconvolution import back_projection, data_step, mean_of_aliases, transfer_function

from . import utils_image  # not its `modcrop` by name: KAIR's function of that name here is for tensors

__getattr__ = lent_names(__name__)

Pair = Sequence[int] | np.ndarray  # the width's, then the height's


def anisotropic_Gaussian(ksize: int = 15, theta: float = math.pi, l1: float = 6, l2: float = 6) -> np.ndarray:
    """A kernel with the variance `l1` along the axis at the angle `theta`, and `l2` across it."""
    return anisotropic_gaussian(ksize, theta, l1, l2)


def shifted_anisotropic_Gaussian(
    k_size: Pair = (15, 15),
    scale_factor: Pair = (4, 4),
    min_var: float = 0.6,
    max_var: float = 10.0,
    noise_level: float = 0,
) -> np.ndarray:
    """A random Gaussian, shifted to suit `scale_factor`. Each tap is off by a share of up to `noise_level`."""
    kernel = _random_gaussian(k_size, scale_factor, min_var, max_var)
    kernel *= 1 + np.random.uniform(-noise_level, noise_level, kernel.shape)
    return kernel / kernel.sum()


def gen_kernel(
    k_size: Pair = (25, 25),
    scale_factor: Pair = (4, 4),
    min_var: float = 0.6,
    max_var: float = 12.0,
    noise_level: float = 0,
) -> np.ndarray:
    """USRNet's random Gaussian. As in KAIR, it draws its own scale and ignores `scale_factor` and `noise_level`."""
    scale = random.randint(1, 4)
    return _random_gaussian(k_size, (scale, scale), min_var, max_var)


def _random_gaussian(sides: Pair, scales: Pair, min_variance: float, max_variance: float) -> np.ndarray:
    # The global generator, in KAIR's order, so that a seed gives KAIR's kernel.
    along, across = np.random.uniform(min_variance, max_variance, 2)
    columns, rows = (np.arange(side) - side // 2 + (scale - 1) / 2 for side, scale in zip(sides, scales))
    return gaussian_at(rows, columns, np.random.uniform(0, math.pi), along, across)


def shift_pixel(x: np.ndarray, sf: int, upper_left: bool = True) -> np.ndarray:
    """Move a kernel or an image by (sf - 1) / 2 pixels. h x w becomes float64, and h x w x C keeps its type."""
    shifted = shift_up_left(x, (sf - 1) / 2 if upper_left else (1 - sf) / 2)
    return shifted if x.ndim == 2 else shifted.astype(x.dtype)


def imfilter_np(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    """A wrapping convolution in the type of `x`. Integers are truncated, as in USRNet's and DPIR's published tests."""
    return ndimage.convolve(x, k if x.ndim == 2 else k[..., None], mode="wrap")


def downsample_np(x: np.ndarray, sf: int = 3, center: bool = False) -> np.ndarray:
    """A view of the first or the middle pixel of each sf x sf block."""
    start = (sf - 1) // 2 if center else 0
    return x[start::sf, start::sf]


def upsample_np(x: np.ndarray, sf: int = 3, center: bool = False) -> np.ndarray:
    """Put each pixel back where `downsample_np` takes it from, among zeros."""
    large = np.zeros((x.shape[0] * sf, x.shape[1] * sf, *x.shape[2:]))
    downsample_np(large, sf, center)[...] = x
    return large


def modcrop_np(img: np.ndarray, sf: int) -> np.ndarray:
    return utils_image.modcrop(img, sf)


def bicubic_degradation(x: np.ndarray, sf: int = 3) -> np.ndarray:
    return imresize_np(x, 1 / sf)


def srmd_degradation(x: np.ndarray, k: np.ndarray, sf: int = 3) -> np.ndarray:
    return bicubic_degradation(imfilter_np(x, k), sf)


def dpsr_degradation(x: np.ndarray, k: np.ndarray, sf: int = 3) -> np.ndarray:
    return imfilter_np(bicubic_degradation(x, sf), k)


def classical_degradation(x: np.ndarray, k: np.ndarray, sf: int = 3) -> np.ndarray:
    return downsample_np(imfilter_np(x, k), sf)


def pre_calculate(x: Tensor, k: Tensor, sf: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The spectra that `data_solution` needs of the small image `x` and its blur kernel `k`."""
    blur = transfer_function(k, x.shape[-2] * sf, x.shape[-1] * sf)
    return blur, blur.conj(), blur.abs().square(), back_projection(x, blur, sf)


def data_solution(
    x: Tensor, FB: Tensor, FBC: Tensor, F2B: Tensor, FBFy: Tensor, alpha: Tensor | float, sf: int
) -> Tensor:
    """The image that best explains the small one while it stays near `x`, which weighs `alpha`.

    The four spectra are those of `pre_calculate`. `FBC` is not read, as it follows from `FB`.
    """
    return data_step(x, FB, mean_of_aliases(F2B, sf), FBFy, alpha, sf)
