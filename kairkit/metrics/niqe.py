"""NIQE (Mittal et al., 2013): how far an image's local statistics lie from those of pristine photos."""

import functools
import math
from pathlib import Path

import cv2
import numpy as np

from kairkit.core.errors import InputError, raise_if_out_of_memory
from kairkit.core.files import open_to_read, user_path
from kairkit.media.color import rgb2ycbcr
from kairkit.media.resize import imresize_np

BLOCK = 96

_FEATURES = 36
_SHIFTS = ((0, 1), (1, 0), (1, 1), (1, -1))
_NAMES_IN_FILES = (("mean", "covariance"), ("mu_pris_param", "cov_pris_param"), ("mu_prisparam", "cov_prisparam"))


def calculate_niqe(image: np.ndarray, border: int = 0, model_path: str | None = None) -> float | None:
    """Of grey or RGB, h x w x C on the 0-255 scale. None without two blocks that have texture."""
    pristine_mean, pristine_covariance = _model(model_path)
    plane = image[..., 0] if image.shape[2] == 1 else 255 * rgb2ycbcr(image / 255)
    rows, columns = ((side - 2 * border) // BLOCK * BLOCK for side in plane.shape)
    plane = np.rint(plane[border : border + rows, border : border + columns]).astype(np.float32)
    features = np.hstack([_features(plane, BLOCK), _features(255 * imresize_np(plane / 255, 0.5), BLOCK // 2)])
    whole = features[~np.isnan(features).any(axis=1)]
    if len(whole) < 2:
        return None
    difference = pristine_mean - np.nanmean(features, axis=0)
    spread = (pristine_covariance + np.cov(whole, rowvar=False)) / 2
    return math.sqrt(difference @ np.linalg.pinv(spread) @ difference)


def _features(plane: np.ndarray, side: int) -> np.ndarray:
    """blocks x 18."""
    mean = _local_mean(plane)
    contrast = (plane - mean) / (np.sqrt(np.abs(_local_mean(plane * plane) - mean * mean)) + 1)
    blocks = contrast.reshape(len(plane) // side, side, -1, side).swapaxes(1, 2).reshape(-1, side, side)
    shape, left, right, _ = _fit(blocks)
    features = [shape, (left + right) / 2]
    for shift in _SHIFTS:
        shape, left, right, shift_of_mean = _fit(blocks * np.roll(blocks, shift, axis=(1, 2)))
        features += [shape, shift_of_mean, left, right]
    return np.stack(features, axis=1)


def _local_mean(plane: np.ndarray) -> np.ndarray:
    """Summed in float64, so that a flat area comes back exactly: the fit goes by the sign of what is left."""
    wide = cv2.GaussianBlur(plane.astype(np.float64), (7, 7), 7 / 6, borderType=cv2.BORDER_REPLICATE)
    return wide.astype(np.float32)


def _fit(blocks: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each block an asymmetric generalised Gaussian: its shape, its left and right scale, and its mean."""
    from scipy.special import gamma

    values = blocks.reshape(len(blocks), -1).astype(np.float64)
    squares, shapes = values * values, np.arange(200, 10_001) / 1000
    with np.errstate(invalid="ignore", divide="ignore"):  # a block may lack values of one sign
        left, right = (np.sqrt((squares * side).sum(1) / side.sum(1)) for side in (values < 0, values > 0))
        skew = left / right
        ratio = np.abs(values).mean(1) ** 2 / squares.mean(1) * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    ratios = gamma(2 / shapes) ** 2 / (gamma(1 / shapes) * gamma(3 / shapes))
    shape = shapes[np.searchsorted((ratios[1:] + ratios[:-1]) / 2, np.nan_to_num(ratio))]
    left, right = (deviation * np.sqrt(gamma(1 / shape) / gamma(3 / shape)) for deviation in (left, right))
    return shape, left, right, (right - left) * gamma(2 / shape) / gamma(1 / shape)


@functools.lru_cache(maxsize=4)
def _model(path: str | None) -> tuple[np.ndarray, np.ndarray]:
    if path is None:
        rows = np.loadtxt(Path(__file__).with_name("niqe_model.txt"))
        return rows[0], rows[1:]
    from scipy.io import loadmat

    try:
        with open_to_read(user_path(path)) as file:
            stored = loadmat(file) if path.lower().endswith(".mat") else dict(np.load(file))
        mean, covariance = next((stored[mean], stored[other]) for mean, other in _NAMES_IN_FILES if mean in stored)
        return mean.astype(float).reshape(_FEATURES), covariance.astype(float).reshape(_FEATURES, _FEATURES)
    except Exception as error:  # on damaged data the parsers raise errors of many types
        raise_if_out_of_memory(error)
        cause = getattr(error, "strerror", None) or (
            f"it is no .npz or .mat file with the `mean` and the `covariance` of {_FEATURES} features"
        )
        raise InputError(f"test.niqe_path: cannot read {path}: {cause}.") from error
