"""Reading a video file with all that a faithful copy needs: its frames' times, colours and orientation."""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kairkit.media import yuv
from kairkit.media.containers import main_video, naming_faults, open_container, pyav, read_only, unreadable
from kairkit.media.picture import UNTURNED, Turn, own, turned

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.format import VideoFormat
    from av.video.frame import VideoFrame

FULL_RANGE, LIMITED_RANGE = 2, 1  # FFmpeg's codes
LONGEST_STEP_BACK = 1  # seconds; a shorter one is jitter, and a longer one a join of two recordings

_PLAIN_PLANES = re.compile(r"(yuv[aj]?4\d\dp|gray)(\d+le)?")
_CENTRED_CHROMA = ("mjpeg", "mpeg1video", "h261", "h263", "theora")
_REPAIR = "To restore what is left of it, first convert it with ffmpeg"

logger = logging.getLogger("train")


class Span(NamedTuple):
    """When a frame is shown, in seconds."""

    start: Fraction
    end: Fraction


class VideoReader:
    """Its frames can be read once."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        self.path, self.container = path, container
        self.stream = main_video(container, path)
        self.tick = self.stream.time_base or Fraction(1, 90_000)
        self.rate = self.stream.average_rate or self.stream.guessed_rate or Fraction(25)
        # A broadcast's clock starts anywhere, and players count from its first packet.
        starts = [s.start_time * s.time_base for s in container.streams if s.start_time is not None and s.time_base]
        self.origin = min(starts, default=Fraction(0)) if container.format.name in ("mpegts", "mpeg") else Fraction(0)
        self.n_frames = self._count_whole_packets()

        decoded = self._decoded()
        if (first := next(decoded, None)) is None:
            raise unreadable(path, "it has no frame that decodes")
        self._frames = chain([first], decoded)
        self.size = first.height, first.width
        self.colours = self._colours_of(first)
        self.is_rgb = _is_rgb(first.format)
        self.display_matrix = _display_matrix(first)
        self.turn = _upright_turn(self.display_matrix)
        if first.interlaced_frame:
            logger.warning(f"{path} is interlaced, and its fields are restored as one picture. Deinterlace it first.")
        if any(part.is_alpha for part in first.format.components) and not first.format.has_palette:
            logger.warning(f"{path} has an alpha channel, which its result will lack.")

    def __iter__(self) -> Iterator[tuple[np.ndarray, Span]]:
        """Upright frames, h x w x 3 or for grey h x w x 1, as floats in [0, 1]. Each lasts until the next starts."""
        frame = next(self._frames)
        start = self._stated_start(frame, Fraction(0))
        for following in self._frames:
            end = self._stated_start(following, start + self._stated_length(frame))
            if end < start - LONGEST_STEP_BACK:
                raise unreadable(self.path, f"its clock jumps back at {float(start):.2f} s. {_REPAIR}")
            end = max(end, start + self.tick)
            yield self._pixels(frame, start), Span(start, end)
            frame, start = following, end
        yield self._pixels(frame, start), Span(start, self._end_of_last(frame, start))

    def _stated_start(self, frame: VideoFrame, otherwise: Fraction) -> Fraction:
        return otherwise if frame.pts is None else frame.pts * self.tick - self.origin

    def _stated_length(self, frame: VideoFrame) -> Fraction:
        return frame.duration * self.tick if frame.duration > 0 else 1 / self.rate

    def _end_of_last(self, frame: VideoFrame, start: Fraction) -> Fraction:
        """An MP4's lengths are in the order of decoding, so with B-frames the frame may hold that of another."""
        if "mp4" in self.container.format.name and (end := self._stated_end()) > start:
            return end
        return start + self._stated_length(frame)

    def _stated_end(self) -> Fraction:
        """By the header, in the formats in which that is no estimate. Otherwise 0."""
        name = self.container.format.name
        if "mp4" in name:
            return ((self.stream.start_time or 0) + (self.stream.duration or 0)) * self.tick
        if name == "avi":
            return self.stream.frames * self.tick
        # Without a length in its header, as from a live recording, FFmpeg may estimate one for each stream.
        is_stated = "matroska" in name and self.stream.duration is None
        return Fraction(self.container.duration or 0, 1_000_000) if is_stated else Fraction(0)

    def _count_whole_packets(self) -> int:
        """A pass without decoding, so that some damage shows before hours of work."""
        count, end, longest = 0, Fraction(0), 1 / self.rate
        latest: int | None = None
        with open_container(self.path) as container, naming_faults(self.path, "it is damaged"):
            for packet in container.demux():
                is_frame = packet.size > 0 and packet.stream.index == self.stream.index
                count += is_frame
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, (stamp + (packet.duration or 0)) * packet.time_base)
                if is_frame and packet.is_corrupt:
                    raise unreadable(self.path, f"it is damaged or cut off at frame {count:,}. {_REPAIR}")
                if is_frame and stamp is not None:
                    longest = max(longest, self.tick * (0 if latest is None else stamp - latest))
                    latest = stamp
        if end + 2 * longest < (stated := self._stated_end()):
            logger.warning(
                f"{self.path} states {float(stated):.2f} s, but ends at {float(end):.2f}. It may be damaged."
            )
        return count

    def _decoded(self) -> Iterator[VideoFrame]:
        read_only(self.container, self.stream)
        # A recording may begin between two key frames, where no player can start either.
        packets = dropwhile(lambda packet: packet.size and not packet.is_keyframe, self.container.demux(self.stream))
        stamps: deque[int | None] = deque()
        count = 0
        with naming_faults(self.path, "it is damaged"):
            # An empty packet repeats a frame, but would tell the decoder that the video is over.
            for packet in chain((packet for packet in packets if packet.size), [None]):
                if packet is not None:
                    stamps.append(packet.dts)
                frames = self.stream.decode(packet)
                while packet is not None and len(stamps) > self.stream.codec_context.reorder_depth + max(
                    len(frames), 1
                ):
                    stamps.popleft()
                for frame in frames:
                    count += 1
                    if frame.is_corrupt:
                        raise unreadable(self.path, f"its frame {count:,} is damaged. {_REPAIR}")
                    stamp = stamps.popleft() if stamps else None
                    if self.container.format.name == "avi":  # it has times of decoding only
                        frame.pts = stamp
                    yield frame

    def _colours_of(self, frame: VideoFrame) -> yuv.Colours:
        matrix, primaries, transfer = (
            yuv.UNTAGGED if tag in (0, 3) else tag  # RGB or reserved
            for tag in (frame.colorspace, frame.color_primaries, frame.color_trc)
        )
        if _is_rgb(frame.format):
            return yuv.Colours(yuv.UNTAGGED, primaries, transfer)
        if matrix not in (yuv.UNTAGGED, *yuv.RED_AND_BLUE):
            raise unreadable(self.path, f"its colour matrix, number {matrix} of H.273, is not supported")
        is_usually_full = frame.format.name.startswith(("yuvj", "gray"))
        is_full = frame.color_range == FULL_RANGE or (is_usually_full and frame.color_range != LIMITED_RANGE)
        return yuv.Colours(matrix, primaries, transfer, is_full)

    def _pixels(self, frame: VideoFrame, start: Fraction) -> np.ndarray:
        if (frame.height, frame.width) != self.size:
            raise unreadable(
                self.path,
                f"its size changes from {self.size[1]}x{self.size[0]} to {frame.width}x{frame.height} at "
                f"{float(start):.2f} s. Split it there, or scale it to one size",
            )
        is_deep = bits_of(frame.format) > 8
        with naming_faults(self.path, f"its frames of {frame.format.name} cannot be converted"):
            if _is_rgb(frame.format):
                rgb = frame.to_ndarray(format="rgb48le" if is_deep else "rgb24")
                return own(turned(rgb / np.float32(65535 if is_deep else 255), self.turn))
            colours = self._colours_of(frame)
            if not _PLAIN_PLANES.fullmatch(frame.format.name):
                frame = frame.reformat(format="yuv444p16le" if is_deep else "yuv444p")
        is_centred = self.stream.codec_context.name in _CENTRED_CHROMA
        return own(
            turned(yuv.to_rgb(planes_of(frame), bits_of(frame.format), colours, is_centred=is_centred), self.turn)
        )


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    with open_container(path) as container:
        yield VideoReader(path, container)


def bits_of(layout: VideoFormat | None) -> int:
    return max(part.bits for part in layout.components) if layout else 8


def planes_of(frame: VideoFrame) -> list[np.ndarray]:
    """Views of a planar frame's samples, without alpha."""
    kind = yuv.sample_type(bits_of(frame.format))
    return [
        np.frombuffer(memoryview(plane), kind).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes[:3]
    ]


def _is_rgb(layout: VideoFormat) -> bool:
    """Or best read as that, like a palette and the rarer kinds of grey."""
    return layout.is_rgb or (len(layout.components) < 3 and not _PLAIN_PLANES.fullmatch(layout.name))


def _display_matrix(frame: VideoFrame) -> np.ndarray:
    """2 x 2: the point (x, y) is shown at (x, y) @ matrix. FFmpeg counts any stretch into the pixels' aspect."""
    try:
        data = frame.side_data.get(pyav().sidedata.sidedata.Type.DISPLAYMATRIX)
    except ValueError:  # PyAV 17 lists no side data if it lacks the name of one kind
        cos, sin = np.cos(np.radians(frame.rotation)), np.sin(np.radians(frame.rotation))
        return np.array([[cos, -sin], [sin, cos]]).round(6)
    if data is None:
        return np.eye(2)
    matrix = np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2].astype(float)
    lengths = np.linalg.norm(matrix, axis=0)
    return matrix / lengths if lengths.all() else np.eye(2)


def _upright_turn(matrix: np.ndarray) -> Turn:
    """The nearest of the eight."""
    (a, b), (c, d) = matrix
    transpose, down, across = (True, b, c) if abs(b) > abs(a) else (False, d, a)
    return (transpose, int(np.sign(down)), int(np.sign(across))) if down and across else UNTURNED
