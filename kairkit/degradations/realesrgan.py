"""Real-ESRGAN's degradation (Wang et al., 2021): two rounds of blur, resizing, noise and JPEG, and a ringing filter.

Images are float32 grey or RGB, h x w x C. Everything is drawn for each image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator

from kairkit.degradations.float_jpeg import float_jpeg
from kairkit.degradations.noise import poisson_of_levels, standard_normal
from kairkit.degradations.operations import blur
from kairkit.media.arrays import single2uint, to_float

KernelKind = Literal["iso", "aniso", "generalized_iso", "generalized_aniso", "plateau_iso", "plateau_aniso"]
ResizeMode = Literal["area", "bilinear", "bicubic"]
Range = tuple[float, float]
T = TypeVar("T")

_INTERPOLATIONS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_GREY_WEIGHTS = np.array([[0.2989, 0.587, 0.114]])


@dataclass(frozen=True)
class Odds:
    """What one round is drawn from. The dataset's options say what each means."""

    blur_prob: float
    kernel_list: Sequence[KernelKind]
    kernel_prob: Sequence[float]
    sinc_prob: float
    blur_sigma: Range
    betag_range: Range
    betap_range: Range
    resize_prob: Sequence[float]
    resize_range: Range
    gaussian_noise_prob: float
    gray_noise_prob: float
    noise_range: Range
    poisson_scale_range: Range
    jpeg_range: Range


@dataclass(frozen=True)
class Noise:
    strength: float
    """The deviation in levels of 255, or the factor on Poisson noise."""
    is_gaussian: bool = True
    is_grey: bool = False


@dataclass(frozen=True)
class Round:
    kernel: np.ndarray | None
    factor: float
    mode: ResizeMode
    noise: Noise
    quality: float


@dataclass(frozen=True)
class Degradation:
    first: Round
    second: Round
    last_mode: ResizeMode
    ringing: np.ndarray | None
    jpeg_last: bool

    @classmethod
    def draw(cls, first: Odds, second: Odds, final_sinc_prob: float, rng: Generator) -> "Degradation":
        rounds = _draw_round(first, rng), _draw_round(second, rng)
        ringing = sinc_kernel(_draw_side(rng), rng.uniform(math.pi / 3, math.pi))
        ringing_or_none = ringing if rng.random() < final_sinc_prob else None
        return cls(*rounds, _pick(get_args(ResizeMode), rng), ringing_or_none, rng.random() < 0.5)

    def apply(self, image: np.ndarray, scale: int, rng: Generator) -> np.ndarray:
        """The input for this target, in steps of 8 bits. `rng` gives the noise."""
        small = image.shape[0] // scale, image.shape[1] // scale
        image = float_jpeg(_until_jpeg(image, self.first, image.shape[:2], rng), self.first.quality)
        image = _until_jpeg(image, self.second, small, rng)
        if not self.jpeg_last:
            image = float_jpeg(image, self.second.quality)
        image = _filtered(resize(image, small, self.last_mode), self.ringing)
        return to_float(single2uint(float_jpeg(image, self.second.quality) if self.jpeg_last else image))


def bell_kernel(
    side: int, sigmas: Sequence[float], angle: float = 0, beta: float = 1, plateau: bool = False
) -> np.ndarray:
    """A Gaussian, whose exponent `beta` generalises it, or a plateau. `sigmas` are along and across the axis."""
    rows, columns = np.ogrid[-(side // 2) : side // 2 + 1, -(side // 2) : side // 2 + 1]
    cos, sin = math.cos(angle), math.sin(angle)
    distance = ((columns * cos + rows * sin) / sigmas[0]) ** 2 + ((rows * cos - columns * sin) / sigmas[1]) ** 2
    kernel = 1 / (1 + distance**beta) if plateau else np.exp(-(distance**beta) / 2)
    return kernel / kernel.sum()


def sinc_kernel(side: int, cutoff: float) -> np.ndarray:
    """A round low-pass filter, which rings. `cutoff` is in radians a pixel."""
    from scipy.special import j1

    offsets = np.arange(side) - side // 2
    phase = np.maximum(cutoff * np.hypot(offsets[:, None], offsets), 1e-9)
    kernel = j1(phase) / phase
    return kernel / kernel.sum()


def resize(image: np.ndarray, size: Sequence[int], mode: ResizeMode) -> np.ndarray:
    """As torch's `interpolate`: not antialiased and not clipped. OpenCV's `area` is another filter."""
    height, width = size
    if image.shape[:2] == (height, width):
        return image
    if mode != "area":
        return np.atleast_3d(cv2.resize(image, (width, height), interpolation=_INTERPOLATIONS[mode]))
    planes = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    return F.adaptive_avg_pool2d(planes, (height, width))[0].permute(1, 2, 0).contiguous().numpy()


def add_noise(image: np.ndarray, noise: Noise, rng: Generator) -> np.ndarray:
    """The sum is clipped, and not rounded."""
    spreads = noise.is_grey and image.shape[2] == 3
    if noise.is_gaussian:
        field = standard_normal((*image.shape[:2], 1) if spreads else image.shape, rng)
        field *= noise.strength / 255
    else:
        levels = levels_of(image, noise.is_grey)
        white = photons_of_white(levels)
        field = poisson_of_levels(levels, white, rng) * np.float32(noise.strength / white)
        field -= levels * np.float32(noise.strength / 255)
    field = cv2.cvtColor(field, cv2.COLOR_GRAY2RGB) if spreads else field
    field += image
    return field.clip(0, 1, out=field)


def levels_of(image: np.ndarray, is_grey: bool) -> np.ndarray:
    """The 8-bit image that Poisson noise is drawn for."""
    return single2uint(np.atleast_3d(cv2.transform(image, _GREY_WEIGHTS)) if is_grey and image.shape[2] == 3 else image)


def photons_of_white(levels: np.ndarray) -> int:
    """The number of levels that occur, rounded up to a power of two."""
    histogram = cv2.calcHist([levels.reshape(len(levels), -1)], [0], None, [256], [0, 256])
    return 1 << (int(np.count_nonzero(histogram)) - 1).bit_length()


def _until_jpeg(image: np.ndarray, drawn: Round, base: Sequence[int], rng: Generator) -> np.ndarray:
    # To a size and not by the factor, which would lose a part of a pixel and move the input against its target.
    size = [max(1, int(side * drawn.factor)) for side in base]
    return add_noise(resize(_filtered(image, drawn.kernel), size, drawn.mode), drawn.noise, rng)


def _filtered(image: np.ndarray, kernel: np.ndarray | None) -> np.ndarray:
    return image if kernel is None else blur(image, kernel)  # a half turn leaves every kernel here as it is


def _draw_round(odds: Odds, rng: Generator) -> Round:
    kernel = _draw_kernel(odds, rng) if rng.random() < odds.blur_prob else None
    low, high = odds.resize_range
    factor = 1 + rng.random() * (_pick((high, low, 1), rng, odds.resize_prob) - 1)
    is_gaussian = rng.random() < odds.gaussian_noise_prob
    strength = rng.uniform(*(odds.noise_range if is_gaussian else odds.poisson_scale_range))
    noise = Noise(strength, is_gaussian, rng.random() < odds.gray_noise_prob)
    return Round(kernel, factor, _pick(get_args(ResizeMode), rng), noise, rng.uniform(*odds.jpeg_range))


def _draw_kernel(odds: Odds, rng: Generator) -> np.ndarray:
    side = _draw_side(rng)
    if rng.random() < odds.sinc_prob:
        return sinc_kernel(side, rng.uniform(math.pi / (3 if side < 13 else 5), math.pi))
    family, _, shape = _pick(odds.kernel_list, rng, odds.kernel_prob).rpartition("_")
    along = rng.uniform(*odds.blur_sigma)
    across, angle = (along, 0.0) if shape == "iso" else (rng.uniform(*odds.blur_sigma), rng.uniform(-math.pi, math.pi))
    ends: Sequence[float] = {"generalized": odds.betag_range, "plateau": odds.betap_range}.get(family, [1])
    beta = 1 + rng.random() * (_pick(ends, rng) - 1)
    return bell_kernel(side, (along, across), angle, beta, plateau=family == "plateau")


def _draw_side(rng: Generator) -> int:
    return _pick(range(7, 22, 2), rng)


def _pick(choices: Sequence[T], rng: Generator, weights: Sequence[float] | None = None) -> T:
    return choices[rng.choice(len(choices), p=None if weights is None else np.divide(weights, sum(weights)))]
