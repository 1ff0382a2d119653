"""Running a model on one picture, so that the result keeps its depth, its alpha and its colours."""

import os
from collections.abc import Callable
from typing import Any, Protocol

import cv2
import numpy as np
import torch
from torch import nn

from kairkit.core.errors import InputError
from kairkit.engine.wrapper import bare
from kairkit.inference.agreement import has_own_hook
from kairkit.inference.finite import require_finite
from kairkit.inference.transparency import resized_alpha, with_hidden_filled
from kairkit.media import held
from kairkit.media.depth import DataRange, Depth
from kairkit.media.imageio import open_image, require_bands
from kairkit.media.picture import Picture
from kairkit.nn.limits import limits_of

Restore = Callable[[torch.Tensor], torch.Tensor]
_ROWS_AT_ONCE = 256


class PictureTask(Protocol):
    opt: dict[str, Any]
    netG: nn.Module


def restore_picture(restore: Restore, picture: Picture, channels: int | None, depth: Depth | None = None) -> Picture:
    """`depth` is by default that of the pixels' type."""
    depth = depth or Depth.of(picture.pixels.dtype)
    pixels = _restore_pixels(restore, picture.pixels, channels, depth)
    result = with_pixels(picture, pixels)
    if result.alpha is not None and (filled := with_hidden_filled(picture)) is not None:
        np.copyto(pixels, _restore_pixels(restore, filled, channels, depth), where=result.alpha > 0)
    return result


def with_pixels(picture: Picture, pixels: np.ndarray) -> Picture:
    """All else that `picture` has, fitted to these pixels of any size."""
    alpha = None if picture.alpha is None else resized_alpha(picture.alpha, pixels.shape[:2])
    down, across = (new / old for new, old in zip(pixels.shape[:2], picture.pixels.shape))
    icc_profile = picture.icc_profile if pixels.shape[2] == picture.pixels.shape[2] else None
    return Picture(pixels, alpha, icc_profile, picture.metadata.enlarged(across, down))


def restore_page(restore: Restore, picture: Picture, channels: int | None, data_range: DataRange, name: str) -> Picture:
    """`restore_picture`, once its bands and its values are seen to suit the model."""
    if channels not in (None, 1):
        require_bands(name, picture.pixels.shape[2], channels)
    return restore_picture(restore, picture, channels, Depth.checked(picture.pixels, data_range, name))


def in_memory(restore: Restore, channels: int | None, data_range: DataRange = None) -> Callable[[Any], Any]:
    """`restore_picture` for an image that a program holds. It comes back in the same kind and type."""

    def of_file(path: str) -> np.ndarray | list[np.ndarray]:
        """A stack has its pages along leading axes. A file of several series gives a list."""
        with open_image(path, channels) as image:
            image.announce()
            stacks = []
            for number, series in enumerate(image.series):
                pages = (
                    restore_page(restore, image.read(page), channels, data_range, image.name_of(page))
                    for page in image.pages_of(number)
                )
                stack = np.stack([held.like(path, page) for page in pages])
                stacks.append(stack.reshape(*series.page_shape, *stack.shape[1:]))
        return stacks[0] if len(stacks) == 1 else stacks

    def run(image: Any) -> Any:
        if isinstance(image, str | os.PathLike):
            return of_file(os.path.expanduser(image))
        picture = held.to_picture(image, channels, data_range)
        if channels not in (None, 1):
            require_bands("This image", picture.pixels.shape[2], channels)
        result = restore_picture(restore, picture, channels, Depth.of(picture.pixels.dtype, data_range))
        return held.like(image, result)

    return held.batched(run)


def _restore_pixels(restore: Restore, pixels: np.ndarray, channels: int | None, depth: Depth) -> np.ndarray:
    """Grey stays grey and colour stays colour, unless it is the model's job to change the number of channels."""

    def run(planes: np.ndarray, to_grey: bool = False) -> np.ndarray:
        L = depth.to_unit(planes.transpose(2, 0, 1))
        L = cv2.cvtColor(L.transpose(1, 2, 0), cv2.COLOR_RGB2GRAY)[None] if to_grey else L
        limits = depth.limits(L)  # before a network that works in place
        E = _run(restore, torch.from_numpy(L))
        return quantise(E.mean(dim=0, keepdim=True) if pixels.shape[2] < len(L) else E, depth, limits)

    if channels in (None, pixels.shape[2]):
        return run(pixels)
    if channels == 3:
        return run(pixels.repeat(3, axis=2))
    first = run(pixels[..., :1])
    if first.shape[2] > 1:  # a model that colours grey photos
        require_bands("The image", pixels.shape[2], 1)
        return run(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]) if depth.is_plain else run(pixels, to_grey=True)
    others = np.split(pixels, pixels.shape[2], axis=2)[1:]
    return np.dstack([first, *(first if np.array_equal(band, pixels[..., :1]) else run(band) for band in others)])


def _run(restore: Restore, L: torch.Tensor) -> torch.Tensor:
    E = restore(L[None])
    if E.ndim != 4 or E.shape[1] not in (1, 3, len(L)):
        raise InputError(
            f"The model's output has the shape {tuple(E.shape)}, which is no grey or RGB image, nor one with the "
            "input's bands."
        )
    return E[0].detach()


def quantise(E: torch.Tensor, depth: Depth, limits: tuple[float, float]) -> np.ndarray:
    """C x h x w floats to h x w x C at this depth, some rows at a time: a float copy of a large photo is costly."""
    strips = []
    for strip in E.split(_ROWS_AT_ONCE, dim=1):
        require_finite(strip)
        strips.append(depth.from_unit(strip.float().permute(1, 2, 0).cpu().numpy(), limits))
    return np.concatenate(strips)


def image_channels(task: PictureTask) -> int:
    given = task.opt.get("n_channels") or 3
    if has_own_hook(task) or given not in (1, 3):  # a hook may hand G anything
        return given
    limits = limits_of(bare(task.netG))
    return limits.in_channels if limits.in_channels in (1, 3) else limits.out_channels or given
