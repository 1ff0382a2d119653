"""Reading a dataset's clips, as 8-bit RGB. A clip is a video file, which OpenCV reads, or a folder of frames."""

import logging
import os
import random
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager

import cv2
import numpy as np

from kairkit.core.cache import cached_array, file_key
from kairkit.core.errors import InputError
from kairkit.core.files import patiently
from kairkit.core.folders import IMAGE_SUFFIXES, list_files
from kairkit.media.arrays import imread_uint

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".3gp")

_DECODER = f"video 1, OpenCV {cv2.__version__}"  # raise the number when `read_frames` comes to give other pixels
_PLAUSIBLE_SHARE = 0.9  # of the frames that a header states

logger = logging.getLogger("train")


def read_frames(clip: str, step: int = 1) -> Generator[np.ndarray, None, None]:
    """Every `step`th frame from the first, upright, until the frames end: a header's count is not trusted."""
    if os.path.isdir(clip):
        yield from map(imread_uint, frame_files(clip)[::step])
        return
    with closing(timed_frames(clip, step)) as frames:
        yield from (frame for _, frame in frames)


def timed_frames(clip: str, step: int = 1) -> Generator[tuple[float, np.ndarray], None, None]:
    """`read_frames` of a video file, each with its time in seconds."""
    with open_video(clip) as video:
        count, latest, longest_gap = 0, 0.0, 0.0
        while video.grab():
            seconds = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            latest, longest_gap = max(latest, seconds), max(longest_gap, seconds - latest)
            if count % step == 0:
                decoded, frame = video.retrieve()
                if not decoded:
                    raise InputError(f"Cannot read {clip}: its frame {count} is damaged. Replace or remove it.")
                yield seconds, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            count += 1
        stated, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
    if not count:
        raise InputError(f"Cannot read {clip}: it has no frame that decodes. Replace or remove it.")
    # Many containers state only a duration, which OpenCV turns into frames as if the rate were constant.
    if max(count, (latest + longest_gap) * rate) + 1 < _PLAUSIBLE_SHARE * stated:
        logger.warning(f"{clip} states {stated:.0f} frames, and {count} decode. These are used; it may be cut off.")


def count_frames(clip: str, step: int = 1) -> int:
    """How many frames `read_frames` gives. The clip is decoded for this once, and the count kept in the cache."""
    key = f"frame count|{clip_key(clip, step)}"
    return int(cached_array(key, lambda: np.array([sum(1 for _ in read_frames(clip, step))]))[0])


def frame_size(clip: str) -> tuple[int, int]:
    """Height and width of the first frame."""
    with closing(read_frames(clip)) as frames:
        return next(frames).shape[:2]


def clip_key(clip: str, step: int) -> str:
    """A key for the cache that changes whenever `read_frames` would give other frames."""
    try:
        return "|".join([_DECODER, str(step), *map(file_key, frame_files(clip) if os.path.isdir(clip) else [clip])])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def choose_frames(count: int, segments: int, *, at_random: bool = False) -> list[int]:
    """One of `count` frames from each of so many equal segments: the middle one, or any. A short clip gives all."""
    segments = min(segments, count)
    spans = [range(index * count // segments, (index + 1) * count // segments) for index in range(segments)]
    return [random.choice(span) if at_random else span[len(span) // 2] for span in spans]


def frame_files(folder: str) -> list[str]:
    return in_natural_order(list_files(folder, IMAGE_SUFFIXES))


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """Numbers count by their value, so that 2.jpg comes before 10.jpg."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))


@contextmanager
def open_video(path: str) -> Iterator[cv2.VideoCapture]:
    try:
        video = patiently(_capture, path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        yield video
    finally:
        video.release()


def _capture(path: str) -> cv2.VideoCapture:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its complaints name no file
    for _ in range(2):  # OpenCV gives no cause, and a refusal may have passed by the time that `open` asks for one
        # FFmpeg takes a relative name with a colon for a protocol, and OpenCV's other readers a % for a pattern.
        if (video := cv2.VideoCapture(os.path.abspath(path), cv2.CAP_FFMPEG)).isOpened():
            return video
        with open(path, "rb") as file:
            cause = "it is damaged, or in a format that OpenCV lacks" if file.read(1) else "the file is empty"
    raise InputError(f"Cannot read {path}: {cause}. Replace or remove it.")
