"""DPIR's `utils_pnp`: the schedule of plug-and-play restoration."""

import numpy as np

from kairkit.core.lending import lent_names

__getattr__ = lent_names(__name__)

_PRIOR_WEIGHT = 0.23  # the paper's lambda


def get_rho_sigma(
    sigma: float = 2.55 / 255, iter_num: int = 15, modelSigma1: float = 49.0, modelSigma2: float = 2.55, w: float = 1.0
) -> tuple[list[np.floating], np.ndarray]:
    """For each iteration, the weight of the data step and the denoiser's noise level over 255.

    Args:
        sigma: The image's noise level over 255.
        modelSigma1: The denoiser's first level, on the 0-255 scale.
        modelSigma2: Its last.
        w: From 0 for levels in equal steps to 1 for levels in equal ratios.
    """
    geometric = np.geomspace(modelSigma1, modelSigma2, iter_num).astype(np.float32)
    linear = np.linspace(modelSigma1, modelSigma2, iter_num, dtype=np.float32)
    levels = (w * geometric + (1 - w) * linear) / 255
    return list(_PRIOR_WEIGHT * sigma**2 / levels**2), levels
