"""Training sets of clips. A sample is {L, H, key}: one patch, in one orientation, from each of a few frames."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveInt

from kairkit.core.errors import InputError, some
from kairkit.media.patches import View, pad_to

from .dataset_base import Roots, Sample, Size, UnreadableFile, even_spread
from .dataset_restoration import require_multiple
from .dataset_video import Selection, VideoDataset
from .video_frames import Orientation, clip_tensor, with_new_noise
from .video_sources import Clip, EndingOptions, VideoOptions, find_clips, listed_frames, stem_of
from .vimeo import MIDDLE, VimeoDataset, VimeoOptions

_HELD_OUT = {"REDS4": {"000", "011", "015", "020"}, "official": {str(number) for number in range(240, 270)}}
_JITTER = 0.05


class PatchOptions(VideoOptions):
    gt_size: PositiveInt = 256
    """The side of a patch, in pixels of the clean frames."""
    use_hflip: bool = False
    """Flip half of the samples left to right."""
    use_rot: bool = False
    """Flip half of them top to bottom, and transpose half."""
    random_reverse: bool = False
    """Play half of them backwards."""

    @pydantic.model_validator(mode="after")
    def _reduces_to_whole_pixels(self) -> "PatchOptions":
        require_multiple(self.gt_size, self.scale, f"the scale, {self.scale}", "gt_size")
        return self


class RecurrentOptions(PatchOptions, EndingOptions):
    dataroot_gt: Roots
    """The clean clips: a folder of video files or of folders of frames, one clip, an LMDB database, or a list."""
    num_frame: PositiveInt = 6
    """The frames in a sample."""
    interval_list: Annotated[list[PositiveInt], pydantic.Field(min_length=1)] = [1]
    """Each sample draws from these the distance between its frames."""
    filename_tmpl: str | None = None
    """How the frames that `meta_info_file` counts are named, such as `08d`. By default any name that ends in the
    number will do."""
    val_partition: Literal["REDS4", "official"] | None = None
    """Leave out REDS's test clips: 000, 011, 015 and 020, or the official 240 to 269."""
    test_mode: bool = False
    """Take only the clips of `val_partition`."""

    @pydantic.field_validator("filename_tmpl")
    @classmethod
    def _formats_a_number(cls, template: str) -> str:
        with suppress(ValueError):
            if format(1, template).isdigit():
                return template
        raise ValueError(f'should be a format for a number, such as "08d" (found "{template}")')

    @pydantic.model_validator(mode="after")
    def _has_a_partition(self) -> "RecurrentOptions":
        if self.test_mode and not self.val_partition:
            raise ValueError("test_mode: takes only the clips of val_partition, which is not set")
        return self


class PairedClipOptions(RecurrentOptions):
    dataroot_lq: Roots
    """The inputs, under the same names as the clean clips."""


class DenoisingOptions(RecurrentOptions):
    dataroot_lq: Roots | None = None
    """Is not read: the inputs are made from the clean clips."""
    sigma_min: NonNegativeFloat = 0
    """The lowest noise level, on the 0-255 scale."""
    sigma_max: NonNegativeFloat = 50
    """The highest. Each sample draws one level between the two."""

    @pydantic.model_validator(mode="after")
    def _is_denoising(self) -> "DenoisingOptions":
        if self.sigma_min > self.sigma_max:
            raise ValueError(f"sigma_min: {self.sigma_min:g} is above sigma_max, {self.sigma_max:g}")
        if self.scale != 1:
            raise ValueError(f"scale: is {self.scale}, but noisy frames are as large as clean ones. Set it to 1")
        return self

    @property
    def roots(self) -> tuple[Roots | None, Roots | None]:
        return self.dataroot_gt, None


class VimeoPatchOptions(VimeoOptions, PatchOptions):
    interval_list: list[PositiveInt] = [1]
    """Can only be [1]: see `temporal_scale`."""

    @pydantic.field_validator("interval_list")
    @classmethod
    def _is_not_ignored(cls, intervals: list[int]) -> list[int]:
        if intervals != [1]:
            raise ValueError("would be ignored by this dataset type. Leave it out, and set temporal_scale")
        return intervals


class VimeoTrainOptions(VimeoPatchOptions):
    mirror_sequence: bool = False
    """Append the frames in reverse, so that 7 become 14."""
    pad_sequence: bool = False
    """Unless they are mirrored, repeat the last frame, so that 7 become 8."""


class InterpolationOptions(VimeoPatchOptions):
    color_jitter: bool = False
    """Change the brightness, contrast, saturation and hue of each sample by up to 0.05."""


class VideoTrainDataset(VideoDataset):
    Options: ClassVar[type[PatchOptions]] = PatchOptions
    cuts_patches = True

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self.training = True  # the samples are random patches in any block

    def inspect(self, item: int, sizes: list[Size]) -> str | None:
        super().inspect(item, sizes)
        if min(sizes[0]) >= self.options.gt_size:
            return None
        return (
            f'The clip "{self.select(item).clip}" is {sizes[0][1]}x{sizes[0][0]}, smaller than the gt_size of '
            f"{self.options.gt_size}, and is padded by mirroring."
        )

    def patches(self, H: Sequence[np.ndarray], L: Sequence[np.ndarray]) -> Sample:
        """H and, if it has frames, L. Only the patches are turned and converted."""
        options = self.options
        switches = options.use_hflip, options.use_rot, options.use_rot, options.random_reverse
        *turns, backwards = (is_on and random.random() < 0.5 for is_on in switches)
        orientation, direction = Orientation(*turns), -1 if backwards else 1
        window = View.draw().window(pad_to(H[0], options.gt_size), options.gt_size // self.scale, self.scale)
        return {
            key: clip_tensor([part.cut(pad_to(frame, part.height)) for frame in frames[::direction]], orientation)
            for key, frames, part in (("L", L, window), ("H", H, window.scaled(self.scale)))
            if frames
        }


class VideoRecurrentTrainDataset(VideoTrainDataset):
    """One sample for each frame, which it starts at unless too few follow. Inputs come from files."""

    Options: ClassVar[type[RecurrentOptions]] = PairedClipOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        self._firsts = [0, *accumulate(len(clip.frames) for clip in self.clips)]
        self._is_visited = (opt.get("dataloader_reuse") or 1) != 1
        count, interval = self.options.num_frame, max(self.options.interval_list)
        needed = (count - 1) * interval + 1
        if short := [f'"{clip.name}" has {len(clip.frames)}' for clip in self.clips if len(clip.frames) < needed]:
            raise InputError(
                f"With num_frame {count} and an interval of {interval}, a clip needs {needed} frames, but "
                f"{some(short, 10)}. Lower num_frame or interval_list, or leave out such clips."
            )

    @classmethod
    def list_clips(cls, options: RecurrentOptions) -> list[Clip]:
        held_out = _HELD_OUT.get(options.val_partition or "", set())
        clips = [clip for clip in find_clips(options) if (clip.name.split("/")[-1] in held_out) == options.test_mode]
        if not clips:
            raise InputError(f"val_partition {options.val_partition} leaves no clip. Check it, and test_mode.")
        return clips

    def frames_that_count(self, frames: Sequence[str], clip: Clip) -> Sequence[str]:
        frames = super().frames_that_count(frames, clip)
        return listed_frames(frames, clip.entry, self.options.filename_tmpl) if clip.entry else frames

    @property
    def n_items(self) -> int:
        return self._firsts[-1]

    def select(self, item: int) -> Selection:
        clip, place = self._locate(item)
        return Selection(clip.name, [clip.frames[place]], [] if clip.L is None else [clip.L[place]])

    def surveyed_items(self) -> Iterable[int]:
        """Both ends of each clip."""
        clips = even_spread(range(len(self.clips)), self.n_surveyed)
        return (item for clip in clips for item in (self._firsts[clip], self._firsts[clip + 1] - 1))

    def files_to_decode(self, item: int) -> list[str]:
        clip, start = self._locate(item)
        # The samples of a visit share their frames, and none may depend on which of them decoded these.
        draws: Any = random.Random(item) if self._is_visited else random
        interval = draws.choice(self.options.interval_list)
        span = (self.options.num_frame - 1) * interval + 1
        if start > (last := len(clip.frames) - span):
            start = draws.randint(0, last)
        return [path for side in clip.sides for path in side[start : start + span : interval]]

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        name, (path,), _ = self.select(item)
        count = self.options.num_frame
        return {**self.patches(images[:count], images[count:]), "key": f"{name}/{stem_of(path)}"}

    def _locate(self, item: int) -> tuple[Clip, int]:
        number = bisect_right(self._firsts, item) - 1
        return self.clips[number], item - self._firsts[number]


class VideoRecurrentTrainNonblindDenoisingDataset(VideoRecurrentTrainDataset):
    """L is H with Gaussian noise, and a fourth channel that holds its level over 255."""

    Options = DenoisingOptions

    @property
    def meta(self) -> dict[str, Any]:
        return self.meta_of(self.opt)

    @classmethod
    def meta_of(cls, block: Mapping[str, Any]) -> dict[str, Any]:
        options = DenoisingOptions.read({**block, "dataroot_gt": ""})
        low, high = options.sigma_min, options.sigma_max
        return {"sigma": [low, high], **({"sigma_test": low} if low == high else {})}

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        sample = super().make_sample(item, images)
        level = random.uniform(self.options.sigma_min, self.options.sigma_max)
        return {"L": with_new_noise(sample["H"], level), **sample}


class VimeoPatchDataset(VimeoDataset, VideoTrainDataset):
    """One sample for each clip of seven frames."""

    @property
    def n_items(self) -> int:
        return len(self.clips)

    @property
    def target_places(self) -> Sequence[int]:
        return self.options.places

    def select(self, item: int) -> Selection:
        clip = self.clips[item]
        H, L = clip.sides
        return Selection(clip.name, [H[at] for at in self.target_places], [L[at] for at in self.options.places])

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        count = len(self.target_places)
        return {**self.patches(images[:count], images[count:]), "key": self.clips[item].name}


class VideoRecurrentTrainVimeoDataset(VimeoPatchDataset):
    """L and H are the same frames of a Vimeo clip."""

    Options = VimeoTrainOptions

    def __init__(self, opt: Mapping[str, Any]) -> None:
        super().__init__(opt)
        frames = self.clips[0].frames
        if len(self.target_places) > 1 and [*filter(self._is_there, frames)] == [frames[MIDDLE]]:
            raise InputError(
                f'dataroot_gt has only im4 of the clip "{self.clips[0].name}", as the usual script for LMDB stores it. '
                "Every input needs its target here: name the folder of frames, or a database with all seven."
            )

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        sample = super().make_sample(item, images)
        for key in ("L", "H"):
            if self.options.mirror_sequence:
                sample[key] = torch.cat([sample[key], sample[key].flip(0)])
            elif self.options.pad_sequence:
                sample[key] = torch.cat([sample[key], sample[key][-1:]])
        return sample

    def _is_there(self, path: str) -> bool:
        with suppress(UnreadableFile):
            return bool(self.measure(path))
        return False


class VideoRecurrentTrainVimeoVFIDataset(VimeoPatchDataset):
    """For interpolation: H is the fourth frame alone, 1 x 3 x h x w."""

    Options = InterpolationOptions

    @property
    def target_places(self) -> Sequence[int]:
        return [MIDDLE]

    def make_sample(self, item: int, images: list[np.ndarray]) -> Sample:
        sample = super().make_sample(item, images)
        if self.options.color_jitter:
            from torchvision.transforms import ColorJitter  # takes a second to import

            jitter, before = ColorJitter(*[_JITTER] * 4), torch.get_rng_state()
            for key in ("L", "H"):
                torch.set_rng_state(before)  # one draw for both, whose sizes may differ
                sample[key] = jitter(sample[key])
        return sample
