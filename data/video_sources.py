"""Which clips a video dataset takes, from folders, lists or databases, and which frames belong together."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pydantic
from pydantic import PositiveInt

from kairkit.config.schema import Options
from kairkit.core.errors import InputError, some
from kairkit.core.folders import suffix_of
from kairkit.media.clips import clip_name, named_clips
from kairkit.media.lists import ClipEntry, read_clip_list
from kairkit.media.lmdb import stored_in
from kairkit.media.seeking import Video
from kairkit.media.video import VIDEO_SUFFIXES

from .dataset_base import FileOptions, Roots
from .pairing import pair_names


class Clip(NamedTuple):
    name: str
    H: Sequence[str] | None
    L: Sequence[str] | None
    entry: ClipEntry | None = None

    @property
    def frames(self) -> Sequence[str]:
        """H's, if there are any."""
        return self.sides[0]

    @property
    def sides(self) -> list[Sequence[str]]:
        return [side for side in (self.H, self.L) if side is not None]


class Backend(Options):
    type: Literal["disk", "lmdb"] = "disk"


class VideoOptions(FileOptions):
    dataroot_gt: Roots | None = None
    """The clean clips: a folder of video files or of folders of frames, one clip, an LMDB database, or a list."""
    dataroot_lq: Roots | None = None
    """The inputs, under the same names as the clean clips."""
    meta_info_file: str | None = None
    """A text file with the clips to take, one on each line. By default all are taken."""
    io_backend: Backend | None = None
    """Its `type` is `disk` or `lmdb`. It is not needed, as each root is read as what it is."""
    scale: PositiveInt = 1
    """Clean frames are so many times as large as their inputs. Taken from the top level."""

    @property
    def roots(self) -> tuple[Roots | None, Roots | None]:
        """Those of H and L that are read."""
        return self.dataroot_gt, self.dataroot_lq


class EndingOptions(Options):
    filename_ext: str | None = None
    """Only the files with this ending, such as `png`, are frames. By default all images are."""

    @pydantic.field_validator("filename_ext")
    @classmethod
    def _as_suffix(cls, ending: str) -> str:
        return "." + ending.lower().removeprefix(".")


def find_clips(options: VideoOptions) -> list[Clip]:
    """In the list's order, or sorted by name. No video is opened yet."""
    roots_H, roots_L = map(as_list, options.roots)
    targets = named_clips(roots_H)
    inputs = targets if roots_L == roots_H else named_clips(roots_L)
    if targets and inputs and _is_one_clip(roots_H, targets) and _is_one_clip(roots_L, inputs):
        inputs = dict(zip(targets, inputs.values()))
    if path := options.meta_info_file:
        entries = [_as_named(entry, targets or inputs) for entry in read_clip_list(path)]
        _require_listed(entries, targets, f"{path} are not in dataroot_gt")
        _require_listed(entries, inputs, f"{path} are not in dataroot_lq")
        return [Clip(entry.name, targets.get(entry.name), inputs.get(entry.name), entry) for entry in entries]
    names = sorted(targets or inputs)
    partners = _partners(names, list(inputs)) if targets and inputs else names
    return [Clip(name, targets.get(name), inputs.get(partner)) for name, partner in zip(names, partners)]


def as_list(roots: Roots | None) -> list[str]:
    return [root for root in ([roots] if isinstance(roots, str) else roots or []) if root]


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def with_ending(frames: Sequence[str], suffix: str | None) -> Sequence[str]:
    """Frames in a video or a database have no ending, and all count."""
    if isinstance(frames, Video) or stored_in(frames[0]) != frames[0]:
        return frames
    if not (kept := [path for path in frames if suffix in (None, suffix_of(path))]):
        raise InputError(f"filename_ext is {suffix}, but the frames have names such as {frames[0]}.")
    stem, uses = Counter(map(stem_of, kept)).most_common(1)[0]
    if uses > 1:
        twins = some(path for path in kept if stem_of(path) == stem)
        raise InputError(f"One frame is there with several endings: {twins}. Choose one with filename_ext.")
    return kept


def listed_frames(frames: Sequence[str], entry: ClipEntry, template: str | None) -> Sequence[str]:
    """Those that a line counts. Without a template, a frame's number is the last in its name."""
    if entry.n_frames is None:
        return frames
    numbers = range(entry.first, entry.first + entry.n_frames)
    says = (
        f'Line {entry.line} of meta_info_file gives the clip "{entry.name}" {len(numbers):,} frames from {entry.first}'
    )
    if isinstance(frames, Video):
        if numbers.stop > len(frames):
            raise InputError(f"{says}, but {frames.path} has {len(frames):,}, from 0.")
        return frames if len(numbers) == len(frames) else frames[numbers.start : numbers.stop]
    by_name: dict[Any, list[str]] = {}
    for path in frames:
        by_name.setdefault(stem_of(path) if template else _last_number(path), []).append(path)
    chosen = []
    for number in numbers:
        name = format(number, template) if template else number
        if len(found := by_name.get(name, [])) != 1:
            raise InputError(
                f"{says}, but {os.path.dirname(frames[0])} has {'more than one' if found else 'no'} frame {name}. "
                f"Its {len(frames):,} go from {stem_of(frames[0])} to {stem_of(frames[-1])}. "
                f"Mend {'filename_tmpl or ' * bool(template)}the line, or give the clip's name alone."
            )
        chosen += found
    return chosen


def _last_number(path: str) -> int | None:
    numbers = re.findall(r"\d+", stem_of(path))
    return int(numbers[-1]) if numbers else None


def _is_one_clip(roots: Sequence[str], clips: Mapping[str, Sequence[str]]) -> bool:
    frames = next(iter(clips.values()))
    place = frames.path if isinstance(frames, Video) else os.path.dirname(frames[0])
    return len(clips) == 1 and os.path.abspath(place) == os.path.abspath(roots[0])


def _as_named(entry: ClipEntry, clips: Collection[str]) -> ClipEntry:
    """The entry under its clip's name. A line may give a video's ending, or a name that ends in a number."""
    for reading in (entry._replace(name=entry.text, n_frames=None), entry):
        name = clip_name(reading.name)
        for spelling in (name, os.path.splitext(name)[0] if suffix_of(name) in VIDEO_SUFFIXES else name):
            if spelling in clips:
                return reading._replace(name=spelling)
    return entry


def _require_listed(entries: Sequence[ClipEntry], clips: Collection[str], fault: str) -> None:
    if clips and (missing := [f'"{entry.name}" (line {entry.line})' for entry in entries if entry.name not in clips]):
        raise InputError(
            f"{len(missing):,} of the {len(entries):,} clips of {fault}: {some(missing, 3)}. "
            f"It has {some(sorted(clips), 3)}."
        )


def _partners(targets: Sequence[str], inputs: Sequence[str]) -> Sequence[str]:
    if partners := pair_names(targets, inputs):
        return partners
    orphans = {"dataroot_gt": set(targets) - set(inputs), "dataroot_lq": set(inputs) - set(targets)}
    lines = (f"  Only in {key}: {some(sorted(names), 20)}" for key, names in orphans.items() if names)
    advice = "Add, remove or rename clips, or name those to take in a meta_info_file."
    raise InputError("\n".join(["The clips of dataroot_gt and dataroot_lq do not pair up by name.", *lines, advice]))
