"""KAIR's `utils_deblur`: blur kernels, and padding for deconvolution."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kairkit.core.errors import UnknownName
from kairkit.core.lending import lent_names
from kairkit.degradations.boundaries import pad_to_wrap
from kairkit.degradations.kernels import isotropic_gaussian, random_motion_kernel
from kairkit.media.patches import sample_rng

__getattr__ = lent_names(__name__)


def fspecial(filter_type: str, *args: Any, **kwargs: Any) -> np.ndarray:
    """MATLAB's filters by name, as in `fspecial("gaussian", 25, 1.6)`."""
    if filter_type not in _FILTERS:
        raise UnknownName(f"There is no filter {filter_type!r}. Choose from {', '.join(_FILTERS)}.")
    return _FILTERS[filter_type](*args, **kwargs)


def fspecial_gaussian(hsize: int, sigma: float) -> np.ndarray:
    return isotropic_gaussian(hsize, sigma)


def _laplacian(alpha: float) -> np.ndarray:
    """`alpha` is the share of the diagonal neighbours."""
    alpha = min(max(alpha, 0), 1)
    outer = [alpha, 1 - alpha, alpha]
    return np.array([outer, [1 - alpha, -4, 1 - alpha], outer]) / (1 + alpha)


_FILTERS: dict[str, Callable[..., np.ndarray]] = {
    "average": lambda hsize=3: np.full((hsize, hsize), 1 / hsize**2),
    "gaussian": fspecial_gaussian,
    "laplacian": _laplacian,
    "prewitt": lambda: np.outer([1, 0, -1], [1, 1, 1]),
    "sobel": lambda: np.outer([1, 0, -1], [1, 2, 1]),
}


def blurkernel_synthesis(h: int = 37, w: int | None = None) -> np.ndarray:
    """A random kernel of camera shake, with KAIR's distribution but not its draws. `random.seed` fixes it."""
    return random_motion_kernel(sample_rng(), h, h if w is None else w)


def wrap_boundary_liu(img: np.ndarray, img_size: Sequence[float]) -> np.ndarray:
    """Pad h x w (x C) at the bottom and the right to `img_size`, so that it wraps around without an edge."""
    return pad_to_wrap(img, int(img_size[0]), int(img_size[1]))
