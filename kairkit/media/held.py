"""Images as programs hold them, to pictures and back: arrays, PIL images, tensors and paths."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from kairkit.core.errors import InputError
from kairkit.media.depth import DataRange, Depth
from kairkit.media.formats.pillow import picture_of
from kairkit.media.imageio import read_image, read_picture, require_bands
from kairkit.media.metadata import exif_bytes
from kairkit.media.picture import Picture, own, split_alpha

_FLOAT_RANGE = (-2.0, 3.0)  # room around [0, 1] for noise that was not clipped
_AREA_SIDE, _DARKEST_AREA = 8, -0.3  # noise averages out over an area, where a scale of [-1, 1] does not


def to_picture(image: Any, channels: int | None = None, data_range: DataRange = None) -> Picture:
    """With values that suit `data_range`. An array is h x w (x C), and a tensor (C x) h x w.

    The last of two or four channels is alpha, unless the network takes so many `channels`.
    """
    if isinstance(image, str | os.PathLike):
        picture = read_picture(path := os.path.expanduser(image), channels)
        Depth.checked(picture.pixels, data_range, path)
        return picture
    if isinstance(image, Image.Image):
        if not image.width * image.height:
            raise InputError(f"This PIL image is empty: its shape is {image.size}.")
        picture = picture_of(image).for_channels(channels)
        return replace(picture, pixels=_checked(picture.pixels, data_range))
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise InputError(f"An image is a NumPy array, a PIL image, a tensor or a path, not a {type(image).__name__}.")
    is_array, most = isinstance(image, np.ndarray), max(channels or 0, 4)
    if image.ndim not in (2, 3) or 0 in image.shape or (image.ndim == 3 and image.shape[-1 if is_array else 0] > most):
        layout = "An array is H x W or H x W x C" if is_array else "A tensor is H x W, C x H x W or N x C x H x W"
        raise InputError(f"{layout}, with 1 to {most} channels, but an image here has the shape {tuple(image.shape)}.")
    if isinstance(image, torch.Tensor):
        tensor = image.detach().cpu().movedim(0, -1) if image.ndim == 3 else image.detach().cpu()
        image = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    planes = np.atleast_3d(np.asarray(image))
    picture = split_alpha(planes) if channels in (None, 1, 3) else Picture(own(planes))
    if picture.alpha is not None and not np.isfinite(picture.alpha).all():
        raise InputError("The image holds NaN or infinite values.")
    return replace(picture, pixels=_checked(picture.pixels, data_range))


def to_rgb(image: Any, data_range: DataRange = None) -> np.ndarray:
    """As `read_image` gives a file."""
    if isinstance(image, str | os.PathLike):
        return read_image(os.path.expanduser(image), 3, data_range)
    return rgb_of(to_picture(image, 3, data_range), data_range)


def rgb_of(picture: Picture, data_range: DataRange, name: object = "This image") -> np.ndarray:
    require_bands(name, picture.pixels.shape[2], 3)
    depth = Depth.of(picture.pixels.dtype, data_range)
    return picture.rgb if depth.is_plain else depth.to_unit(picture.rgb)


def like(image: Any, picture: Picture) -> Any:
    """`picture` in the kind and type of `image`. For a path, an array."""
    planes = picture.planes
    if getattr(image, "ndim", 2) == 2 and planes.shape[2] == 1:
        planes = planes[..., 0]
    if isinstance(image, torch.Tensor):
        tensor = torch.from_numpy(planes)
        return (tensor.movedim(-1, 0) if tensor.ndim == 3 else tensor).to(image.device, image.dtype).contiguous()
    if not isinstance(image, Image.Image):
        return planes.astype(getattr(image, "dtype", planes.dtype), copy=False)
    if planes.ndim == 3 and planes.dtype != np.uint8:
        raise InputError(f"PIL has no colour mode for the depth of this {image.mode} image. Give an array instead.")
    result, metadata = Image.fromarray(planes), picture.metadata
    kept = {"icc_profile": picture.icc_profile, "dpi": metadata.dpi, "gamma": image.info.get("gamma")}
    kept["exif"] = metadata.exif and exif_bytes(metadata.exif)
    result.info.update({key: value for key, value in kept.items() if value})
    return result


def frames_of(frames: Any) -> list[Any]:
    """The images of a burst or a clip: a list of them, or their stack along a first axis."""
    stacked = isinstance(frames, np.ndarray | torch.Tensor) and frames.ndim == 4
    if not (stacked or isinstance(frames, list | tuple)) or not len(frames):
        raise InputError(
            "This model takes several frames: a list of images, an N x H x W x C array or an N x C x H x W tensor."
        )
    return list(frames)


def batched(function: Callable[..., Any], axes: int = 4) -> Callable[..., Any]:
    """Let `function` also take a tensor of so many `axes`, whose members it gets one by one, as it would files."""

    def run(given: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(given, torch.Tensor) and given.ndim == axes and len(given)):
            return function(given, *args, **kwargs)
        results = [function(member, *args, **kwargs) for member in given]
        return torch.stack(results) if isinstance(results[0], torch.Tensor) else results

    return functools.wraps(function)(run)


def _checked(planes: np.ndarray, data_range: DataRange) -> np.ndarray:
    """Without a range, floats may be noisier than those of a file, since a program's are often made on the spot."""
    if planes.dtype.kind not in "uif":
        raise InputError(f"An image is uint8, uint16, or floats in [0, 1]. The range of {planes.dtype} is not known.")
    if planes.dtype.kind == "f" and not np.isfinite(planes).all():
        raise InputError("The image holds NaN or infinite values.")
    if planes.dtype.kind != "f" or data_range is not None:
        Depth.checked(planes, data_range, "This image")
        return planes
    least, most = planes.min(), planes.max()
    if least < _FLOAT_RANGE[0] or most > _FLOAT_RANGE[1]:
        raise InputError(
            f"Floats are taken to lie in [0, 1], but these go from {least:g} to {most:g}. "
            "Divide them by their white, such as 255, or set data_range."
        )
    planes = planes.astype(np.float32, copy=False)
    if least < _DARKEST_AREA and min(planes.shape[:2]) >= _AREA_SIDE and _darkest_area(planes) < _DARKEST_AREA:
        raise InputError(
            "Floats are taken to lie in [0, 1], but whole areas of these are negative. Undo any normalising."
        )
    return planes


def _darkest_area(planes: np.ndarray) -> float:
    size = [side // _AREA_SIDE for side in planes.shape[1::-1]]
    return float(cv2.resize(np.ascontiguousarray(planes), size, interpolation=cv2.INTER_AREA).min())
