"""Test sets of clips. A sample has L, `folder`, `lq_path` and, where there are clean frames, H and `gt_path`."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat

from kairkit.core.errors import InputError, some

from .dataset_base import Roots, Sample
from .dataset_video import Selection, VideoDataset
from .video_frames import clip_tensor, with_level, with_test_noise
from .video_sources import EndingOptions, VideoOptions, stem_of
from .vimeo import MIDDLE, VimeoDataset, VimeoOptions

_NEIGHBOURS = (-3, -1, 1, 3)


class KeepingOptions(VideoOptions):
    cache_data: bool = False
    """Keep the frames at hand once they are decoded: mapped from the cache, or else in memory."""


class WholeClipOptions(KeepingOptions, EndingOptions):
    unused_keys = VideoOptions.unused_keys | {"num_frame"}

    sigma: NonNegativeFloat = 0
    """The noise level, on the 0-255 scale, for a network that is told it in a fourth channel. Such noise is added to
    the clean clips. Without those, the inputs are taken to have it already."""

    @pydantic.model_validator(mode="after")
    def _has_inputs(self) -> "WholeClipOptions":
        clean, inputs = self.roots
        if not inputs and not (clean and self.sigma):
            raise ValueError("dataroot_lq: is required, unless sigma makes the inputs from dataroot_gt")
        if not inputs and self.scale != 1:
            raise ValueError(f"sigma: makes inputs as large as the clean frames, but the scale is {self.scale}")
        return self

    @property
    def roots(self) -> tuple[Roots | None, Roots | None]:
        return self.dataroot_gt, None if self.sigma and self.dataroot_gt else self.dataroot_lq


class InputClipOptions(WholeClipOptions):
    dataroot_gt: Roots | None = None
    """Is not read: this type has inputs alone."""
    dataroot_lq: Roots
    """The inputs: a folder of video files or of folders of frames, one clip, an LMDB database, or a list."""

    @property
    def roots(self) -> tuple[Roots | None, Roots | None]:
        return None, self.dataroot_lq


class VimeoTestOptions(VimeoOptions, KeepingOptions):
    pad_sequence: bool = False
    """Repeat the last input, so that 7 become 8."""
    mirror_sequence: bool = False
    """Then append the inputs in reverse."""


class InBetweenOptions(KeepingOptions, EndingOptions):
    dataroot_gt: Roots
    """The clips, which give the inputs too."""
    dataroot_lq: Roots | None = None
    """Is not read."""

    @property
    def roots(self) -> tuple[Roots | None, Roots | None]:
        return self.dataroot_gt, None


class VideoTestDataset(VideoDataset):
    """A subclass defines `selections`. Their names are the samples' `folder`."""

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.training = False  # the samples are whole in any block
        self.clips = list({clip.name: clip for clip in self.clips}.values())
        self.items = list(self.selections())
        self.items = [self.items[item] for item in self.usable_items()]
        if self.options.cache_data:
            self.keep_decoded(range(self.n_items))

    @abstractmethod
    def selections(self) -> Iterator[Selection]: ...

    @property
    def n_items(self) -> int:
        return len(self.items)

    def select(self, item: int) -> Selection:
        return self.items[item]

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        name, H, L = self.items[item]
        sample: Sample = {"L": clip_tensor(images[len(H) :])} if L else {}
        if H:
            sample |= {"H": clip_tensor(images[: len(H)]), "gt_path": [*map(str, H)]}
        return {**sample, "folder": name, "lq_path": _distinct(L or H)}


class VideoRecurrentTestDataset(VideoTestDataset):
    """A sample is a whole clip."""

    Options: ClassVar[type[WholeClipOptions]] = WholeClipOptions

    def selections(self) -> Iterator[Selection]:
        for clip in sorted(self.clips, key=lambda clip: clip.name):
            yield Selection(clip.name, clip.H or (), clip.L or ())

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        sample, sigma = super().make_sample(item, images), self.options.sigma
        if "L" not in sample:
            return {"L": with_test_noise(sample["H"], sigma), **sample}
        return {**sample, "L": with_level(sample["L"], sigma)} if sigma else sample


class SingleVideoRecurrentTestDataset(VideoRecurrentTestDataset):
    """A sample is a whole clip of inputs. There is no H."""

    Options = InputClipOptions


class VideoTestVimeo90KDataset(VimeoDataset, VideoTestDataset):
    """A sample is a Vimeo clip, and H its fourth frame alone. `centre` says which frames of L show that one."""

    Options = VimeoTestOptions

    @property
    def places(self) -> list[int]:
        places = list(self.options.places)
        places += places[-1:] * self.options.pad_sequence
        return places + places[::-1] * self.options.mirror_sequence

    def selections(self) -> Iterator[Selection]:
        for clip in self.clips:
            H, L = clip.sides
            yield Selection(clip.name, [H[MIDDLE]], [L[place] for place in self.places])

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        sample = {**super().make_sample(item, images), "idx": f"{item}/{self.n_items}", "border": 0}
        centre = [number for number, place in enumerate(self.places) if place == MIDDLE]
        return {**sample, "centre": torch.tensor(centre)} if centre else sample


class InBetweenDataset(VideoTestDataset):
    """For interpolation: H is one frame, and L the two before and the two after it at half the frame rate."""

    Options = InBetweenOptions
    n_surveyed = 200
    crop: tuple[int, int] | None = None
    """The height and width of the middle part that is taken."""

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        if self.crop:
            top, left = (max(round((side - kept) / 2), 0) for side, kept in zip(images[0].shape, self.crop))
            images = [image[top : top + self.crop[0], left : left + self.crop[1]] for image in images]
        return super().make_sample(item, images)

    def odd_frames(self, margin: int) -> Iterator[Selection]:
        """Those with so many frames on each side. A neighbour beyond the clip is its end."""
        needed = max(2 * margin + 1, 2)
        if short := [f'"{clip.name}" has {len(clip.frames)}' for clip in self.clips if len(clip.frames) < needed]:
            raise InputError(f"A clip needs {needed} frames for a sample, but {some(short, 10)}.")
        for clip in self.clips:
            frames, last = clip.frames, len(clip.frames) - 1
            for target in range(margin or 1, last - margin + 1, 2):
                inputs = [frames[min(max(target + offset, 0), last)] for offset in _NEIGHBOURS]
                yield Selection(f"{clip.name}/{stem_of(frames[target])}", [frames[target]], inputs)


class VFI_DAVIS(InBetweenDataset):
    """Every odd frame that has all four neighbours, cut to 840x480."""

    crop = (480, 840)

    def selections(self) -> Iterator[Selection]:
        return self.odd_frames(margin=3)


class VFI_Vid4(InBetweenDataset):
    """Every odd frame."""

    def selections(self) -> Iterator[Selection]:
        return self.odd_frames(margin=0)


class VFI_UCF101(InBetweenDataset):
    """Each folder has the inputs `frame0` to `frame3` and the target `framet`, which are cut to 224x224."""

    crop = (224, 224)

    def selections(self) -> Iterator[Selection]:
        wanted = ("framet", "frame0", "frame1", "frame2", "frame3")
        for clip in self.clips:
            paths = {stem_of(path): path for path in clip.frames}
            if missing := [stem for stem in wanted if stem not in paths]:
                raise InputError(
                    f'The clip "{clip.name}" needs frame0 to frame3 and framet, but lacks {some(missing)}.'
                )
            yield Selection(clip.name, [paths[wanted[0]]], [paths[stem] for stem in wanted[1:]])


def _distinct(paths: Sequence[str]) -> list[str]:
    """Results are saved under these names, so a frame's second use is `im7_2.png`."""
    uses: Counter[str] = Counter()
    names = []
    for path in paths:
        uses[path] += 1
        stem, ending = os.path.splitext(path)
        names.append(str(path) if uses[path] == 1 else f"{stem}_{uses[path]}{ending}")
    return names
