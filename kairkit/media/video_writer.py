"""Writing a video file that is like another in all but its pixels."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kairkit.core.errors import InputError, RunError, raise_if_out_of_memory, some
from kairkit.core.files import atomic_path
from kairkit.core.folders import suffix_of
from kairkit.media import yuv
from kairkit.media.containers import address_of, main_video, open_container, pyav
from kairkit.media.picture import turned_back
from kairkit.media.sound import SoundCopy, can_hold, sound_tracks
from kairkit.media.video_reader import FULL_RANGE, LIMITED_RANGE, Span, VideoReader, bits_of, planes_of

if TYPE_CHECKING:
    from av.container import OutputContainer
    from av.packet import Packet
    from av.stream import Stream
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

_MUXERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_HOLD_FLAC = (".mp4", ".mkv")
_TAGS_OF_THE_FORMAT = ("major_brand", "minor_version", "compatible_brands", "encoder", "duration", "timecode")

logger = logging.getLogger("train")


@dataclass(frozen=True)
class _Encoder:
    name: str
    bits: int
    options: Mapping[str, str]
    needs_even_sides: bool = True


# Without B-frames an MP4 states each frame's own length. A short look ahead keeps few frames in memory.
_H264 = _Encoder("libx264", 8, {"crf": "14", "bf": "0", "rc-lookahead": "10"})
# H.264 of 10 bits plays neither in QuickTime nor in most browsers. With cutree, x265 crashes on narrow frames.
_HEVC = _Encoder("libx265", 10, {"crf": "14", "x265-params": "bframes=0:rc-lookahead=10:cutree=0:log-level=none"})
_VP9 = _Encoder("libvpx-vp9", 8, {"crf": "14", "b": "0", "cpu-used": "4", "row-mt": "1"}, needs_even_sides=False)


def video_suffix(path: Path) -> str:
    """That of the file's copy: its own if possible, or else of the most widely played format that holds its sound."""
    with suppress(InputError), open_container(path) as container:  # it fails again when it is read
        video, own = main_video(container, path), suffix_of(path)
        # Our VP9 has 8 bits, and no place for the aspect of pixels.
        suits_vp9 = bits_of(video.codec_context.format) <= 8 and video.sample_aspect_ratio in (None, 0, 1)
        choices = [own] * (own in _MUXERS and (own != ".webm" or suits_vp9)) + [".mp4", ".mov", ".mkv"]
        for track in sound_tracks(container):
            holders = [suffix for suffix in choices if can_hold(_MUXERS[suffix], track)]
            choices = holders or [suffix for suffix in choices if suffix in _HOLD_FLAC] or [".mkv"]
        return choices[0]
    return ".mp4"


def video_software(path: Path) -> str | None:
    """Who wrote the frames. A program that encodes them anew puts its own name here."""
    with open_container(path) as container:
        tags = main_video(container, path).metadata
        return tags.get("encoder") or tags.get("ENCODER")


def write_video(
    path: Path,
    like: VideoReader,
    frames: Iterator[tuple[np.ndarray, Span]],
    *,
    software: str,
    frames_for_each: int = 1,
    strip_metadata: bool = False,
) -> None:
    """`frames` are as `like` gives them, at any one size. The file is whole or absent, and its ending sets the format.

    Args:
        frames_for_each: How many of them take the time of one of `like`'s.
    """
    muxer = _MUXERS[suffix_of(path)]
    encoder = _VP9 if muxer == "webm" else _HEVC if bits_of(like.stream.codec_context.format) > 8 else _H264
    tags = {} if strip_metadata else like.container.metadata
    tags = {key: value for key, value in tags.items() if key.lower() not in _TAGS_OF_THE_FORMAT}
    tick = like.tick / frames_for_each
    with atomic_path(path) as partial, _muxing(partial, path, muxer, tags, tick) as output, ExitStack() as stack:
        first = next(frames)
        video = _Video(output, like, encoder, first[0], tick, like.rate * frames_for_each)
        _describe(video.stream, like.stream, strip_metadata)
        video.stream.metadata["encoder"] = software
        sounds, kept = [], {like.stream.index}
        for track in sound_tracks(like.container):
            sound = SoundCopy(like.path, track, output)
            _describe(sound.stream, track, strip_metadata)
            sounds.append(stack.enter_context(closing(sound.packets(like.origin))))
            kept.add(track.index)
        if others := [_kind_of(stream) for stream in like.container.streams if stream.index not in kept]:
            logger.warning(f"Left out of the result for {like.path}: {some(others, 10)}.")
        if not strip_metadata:
            output.set_chapters(like.container.chapters())
        output.start_encoding()
        # In the order of time, so that the muxer has nothing to hold back.
        for _, packet in heapq.merge(video.packets(chain([first], frames)), *sounds, key=lambda timed: timed[0]):
            output.mux(packet)


@contextmanager
def _muxing(partial: Path, path: Path, muxer: str, tags: dict[str, str], tick: Fraction) -> Iterator[OutputContainer]:
    av = pyav()
    options = {"max_interleave_delta": "500000"}  # microseconds of packets that wait for a track that has ended
    if muxer in ("mp4", "mov"):
        # Tags such as com.apple.quicktime.make have no box of their own.
        options["movflags"] = "+faststart" + "+use_metadata_tags" * any("." in key for key in tags)
        options["movie_timescale"] = str(_movie_timescale(tick))
    try:
        output = av.open(address_of(partial), "w", format=muxer, container_options=options)
        try:
            output.metadata.update(tags)
            yield output
        except BaseException:
            with suppress(av.FFmpegError):
                output.close()
            raise
        output.close()
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)
        raise RunError(f"Cannot write {path}: {error.strerror}. Earlier files are untouched.") from error


def _movie_timescale(tick: Fraction) -> int:
    """The unit of each track's start, which by default is a whole millisecond."""
    return tick.denominator * -(-48_000 // tick.denominator)


def _describe(stream: Stream, like: Stream, strip_metadata: bool) -> None:
    kept = ("language",) if strip_metadata else ("language", "title")
    stream.metadata.update({key: like.metadata[key] for key in kept if key in like.metadata})
    stream.disposition = like.disposition


def _kind_of(stream: Stream) -> str:
    if stream.disposition & pyav().stream.Disposition.attached_pic:
        return "a cover picture"
    kinds = {"audio": "a sound track that FFmpeg cannot read", "video": "another video track", "subtitle": "subtitles"}
    return kinds.get(stream.type, f"a stream of the type '{stream.type}'")


class _Video:
    """The track of the frames, which takes its size from the first."""

    def __init__(
        self,
        output: OutputContainer,
        like: VideoReader,
        encoder: _Encoder,
        first: np.ndarray,
        tick: Fraction,
        rate: Fraction,
    ) -> None:
        self._turn, self._bits, self._tick, self._shape = like.turn, encoder.bits, tick, first.shape
        height, width = turned_back(first, like.turn).shape[:2]
        self._padding = (height % 2, width % 2) if encoder.needs_even_sides else (0, 0)
        size = height + self._padding[0], width + self._padding[1]
        if any(self._padding):
            logger.warning(f"Players need even sides, so the result for {like.path} repeats its last row or column.")
        if like.is_rgb:
            self._colours = replace(like.colours, matrix=like.colours.guessed(size).matrix)
        else:
            self._colours = like.colours.resized(like.size, size)
        if encoder.name not in pyav().codecs_available:
            raise InputError(f"This build of PyAV has no {encoder.name}. The one from PyPI has: pip install av.")

        self.stream: VideoStream = output.add_stream(encoder.name, rate, dict(encoder.options))  # type: ignore[assignment]
        context = self.stream.codec_context
        context.height, context.width = size
        context.pix_fmt = self._layout = "yuv420p" if encoder.bits == 8 else "yuv420p10le"
        context.time_base = self.stream.time_base = tick
        context.colorspace, context.color_primaries = self._colours.matrix, self._colours.primaries
        context.color_trc = self._colours.transfer
        context.color_range = FULL_RANGE if self._colours.is_full_range else LIMITED_RANGE
        if aspect := like.stream.sample_aspect_ratio:
            context.sample_aspect_ratio = aspect
        if encoder is _HEVC and output.format.name != "matroska":
            context.codec_tag = "hvc1"  # QuickTime does not play the default
        if not np.array_equal(like.display_matrix, np.eye(2)):
            (a, b), (c, d) = (like.display_matrix * 2**16).round().astype(int)
            self.stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])

    def packets(self, frames: Iterator[tuple[np.ndarray, Span]]) -> Iterator[tuple[Fraction, Packet]]:
        """Each with its time in seconds."""
        lengths: dict[int | None, int] = {}  # of the frames inside the encoder, which does not pass them on

        def timed(packets: list[Packet]) -> Iterator[tuple[Fraction, Packet]]:
            for packet in packets:
                packet.duration = lengths.pop(packet.pts, 0)
                yield (packet.pts or 0) * self._tick, packet

        for pixels, span in frames:
            frame = self._frame(pixels)
            frame.time_base, frame.pts = self._tick, round(span.start / self._tick)
            frame.duration = lengths[frame.pts] = round(span.end / self._tick) - frame.pts
            yield from timed(self.stream.encode(frame))
        yield from timed(self.stream.encode(None))

    def _frame(self, pixels: np.ndarray) -> VideoFrame:
        if pixels.shape[:2] != self._shape[:2]:
            raise RunError(f"A video's frames have one size, but {pixels.shape[:2]} follows {self._shape[:2]}.")
        pixels = np.ascontiguousarray(turned_back(pixels, self._turn))
        if any(self._padding):
            pixels = np.pad(pixels, [*((0, extra) for extra in self._padding), (0, 0)], "edge")
        frame: VideoFrame = pyav().VideoFrame(pixels.shape[1], pixels.shape[0], self._layout)
        for plane, values in zip(planes_of(frame), yuv.to_yuv420(pixels, self._bits, self._colours)):
            plane[:] = values
        return frame
