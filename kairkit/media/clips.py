"""What training and prediction share: finding clips, by folder or by the rows of a CSV file, and how to sample them."""

import os
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from kairkit.config.schema import Options
from kairkit.core.errors import InputError, some
from kairkit.core.folders import IMAGE_SUFFIXES, list_files, suffix_of
from kairkit.media.csv_files import Row
from kairkit.media.lmdb import is_lmdb, names_in
from kairkit.media.seeking import Video
from kairkit.media.video import VIDEO_SUFFIXES, frame_files, in_natural_order

NAME, FOLDER, LABEL = "Video_name", "Video_category", "Action_labels"


class SamplingOptions(Options):
    segments: PositiveInt = 8
    """A clip is cut into this many equal parts, and each gives one frame. A test set takes the training set's."""
    frame_step: PositiveInt = 1
    """Only every so many frames can be chosen, which shortens the first epoch. A test set takes the training set's."""

    def inherited_by(self, block: Mapping[str, Any]) -> "SamplingOptions":
        """These values, for the keys that a dataset's block leaves open."""
        return SamplingOptions.read({key: block.get(key) or value for key, value in self})


def list_clips(root: str) -> list[str]:
    """The videos and the folders of frames under `root`, or `root` itself if it is one."""
    if os.path.isfile(root):
        return [root]
    files = list_files(root, (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES))
    videos = {path for path in files if suffix_of(path) in VIDEO_SUFFIXES}
    clips = videos | {os.path.dirname(path) for path in files if path not in videos}
    # Pictures that lie beside clips are covers and the like.
    holders = {parent for clip in clips for parent in Path(clip).parents}
    return sorted(clip for clip in clips if Path(clip) not in holders)


def named_clips(roots: Sequence[str]) -> dict[str, Sequence[str]]:
    """The frames of each clip. Its name is its path under the root, without a video's ending unless that is needed.

    Where several roots have the same name, it begins with the root's number, from 1.
    """
    by_root = [_clips_under(root) for root in roots]
    uses = Counter(name for clips in by_root for name in clips)
    return {
        f"{number}/{name}" if uses[name] > 1 else name: frames
        for number, clips in enumerate(by_root, 1)
        for name, frames in clips.items()
    }


def _clips_under(root: str) -> dict[str, Sequence[str]]:
    found: Mapping[str, Sequence[str]]
    if is_lmdb(root):
        folders = defaultdict(list)
        for path in in_natural_order(os.path.join(root, os.path.normpath(name)) for name in names_in(root)):
            folders[os.path.dirname(path)].append(path)
        if not (found := folders):
            raise InputError(f"The database {root} is empty.")
    else:
        found = {clip: frame_files(clip) if os.path.isdir(clip) else Video(clip) for clip in list_clips(root)}
    names, stems = {}, {}
    for clip, frames in found.items():
        relative = os.path.relpath(clip, root)
        names[clip] = clip_name(os.path.basename(os.path.abspath(root)) if relative == os.curdir else relative)
        stems[clip] = os.path.splitext(names[clip])[0] if isinstance(frames, Video) else names[clip]
    uses = Counter(stems.values())
    return {stems[clip] if uses[stems[clip]] == 1 else names[clip]: frames for clip, frames in found.items()}


def clip_name(path: str) -> str:
    """The same on every system."""
    return _spelling(path.replace("\\", "/")).as_posix()


class ClipFinder:
    """`Video_name` is a clip's name or the start of it, and `Video_category`, if it is given, the clip's folder."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._by_name = sorted((_spelling(clip).name, clip) for clip in list_clips(root))

    def find(self, row: Row) -> str:
        """Raises ValueError unless exactly one clip fits, or one fits better than by a prefix."""
        written = _spelling(*(row.cells.get(column, "").replace("\\", "/") for column in (FOLDER, NAME)))
        name, folder = written.name, _spelling(self.root, str(written.parent))
        later = (self._by_name[at] for at in range(bisect_left(self._by_name, (name,)), len(self._by_name)))
        named = takewhile(lambda entry: entry[0].startswith(name), later)
        clips = {clip: file for file, clip in named if folder in _spelling(clip).parents}
        exact = [clip for clip, file in clips.items() if name == file]
        exact = exact or [clip for clip, file in clips.items() if name == Path(file).stem]
        # clip1 may be the start of clip1-720p.mp4, but clip10.mp4 is another clip.
        begun = [clip for clip, file in clips.items() if not file[len(name) - 1 :][:2].isdigit()]
        if len(found := exact or begun) == 1:
            return found[0]
        if found:
            raise ValueError(f'"{name}" fits {len(found)} clips: {some(found, 3)}. Write more of the name.')
        raise ValueError(f'there is no clip "{written}" in {self.root}. Check the folder, or remove the row.')


def _spelling(*parts: str) -> Path:
    """A path for comparing: macOS may keep an accent apart from its letter, where a spreadsheet joins them."""
    return Path(*(unicodedata.normalize("NFC", part) for part in parts))
