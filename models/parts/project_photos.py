"""Running a project built on KAIR on the user's photos, which come without what its dataset would add."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kairkit.core.errors import InputError, raise_if_out_of_memory, some
from kairkit.inference.agreement import looks_like_photo
from kairkit.inference.finite import is_finite
from kairkit.inference.pictures import Restore, image_channels
from kairkit.media.arrays import white_of
from kairkit.media.imageio import read_image

from .photos import PhotoTask
from .visuals import span_beyond_unit

_SAME_MEAN = 0.03  # what cropping a few rows may change of a channel's mean

logger = logging.getLogger("train")


def through_its_test(task: PhotoTask, place: str) -> Restore:
    """A photo goes the way of a test sample. All else that the task asks for is NaN, which shows if it is used.

    Args:
        place: That of the project's `feed_data`, for messages.
    """
    needs = f"{place}: a photo alone cannot stand for a sample of this project"
    if (sample := next(iter(task.test_batches()), None)) is None:
        logger.warning("Without its test set it is not known whether the project takes images in [0, 1] as they are.")
    elif obstacle := _obstacle(task, sample):
        raise InputError(f"{needs}, {obstacle}.")
    elif path := _converted_file(sample):
        logger.warning(
            f"The project's sample of {path} has other colours than the file. Photos are given as RGB or grey, "
            "without what its dataset does to them, so the results may be wrong."
        )

    def restore(photo: Tensor) -> Tensor:
        sides = (side * (task.opt.get("scale") or 1) for side in photo.shape[-2:])
        batch = _Unknown(L=photo, H=photo.new_full((*photo.shape[:2], *sides), math.nan), L_path=[""], H_path=[""])
        try:
            E = _visuals(task, batch).get("E")
        except (RuntimeError, ValueError, AssertionError, IndexError, TypeError) as error:
            if not batch.asked:
                raise
            raise_if_out_of_memory(error)
            raise InputError(f"{needs}, which also holds {some(batch.asked)} ({error}).") from error
        if E is None:
            raise InputError(f"{needs}, whose current_visuals() gives no E.")
        if not is_finite(E):
            raise InputError(f"{needs}: the result is not finite without {some([*batch.asked, 'H'])}.")
        return E[None]

    return restore


def _visuals(task: PhotoTask, batch: Mapping[str, Any]) -> Mapping[str, Tensor]:
    task.feed_data(batch)
    task.test()
    return task.current_visuals()


def _obstacle(task: PhotoTask, sample: Mapping[str, Any]) -> str | None:
    if not isinstance(L := sample.get("L"), Tensor) or L.ndim != 4:
        return "which has no image under `L`"
    if L.shape[1] != image_channels(task) or not looks_like_photo(L):
        return f"whose `L` is no image of {image_channels(task)} channels in [0, 1]"
    with task.evaluating():
        span = span_beyond_unit(_visuals(task, sample).get("H"))
    return span and f"whose pictures span {span}, and not [0, 1]"


def _converted_file(sample: Mapping[str, Any]) -> str | None:
    """The target's file, if the sample holds about all of it, but in other colours."""
    H, paths = sample.get("H"), sample.get("H_path")
    if not (isinstance(H, Tensor) and H.ndim == 4 and isinstance(paths, list | tuple) and isinstance(paths[0], str)):
        return None
    with suppress(InputError):  # a format of the project's own
        pixels = read_image(paths[0], H.shape[1])
        means = torch.from_numpy(pixels.mean((0, 1)) / white_of(pixels.dtype))
        is_whole = 0.9 <= H[0].numel() / pixels.size <= 1
        if is_whole and (H[0].double().mean((1, 2)) - means).abs().max() > _SAME_MEAN:
            return paths[0]
    return None


class _Unknown(dict[str, Any]):
    """A batch that gives NaN for what it lacks, and notes what that was."""

    def __init__(self, **known: Any) -> None:
        super().__init__(known)
        self.asked: dict[str, None] = {}

    def __missing__(self, key: str) -> Tensor:
        self.asked[key] = None
        return torch.full((1, 1), math.nan)
