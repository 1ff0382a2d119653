"""PSNR, SSIM and PSNR-B as restoration papers report them.

The `calculate_` functions take h x w (x C) arrays on the 0-255 scale, and neither round nor clip them.
"""

import math
from collections.abc import Callable, Iterable

import cv2
import numpy as np
import torch

from kairkit.core.errors import InputError
from kairkit.media.color import rgb2ycbcr

_SSIM_WINDOW = 11
_JPEG_BLOCK = 8


def calculate_psnr(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    errors = [_squared_error(a, b) for a, b in _plane_pairs(img1, img2, border, "PSNR")]
    return _decibels(float(np.mean(errors)))


def calculate_ssim(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    return float(np.mean([_ssim(a, b) for a, b in _plane_pairs(img1, img2, border, "SSIM", _SSIM_WINDOW)]))


def calculate_psnrb(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    """PSNR with a penalty for blockiness in `img1`, which must be the estimate."""
    pairs = _plane_pairs(img1, img2, border, "PSNR-B", 2 * _JPEG_BLOCK)
    return float(np.mean([_decibels(_squared_error(a, b) + _blockiness(a)) for a, b in pairs]))


# name -> (function, whether it scores Y, the smallest side for which it is defined)
_METRICS: dict[str, tuple[Callable[[np.ndarray, np.ndarray, int], float], bool, int]] = {
    "psnr": (calculate_psnr, False, 0),
    "ssim": (calculate_ssim, False, _SSIM_WINDOW),
    "psnr_y": (calculate_psnr, True, 0),
    "ssim_y": (calculate_ssim, True, _SSIM_WINDOW),
    "psnrb": (calculate_psnrb, False, 2 * _JPEG_BLOCK),
}


def image_scores(
    E: torch.Tensor,
    H: torch.Tensor,
    *,
    border: int = 0,
    names: Iterable[str] = ("psnr", "ssim"),
    y_rounded: bool = True,
) -> dict[str, float]:
    """Score the estimate E against H, both C x h x w in [0, 1], after converting them to 8 bit.

    Scores of Y are left out unless the images are RGB, and SSIM and PSNR-B if the images are too small for them.
    An estimate that is not finite scores NaN. MATLAB and KAIR round Y to 8 bit; SwinIR's tables do not.
    """
    finite = bool(E.isfinite().all())
    images = [_to_8_bit(E), _to_8_bit(H)]
    side = max(0, min(H.shape[1:]) - 2 * border)
    lumas: list[np.ndarray] = []
    scores = {}
    for name in names:
        if name not in _METRICS:
            raise InputError(f"There is no metric '{name}'. Choose from {', '.join(_METRICS)}.")
        metric, on_y, smallest = _METRICS[name]
        if side < smallest or (on_y and len(H) != 3):
            continue
        if on_y and not lumas:
            lumas = [rgb2ycbcr(image) if y_rounded else 255 * rgb2ycbcr(image / 255) for image in images]
        estimate, target = lumas if on_y else images
        scores[name] = metric(estimate, target, border) if finite else math.nan
    return scores


def _to_8_bit(image: torch.Tensor) -> np.ndarray:
    return image.detach().float().clamp(0, 1).mul_(255).round_().byte().permute(1, 2, 0).cpu().numpy()


def _plane_pairs(
    img1: np.ndarray, img2: np.ndarray, border: int, metric: str, smallest: int = 1
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """The shaved channels of both images in float64, one at a time to spare memory."""
    if img1.shape != img2.shape or img1.ndim not in (2, 3):
        raise InputError(f"{metric} needs two images of one shape, h x w (x C), not {img1.shape} and {img2.shape}.")
    h, w = img1.shape[:2]
    if border < 0 or min(h, w) - 2 * border < smallest:
        raise InputError(f"{metric} needs {smallest} x {smallest} pixels inside a border of {border}, not {h} x {w}.")
    first, second = (np.atleast_3d(img)[border : h - border, border : w - border] for img in (img1, img2))
    return ((first[..., c].astype(np.float64), second[..., c].astype(np.float64)) for c in range(first.shape[2]))


def _squared_error(a: np.ndarray, b: np.ndarray) -> float:
    return cv2.norm(a, b, cv2.NORM_L2SQR) / a.size


def _decibels(squared_error: float) -> float:
    return 20 * math.log10(255) - 10 * math.log10(squared_error) if squared_error else math.inf


def _ssim(a: np.ndarray, b: np.ndarray) -> float:
    window, margin = cv2.getGaussianKernel(_SSIM_WINDOW, 1.5), _SSIM_WINDOW // 2

    def local_mean(plane: np.ndarray) -> np.ndarray:
        return cv2.sepFilter2D(plane, -1, window, window)[margin:-margin, margin:-margin]

    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = local_mean(a * b) - product, local_mean(a * a + b * b) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))


def _blockiness(plane: np.ndarray) -> float:
    """How much more neighbours differ across the borders of JPEG's blocks than elsewhere (Yim and Bovik, 2011)."""
    h, w = plane.shape
    down, across = np.square(np.diff(plane, axis=0)), np.square(np.diff(plane, axis=1))
    borders = slice(_JPEG_BLOCK - 1, None, _JPEG_BLOCK)
    on_borders = down[borders].sum() + across[:, borders].sum()
    elsewhere = down.sum() + across.sum() - on_borders
    # Too few if a side is not a multiple of the block, but published scores are counted this way.
    border_pairs = h * (w // _JPEG_BLOCK - 1) + w * (h // _JPEG_BLOCK - 1)
    other_pairs = down.size + across.size - border_pairs
    excess = max(0.0, on_borders / border_pairs - elsewhere / other_pairs)
    return math.log2(_JPEG_BLOCK) / math.log2(min(h, w)) * excess
