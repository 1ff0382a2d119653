"""Vimeo-90K's layout: clips of seven frames, `00001/0001/im1.png` to `im7.png`, of which the fourth is the target."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic
from pydantic import PositiveInt

from kairkit.core.errors import InputError
from kairkit.media.clips import clip_name, named_clips
from kairkit.media.lists import read_clip_list
from kairkit.media.lmdb import is_lmdb

from .dataset_video import VideoDataset
from .video_sources import Clip, VideoOptions

LENGTH, MIDDLE = 7, 3

_FILES = [f"im{number}.png" for number in range(1, LENGTH + 1)]


class VimeoOptions(VideoOptions):
    dataroot_gt: str
    """The folder or LMDB database of the clean clips, each with `im1.png` to `im7.png`."""
    dataroot_lq: str
    """That of the inputs. For interpolation it is the same."""
    num_frame: Annotated[int, pydantic.Field(ge=-1, le=LENGTH)] = -1
    """So many frames from the middle of each clip. -1 is all seven."""
    temporal_scale: PositiveInt = 1
    """Of those, take only every so many: 2 gives the frames 1, 3, 5 and 7."""

    @pydantic.field_validator("num_frame")
    @classmethod
    def _takes_a_frame(cls, count: int) -> int:
        if count == 0:
            raise ValueError(f"should be from 1 to {LENGTH}, or -1 for all")
        return count

    @property
    def places(self) -> range:
        """Of the inputs in a clip, from 0."""
        count = LENGTH if self.num_frame == -1 else self.num_frame
        first = (LENGTH - count) // 2
        return range(first, first + count, self.temporal_scale)


class _Septuplet(Sequence[str]):
    """Makes its paths when asked, as the training set has 900,000."""

    __slots__ = ("_folder",)

    def __init__(self, root: str, name: str) -> None:
        self._folder = os.path.join(root, os.path.normpath(name), "")

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, place: Any) -> Any:
        return self._folder + _FILES[place]


class VimeoDataset(VideoDataset):
    """Its clips' frames are named by the layout, so that a start need not list 90,000 folders."""

    n_surveyed = 100

    @classmethod
    def list_clips(cls, options: VimeoOptions) -> list[Clip]:
        return find_septuplets(options)

    def checked(self, clip: Clip) -> Clip:
        return clip


def find_septuplets(options: VimeoOptions) -> list[Clip]:
    """With a list, the roots are not searched, which would take minutes on a slow disk."""
    roots = options.dataroot_gt, options.dataroot_lq
    for root in roots:
        if not os.path.isdir(root):
            raise InputError(f"There is no folder '{root}'.")
    if options.meta_info_file:
        names = [clip_name(entry.name) for entry in read_clip_list(options.meta_info_file)]
    else:
        names = sorted(named_clips(roots[:1]))
        if not is_lmdb(roots[0]) and os.path.isfile(os.path.join(roots[0], "im4.png")):
            return [Clip(names[0], _Septuplet(roots[0], os.curdir), _Septuplet(roots[1], os.curdir))]
    return [Clip(name, _Septuplet(roots[0], name), _Septuplet(roots[1], name)) for name in names]
