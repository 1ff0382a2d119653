"""The frame of the video datasets: an item is some clean frames of a clip, and some inputs."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kairkit.core.errors import InputError
from kairkit.media.seeking import Frame, FrameReader

from .dataset_base import FileDataset, Sample, Size, reading
from .video_sources import Clip, VideoOptions, as_list, find_clips, stem_of, with_ending

_PREVIEWED_FRAMES = 4


class Selection(NamedTuple):
    """The paths of an item. A side that is not read is empty."""

    clip: str
    H: Sequence[str]
    L: Sequence[str]


class VideoDataset(FileDataset):
    """A subclass defines `select`, and gets the frames of H, then those of L, in `make_sample`."""

    Options: ClassVar[type[VideoOptions]] = VideoOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.scale: int = self.options.scale
        self._reader = FrameReader()
        self._sizes: dict[str, Size] = {}
        clips = (self._unless_unreadable(partial(self.checked, clip)) for clip in self.list_clips(self.options))
        self.clips = [clip for clip in clips if clip]
        if not self.clips:
            raise InputError("No clip of this dataset can be read. Check the folder.")
        if self.options.dataroot_lq and not self.options.roots[1]:
            roots = self.options.dataroot_gt, self.options.dataroot_lq
            clean, inputs = ([*map(os.path.abspath, as_list(root))] for root in roots)
            if clean != inputs:
                self._notice(f"dataroot_lq ({roots[1]}) is not read, as the inputs are made from dataroot_gt.")

    @classmethod
    def list_clips(cls, options: Any) -> list[Clip]:
        return find_clips(options)

    def checked(self, clip: Clip) -> Clip:
        """The clip with the frames that count, which are as many on both sides."""
        H, L = (None if side is None else self.frames_that_count(side, clip) for side in (clip.H, clip.L))
        if H is not None and L is not None:
            if len(H) != len(L):
                raise InputError(
                    f'The clip "{clip.name}" has {len(H):,} frames in {os.path.dirname(H[0])} and {len(L):,} in '
                    f"{os.path.dirname(L[0])}. They are paired in order, so they need as many."
                )
            if not isinstance(H[0], Frame) and not isinstance(L[0], Frame):
                self._notice_shift(clip.name, H, L)
        return clip._replace(H=H, L=L)

    def frames_that_count(self, frames: Sequence[str], clip: Clip) -> Sequence[str]:
        reading(len, frames)  # this decodes a video
        return with_ending(frames, getattr(self.options, "filename_ext", None))

    @abstractmethod
    def select(self, item: int) -> Selection: ...

    def files(self, item: int) -> list[str]:
        _, H, L = self.select(item)
        return [*H, *L]

    def decode(self, path: str) -> np.ndarray:
        return reading(self._reader.read, path) if isinstance(path, Frame) else super().decode(path)

    def decode_all(self, paths: Sequence[str]) -> list[np.ndarray]:
        with closing(self._reader):  # nothing is open when a worker is forked
            return super().decode_all(paths)

    def measure(self, path: str) -> Size:
        return path.video.size(path.number) if isinstance(path, Frame) else super().measure(path)

    def check(self) -> list[str]:
        with closing(self._reader):
            return super().check()

    def inspect(self, item: int, sizes: list[Size]) -> str | None:
        name, H, L = self.select(item)
        count = len(sizes) * len(H) // (len(H) + len(L))  # a sample may take several items' frames
        for side in filter(None, (sizes[:count], sizes[count:])):
            self._require_one_size(name, side)
        self._require_one_size(name, [self._sizes.setdefault(name, sizes[0]), sizes[0]])
        (height, width), (rows, columns) = sizes[0], sizes[-1]
        if H and L and (height, width) != (rows * self.scale, columns * self.scale):
            raise InputError(
                f'The clip "{name}" is {width}x{height} and its input is {columns}x{rows}, which does not fit '
                f"scale {self.scale}. {_diagnose(sizes[0], sizes[-1])}"
            )
        return None

    def preview(self, sample: Sample) -> Sample:
        """The first frames, as a whole clip would not fit a sheet."""
        frames: Sample = {key: sample[key][:_PREVIEWED_FRAMES] for key in ("L", "H") if key in sample}
        return {**frames, "name": sample.get("key") or sample["folder"], "frames": len(sample["L"])}

    def _require_one_size(self, name: str, sizes: Sequence[Size]) -> None:
        if len(distinct := sorted(set(sizes))) > 1:
            shown = " and ".join(f"{width}x{height}" for height, width in distinct[:2])
            raise InputError(
                f'The clip "{name}" has frames of different sizes, such as {shown}. Give each clip its own folder.'
            )

    def _notice_shift(self, name: str, H: Sequence[str], L: Sequence[str]) -> None:
        targets, inputs = [*map(stem_of, H)], [*map(stem_of, L)]
        if targets != inputs and set(targets) & set(inputs):
            target, source = next(pair for pair in zip(targets, inputs) if pair[0] != pair[1])
            self._notice(f'In the clip "{name}", frames are paired in order, so {target} gets the input {source}.')


def _diagnose(size_H: Size, size_L: Size) -> str:
    scale, inverse = size_H[0] // size_L[0], size_L[0] // size_H[0]
    if size_H == (size_L[0] * scale, size_L[1] * scale):
        return f'The sizes imply "scale": {scale}.'
    if size_L == (size_H[0] * inverse, size_H[1] * inverse):
        return "Are dataroot_gt and dataroot_lq swapped?"
    return "The clean frames must be exactly so many times as large: crop them."
