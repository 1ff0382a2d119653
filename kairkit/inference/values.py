"""Results that are no pictures, such as masks or flow: numbers for each pixel, which are written as they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kairkit.core.errors import InputError
from kairkit.inference.finite import require_finite
from kairkit.inference.pictures import Restore, with_pixels
from kairkit.media import held
from kairkit.media.arrays import to_float
from kairkit.media.depth import DataRange, in_usual_range
from kairkit.media.imageio import with_channels
from kairkit.media.picture import Picture


def values_page(
    values_of: Restore, picture: Picture, channels: int | None, data_range: DataRange, name: str
) -> Picture:
    """The page goes in as a dataset would read it. The result keeps its place on the earth and its resolution."""
    pixels = with_channels(in_usual_range(picture.pixels, data_range, name), channels, name)
    values = values_of(torch.tensor(to_float(pixels.transpose(2, 0, 1)))[None])
    if not isinstance(values, torch.Tensor) or values.ndim not in (3, 4):
        raise InputError("result_to_values() should give a tensor, N x h x w or N x C x h x w.")
    planes = _storable(values[0].detach().cpu())
    result = with_pixels(Picture(pixels, metadata=picture.metadata), np.atleast_3d(planes))
    return replace(result, metadata=replace(result.metadata, colour_chunks=()))  # a gamma would change them on reading


def made_up_values(values_of: Restore, channels: int | None) -> Picture:
    """Shows the type and the bands of all results."""
    return values_page(values_of, Picture(np.zeros((64, 64, channels or 3), np.uint8)), channels, None, "A test image")


def values_in_memory(values_of: Restore, channels: int | None, data_range: DataRange) -> Callable[[Any], Any]:
    """For any kind of image an array, h x w or h x w x C, with the values that its file would hold."""

    def run(image: Any) -> np.ndarray:
        picture = held.to_picture(image, channels, data_range)
        values = values_page(values_of, picture, channels, data_range, "This image").pixels
        return values[..., 0] if values.shape[2] == 1 else values

    return held.batched(run)


def _storable(values: torch.Tensor) -> np.ndarray:
    """The tensor's type alone decides the file's, so that all pages of a stack agree."""
    if values.is_floating_point():
        require_finite(values)
        values = values.float()
    elif values.dtype in (torch.int64, torch.bool):
        if values.min() < 0 or values.max() > 255:
            raise InputError("result_to_values() gave whole numbers beyond 0 to 255. For those, return torch.int32.")
        values = values.byte()
    return (values.permute(1, 2, 0) if values.ndim == 3 else values).contiguous().numpy()
