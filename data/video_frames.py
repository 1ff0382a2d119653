"""From decoded frames to a clip's tensor, T x C x h x w. Noise levels are on the 0-255 scale."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from kairkit.media.arrays import augment_img, to_float, to_uint8


def clip_tensor(frames: Sequence[np.ndarray], mode: int = 0) -> Tensor:
    """RGB frames of one size, rounded to 8 bits and scaled to [0, 1], in the orientation `mode` of `augment_img`."""
    planes = np.empty((len(frames), 3, *augment_img(frames[0], mode).shape[:2]), np.uint8)
    for frame, (red, green, blue) in zip(frames, planes):
        cv2.split(_turned(to_uint8(frame), mode), (red, green, blue))
    return torch.from_numpy(to_float(planes))


def with_level(clip: Tensor, level: float) -> Tensor:
    """With a fourth channel that holds the level."""
    return torch.cat([clip, clip.new_full((), level / 255).expand(len(clip), 1, *clip.shape[2:])], dim=1)


def with_noise(clip: Tensor, level: float, generator: torch.Generator | None = None) -> Tensor:
    """Plus white noise, unclipped, and with the level's channel."""
    return with_level(torch.randn(clip.shape, generator=generator).mul_(level / 255).add_(clip), level)


def _turned(frame: np.ndarray, mode: int) -> np.ndarray:
    return np.ascontiguousarray(augment_img(frame, mode))
