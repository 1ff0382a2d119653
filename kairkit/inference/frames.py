"""A model as a function of a clip's frames, which come and go one at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kairkit.core.errors import InputError, RunError
from kairkit.inference.pictures import quantise, with_pixels
from kairkit.inference.transparency import with_hidden_filled
from kairkit.media import held
from kairkit.media.depth import DataRange, Depth
from kairkit.media.imageio import require_bands
from kairkit.media.picture import Picture

RestorePictures = Callable[[Iterator[Picture]], Iterator[Picture]]


@dataclass(frozen=True)
class ClipRestorer:
    restore: Callable[[Iterator[Tensor]], Iterator[Tensor]]
    """From one clip's frames, C x h x w in [0, 1] and of one size, to the results. It reads a chunk ahead."""
    interpolates: bool = False
    """It also gives a frame between each two, so that n frames become 2n - 1."""


def restore_frames(restorer: ClipRestorer, pictures: Iterable[Picture], data_range: DataRange) -> Iterator[Picture]:
    """Each result has the depth, the alpha and the metadata of its frame, and a new one those of the frame before."""
    waiting: deque[tuple[Picture, Depth, tuple[float, float]]] = deque()  # one for each result that is due

    def inputs() -> Iterator[Tensor]:
        previous = None
        for picture in pictures:
            depth, filled = Depth.of(picture.pixels.dtype, data_range), with_hidden_filled(picture)
            L = depth.to_unit((picture if filled is None else Picture(filled)).rgb.transpose(2, 0, 1))
            if restorer.interpolates and previous:
                waiting.append(previous)
            waiting.append(previous := (picture, depth, depth.limits(L)))
            yield torch.from_numpy(L)

    frames = inputs()
    for E in restorer.restore(frames):
        if not waiting:
            raise RunError("The model gave more frames than it should for those that it has read.")
        picture, depth, limits = waiting.popleft()
        E = E.detach().mean(dim=0, keepdim=True) if picture.pixels.shape[2] == 1 else E.detach()
        yield with_pixels(picture, quantise(E, depth, limits))
    if waiting or next(frames, None) is not None:
        raise RunError("The model gave fewer frames than it should for this clip.")


def of_one_size(named: Iterable[tuple[str, Picture]]) -> Iterator[Picture]:
    """The frames, as each is seen to be grey or RGB, and as large as the first."""
    first = None
    for name, picture in named:
        height, width, bands = picture.pixels.shape
        require_bands(name, bands, 3)
        first = first or (name, f"{width}x{height}")
        if f"{width}x{height}" != first[1]:
            raise InputError(
                f"{name} is {width}x{height}, but {first[0]} is {first[1]}. A clip's frames have one size."
            )
        yield picture


def clip_in_memory(restorer: ClipRestorer, data_range: DataRange = None) -> Callable[[Any], Any]:
    """`restore_frames` for a clip that a program holds. It comes back in the same kind and type."""

    def run(clip: Any) -> Any:
        frames = held.frames_of(clip)
        named = ((f"Frame {number}", held.to_picture(frame, 3, data_range)) for number, frame in enumerate(frames))
        restored = enumerate(restore_frames(restorer, of_one_size(named), data_range))
        results = [held.like(frames[number // (1 + restorer.interpolates)], result) for number, result in restored]
        if isinstance(clip, Tensor):
            return torch.stack(results)
        return np.stack(results) if isinstance(clip, np.ndarray) else results

    return held.batched(run, axes=5)
