"""PSNR, SSIM and PSNR-B as restoration papers report them.

The `calculate_` functions take h x w (x C) arrays on the 0-255 scale, and neither round nor clip them.
"""

import math
from collections.abc import Callable, Iterable

import cv2
import numpy as np

from kairkit.core.errors import InputError

SSIM_WINDOW = 11
JPEG_BLOCK = 8


class TooSmall(InputError):
    """The border leaves too little of an image."""


def calculate_psnr(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    errors = [_squared_error(a, b) for a, b in _plane_pairs(img1, img2, border, "PSNR")]
    return _decibels(float(np.mean(errors)))


def calculate_ssim(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    return float(np.mean([_ssim(a, b) for a, b in _plane_pairs(img1, img2, border, "SSIM", SSIM_WINDOW)]))


def calculate_ssim_3d(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    """NAFNet's and Restormer's: the window slides over the channels too, and repeats the edges. It reads higher."""
    a, b = (np.stack(planes, axis=2) for planes in zip(*_plane_pairs(img1, img2, border, "SSIM")))
    window = cv2.getGaussianKernel(SSIM_WINDOW, 1.5)
    mixing = cv2.filter2D(np.eye(a.shape[2]), -1, window.T, borderType=cv2.BORDER_REPLICATE)  # channel x channel

    def local_mean(image: np.ndarray) -> np.ndarray:
        return np.atleast_3d(cv2.sepFilter2D(image, -1, window, window, borderType=cv2.BORDER_REPLICATE)) @ mixing

    return _similarity(a, b, local_mean)


def calculate_psnrb(img1: np.ndarray, img2: np.ndarray, border: int = 0) -> float:
    """PSNR with a penalty for blockiness in `img1`, which must be the estimate."""
    pairs = _plane_pairs(img1, img2, border, "PSNR-B", 2 * JPEG_BLOCK)
    return float(np.mean([_decibels(_squared_error(a, b) + _blockiness(a)) for a, b in pairs]))


def _plane_pairs(
    img1: np.ndarray, img2: np.ndarray, border: int, metric: str, smallest: int = 1
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """The shaved channels of both images in float64, one at a time to spare memory."""
    if img1.shape != img2.shape or img1.ndim not in (2, 3):
        raise InputError(f"{metric} needs two images of one shape, h x w (x C), not {img1.shape} and {img2.shape}.")
    h, w = img1.shape[:2]
    if border < 0 or min(h, w) - 2 * border < smallest:
        raise TooSmall(f"{metric} needs {smallest} x {smallest} pixels inside a border of {border}, not {h} x {w}.")
    first, second = (np.atleast_3d(img)[border : h - border, border : w - border] for img in (img1, img2))
    return ((first[..., c].astype(np.float64), second[..., c].astype(np.float64)) for c in range(first.shape[2]))


def _squared_error(a: np.ndarray, b: np.ndarray) -> float:
    return cv2.norm(a, b, cv2.NORM_L2SQR) / a.size


def _decibels(squared_error: float) -> float:
    return 20 * math.log10(255) - 10 * math.log10(squared_error) if squared_error else math.inf


def _ssim(a: np.ndarray, b: np.ndarray) -> float:
    window, margin = cv2.getGaussianKernel(SSIM_WINDOW, 1.5), SSIM_WINDOW // 2

    def local_mean(plane: np.ndarray) -> np.ndarray:
        return cv2.sepFilter2D(plane, -1, window, window)[margin:-margin, margin:-margin]

    return _similarity(a, b, local_mean)


def _similarity(a: np.ndarray, b: np.ndarray, local_mean: Callable[[np.ndarray], np.ndarray]) -> float:
    mean_a, mean_b = local_mean(a), local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = local_mean(a * b) - product, local_mean(a * a + b * b) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))


def _blockiness(plane: np.ndarray) -> float:
    """How much more neighbours differ across the borders of JPEG's blocks than elsewhere (Yim and Bovik, 2011)."""
    h, w = plane.shape
    down, across = np.square(np.diff(plane, axis=0)), np.square(np.diff(plane, axis=1))
    borders = slice(JPEG_BLOCK - 1, None, JPEG_BLOCK)
    on_borders = down[borders].sum() + across[:, borders].sum()
    elsewhere = down.sum() + across.sum() - on_borders
    # Too few if a side is not a multiple of the block, but published scores are counted this way.
    border_pairs = h * (w // JPEG_BLOCK - 1) + w * (h // JPEG_BLOCK - 1)
    other_pairs = down.size + across.size - border_pairs
    excess = max(0.0, on_borders / border_pairs - elsewhere / other_pairs)
    return math.log2(JPEG_BLOCK) / math.log2(min(h, w)) * excess
