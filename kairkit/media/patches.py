"""Cutting patches from decoded images. Images are h x w x C arrays; tensors are C x h x w."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from kairkit.media.arrays import augment_img, to_float


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def cut(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]

    def scaled(self, factor: int) -> "Window":
        return Window(*(length * factor for length in self))


class View(NamedTuple):
    """How a sample looks at its images: all of them as they are, or a patch in one of the eight orientations."""

    down: float = 0.0
    """Where the patch lies among the possible rows, in [0, 1)."""
    across: float = 0.0
    mode: int = 0
    whole: bool = False
    seed: int = 0
    """For a test sample whose degradation is random."""

    @classmethod
    def draw(cls, modes: Sequence[int] = range(8)) -> "View":
        return cls(random.random(), random.random(), random.choice(modes))

    def window(self, image: np.ndarray, side: int, scale: int = 1) -> Window:
        """The part to use, in the pixels of `image` reduced by `scale`, where a patch measures `side`."""
        height, width = image.shape[0] // scale, image.shape[1] // scale
        if self.whole:
            return Window(0, 0, height, width)
        return Window(int(self.down * (height - side + 1)), int(self.across * (width - side + 1)), side, side)

    def cut(self, image: np.ndarray, side: int) -> np.ndarray:
        return self.window(image, side).cut(image)

    def turn(self, image: np.ndarray) -> np.ndarray:
        """A contiguous copy of the image in this view's orientation."""
        if image.shape[2] > 4:
            return augment_img(image, self.mode).copy()
        return np.atleast_3d(cv2.merge(list(self._planes(image))))

    def tensor(self, image: np.ndarray) -> torch.Tensor:
        """A new float tensor of the image in this view's orientation. Integers are scaled to [0, 1]."""
        planes = self._planes(image)
        return torch.from_numpy(planes if planes.dtype == np.float32 else to_float(planes))

    def _planes(self, image: np.ndarray) -> np.ndarray:
        # NumPy copies a turned image several times as fast by planes as by pixels.
        return np.array(augment_img(image, self.mode).transpose(2, 0, 1), order="C")


WHOLE = View(whole=True)


def pad_to(image: np.ndarray, side: int) -> np.ndarray:
    """Mirror the image at the bottom and the right until both sides reach `side`."""
    height, width = image.shape[:2]
    if height >= side and width >= side:
        return image
    return np.pad(image, ((0, max(0, side - height)), (0, max(0, side - width)), (0, 0)), mode="symmetric")


def with_planes(image: torch.Tensor, values: list[float]) -> torch.Tensor:
    """Append a constant plane for each value."""
    planes = torch.tensor(values, dtype=image.dtype).view(-1, 1, 1).expand(-1, *image.shape[1:])
    return torch.cat([image, planes])


def sample_rng() -> np.random.Generator:
    """A fast generator for one training sample, seeded from the global one."""
    return np.random.default_rng(random.getrandbits(64))
