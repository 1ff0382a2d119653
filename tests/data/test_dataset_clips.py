"""Reading videos, finding the clips of a CSV file, and choosing their frames."""

import struct

import cv2
import numpy as np
import pytest

from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.media.clips import list_clips
from kairkit.media.video import choose_frames, count_frames, read_frames
from tests.support.videos import draw_frames, write_frames, write_video

HEADER = "Video_index,Video_name,Video_category,Start_times,Action_labels"
NAMES = ["a/clip1-720p.mp4", "a/clip10.mp4", "a/take.mp4", "a/take-2.mp4", "a/take-3.mp4", "b/take.avi"]


@pytest.fixture
def dataset(tmp_path):
    """Makes a set from rows of name, category and label."""
    for name in NAMES:
        write_video(tmp_path / "video" / name, draw_frames("grow", 6))
    write_frames(tmp_path / "video" / "b" / "stills", draw_frames("grow", 3))

    def make(*rows, **options):
        lines = [f"{index},{name},{folder},0.5,{label}" for index, (name, folder, label) in enumerate(rows)]
        (tmp_path / "gt.csv").write_text("\n".join([HEADER, *lines]))
        block = {"dataset_type": "clips", "dataroot": str(tmp_path / "video"), "labels": str(tmp_path / "gt.csv")}
        return define_Dataset(block | options)

    return make


@pytest.mark.parametrize("name", ["a.mp4", "100%d.avi", "frames"])
def test_frames_come_in_order_and_in_rgb(tmp_path, name):
    frames = draw_frames("grow", 12)
    clip = str((write_frames if name == "frames" else write_video)(tmp_path / "clip" / name.replace("%", ""), frames))
    clip = str((tmp_path / clip).rename(tmp_path / name))
    decoded = np.stack(list(read_frames(clip, 5))).astype(int)
    assert count_frames(clip) == 12 and len(decoded) == 3
    assert [np.abs(frame - frames).mean((1, 2, 3)).argmin() for frame in decoded] == [0, 5, 10]
    assert decoded[2, 16, 16] == pytest.approx([250, 200, 40], abs=12)


def test_a_video_is_called_cut_off_by_its_times_and_not_by_its_nominal_rate(tmp_path, caplog):
    data = write_video(path := tmp_path / "a.mkv", draw_frames("grow", 30)).read_bytes()
    path.write_bytes(data.replace(struct.pack(">I", 40_000_000), struct.pack(">I", 10_000_000)))  # ns of a frame
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) > 100
    assert len(list(read_frames(str(path)))) == 30 and not caplog.text
    path.write_bytes(path.read_bytes()[: len(data) * 2 // 3])
    assert len(list(read_frames(str(path)))) < 25 and "may be cut off" in caplog.text


@pytest.mark.parametrize("stated", [3, 40])
def test_the_count_in_a_header_is_not_trusted(tmp_path, stated, caplog):
    path = write_video(tmp_path / "a.avi", draw_frames("grow", 10))
    data = bytearray(path.read_bytes())
    for tag, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", data, data.index(tag) + offset, stated)
    path.write_bytes(data)
    assert count_frames(str(path)) == 10
    assert ("states 40 frames, and 10 decode" in caplog.text) == (stated == 40)


def test_each_segment_gives_one_frame():
    assert choose_frames(20, 4) == [2, 7, 12, 17] and choose_frames(3, 8) == [0, 1, 2]
    drawn = [choose_frames(7, 3, at_random=True) for _ in range(200)]
    assert [set(column) for column in zip(*drawn)] == [{0, 1}, {2, 3}, {4, 5, 6}]


def test_a_name_may_be_a_prefix_and_an_exact_one_wins(dataset, tmp_path):
    rows = [("clip1", "a", 0), ("take", "a", "2.0"), ("take", "b", 1), ("take-2.mp4", "", 1), ("stills", "b", 0)]
    samples = list(dataset(*rows, segments=4))
    expected = [NAMES[0], NAMES[2], NAMES[5], NAMES[3], "b/stills"]
    assert [tmp_path / sample["path"] for sample in samples] == [tmp_path / "video" / name for name in expected]
    assert [sample["label"] for sample in samples] == [0, 2, 1, 1, 0]
    assert [(s["frames"].tolist(), s["length"]) for s in samples[-2:]] == [([0, 2, 3, 5], 4), ([0, 1, 2, 0], 3)]


def test_accents_match_however_they_are_composed(dataset, tmp_path):
    write_frames(tmp_path / "video" / "e\u0301te\u0301" / "caf\xe9", draw_frames("grow", 2))
    assert dataset(("cafe\u0301", "\xe9t\xe9", 0))[0]["length"] == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("take-", "a", 0), "fits 2 clips"),
        (("take", "", 0), "fits 2 clips"),
        (("clip10", "b", 0), 'no clip "b.clip10"'),
        (("clip10", "a", "run"), "whole number"),
        (("clip10", "a", -1), "whole number"),
        (("clip10", "a", 0.5), "whole number"),
        (("clip10", "a", "nan"), "whole number"),
        (("clip10", "a", ""), "no Action_labels"),
        (("clip10", "a", 2), "classes are 0 to 1"),
    ],
)
def test_a_bad_row_is_named(dataset, row, message):
    with pytest.raises(InputError, match=f"gt.csv, line 3: .*{message}"):
        dataset(("clip1", "a", 0), row, classes=["x", "y"])


def test_class_names_come_from_a_list_and_must_be_the_trainings(dataset, tmp_path):
    rows = ("clip1", "a", 0), ("clip10", "a", 1)
    assert dataset(*rows).meta["classes"] == ["0", "1"]
    (tmp_path / "classes.txt").write_text("wave\nbend\n\n")
    assert dataset(*rows).meta["classes"] == ["wave", "bend"]
    assert dataset(*rows, meta={"classes": ["0", "1"]}).meta["classes"] == ["0", "1"]
    with pytest.raises(InputError, match=r"classes\.txt lists wave, bend, but the model's classes are bend, wave"):
        dataset(*rows, meta={"classes": ["bend", "wave"]})
    with pytest.raises(InputError, match="of one class"):
        dataset(rows[0], phase="train")


def test_class_folders_hold_videos_and_folders_of_frames(dataset, tmp_path):
    (tmp_path / "video" / "b" / "cover.jpg").write_text("not a clip")
    folders = dataset(labels=None)
    assert folders.meta["classes"] == ["a", "b"] and [sample["label"] for sample in folders] == [0] * 5 + [1] * 2
    stills = str(tmp_path / "video" / "b" / "stills")
    assert list_clips(stills) == [stills]


def test_a_test_set_samples_as_the_training_did(dataset):
    rows = ("clip1", "a", 0), ("clip10", "a", 1)
    training = dataset(*rows, phase="train", segments=2, frame_step=2, image_size=32, flip=True)
    assert {training[0]["flip"] for _ in range(40)} == {False, True}
    sample = dataset(*rows, meta=training.meta, flip=True)[0]
    assert (sample["frames"].tolist(), sample["frame_step"], sample["flip"]) == ([0, 2], 2, False)
    with pytest.raises(InputError, match="prepared as in training"):
        dataset(*rows, meta=training.meta, image_size=64)


@pytest.mark.parametrize("kept", [0, 200])
def test_an_undecodable_clip_is_named_and_skipped_only_by_option(dataset, tmp_path, kept, caplog):
    broken = tmp_path / "video" / "a" / "clip10.mp4"
    broken.write_bytes(broken.read_bytes()[:kept])
    rows = ("clip1", "a", 0), ("clip10", "a", 1)
    with pytest.raises(InputError, match=r"clip10\.mp4.*skip_unreadable"):
        list(dataset(*rows))
    assert [sample["label"] for sample in dataset(*rows, skip_unreadable=True)] == [0] and "clip10.mp4" in caplog.text
    assert dataset(*rows, skip_unreadable=True, phase="train")[1]["label"] == 0
