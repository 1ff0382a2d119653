"""A video that is read and written again is the same to a player."""

from fractions import Fraction

import cv2
import numpy as np
import pytest

from kairkit.core.errors import InputError
from kairkit.media.video_reader import _display_matrix, open_video, planes_of
from kairkit.media.video_writer import video_suffix, write_video
from tests.support.video_files import (
    av,
    codecs_in,
    decoded,
    frame_times,
    make_video,
    rgb_frames,
    smooth_frames,
    sound_packets,
    sound_samples,
)

FRAME = {"tick": Fraction(1, 25), "last": 1}  # an AVI counts in frames


def copy(path, change=lambda pixels: pixels, **options):
    target = path.with_name(f"copy{video_suffix(path)}")
    with open_video(path) as video:
        write_video(target, video, ((change(pixels), span) for pixels, span in video), software="test", **options)
    return target


def read(path):
    with open_video(path) as video:
        return np.array([pixels for pixels, _ in video])


def flat_frames(layout, *levels, size=(32, 48)):
    frames = [av.VideoFrame(size[1], size[0], layout) for _ in range(2)]
    for frame in frames:
        for plane, level in zip(planes_of(frame), levels):
            plane[:] = level
    return frames


def tags_of(path):
    frame = decoded(path)[0]
    return frame.colorspace, frame.color_primaries, frame.color_trc


@pytest.mark.parametrize("suffix, codec", [(".mp4", "libx264"), (".mkv", "libx264"), (".webm", "libvpx-vp9")])
@pytest.mark.parametrize("b_frames", [0, 2])
def test_uneven_times_the_start_and_the_last_length_are_kept(tmp_path, suffix, codec, b_frames):
    times = [500, 533, 566, 700, 710, 1400, 1433, 1466]
    source = make_video(tmp_path / f"a{suffix}", times=times, last=250, codec=codec, max_b_frames=b_frames)
    assert (3 in {frame.pict_type for frame in decoded(source)}) == (b_frames > 0 and codec == "libx264")
    result = copy(source)
    assert result.suffix == suffix and frame_times(result) == [*times, 1716]
    assert np.abs(rgb_frames(result) - rgb_frames(source)).mean(axis=(1, 2, 3)).max() < 2


@pytest.mark.parametrize(
    "name, codec, muxer", [("a.avi", "libx264", None), ("a.avi", "mpeg4", None), ("a.mp4", "libx264", "h264")]
)
def test_b_frames_without_times_of_showing_get_them_in_order(tmp_path, name, codec, muxer):
    source = make_video(tmp_path / name, smooth_frames(9), codec=codec, muxer=muxer, max_b_frames=2, **FRAME)
    result = copy(source)
    assert frame_times(result) == list(range(0, 400, 40))
    assert (np.diff(rgb_frames(result).mean(axis=(1, 2, 3))) > 1).all()


def test_a_broadcasts_clock_starts_at_zero_with_the_sound_in_place(tmp_path):
    source = make_video(tmp_path / "a.mts", times=range(300, 540, 40), sounds=["ac3"], muxer="mpegts")
    result = copy(source)
    assert result.suffix == ".mp4" and frame_times(result)[0] == pytest.approx(305.3, abs=0.1)
    assert sound_packets(result) == sound_packets(source)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_the_model_sees_upright_frames_and_the_matrix_is_kept(tmp_path, suffix, swapped, signs):
    matrix = np.diag(signs)[::-1] if swapped else np.diag(signs)
    source = make_video(tmp_path / f"a{suffix}", smooth_frames(2), matrix=matrix)
    stored = rgb_frames(source)[0]
    y, x = np.indices(stored.shape[:2])
    across, down = np.moveaxis(np.dstack([x, y]) @ matrix, 2, 0)  # the definition in ISO 14496-12
    shown = np.zeros((np.ptp(down) + 1, np.ptp(across) + 1, 3))
    shown[down - down.min(), across - across.min()] = stored
    result = copy(source)
    assert np.abs(255 * read(source)[0] - shown).mean() < 2.5
    assert np.abs(255 * read(result)[0] - shown).mean() < 3
    assert np.abs(rgb_frames(result)[0] - stored).mean() < 2


def test_upright_is_what_opencv_shows(tmp_path):
    source = make_video(tmp_path / "a.mp4", matrix=[[0, 1], [-1, 0]])
    player = cv2.VideoCapture(str(copy(source)))
    player.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    shown = player.read()[1][..., ::-1]
    player.release()
    assert np.abs(255 * read(source)[0] - shown).mean() < 3


def test_the_angle_stands_in_where_pyav_cannot_list_side_data(tmp_path):
    class Frame:
        rotation = decoded(make_video(tmp_path / "a.mp4", matrix=[[0, 1], [-1, 0]]))[0].rotation

        @property
        def side_data(self):
            raise ValueError("29 is not a valid Type")

    assert _display_matrix(Frame()).tolist() == [[0, 1], [-1, 0]]


# Bars of 75 % red, from the equations of BT.601, BT.709 and BT.2020.
@pytest.mark.parametrize(
    "layout, matrix, full, red",
    [
        ("yuv420p", 6, False, (65, 100, 212)),
        ("yuv420p", 1, False, (51, 109, 212)),
        ("yuv422p", 5, True, (57, 96, 224)),
        ("yuv444p", 1, True, (41, 106, 224)),
        ("yuv420p10le", 9, False, (237, 418, 848)),
    ],
)
def test_matrix_and_range_are_followed_and_kept(tmp_path, layout, matrix, full, red):
    tags = {"colorspace": matrix, "color_primaries": 9, "color_trc": 18, "color_range": 1 + full}
    frames = flat_frames(layout, *red)
    for frame in frames:
        frame.colorspace, frame.color_range = matrix, 1 + full
    source = make_video(tmp_path / "a.mkv", frames, codec="ffv1", layout=layout, **tags)
    assert np.abs(read(source) - (0.75, 0, 0)).max() < 0.006
    frame = decoded(result := copy(source))[0]
    assert tags_of(result) == (matrix, 9, 18) and frame.color_range == 1 + full
    assert [plane.mean() for plane in planes_of(frame)] == pytest.approx(red, abs=0.5)


def test_no_level_of_grey_and_no_edge_of_colour_moves(tmp_path):
    ramp = flat_frames("yuv420p", np.arange(16, 236), 128, 128, size=(16, 220))
    source = make_video(tmp_path / "ramp.mkv", ramp, codec="ffv1")
    assert np.abs(read(source)[0, 0] - np.linspace(0, 1, 220)[:, None]).max() < 1e-6
    assert abs(planes_of(decoded(copy(source))[0])[0].mean() - 125.5) < 0.2
    bump = 128 + 40 * np.exp(-((np.indices((16, 24)) - 8) ** 2).sum(axis=0) / 8)
    source = make_video(tmp_path / "bump.mkv", flat_frames("yuv420p", 128, bump.round(), 128), codec="ffv1")
    weights = (planes_of(decoded(copy(source))[0])[1] - 132.0).clip(0)
    assert (np.indices((16, 24)) * weights).sum(axis=(1, 2)) / weights.sum() == pytest.approx([8, 8], abs=0.08)


def test_an_untagged_video_keeps_its_colours_when_it_grows_to_hd(tmp_path):
    source = make_video(tmp_path / "a.mp4", flat_frames("yuv420p", 65, 100, 212, size=(16, 640)))
    assert tags_of(copy(source)) == (2, 2, 2)
    result = copy(source, lambda pixels: pixels.repeat(2, axis=0).repeat(2, axis=1))
    assert tags_of(result) == (6, 1, 1) and np.abs(read(result) - (0.75, 0, 0)).max() < 0.01
    wide = make_video(tmp_path / "b.mp4", flat_frames("yuv420p", 51, 109, 212, size=(16, 1280)))
    assert np.abs(read(wide) - (0.75, 0, 0)).max() < 0.01


@pytest.mark.parametrize(
    "name, codec, layout, written",
    [
        ("a.avi", "rawvideo", "bgr24", "h264 yuv420p"),
        ("a.avi", "rawvideo", "yuyv422", "h264 yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p", "h264 yuvj420p"),
        ("a.mkv", "ffv1", "gray", "h264 yuvj420p"),
        ("a.mkv", "ffv1", "gbrp16le", "hevc yuv420p10le"),
        ("a.mov", "prores_ks", "yuv422p10le", "hevc yuv420p10le"),
    ],
)
def test_other_kinds_of_pixels(tmp_path, name, codec, layout, written):
    source = make_video(tmp_path / name, smooth_frames(2), codec=codec, layout=layout, **FRAME)
    result = copy(source)
    assert f"{codecs_in(result)[0]} {decoded(result)[0].format.name}" == written
    assert read(source).shape[3] == (1 if layout == "gray" else 3)
    assert np.abs(255 * read(source) - rgb_frames(source)).mean() < 2
    assert np.abs(255 * (read(result) - read(source)).mean(axis=(0, 1, 2))).max() < 0.6
    assert (b"hvc1" in result.read_bytes()) == (name == "a.mov")


@pytest.mark.parametrize("name, codec, size", [("a.mkv", "ffv1", (32, 48)), ("a.webm", "libvpx-vp9", (31, 47))])
def test_odd_sides_are_padded_where_players_need_it(tmp_path, caplog, name, codec, size):
    source = make_video(tmp_path / name, smooth_frames(2, (31, 47)), codec=codec)
    result = read(copy(source))
    assert result.shape[1:3] == size and np.abs(result[:, :31, :47] - read(source)).mean() < 0.01
    assert ("even sides" in caplog.text) == (size == (32, 48))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_the_aspect_of_pixels_is_kept(tmp_path, suffix):
    source = make_video(tmp_path / f"a{suffix}", sample_aspect_ratio=Fraction(4, 3), matrix=[[0, 1], [-1, 0]])
    with av.open(str(copy(source))) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize(
    "name, sounds, suffix",
    [
        ("a.mp4", ["aac", "ac3"], ".mp4"),
        ("a.mkv", ["flac", "libopus"], ".mkv"),
        ("a.avi", ["libmp3lame"], ".mp4"),
        ("a.avi", ["pcm_s16le"], ".mov"),
        ("a.avi", ["mp2"], ".mkv"),
    ],
)
def test_every_sound_track_is_copied_bit_for_bit_and_in_time(tmp_path, name, sounds, suffix):
    timing = FRAME | {"codec": "mjpeg", "layout": "yuvj420p"} if name == "a.avi" else {"times": range(120, 360, 40)}
    source = make_video(tmp_path / name, sounds=sounds, **timing)
    result = copy(source)
    assert result.suffix == suffix and codecs_in(result)[1:] == codecs_in(source)[1:]
    for track in range(len(sounds)):
        (times, data), (old_times, old_data) = (zip(*sound_packets(path, track)) for path in (result, source))
        assert b"".join(data) == b"".join(old_data) and times[0] == old_times[0]
        assert sounds == ["pcm_s16le"] or times == old_times  # samples without a codec are packed anew


def test_sound_that_no_format_holds_is_encoded_without_loss(tmp_path, caplog):
    source = make_video(tmp_path / "a.m2ts", sounds=["pcm_bluray"])
    result = copy(source)
    assert codecs_in(result) == ["h264", "flac"] and "encoded as FLAC" in caplog.text
    assert np.array_equal(sound_samples(result), sound_samples(source))


def cover(output):
    stream = output.add_stream("mjpeg", 1, width=64, height=64, pix_fmt="yuvj420p")
    stream.disposition = av.stream.Disposition.attached_pic
    return stream.encode(av.VideoFrame(64, 64, "yuvj420p")) + stream.encode(None)


def subtitles(output):
    packet = av.Packet(b"Hello")
    packet.stream, packet.time_base = output.add_mux_stream("subrip"), Fraction(1, 1000)
    packet.pts, packet.dts, packet.duration = 0, 0, 100
    return [packet]


@pytest.mark.parametrize("name, add, words", [("a.mp4", cover, "a cover picture"), ("a.mkv", subtitles, "subtitles")])
def test_what_is_left_out_is_named(tmp_path, caplog, name, add, words):
    result = copy(make_video(tmp_path / name, add=add))
    assert codecs_in(result) == ["h264"] and rgb_frames(result).shape == (6, 32, 48, 3)
    assert f"{name}: {words}." in caplog.text


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
@pytest.mark.parametrize("strip", [False, True])
def test_tags_are_kept_unless_stripped(tmp_path, suffix, strip):
    tags = {"title": "Fête", "location": "+48.8500+002.3500/"}
    result = copy(make_video(tmp_path / f"a{suffix}", tags=tags, sounds=["aac", "aac"]), strip_metadata=strip)
    with av.open(str(result)) as container:
        found = {key.lower(): value for key, value in container.metadata.items()}
        assert [track.language for track in container.streams.audio] == ["eng", "ita"]
    assert {key: found[key] for key in tags if key in found} == ({} if strip else tags)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".avi"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, suffix):
    source = make_video(tmp_path / f"a{suffix}", smooth_frames(40), **FRAME)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=f"a{suffix}: it is (damaged or )?cut off"):
        read(source)


def test_damage_inside_is_told(tmp_path, caplog):
    for suffix in (".mp4", ".mkv"):
        source = make_video(tmp_path / f"a{suffix}", smooth_frames(60))
        source.write_bytes(source.read_bytes()[:-1500] + bytes(1500))
    with pytest.raises(InputError, match=r"a\.mp4: .*damaged"):
        read(tmp_path / "a.mp4")
    with open_video(tmp_path / "a.mkv"):
        assert "a.mkv states 2.40 s, but ends at" in caplog.text


def test_a_change_of_size_is_refused(tmp_path):
    parts = (make_video(tmp_path / "part", smooth_frames(3, size), muxer="h264") for size in [(32, 48), (16, 32)])
    (tmp_path / "a.mp4").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(InputError, match=r"a\.mp4: its size changes from 48x32 to 32x16"):
        copy(tmp_path / "a.mp4")
    assert {path.name for path in tmp_path.iterdir()} == {"a.mp4", "part"}


def test_a_playlist_is_not_followed(tmp_path):
    make_video(tmp_path / "other.mp4")
    (playlist := tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with av.open(str(playlist)) as container:
        assert container.format.name == "concat"
    with pytest.raises(InputError, match="is no video"):
        read(playlist)
