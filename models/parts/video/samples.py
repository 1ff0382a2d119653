"""What the video task reads from a sample besides its pixels: which frames are scored, and what they are called."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from torch import Tensor

from kairkit.core.errors import InputError
from kairkit.nn.limits import Limits


def require_clips(L: Tensor, limits: Limits) -> None:
    if L.ndim != 5:
        raise InputError(
            f'The model "vrt" takes clips, T x C x h x w, but the dataset gives {" x ".join(map(str, L.shape[1:]))}. '
            "Choose a video dataset_type."
        )
    if limits.in_channels not in (None, L.shape[2]):
        raise InputError(
            f"netG takes {limits.in_channels} channels, but the dataset gives {L.shape[2]}. A fourth is the noise "
            "level, which the denoising sets add: the training set by its type, and a test set by its `sigma`."
        )


def centre_of(clip: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """N x 1 x C x h x w: the middle frame, or the mean of those that the sample names, as a mirrored clip has two."""
    if clip.shape[1] == 1:
        return clip
    places = batch["centre"][0].tolist() if "centre" in batch else [clip.shape[1] // 2]
    return clip[:, places].mean(1, keepdim=True)


def clip_name(batch: Mapping[str, Any]) -> dict[str, str]:
    return {"name": "_".join(PureWindowsPath(batch["folder"][0]).parts)} if "folder" in batch else {}


def frame_names(batch: Mapping[str, Any], count: int) -> list[str]:
    """The stems of the files of the result's `count` frames, or else their numbers."""
    inputs, targets = (
        [PureWindowsPath(path).stem for path, *_ in batch.get(key, ())] for key in ("lq_path", "gt_path")
    )
    candidates = (inputs, targets, inputs[len(inputs) // 2 :][:1], [f"{number:08}" for number in range(count)])
    return next(names for names in candidates if len(names) == len(set(names)) == count)
