"""Refusing options and clips that a video network cannot work with."""

from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.nn.limits import ClipLimits

_FRAMES = "In training, the dataset's num_frame decides, and for Vimeo also temporal_scale and pad_sequence."
_SIDES = "In training, that is the dataset's gt_size divided by the scale."


def require_divisor(option: str, value: int, number: int, meaning: str) -> None:
    if number % value:
        raise ValueError(f"{option} ({value}) must divide {meaning} ({number})")


def require_clip(clip: Tensor, limits: ClipLimits, network: str) -> None:
    if clip.ndim != 5 or clip.shape[2] != limits.in_channels:
        found = " x ".join(map(str, clip.shape))
        raise InputError(f"{network} takes clips of N x T x {limits.in_channels} x height x width, not {found}.")
    frames, (height, width) = clip.shape[1], clip.shape[3:]
    if limits.interpolates_from not in (None, frames):
        raise InputError(
            f"{network} interpolates from {limits.interpolates_from} frames (img_size), not {frames}. {_FRAMES}"
        )
    for name, size, axis, origin in (
        ("number of frames", frames, limits.frames, _FRAMES),
        ("height", height, limits, _SIDES),
        ("width", width, limits, _SIDES),
    ):
        if size < axis.minimum or size % axis.multiple:
            multiple = f" and a multiple of {axis.multiple}" if axis.multiple > 1 else ""
            raise InputError(
                f"{network} needs a clip whose {name} is at least {axis.minimum}{multiple}, not {size}. {origin}"
            )
