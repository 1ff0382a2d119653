"""Images whose pixels are the numbers of classes."""

import numpy as np
import torch
from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.media.formats.pillow import PillowFile
from kairkit.media.imageio import open_image

UNLABELLED = -100
"""The label that torch's `cross_entropy` passes over."""


def read_mask(path: StrPath, size: tuple[int, ...], classes: int, void: int | None = None) -> np.ndarray:
    """h x w x 1 int32, from a grey image or a palette's indices. `size` is its image's; `void` becomes UNLABELLED."""
    with open_image(path, 1) as image:
        indices = image.indices() if isinstance(image, PillowFile) else None
        pixels = image.read(0).pixels if indices is None else indices
        if image.n_pages > 1 or (pixels != pixels[..., :1]).any() or (pixels % 1).any():
            raise InputError(f"{path} is no mask: save it as one grey or palette image, with the classes' numbers.")
    if pixels.shape[:2] != tuple(size[:2]):
        raise InputError(f"{path} is {pixels.shape[1]}x{pixels.shape[0]}, but its image is {size[1]}x{size[0]}.")
    mask = pixels[..., :1].astype(np.int32)
    if classes == 2 and void != 255 and np.isin(mask, (0, 255)).all():  # black and white
        return mask // 255
    if (strays := mask[((mask < 0) | (mask >= classes)) & (mask != void)]).size:
        raise InputError(
            f"{path} holds the value {strays.max()}, but the classes are 0 to {classes - 1}. Number them so, or if "
            "such pixels have no label, give that value as `void`."
        )
    return np.where(mask == void, np.int32(UNLABELLED), mask)


def in_colours(mask: Tensor) -> Tensor:
    """h x w class numbers as a picture, 3 x h x w, in which neighbouring numbers differ well. Unlabelled is black."""
    hue = 0.618 * mask.cpu().float() + torch.tensor([0.5, 5 / 6, 1 / 6]).view(3, 1, 1)
    return (0.55 + 0.4 * torch.cos(2 * torch.pi * hue)) * (mask.cpu() >= 0)
