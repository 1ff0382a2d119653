"""BSRGAN's two random degradations. Images are float32 RGB in [0, 1], with sides that the scale divides."""

import math
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from kairkit.degradations.kernels import anisotropic_gaussian, isotropic_gaussian, shift_for_decimation
from kairkit.degradations.noise import standard_normal
from kairkit.degradations.operations import blur, jpeg_round_trip
from kairkit.degradations.sharpening import sharpen as sharpen
from kairkit.media.arrays import single2uint, to_float
from kairkit.media.resize import imresize_np

Operation = Callable[[np.ndarray, Generator], np.ndarray]

_RESIZE_METHODS = (cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA)


def bsrgan(image: np.ndarray, rng: Generator, scale: int) -> np.ndarray:
    """Two blurs, a reduction in two steps, noise and JPEG in random order, then JPEG again."""
    height, width = image.shape[0] // scale, image.shape[1] // scale
    if scale == 4 and rng.random() < 0.25:
        image = _resize(image, rng, 2 * height, 2 * width) if rng.random() < 0.5 else imresize_np(image, 0.5).clip(0, 1)
        scale = 2
    reductions = iter([partial(_reduce_roughly, scale=scale), partial(_resize, height=height, width=width)])

    def reduce(image: np.ndarray, rng: Generator) -> np.ndarray:
        return next(reductions)(image, rng)  # the rough step comes first, wherever the shuffle puts the two

    blur_once = partial(_blur, scale=scale)
    operations: list[Operation] = [blur_once, blur_once, reduce, reduce, _gaussian_noise, _sometimes(0.9, _jpeg)]
    return _apply([*_shuffled(operations, rng), _jpeg], image, rng)


def bsrgan_plus(image: np.ndarray, rng: Generator, scale: int, shuffle_prob: float) -> np.ndarray:
    """Two rounds of blur, rescaling and noise with JPEG between them, then the reduction and JPEG."""
    spatial: list[Operation] = [partial(_blur, scale=scale), partial(_rescale, scale=scale)]
    noises = [_gaussian_noise, _sometimes(0.1, _poisson_noise), _sometimes(0.1, _speckle_noise)]
    operations = [*spatial, *_shuffled(noises, rng), _jpeg, *spatial, *_shuffled(noises, rng)]
    if rng.random() < shuffle_prob:
        operations = _shuffled(operations, rng)
    reduce = partial(_resize, height=image.shape[0] // scale, width=image.shape[1] // scale)
    return _apply([*operations, reduce, _jpeg], image, rng)


def _apply(operations: list[Operation], image: np.ndarray, rng: Generator) -> np.ndarray:
    for operation in operations:
        image = operation(image, rng)
    return image


def _shuffled(operations: list[Operation], rng: Generator) -> list[Operation]:
    return [operations[index] for index in rng.permutation(len(operations))]


def _sometimes(probability: float, operation: Operation) -> Operation:
    return lambda image, rng: operation(image, rng) if rng.random() < probability else image


def _blur(image: np.ndarray, rng: Generator, scale: int) -> np.ndarray:
    side = 2 * int(rng.integers(3, 13)) + 1
    if rng.random() < 0.5:
        return blur(image, isotropic_gaussian(side, rng.uniform(0, 2 + 0.2 * scale)))
    return blur(image, anisotropic_gaussian(side, rng.uniform(0, math.pi), *rng.uniform(0, 4 + scale, 2)))


def _resize(image: np.ndarray, rng: Generator, height: float, width: float) -> np.ndarray:
    size = max(1, int(width)), max(1, int(height))
    return cv2.resize(image, size, interpolation=_RESIZE_METHODS[rng.integers(3)]).clip(0, 1)


def _reduce_roughly(image: np.ndarray, rng: Generator, scale: int) -> np.ndarray:
    if rng.random() < 0.75:
        factor = rng.uniform(1, 2 * scale)
        return _resize(image, rng, image.shape[0] / factor, image.shape[1] / factor)
    kernel = shift_for_decimation(isotropic_gaussian(25, rng.uniform(0.1, 0.6 * scale)), scale)
    return blur(image, kernel)[::scale, ::scale].clip(0, 1)


def _rescale(image: np.ndarray, rng: Generator, scale: int) -> np.ndarray:
    choice = rng.random()
    factor = rng.uniform(1, 2) if choice < 0.2 else rng.uniform(0.5 / scale, 1) if choice < 0.9 else 1
    return _resize(image, rng, image.shape[0] * factor, image.shape[1] * factor)


def _noise_field(shape: tuple[int, ...], rng: Generator) -> np.ndarray:
    """Gaussian noise that is independent between channels, the same in all three, or correlated."""
    choice, sigma = rng.random(), int(rng.integers(2, 26)) / 255
    if choice < 0.4:
        return sigma * standard_normal(shape, rng)
    if choice < 0.8:
        return cv2.cvtColor(sigma * standard_normal(shape[:2], rng), cv2.COLOR_GRAY2RGB)
    rotation = np.linalg.svd(rng.random((3, 3)))[0]
    variances, axes = np.linalg.eigh(np.abs(rotation.T @ np.diag(rng.random(3)) @ rotation))
    return cv2.transform(standard_normal(shape, rng), 25 / 255 * axes * np.sqrt(np.abs(variances)))


def _gaussian_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    return (image + _noise_field(image.shape, rng)).clip(0, 1)


def _speckle_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    image = image.clip(0, 1)
    return (image + image * _noise_field(image.shape, rng)).clip(0, 1)


def _poisson_noise(image: np.ndarray, rng: Generator) -> np.ndarray:
    image, photons = to_float(single2uint(image)), 10 ** rng.uniform(2, 4)
    light = image
    if rng.random() < 0.5:
        light = to_float(single2uint(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)))[..., None]
    return (image + (rng.poisson(light * photons).astype(np.float32) / photons - light)).clip(0, 1)


def _jpeg(image: np.ndarray, rng: Generator) -> np.ndarray:
    return to_float(jpeg_round_trip(single2uint(image), int(rng.integers(30, 96))))
