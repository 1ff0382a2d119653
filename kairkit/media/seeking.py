"""Any frame of a video file by its number, through the cache."""

import functools
import logging
import os
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import cv2
import numpy as np

from kairkit.core.cache import cached_array
from kairkit.core.errors import InputError
from kairkit.media.imageio import Page
from kairkit.media.video import clip_key, open_video, timed_frames

_TIME, _CHECKSUM, _SIZE = 0, 1, slice(2, 4)  # the columns of an index; times are in microseconds
_WORTH_SEEKING = 32  # frames; a seek goes back to a key frame, and OpenCV's at least 16 frames
_LEADS = (0, *(4**power for power in range(2, 10)))  # frames by which the seeks aim early, one after the other
_QUIET_SECONDS = 10

logger = logging.getLogger("train")


class Frame(Page):
    """As text it is a name of its own, such as `city.mp4/00000007`."""

    video: "Video"
    number: int


class Video(Sequence[str]):
    """The frames of a file. At the first use it is decoded once, to count them and to put each in the cache."""

    def __init__(self, path: str) -> None:
        self.path = path

    @functools.cached_property
    def key(self) -> str:
        return clip_key(self.path, 1)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """For each frame its time, checksum, height and width."""
        return _index(self.path, self.key)

    def size(self, number: int) -> tuple[int, int]:
        return tuple(self.table[number, _SIZE].tolist())

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(number := range(len(self))[place], range):
            return [self[each] for each in number]
        frame = Frame(os.path.join(self.path, f"{number:08}"))
        frame.file, frame.number, frame.video = self.path, number, self
        return frame


class FrameReader:
    """Keeps the last two files open until `close`, so that a run of frames, or of pairs, costs one seek in each."""

    def __init__(self) -> None:
        self._cursors: dict[str, _Cursor] = {}

    def read(self, frame: Frame) -> np.ndarray:
        """Read-only, and the same pixels as `read_frames` gives."""
        return cached_array(_frame_key(frame.video.key, frame.number), lambda: self._decode(frame))

    def close(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()

    def _decode(self, frame: Frame) -> np.ndarray:
        if frame.file not in self._cursors:
            if len(self._cursors) == 2:
                self._cursors.pop(next(iter(self._cursors))).close()
            self._cursors[frame.file] = _Cursor(frame.video)
        return self._cursors[frame.file].read(frame.number)


class _Cursor:
    """A seek may land elsewhere than asked, or on a frame that needs earlier ones. So each result is verified."""

    def __init__(self, video: Video) -> None:
        self._video, self._stack = video, ExitStack()
        self._capture: cv2.VideoCapture
        self._at: int | None = None  # the frame that was grabbed last

    def read(self, number: int) -> np.ndarray:
        is_near = self._at is not None and 0 <= number - self._at <= _WORTH_SEEKING
        if is_near and (frame := self._go_on_to(number)) is not None:
            return frame
        for start in (*(number - lead for lead in _LEADS if number - lead > _WORTH_SEEKING), 0):
            self._seek(start)
            if (frame := self._go_on_to(number)) is not None:
                return frame
        raise InputError(f"Cannot read {self._video.path}: its frame {number} is damaged, or the file has changed.")

    def close(self) -> None:
        self._stack.close()
        self._at = None

    def _seek(self, number: int) -> None:
        self.close()
        self._capture = self._stack.enter_context(open_video(self._video.path))
        times = self._video.table[:, _TIME]
        if number == 0:
            self._at = -1
        elif self._capture.set(cv2.CAP_PROP_POS_MSEC, times[number] / 1000) and self._capture.grab():
            landed = np.flatnonzero(times == round(self._capture.get(cv2.CAP_PROP_POS_MSEC) * 1000))
            self._at = int(landed[0]) if len(landed) == 1 else None

    def _go_on_to(self, number: int) -> np.ndarray | None:
        while self._at is not None and self._at < number:
            self._at = self._at + 1 if self._capture.grab() else None
        if self._at != number or (stored := self._capture.retrieve()[1]) is None:
            return None
        frame = cv2.cvtColor(stored, cv2.COLOR_BGR2RGB)
        return frame if zlib.crc32(frame.data) == self._video.table[number, _CHECKSUM] else None


@functools.cache  # a start may list a set more than once, also while the cache is off
def _index(path: str, key: str) -> np.ndarray:
    def scan() -> np.ndarray:
        rows, next_notice = [], time.monotonic() + _QUIET_SECONDS
        for number, (seconds, frame) in enumerate(timed_frames(path)):
            cached_array(_frame_key(key, number), frame.view)
            rows.append((round(seconds * 1e6), zlib.crc32(frame.data), *frame.shape[:2]))
            if time.monotonic() > next_notice:
                next_notice += 6 * _QUIET_SECONDS
                logger.info(f"Decoding {path} to count its frames: {number:,} so far.")
        return np.array(rows, np.int64)

    return np.array(cached_array(f"frame index 1|{key}", scan))


def _frame_key(video_key: str, number: int) -> str:
    return f"frame {number}|{video_key}"
