"""Small real video files, made and looked into with PyAV alone."""

from fractions import Fraction

import cv2
import numpy as np
import pytest

av = pytest.importorskip("av")

TICK = Fraction(1, 1000)


def smooth_frames(count=6, size=(32, 48)):
    """RGB without extremes, each frame a little brighter than the last."""
    coarse = np.random.default_rng(0).integers(70, 150, (3, 4, 3), dtype=np.uint8)
    return [cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC) + 4 * (n % 16) for n in range(count)]


def make_video(
    path,
    frames=None,
    *,
    times=None,
    last=40,
    tick=TICK,
    codec="libx264",
    layout="yuv420p",
    sounds=(),
    matrix=None,
    tags=None,
    muxer=None,
    add=None,
    **settings,
):
    """`frames` are RGB arrays or PyAV's. `times` and the `last` frame's length are in ticks.

    `sounds` are codecs, `settings` are the encoder's attributes, and `add(output)` gives packets of further streams.
    """
    frames = smooth_frames(len(times or range(6))) if frames is None else frames
    frames = [av.VideoFrame.from_ndarray(frame) if isinstance(frame, np.ndarray) else frame for frame in frames]
    times = times or range(0, last * len(frames), last)
    lengths = dict(zip(times, [*np.diff(times).tolist(), last]))
    path.parent.mkdir(parents=True, exist_ok=True)
    faststart = {"movflags": "+faststart"} if path.suffix == ".mp4" and not muxer else {}
    with av.open(f"file:{path}", "w", format=muxer, container_options=faststart) as output:
        output.metadata.update(tags or {})
        video = output.add_stream(codec, 25, {"crf": "8", "x264-params": "b-adapt=0"} if codec == "libx264" else {})
        video.width, video.height, video.pix_fmt = frames[0].width, frames[0].height, layout
        video.codec_context.time_base = video.time_base = tick
        for name, value in settings.items():
            setattr(video.codec_context, name, value)
        if matrix is not None:
            (a, b), (c, d) = np.multiply(matrix, 2**16).tolist()
            video.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])
        tracks = [output.add_stream(name, rate=48000) for name in sounds]
        for track, language in zip(tracks, ("eng", "ita")):
            track.metadata["language"] = language
        packets = add(output) if add else []
        output.start_encoding()
        for frame, time in zip(frames, times):
            frame.pts, frame.time_base = time, tick
        for packet in (packet for frame in [*frames, None] for packet in video.encode(frame)):
            packet.duration = lengths[packet.pts]
            packets.append(packet)
        for number, track in enumerate(tracks, 1):
            packets += track.encode(tone(number, (times[-1] + last) * tick)) + track.encode(None)
        output.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def tone(pitch, seconds):
    wave = (8000 * np.sin(pitch * np.arange(2 * round(48000 * seconds)) / 40)).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(wave[None], format="s16", layout="stereo")
    frame.sample_rate, frame.pts, frame.time_base = 48000, 0, Fraction(1, 48000)
    return frame


def decoded(path):
    with av.open(f"file:{path}") as container:
        return list(container.decode(video=0))


def rgb_frames(path):
    return np.array([frame.to_ndarray(format="rgb24") for frame in decoded(path)], float)


def frame_times(path):
    """Each frame's start and the last one's end, in milliseconds."""
    frames = decoded(path)
    return [1000 * frames[0].time_base * at for at in [*(f.pts for f in frames), frames[-1].pts + frames[-1].duration]]


def sound_packets(path, track=0):
    """Each with its time in seconds after the first frame."""
    start = frame_times(path)[0] / 1000
    with av.open(f"file:{path}") as container:
        return [(p.pts * p.time_base - start, bytes(p)) for p in container.demux(audio=track) if p.size]


def sound_samples(path):
    with av.open(f"file:{path}") as container:
        return np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])


def codecs_in(path):
    with av.open(f"file:{path}") as container:
        return [stream.codec_context.codec.canonical_name for stream in container.streams]
