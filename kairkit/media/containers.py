"""Opening video files with PyAV, so that FFmpeg touches no other file and each fault names this one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

from kairkit.core.errors import InputError, import_extra, raise_if_out_of_memory
from kairkit.core.files import open_to_read
from kairkit.core.folders import suffix_of
from kairkit.media.video import VIDEO_SUFFIXES

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream
    from av.video.stream import VideoStream

_SUFFIXES = {*VIDEO_SUFFIXES, ".m2ts", ".ts", ".vob", ".ogv", ".mxf", ".dv", ".y4m"}
# FFmpeg goes by a file's content, and its other formats include playlists, which name files and addresses to open.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf,dv,yuv4mpegpipe,h264,hevc,mpegvideo,m4v"
_EBML, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")
_HEADER_BYTES = 8  # some writers of AVI count the header into the length that it states
_BOXES = (b"ftyp", b"moov", b"moof", b"mdat", b"free", b"wide", b"skip", b"uuid", b"sidx", b"meta")


def pyav() -> ModuleType:
    return import_extra("av", "video", "Restoring a video file")


def is_video(path: str | Path) -> bool:
    return suffix_of(path) in _SUFFIXES


def address_of(path: Path) -> str:
    """FFmpeg would take a name with a colon for a protocol."""
    return f"file:{os.path.abspath(path)}"


def unreadable(path: Path, cause: str) -> InputError:
    return InputError(f"Cannot read {path}: {cause}.")


@contextmanager
def naming_faults(path: Path, cause: str) -> Iterator[None]:
    faults = pyav().FFmpegError, OSError  # now: the collector may close a generator in the middle of another import
    try:
        yield
    except faults as error:
        raise_if_out_of_memory(error)
        raise unreadable(path, f"{cause} ({error.strerror})") from error


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    with naming_faults(path, "it does not open"), open_to_read(path) as file:
        if not file.read(1):
            raise unreadable(path, "the file is empty")
        if (stated := _stated_size(file)) > (size := file.seek(0, os.SEEK_END)) + _HEADER_BYTES:
            raise unreadable(path, f"it is cut off, after {size:,} of at least {stated:,} bytes")
    # By name: in its calls to a file object, PyAV would swallow a Ctrl-C.
    limits = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
    with naming_faults(path, "it is damaged or cut off, or is no video"):
        container = pyav().open(address_of(path), container_options=limits, metadata_errors="replace")
    with container:
        yield container


def _stated_size(file: BinaryIO) -> int:
    """Where a Matroska, AVI or MP4 file says that its data ends, or 0. FFmpeg takes an early end for the true one."""
    file.seek(0)
    start = file.read(256)
    if start.startswith(_EBML) and (segment := start.partition(_SEGMENT)[2]):
        width = 9 - segment[0].bit_length()  # the first bit that is set gives the number's bytes
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(segment[:width], "big") & unknown
        return 0 if length == unknown else len(start) - len(segment) + width + length
    end = 0
    while True:
        file.seek(end)
        header = file.read(16)
        if header.startswith(b"RIFF") and header[4:8] != b"\xff" * 4:
            length = 8 + int.from_bytes(header[4:8], "little")
        elif header[4:8] in _BOXES:
            length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4], "big")
        else:
            return end
        if not 8 <= length < 2**48:
            return end
        end += length


def main_video(container: InputContainer, path: Path) -> VideoStream:
    """The first that is marked as the default, or else the first. A cover picture is no video."""
    marks = pyav().stream.Disposition
    stills = marks.attached_pic | marks.timed_thumbnails
    if not (videos := [stream for stream in container.streams.video if not stream.disposition & stills]):
        raise unreadable(path, "it holds sound, but no video" if container.streams.audio else "it holds no video")
    video = max(videos, key=lambda stream: bool(stream.disposition & marks.default))
    if video.codec_context is None:
        raise unreadable(path, "PyAV has no decoder for its video")
    if video.codec_context.format is None:
        raise unreadable(path, "it has no frame that decodes")
    return video


def read_only(container: InputContainer, wanted: Stream) -> None:
    for stream in container.streams:
        if stream.index != wanted.index:
            stream.discard = pyav().stream.Discard.all
