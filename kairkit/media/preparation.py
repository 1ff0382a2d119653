"""How an image is prepared for evaluation. Datasets keep this in their `meta`, so that predictions match them."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from kairkit.config.schema import Options
from kairkit.core.errors import InputError
from kairkit.media.arrays import to_float


class PreparationOptions(Options):
    image_size: PositiveInt = 224
    """Side of the square that the network sees. A test set takes the training set's by default."""
    resize: PositiveInt | None = None
    """In evaluation the short side is brought to this length before the centre is cut out. By default 8/7 of
    `image_size` (256 for 224), or for sizes up to 64 `image_size` itself."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The filter of all resizing."""


def preparation_of(block: Mapping[str, Any]) -> dict[str, Any]:
    """The preparation of a dataset block, as plain JSON. What it leaves open comes from its `meta`."""
    given = {key: block[key] for key in PreparationOptions.model_fields if block.get(key) is not None}
    inherited = dict((block.get("meta") or {}).get("preparation") or {})
    if given.get("image_size", inherited.get("image_size")) != inherited.get("image_size"):
        inherited.pop("resize", None)
    options = PreparationOptions.read(inherited | given)
    size = options.image_size
    if options.resize and options.resize < size:
        raise InputError(
            f"resize: is {options.resize}, but must be at least image_size, {size}, which is cut out next."
        )
    return options.model_dump() | {"resize": options.resize or (size if size <= 64 else round(size * 8 / 7))}


def prepare(image: np.ndarray | Tensor, preparation: Mapping[str, Any]) -> Tensor:
    """A decoded h x w x C image, or a tensor ... x C x h x w, resized and cut to its centre, as floats in [0, 1]."""
    return to_unit_range(centre_square(image if isinstance(image, Tensor) else to_pixels(image), preparation))


def centre_square(pixels: Tensor, preparation: Mapping[str, Any]) -> Tensor:
    """`prepare`'s geometry alone, which keeps the type."""
    size = preparation["image_size"]
    if pixels.shape[-2:] == (size, size) and preparation["resize"] == size:
        return pixels
    from torchvision.transforms.v2 import InterpolationMode, functional

    resized = functional.resize(pixels, [preparation["resize"]], InterpolationMode(preparation["interpolation"]))
    return functional.center_crop(resized, [size])


def to_pixels(image: np.ndarray) -> Tensor:
    """h x w x C to C x h x w for torchvision: 8 bits as they are, which is fastest, and others as floats."""
    copy = image.copy() if image.dtype == np.uint8 else to_float(image)
    return torch.from_numpy(copy).permute(2, 0, 1)


def to_unit_range(pixels: Tensor) -> Tensor:
    return (pixels / 255 if pixels.dtype == torch.uint8 else pixels.clamp(0, 1)).contiguous()
