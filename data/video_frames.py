"""From decoded frames to a clip's tensor, T x C x h x w. Noise levels are on the 0-255 scale."""

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from kairkit.media.arrays import to_float, to_uint8


class Orientation(NamedTuple):
    left_right: bool = False
    top_bottom: bool = False
    transposed: bool = False

    def turn(self, frame: np.ndarray) -> np.ndarray:
        """OpenCV does this twenty times as fast as NumPy copies a turned view."""
        frame = cv2.flip(frame, 1) if self.left_right else frame
        frame = cv2.flip(frame, 0) if self.top_bottom else frame
        return cv2.transpose(frame) if self.transposed else frame


_UPRIGHT = Orientation()


def clip_tensor(frames: Sequence[np.ndarray], orientation: Orientation = _UPRIGHT) -> Tensor:
    """RGB frames of one size, rounded to 8 bits and scaled to [0, 1]."""
    turned = [orientation.turn(to_uint8(frame)) for frame in frames]
    planes = np.empty((len(frames), 3, *turned[0].shape[:2]), np.uint8)
    for frame, (red, green, blue) in zip(turned, planes):
        cv2.split(frame, (red, green, blue))
    return torch.from_numpy(to_float(planes))


def with_level(clip: Tensor, level: float) -> Tensor:
    """A copy with a fourth channel that holds the level."""
    return torch.cat([clip, clip.new_full((), level / 255).expand(len(clip), 1, *clip.shape[2:])], dim=1)


def with_test_noise(clip: Tensor, level: float) -> Tensor:
    """Plus the field behind KAIR's published scores, unclipped, and with the level's channel."""
    field = torch.randn(clip.shape, generator=torch.Generator().manual_seed(0))
    return with_level(field.mul_(level / 255).add_(clip), level)


def with_new_noise(clip: Tensor, level: float) -> Tensor:
    """The same for training. Drawing Gaussian values would be half of a sample's cost, so they come from a table."""
    noisy = np.empty((len(clip), 4, *clip.shape[2:]), np.float32)
    values, bits = _quantiles() * np.float32(level / 255), np.random.PCG64(random.getrandbits(64))
    for frame, clean in zip(noisy, clip.numpy()):
        places = bits.random_raw(-(-clean.size // 4)).view(np.uint16)[: clean.size]
        values.take(places.reshape(clean.shape), out=frame[:3], mode="wrap")  # the default mode copies `out`
        frame[:3] += clean
        frame[3] = level / 255
    return torch.from_numpy(noisy)


@functools.cache
def _quantiles() -> np.ndarray:
    """65,536 equally likely values of the standard Gaussian, which reach 4.3."""
    return torch.special.ndtri((torch.arange(2**16).double() + 0.5) / 2**16).float().numpy()
