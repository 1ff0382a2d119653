"""Running a model on one picture, so that the result keeps its depth, its alpha and its colours."""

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
from kairkit.media import held
from kairkit.media.arrays import white_of
from kairkit.media.imageio import Picture
from kairkit.nn.limits import limits_of

Restore = Callable[[torch.Tensor], torch.Tensor]
_ROWS_AT_ONCE = 256


class PictureTask(Protocol):
    opt: dict[str, Any]
    netG: nn.Module


def restore_picture(restore: Restore, picture: Picture, channels: int | None) -> Picture:
    pixels = _restore_pixels(restore, picture.pixels, channels)
    alpha = picture.alpha
    if alpha is not None and alpha.shape[:2] != pixels.shape[:2]:
        alpha = cv2.resize(alpha, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]
        alpha = alpha.clip(0, white_of(alpha.dtype))  # floats overshoot
    return Picture(pixels, alpha, picture.icc_profile if pixels.shape[2] == picture.pixels.shape[2] else None)


def in_memory(restore: Restore, channels: int | None) -> Callable[[Any], Any]:
    """`restore_picture` for an image that a program holds. It comes back in the same kind and type."""
    require_photo_channels(channels)
    return held.batched(lambda image: held.like(image, restore_picture(restore, held.to_picture(image), channels)))


def require_photo_channels(channels: int | None) -> None:
    if channels not in (None, 1, 3):
        raise InputError(f"Photos are grey or RGB, so they cannot be given to a model that takes {channels} channels.")


def _restore_pixels(restore: Restore, pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """Grey stays grey and colour stays colour, unless it is the model's job to change the number of channels."""
    if channels in (None, pixels.shape[2]):
        return _quantise(_run(restore, pixels), pixels.dtype)
    if channels == 3:
        return _quantise(_run(restore, pixels.repeat(3, axis=2)).mean(dim=0, keepdim=True), pixels.dtype)

    def run_grey(plane: np.ndarray) -> np.ndarray:
        return _quantise(_run(restore, np.atleast_3d(plane)), pixels.dtype)

    red = run_grey(pixels[..., 0])
    if red.shape[2] == 3:  # a model that colours grey photos
        return run_grey(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    others = [red if np.array_equal(pixels[..., c], pixels[..., 0]) else run_grey(pixels[..., c]) for c in (1, 2)]
    return np.concatenate([red, *others], axis=2)


def _run(restore: Restore, pixels: np.ndarray) -> torch.Tensor:
    L = torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C")).div_(white_of(pixels.dtype))
    E = restore(L[None])
    if E.ndim != 4 or E.shape[1] not in (1, 3):
        raise InputError(f"The model's output has the shape {tuple(E.shape)}, which is no grey or RGB image.")
    return E[0].detach()


def _quantise(E: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    """C x h x w floats to h x w x C of this type, some rows at a time: a float copy of a large photo is costly."""
    bands = []
    for band in E.split(_ROWS_AT_ONCE, dim=1):
        require_finite(band)
        levels = band.float().clamp(0, 1)
        if dtype.kind != "f":
            levels.mul_(white_of(dtype)).round_()
        bands.append(levels.permute(1, 2, 0).cpu().numpy().astype(dtype, order="C"))
    return np.concatenate(bands)


def image_channels(task: PictureTask) -> int:
    if has_own_hook(task):  # which may hand G anything
        return task.opt.get("n_channels") or 3
    limits = limits_of(bare(task.netG))
    channels = limits.out_channels or task.opt.get("n_channels") or 3
    return limits.in_channels if limits.in_channels in (1, 3) else channels
