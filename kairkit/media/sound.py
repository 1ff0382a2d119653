"""Carrying a video's sound tracks into another file: as they are, wherever that file can hold them."""

from __future__ import annotations

import io
import logging
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

from kairkit.media.containers import naming_faults, open_container, pyav, read_only, unreadable
from kairkit.media.video_reader import LONGEST_STEP_BACK

if TYPE_CHECKING:
    from av.audio.stream import AudioStream
    from av.container import InputContainer, OutputContainer
    from av.packet import Packet

# FFmpeg would put more into these, which their usual players then pass over in silence.
_PLAYABLE = {
    "mp4": ("aac", "mp3", "ac3", "eac3", "alac", "opus", "flac"),
    "mov": ("aac", "mp3", "ac3", "eac3", "alac", "pcm_", "amr_nb", "adpcm_ima_qt"),
}

logger = logging.getLogger("train")


def sound_tracks(container: InputContainer) -> list[AudioStream]:
    """Those that FFmpeg understands. A broadcast may also announce tracks that it never sends."""
    return [track for track in container.streams.audio if track.codec_context and track.codec_context.sample_rate]


def can_hold(muxer: str, track: AudioStream) -> bool:
    if not track.codec_context.codec.canonical_name.startswith(_PLAYABLE.get(muxer, "")):
        return False
    # Only writing a header tells for certain.
    with suppress(ValueError, pyav().FFmpegError), pyav().open(io.BytesIO(), "w", format=muxer) as trial:
        trial.add_stream_from_template(track)
        trial.start_encoding()
        return True
    return False


class SoundCopy:
    """One track. It reads the file for itself, so that no sound piles up however the file is interleaved."""

    def __init__(self, path: Path, track: AudioStream, output: OutputContainer) -> None:
        self._path, self._index = path, track.index
        self._is_copied = can_hold(output.format.name, track)
        if self._is_copied:
            self.stream = output.add_stream_from_template(track)
            return
        source = track.codec_context
        logger.warning(
            f"The {source.name} sound of {path} cannot be copied, and is encoded as FLAC, which is lossless."
        )
        self.stream = output.add_stream("flac", rate=source.sample_rate)
        # FLAC wants its channels named, and "2c" is the usual layout of two.
        is_named = source.layout.channels[0].name != "NONE"
        self.stream.layout = source.layout if is_named else f"{source.layout.nb_channels}c"
        self.stream.format = "s16" if source.format.bits <= 16 else "s32"

    def packets(self, origin: Fraction) -> Generator[tuple[Fraction, Packet], None, None]:
        """Each with its time in seconds after `origin`."""
        with open_container(self._path) as container, naming_faults(self._path, "its sound is damaged"):
            track = cast("AudioStream", container.streams[self._index])
            read_only(container, track)
            packets = (packet for packet in container.demux(track) if packet.size)
            latest, expected = None, 0
            for packet in packets if self._is_copied else self._encoded(track, packets):
                stamp = expected if packet.pts is None else packet.pts - round(origin / packet.time_base)
                if latest is not None and stamp <= latest:  # a muxer would refuse it
                    if (latest - stamp) * packet.time_base > LONGEST_STEP_BACK:
                        raise unreadable(self._path, "the clock of its sound jumps back. First convert it with ffmpeg")
                    stamp = latest + 1
                packet.pts = packet.dts = latest = stamp
                expected = stamp + (packet.duration or 0)
                packet.stream = self.stream
                yield stamp * packet.time_base, packet

    def _encoded(self, track: AudioStream, packets: Iterator[Packet]) -> Iterator[Packet]:
        tick, expected = track.time_base or Fraction(1, track.sample_rate), 0
        for packet in chain(packets, [None]):
            for frame in track.decode(packet):
                frame.time_base, frame.pts = tick, expected if frame.pts is None else frame.pts
                expected = frame.pts + round(Fraction(frame.samples, frame.sample_rate) / tick)
                yield from self.stream.encode(frame)
        yield from self.stream.encode(None)
