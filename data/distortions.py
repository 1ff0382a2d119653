"""Random crops and changes of colour, on h x w x 3 RGB arrays of 8 bits. All draw from Python's generator."""

import math
import random

import cv2
import numpy as np

from kairkit.media.patches import Window

_ASPECT = 4 / 3
_CROP_ATTEMPTS = 10
_HUES = 180  # OpenCV's steps round the colour wheel
_HUE_WHEEL = np.tile(np.arange(_HUES, dtype=np.uint8), 3)


def random_window(height: int, width: int, area: tuple[float, float]) -> Window:
    """A part with a share of the area in this range and an aspect of 3/4 to 4/3, or else the largest in the middle."""
    for _ in range(_CROP_ATTEMPTS):
        pixels, aspect = height * width * random.uniform(*area), _ASPECT ** random.uniform(-1, 1)
        h, w = round(math.sqrt(pixels / aspect)), round(math.sqrt(pixels * aspect))
        if 0 < h <= height and 0 < w <= width:
            return Window(random.randint(0, height - h), random.randint(0, width - w), h, w)
    h, w = min(height, round(width * _ASPECT)), min(width, round(height * _ASPECT))
    return Window((height - h) // 2, (width - w) // 2, h, w)


def resize(image: np.ndarray, side: int, cubic: bool) -> np.ndarray:
    """To a square. OpenCV's filters do not widen as they shrink, so a large image is first halved by averaging."""
    while min(image.shape[:2]) >= 2 * side:
        height, width = image.shape[0] // 2, image.shape[1] // 2
        image = cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR)


def jitter(image: np.ndarray, brightness: float, contrast: float, saturation: float, hue: float) -> np.ndarray:
    """Four changes in a random order: three factors within 1 +- their strength, and a turn of up to +- `hue`."""
    changes = [
        (scale_brightness, _factor(brightness)),
        (scale_contrast, _factor(contrast)),
        (scale_saturation, _factor(saturation)),
    ]
    if hue:
        changes.append((turn_hue, random.uniform(-hue, hue)))
    random.shuffle(changes)
    for change, amount in changes:
        image = change(image, amount)
    return image


def scale_brightness(image: np.ndarray, amount: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=amount)


def scale_contrast(image: np.ndarray, amount: float) -> np.ndarray:
    grey = cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    return cv2.addWeighted(image, amount, image, 0, (1 - amount) * grey)


def scale_saturation(image: np.ndarray, amount: float) -> np.ndarray:
    return cv2.addWeighted(image, amount, to_grey(image), 1 - amount, 0)


def turn_hue(image: np.ndarray, amount: float) -> np.ndarray:
    """`amount` is in whole turns of the colour wheel."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    shift = round(amount * _HUES) % _HUES
    hsv[..., 0] = cv2.LUT(hsv[..., 0], _HUE_WHEEL[shift : shift + 256])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def to_grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian whose kernel measures a tenth of the image's side."""
    side = max(min(image.shape[:2]) // 10 | 1, 3)
    kernel = cv2.getGaussianKernel(min(side, 2 * math.ceil(4 * sigma) + 1), sigma, cv2.CV_32F)
    return cv2.sepFilter2D(image, -1, kernel, kernel)


def _factor(strength: float) -> float:
    return random.uniform(max(0, 1 - strength), 1 + strength)
