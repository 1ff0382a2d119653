"""Models over videos and folders of frames: what comes back, what is kept, and how little is held."""

import os
import sys
from fractions import Fraction
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from PIL import Image

import kairkit
from kairkit.core.errors import InputError, RunError
from kairkit.inference.clip_files import restore_clip_files
from kairkit.inference.frames import ClipRestorer, clip_in_memory
from kairkit.inference.photo_files import restore_files
from kairkit.media import video_reader
from kairkit.media.imageio import read_picture, write_image
from kairkit.media.video import in_natural_order
from models.parts.photos import noise_level
from tests.support.harness import ROOT
from tests.support.video_files import av, frame_times, make_video, rgb_frames, smooth_frames, sound_packets, tone


def in_chunks(function, size=4):
    def restore(frames):
        while chunk := list(islice(frames, size)):
            yield from function(torch.stack(chunk))

    return ClipRestorer(restore)


def with_means(frames):
    for earlier, later in pairwise([None, *frames]):
        yield from [later] if earlier is None else [(earlier + later) / 2, later]


def by_image(function, source, output, **options):
    return restore_files(function, source, output, channels=3, **options)


def by_clip(function, source, output, **options):
    return restore_clip_files(in_chunks(function), source, output, **options)


def invert(L):
    return 1 - L


def files_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def write_frames(folder, names, frames=None):
    for name, frame in zip(names, frames or smooth_frames(len(names))):
        write_image(folder / name, frame)
    return folder


BETWEEN = ClipRestorer(with_means, interpolates=True)
both_kinds = pytest.mark.parametrize("run", [by_image, by_clip])


@both_kinds
def test_videos_of_any_name_are_restored_beside_photos(tmp_path, monkeypatch, caplog, run):
    monkeypatch.chdir(tmp_path)
    names = ["é 雪/%03d.MP4", "a.mkv", *["take:1.mov"] * (os.name != "nt")]
    for name in names:
        make_video(tmp_path / "in" / name, sounds=["aac"])
    write_frames(tmp_path / "in", ["a.png"])
    assert (
        run(
            lambda L: invert(L).repeat_interleave(2, 2).repeat_interleave(2, 3),
            "in",
            "out:" * (os.name != "nt") or "out",
        )
        == 0
    )
    (output,) = tmp_path.glob("out*")
    assert files_under(output) == sorted(["a.png", *map(str.lower, names)]) and "Passed over" not in caplog.text
    for name in names:
        source, result = tmp_path / "in" / name, output / name.lower()
        assert np.abs(255 - rgb_frames(result)[:, ::2, ::2] - rgb_frames(source)).mean() < 4
        assert frame_times(result) == frame_times(source) and sound_packets(result) == sound_packets(source)


@pytest.mark.parametrize("layout, channels", [("yuv420p", 1), ("gray", 3), ("gray", 1)])
def test_grey_meets_colour_and_a_data_range_does_not_apply(tmp_path, layout, channels):
    source = make_video(tmp_path / "a.mkv", smooth_frames(2), codec="ffv1", layout=layout)

    def restore(L):
        assert L.shape[1] == channels and 0.2 < L.mean() < 0.7
        return L

    assert restore_files(restore, source, tmp_path / "out", channels=channels, data_range=4095) == 0
    assert np.abs(rgb_frames(tmp_path / "out/a.mkv") - rgb_frames(source)).mean() < 2


def test_new_frames_lie_midway_in_time(tmp_path):
    source = make_video(tmp_path / "a.mp4", times=[100, 133, 300], last=50, sounds=["aac"], max_b_frames=0)
    assert restore_clip_files(BETWEEN, source, tmp_path / "out") == 0
    assert frame_times(result := tmp_path / "out/a.mp4") == [100, 116.5, 133, 216.5, 300, 350]
    assert sound_packets(result) == sound_packets(source)


@both_kinds
def test_only_earlier_results_are_replaced(tmp_path, run):
    source, out = make_video(tmp_path / "a.mp4"), tmp_path / "out"
    make_video(tmp_path / "in/a.mkv")
    make_video(tmp_path / "in/a.avi", tick=Fraction(1, 25), last=1)
    kept = {path: path.read_bytes() for path in (source, make_video(out / "a.mp4", smooth_frames(2)))}
    for function in (invert, torch.clone):
        assert run(function, tmp_path / "in", out) == run(function, source, tmp_path) == 0
    assert files_under(out) == ["a.mkv", "a.mp4", "a_avi.mp4"]
    assert all(path.read_bytes() == data for path, data in kept.items())
    for result in (out / "a.mkv", out / "a_avi.mp4", tmp_path / "a_restored.mp4"):
        assert np.abs(rgb_frames(result) - rgb_frames(source)).mean() < 3
    run(invert, out / "a.mkv", out)  # a result that is now the input
    assert (out / "a_restored.mkv").exists()
    with pytest.raises(InputError, match="names a folder"):
        run(invert, source, tmp_path / "result.mp4")


@both_kinds
@pytest.mark.parametrize("fault", [KeyboardInterrupt, None])
def test_a_failure_midway_leaves_the_earlier_result_and_nothing_else(tmp_path, caplog, run, fault):
    source, out = make_video(tmp_path / "a.mp4", smooth_frames(40), sounds=["aac"]), tmp_path / "out"
    run(invert, source, out)
    earlier, seen = (out / "a.mp4").read_bytes(), []

    def failing(L):
        seen.extend(L)
        if len(seen) > 30 and fault:
            raise fault
        return L * torch.nan if len(seen) > 30 else L

    if fault:
        with pytest.raises(fault):
            run(failing, source, out)
    else:
        assert run(failing, source, out) == 1 and "a.mp4. The model gave NaN" in caplog.text
    assert files_under(out) == ["a.mp4"] and (out / "a.mp4").read_bytes() == earlier


@both_kinds
def test_bad_files_are_named_and_the_others_go_on(tmp_path, caplog, run):
    folder = make_video(tmp_path / "in/good.mp4").parent
    (folder / "empty.mp4").touch()
    (folder / "text.mkv").write_text("no video")
    with av.open(str(folder / "song.mp4"), "w") as output:
        track = output.add_stream("aac", rate=48000)
        output.mux(track.encode(tone(1, 0.1)) + track.encode(None))
    assert run(invert, folder, tmp_path / "out") == 3 and files_under(tmp_path / "out") == ["good.mp4"]
    for words in ("empty.mp4: the file is empty", "text.mkv: it is damaged", "song.mp4: it holds sound, but no video"):
        assert words in caplog.text


@both_kinds
def test_skip_existing_does_only_what_is_missing(tmp_path, run):
    folder, out, seen = tmp_path / "in", tmp_path / "out", []
    make_video(folder / "a.mp4")
    make_video(folder / "b.mp4", smooth_frames(2))
    write_frames(folder / "frames", ["1.png", "2.png", "3.png"])
    run(invert, folder, out)
    (out / "b.mp4").unlink()
    (out / "frames/2.png").unlink()
    for _ in range(2):
        assert run(lambda L: seen.extend(L) or L, folder, out, skip_existing=True) == 0
        assert len(seen) == 2 + (3 if run is by_clip else 1) and len(files_under(out)) == 5


@both_kinds
def test_frames_are_read_little_ahead_and_written_as_they_come(tmp_path, monkeypatch, run):
    noise = np.random.default_rng(0).integers(0, 256, (100, 64, 64, 3), np.uint8)
    source = make_video(tmp_path / "a.mp4", list(noise), codec="mpeg4", bit_rate=10**7, sounds=["aac"])
    decode, decoded, steps = video_reader.VideoReader._decoded, [], []
    monkeypatch.setattr(
        video_reader.VideoReader, "_decoded", lambda self: (decoded.append(1) or f for f in decode(self))
    )

    def restore(L):
        (partial,) = (tmp_path / "out").iterdir()
        steps.extend([(len(decoded) - len(steps), partial.stat().st_size)] * len(L))
        return L.repeat(1, 1, 2, 1)

    assert run(restore, source, tmp_path / "out") == 0
    assert len(steps) == 100 and max(ahead for ahead, _ in steps) <= (6 if run is by_clip else 3)
    assert steps[-1][1] > 0.4 * (tmp_path / "out/a.mp4").stat().st_size


@both_kinds
def test_without_pyav_photos_are_still_restored(tmp_path, monkeypatch, caplog, run):
    source = make_video(tmp_path / "in/a.mp4")
    write_frames(source.parent, ["b.png"])
    monkeypatch.setitem(sys.modules, "av", None)
    assert run(invert, source.parent, tmp_path / "out") == 0 and files_under(tmp_path / "out") == ["b.png"]
    assert "a.mp4" in caplog.text and "'video' extra" in caplog.text
    with pytest.raises(InputError, match="'video' extra"):
        run(invert, source, tmp_path / "out")


def test_each_folder_is_a_clip_in_natural_order_and_keeps_depth_and_alpha(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "in"
    deep, grey = (
        list(rng.integers(1, 65536, (3, 8, 9, 4), np.uint16)),
        list(rng.integers(0, 256, (2, 5, 6, 1), np.uint8)),
    )
    names = ["f1.png", "f2.png", "f10.png"]
    write_frames(folder, names, deep)
    write_frames(folder / "grey", ["1.png", "2.png"], grey)

    def delayed(frames):
        frames = list(frames)
        assert {len(frame) for frame in frames} == {3}
        yield from [frames[0], *frames[:-1]]

    for _ in range(2):  # the results lie among the inputs, and are no clips
        assert restore_clip_files(ClipRestorer(delayed), folder, folder / "out") == 0
    assert files_under(folder / "out") == [*sorted(names), "grey/1.png", "grey/2.png"]
    last = read_picture(folder / "out/f10.png")
    assert np.array_equal(last.pixels, deep[1][..., :3]) and np.array_equal(last.alpha, deep[2][..., 3:])
    assert np.array_equal(read_picture(folder / "out/grey/2.png").pixels, grey[0])
    assert restore_clip_files(ClipRestorer(delayed), folder / "f2.png", tmp_path / "lone") == 0
    assert np.array_equal(read_picture(tmp_path / "lone/f2.png").planes, deep[1])


def test_new_frames_sort_into_place_also_the_second_time(tmp_path):
    levels = [np.full((4, 4, 3), level, np.uint8) for level in (0, 40, 80)]
    write_frames(tmp_path / "0", ["08.png", "09.png", "10.png"], levels)
    for step in (1, 2):
        assert restore_clip_files(BETWEEN, tmp_path / str(step - 1), tmp_path / str(step)) == 0
    names = files_under(tmp_path / "2")
    assert names == in_natural_order(names)
    assert [read_picture(tmp_path / "2" / name).pixels.max() for name in names] == list(range(0, 90, 10))
    (tmp_path / "1/09_m.png").unlink()
    mine = write_frames(tmp_path / "1", ["08_m.png"]) / "08_m.png"
    data = mine.read_bytes()
    restore_clip_files(BETWEEN, tmp_path / "0", tmp_path / "1", skip_existing=True)
    assert mine.read_bytes() == data and {"08_l.png", "09_m.png"} < set(files_under(tmp_path / "1"))


def test_a_frame_of_another_size_is_named_and_its_clip_gets_no_result(tmp_path, caplog):
    write_frames(tmp_path / "in/bad", [f"{n}.png" for n in range(6)], [*smooth_frames(5), *smooth_frames(1, (8, 10))])
    write_frames(tmp_path / "in/good", ["0.jpg"])
    assert by_clip(invert, tmp_path / "in", tmp_path / "out") == 1
    assert "5.png is 10x8, but" in caplog.text and files_under(tmp_path / "out") == ["good/0.png"]


def test_a_clip_in_memory_comes_back_in_its_kind():
    frames, run = np.stack(smooth_frames(5)), clip_in_memory(in_chunks(invert))
    assert run(frames).dtype == np.uint8 and np.array_equal(run(frames), 255 - frames)
    assert np.array_equal(run(frames[..., :1]), 255 - frames[..., :1])
    assert all(isinstance(image, Image.Image) for image in run([*map(Image.fromarray, frames)]))
    tensor = torch.rand(5, 3, 8, 8, dtype=torch.float64)
    torch.testing.assert_close(run(tensor), 1 - tensor, atol=1e-6, rtol=0)
    assert clip_in_memory(BETWEEN)(tensor[None]).shape == (1, 9, 3, 8, 8)
    with pytest.raises(InputError, match="Frame 1 is 48x8, but Frame 0 is 48x32"):
        run([frames[0], frames[1, :8]])
    for miscounting in (lambda L: L[1:], lambda L: L.repeat(2, 1, 1, 1)):
        with pytest.raises(RunError, match="frames than it should"):
            clip_in_memory(in_chunks(miscounting))(frames)


@pytest.mark.parametrize("kind", ["VideoRecurrentTestDataset", "SingleVideoRecurrentTestDataset"])
def test_the_noise_level_is_that_of_a_video_test_set(kind):
    assert noise_level({"datasets": {"test": {"phase": "test", "dataset_type": kind, "sigma": 51}}}) == 0.2


def test_the_command_restores_a_video_with_an_image_restorer(project):
    source = make_video(project.folder / "clip.mp4", sounds=["aac"], tags={"location": "+48.8500+002.3500/"})
    project.train({"train.total_iter": 2}).ok()
    project.test({}, "--input", "clip.mp4", "--output", "out", "--strip_metadata").ok()
    result = project.folder / "out/clip.mp4"
    assert frame_times(result) == frame_times(source) and sound_packets(result) == sound_packets(source)
    assert b"loci" in source.read_bytes() and b"loci" not in result.read_bytes()
    project.test({}, "--input", "clip.mp4", "--output", "result.mp4").refused("names a folder")


def test_the_command_and_a_loaded_model_agree_on_a_clip(project):
    frames, names = smooth_frames(5), [f"{number}.png" for number in range(5)]
    write_frames(project.folder / "in/frames", names, frames)
    source = make_video(project.folder / "in/clip.mp4", frames, sounds=["aac"])
    changes = {f"datasets.{name}.dataroot_gt": "in/frames" for name in ("train", "test")}
    changes |= {"datasets.train.num_frame": 3, "datasets.train.gt_size": 16, "train.total_iter": 1, "train.fast": False}
    changes |= {"netG.nc": 8, "netG.nb": 1, "netG.radius": 1, "train.G_scheduler_warmup": 0, "path.root": "runs"}
    project.train(changes, opt=ROOT / "options/video/small.json").ok()
    weights = project.models("video_small") / "1_G.pth"
    project.command("main_test", "--model_path", weights, "--input", "in", "--output", "out").ok()
    written = [read_picture(project.folder / "out/frames" / name).pixels for name in names]
    assert np.array_equal(kairkit.load(weights)(frames), written)
    assert sound_packets(result := project.folder / "out/clip.mp4") == sound_packets(source)
    assert np.abs(rgb_frames(result) - written).mean() < 4
    project.command("main_test", "--model_path", weights, "--input", "in").refused("needs --output")
