"""The video datasets: what their samples hold, and what they refuse."""

import json
import logging
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data import loader
from data.select_dataset import define_Dataset
from data.training_meta import training_meta
from kairkit.config.options import dict_to_nonedict, read_layers
from kairkit.core.cache import clear_cache
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.media import seeking
from kairkit.media.imageio import write_image
from kairkit.media.lists import read_clip_list
from kairkit.media.video import read_frames
from kairkit.run.preview import write_preview
from kairkit.stream.identity import files_of
from kairkit.stream.loaders import TrainLoader
from tests.support.video_data import VIMEO_CLIPS, draw_clip, furnish, write_clips, write_list, write_vimeo
from tests.support.videos import write_video

PAIRS = {"dataset_type": "VideoRecurrentTrainDataset", "phase": "train", "dataroot_gt": "gt", "dataroot_lq": "lq"}
PAIRS |= {"scale": 2, "gt_size": 8, "num_frame": 3}
NOISY = {**PAIRS, "dataset_type": "VideoRecurrentTrainNonblindDenoisingDataset", "dataroot_lq": None, "scale": 1}
WHOLE = {"dataset_type": "VideoRecurrentTestDataset", "phase": "test", "dataroot_gt": "gt", "dataroot_lq": "lq"}
WHOLE |= {"scale": 2}
VIMEO = {**PAIRS, "dataset_type": "VideoRecurrentTrainVimeoDataset", "dataroot_gt": "im", "dataroot_lq": "im"}
VIMEO |= {"scale": 1, "num_frame": 7}
TURNS = {"use_hflip": True, "use_rot": True, "random_reverse": True}


@pytest.fixture(autouse=True)
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clips("gt")
    write_clips("lq", scale=2)


def dataset(block, **changes):
    return define_Dataset({**block, **changes})


def pixels(clip):
    return (clip * 255).round().byte().permute(0, 2, 3, 1).numpy()


def write_numbered(root, names=("a",), count=8, file="{}.png", first=0):
    """Every value of a frame is its number."""
    for name in names:
        for number in range(first, first + count):
            write_image(Path(root, name, file.format(number)), np.full((8, 8, 3), number, np.uint8))
    return root


def numbers(clip):
    return tuple(pixels(clip)[:, 0, 0, 0].tolist())


def drawn(found, index, times=60):
    return {numbers(found[index]["H"]) for _ in range(times)}


def samples(found, count=6):
    made = []
    for index in range(count):
        seed_generators(index)
        made.append(found[index * 3 % len(found)])
    return [(sample["L"].numpy().tobytes(), sample["H"].numpy().tobytes(), sample["key"]) for sample in made]


def batches(block, first=1, **changes):
    block = {**block, "dataloader_batch_size": 4, **changes}
    with TrainLoader(define_Dataset(block), block, seed=1).steps(first, 4) as found:
        return [batch["L"].numpy().tobytes() for batch in found]


def test_all_frames_of_both_sides_share_one_patch_and_orientation():
    found, clip, seen = dataset(PAIRS, **TURNS), draw_clip("b")[2:5], set()
    known = {}
    for top, left, backwards, *flips, transposed in np.ndindex(5, 9, 2, 2, 2, 2):
        patch = clip[:, 2 * top : 2 * top + 8, 2 * left : 2 * left + 8]
        patch = np.flip(patch, np.flatnonzero([backwards, *flips]))
        known[(patch.swapaxes(1, 2) if transposed else patch).tobytes()] = top, left, (backwards, *flips, transposed)
    for _ in range(200):
        sample = found[10]
        seen.add(known[pixels(sample["H"]).tobytes()])
        assert torch.allclose(torch.nn.functional.avg_pool2d(sample["H"], 2), sample["L"], atol=0.6 / 255)
    assert [len(set(values)) for values in zip(*seen)] == [5, 9, 16]
    assert (len(found), sample["key"], sample["H"].dtype) == (16, "b/00000002", torch.float32)
    assert np.array_equal(pixels(dataset(PAIRS, gt_size=24)[0]["H"])[:, :16], draw_clip("a")[:3])  # padded, unturned


def test_a_sample_starts_at_its_frame_or_else_wherever_it_fits():
    found = dataset(NOISY, dataroot_gt=write_numbered("n", count=12), interval_list=[1, 5])
    assert drawn(found, 1) == {(1, 2, 3), (1, 6, 11)}
    assert drawn(found, 9) == {(9, 10, 11), (0, 5, 10), (1, 6, 11)}
    assert drawn(dataset(NOISY, dataroot_gt="n", num_frame=2, interval_list=[11]), 4, 3) == {(0, 11)}


def test_training_noise_is_white_unclipped_and_of_the_level_in_the_fourth_channel():
    found = dataset(NOISY, gt_size=16, num_frame=8, sigma_min=20, sigma_max=50)
    made = [found[0] for _ in range(30)]
    levels = [sample["L"][:, 3].unique().item() for sample in made]
    noise = torch.stack([(sample["L"][:, :3] - sample["H"]) / level for sample, level in zip(made, levels)])
    assert 20 <= min(levels) * 255 < 26 and 44 < max(levels) * 255 <= 50 and made[0]["L"].min() < 0
    assert [noise.mean(), noise.std(), noise.pow(4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.02)
    assert all((noise * noise.roll(1, axis)).mean().abs() < 0.01 for axis in range(5))
    assert found.meta == {"sigma": [20, 50]}
    fixed = {**NOISY, "dataroot_gt": None, "sigma_min": 25, "sigma_max": 25}
    assert training_meta({"datasets": {"train": fixed}})["sigma_test"] == 25


def test_folders_lists_and_databases_give_the_same_samples():
    roots = {"dataroot_gt": write_clips("gt.lmdb"), "dataroot_lq": write_clips("lq.lmdb", scale=2)}
    listed = {"meta_info_file": str(write_list("list.txt", "ab")), "filename_tmpl": "08d"}
    expected = samples(dataset(PAIRS, **TURNS))
    for changes in (roots, listed, {**roots, **listed, "filename_ext": "jpg", "io_backend": {"type": "lmdb"}}):
        assert samples(dataset(PAIRS, **TURNS, **changes)) == expected


def test_one_database_serves_both_sides():
    sample = dataset(PAIRS, dataroot_gt=write_clips("gt.lmdb"), dataroot_lq="./gt.lmdb", scale=1)[3]
    assert torch.equal(sample["L"], sample["H"])


def test_a_list_chooses_clips_and_frames():
    write_numbered("n", ("take 2", "take", "day/\xe9"), file="f{:03}.png")
    Path("list.txt").write_text("take 4 (8,8,3) 003\nday\\e\u0301 3 (8,8,3)\ntake 2\n", encoding="utf-16")
    found = dataset(NOISY, dataroot_gt="n", meta_info_file="list.txt")
    assert [found[index]["key"] for index in (0, 4, 14)] == ["take/f003", "day/\xe9/f000", "take 2/f007"]
    assert len(found) == 15 and drawn(found, 3) == {(3, 4, 5), (4, 5, 6)}


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"val_partition": "REDS4", "name": "train_dataset"}, ["001", "240"]),
        ({"val_partition": "official"}, ["000", "001", "020"]),
        ({"val_partition": "REDS4", "test_mode": True}, ["000", "020"]),
    ],
)
def test_the_partition_is_held_out_whatever_the_sets_name(changes, kept):
    found = dataset(NOISY, dataroot_gt=write_numbered("reds", ("000", "001", "020", "240"), 3), **changes)
    assert [found[index]["key"] for index in range(0, len(found), 3)] == [f"{name}/0" for name in kept]


@pytest.mark.parametrize(("seed", "changes", "warnings"), [(0, {}, 1), (1, {}, 0), (0, {"val_partition": "REDS4"}, 0)])
def test_a_test_clip_among_the_training_clips_is_pointed_out(caplog, seed, changes, warnings):
    train = {**NOISY, "dataroot_gt": str(write_clips("reds.lmdb", ("000", "001", "011"))), **changes}
    test = {**WHOLE, "dataroot_gt": None, "dataroot_lq": str(write_clips("val", ("000", "011"), scale=2, seed=seed))}
    loader.testing_sets({"datasets": {"train": train, "test": test}, "is_train": True})
    assert len(caplog.records) == caplog.text.count("has clips of datasets.test (000, 011)") == warnings


def resize(path, size):
    write_image(path, np.zeros((*size, 3), np.uint8))


@pytest.mark.parametrize(
    ("spoil", "changes", "cause"),
    [
        (None, {"num_frame": 5, "interval_list": [1, 2]}, 'needs 9 frames, but "a" has 8'),
        (None, {"scale": 4}, 'clip "a" is 24x16 and its input is 12x8.*imply "scale": 2'),
        (None, {"dataroot_gt": "lq", "dataroot_lq": "gt"}, "swapped"),
        (None, {"gt_size": 9}, "gt_size: 9 is not a multiple"),
        (None, {"test_mode": True}, "val_partition, which is not set"),
        (None, {"filename_ext": "jpg"}, "filename_ext is .jpg, but"),
        (None, {"filename_tmpl": "{}"}, "filename_tmpl: should be a format"),
        (None, {**NOISY, "scale": 2}, "scale: is 2"),
        (None, {**WHOLE, "dataroot_lq": None}, "dataroot_lq: is required, unless sigma"),
        (lambda: os.remove("lq/b/00000003.png"), {}, 'clip "b" has 8 frames in gt.b and 7 in lq.b'),
        (lambda: os.rename("lq/b", "lq/c"), WHOLE, "Only in dataroot_gt: b\n  Only in dataroot_lq: c"),
        (lambda: resize("gt/b/00000007.png", (8, 8)), NOISY, 'clip "b" has frames of different sizes'),
        (lambda: resize("lq/b/00000003.png", (8, 8)), WHOLE, 'clip "b" has frames of different sizes'),
        (lambda: resize("gt/b/00000007.jpg", (16, 24)), NOISY, "several endings"),
        (lambda: write_list("list", "ac"), {"meta_info_file": "list"}, r'not in dataroot_gt: "c" \(line 2\)'),
        (
            lambda: write_list("list", "a", 9),
            {"meta_info_file": "list"},
            '"a" 9 frames from 0, but gt.a has no frame 8',
        ),
        (lambda: Path("list").write_text("a (8,8,3)"), {"meta_info_file": "list"}, "line 1: should be a clip's name"),
    ],
)
def test_faults_are_named_at_the_start(spoil, changes, cause):
    if spoil:
        spoil()
    with pytest.raises(InputError, match=cause):
        dataset(PAIRS, **changes)


def test_a_damaged_frame_is_listed_by_the_check_or_skipped(caplog):
    Path("gt/a/00000003.png").write_bytes(Path("gt/a/00000003.png").read_bytes()[:-60])
    Path("gt/c.mp4").write_bytes(b"no video")
    skipping = dataset(NOISY, skip_unreadable=True)
    assert skipping[2]["key"] != "a/00000002" and len(skipping) == 16 and "c.mp4" in caplog.text
    assert len(dataset(WHOLE, dataroot_lq=None, sigma=5, scale=1, skip_unreadable=True)) == 1
    with pytest.raises(InputError, match=r"c\.mp4.*skip_unreadable"):
        dataset(NOISY)
    os.remove("gt/c.mp4")
    (fault,) = dataset(PAIRS).check()
    assert "00000003.png" in fault


@pytest.mark.parametrize("reuse", [1, 3])
def test_batches_depend_on_neither_workers_nor_the_first_step(reuse):
    write_video(Path("gt/c.avi"), draw_clip("c"))
    block = {**NOISY, **TURNS, "interval_list": [1, 2, 3], "dataloader_reuse": reuse}
    expected = batches(block)
    assert batches(block, first=3) == expected[2:] and len(set(expected)) == 4
    assert batches(block, dataloader_num_workers=2) == expected
    assert samples(pickle.loads(pickle.dumps(found := dataset(block)))) == samples(found)  # as for a spawned worker


def test_a_visit_decodes_its_frames_once(monkeypatch):
    found, decoded = dataset(NOISY, interval_list=[1, 2], dataloader_reuse=8), []
    monkeypatch.setattr(found, "decode", lambda path, decode=found.decode: decoded.append(path) or decode(path))
    found.keep_decoded([7])
    assert len({found[7]["H"].sum().item() for _ in range(8)}) > 1 and len(decoded) == 3


class CountingCapture:
    """OpenCV's reader, whose seeks land `slip` milliseconds late."""

    real, grabs, slip = cv2.VideoCapture, 0, 0

    def __init__(self, *arguments):
        self.capture = self.real(*arguments)

    def __getattr__(self, name):
        CountingCapture.grabs += name == "grab"
        return getattr(self.capture, name)

    def set(self, key, value):
        return self.capture.set(key, value + self.slip * (key == cv2.CAP_PROP_POS_MSEC))


@pytest.mark.parametrize(
    ("name", "budget", "slip", "most_grabs"),
    [("v.mp4", "1", 0, 0), ("v.mp4", "0", 0, 3), ("v.avi", "0.0002", 0, 3), ("v.mp4", "0", 200, 20)],
    ids=["cached", "no cache", "beyond the cache", "inexact seeks"],
)
def test_a_video_is_not_decoded_from_its_start_for_a_sample(monkeypatch, tmp_path, name, budget, slip, most_grabs):
    monkeypatch.setenv("KAIRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KAIRKIT_CACHE_GB", budget)
    frames = np.stack([*read_frames(str(write_video(Path(name), draw_clip("v", 150, (32, 32)))))])
    found = dataset(NOISY, dataroot_gt=name, gt_size=32)
    monkeypatch.setattr(cv2, "VideoCapture", CountingCapture)
    monkeypatch.setattr(CountingCapture, "slip", slip)
    for start in (140, 77, 0, 101):
        CountingCapture.grabs = 0
        assert np.array_equal(pixels(found[start]["H"]), frames[start : start + 3])
        assert CountingCapture.grabs <= most_grabs
    assert len(found) == 150 and found[77]["key"] == "v/00000077" and not found.check()


def test_a_video_is_cached_frame_by_frame(monkeypatch):
    kept, cached_array = [], seeking.cached_array
    monkeypatch.setattr(seeking, "cached_array", lambda *arguments: kept.append(cached_array(*arguments)) or kept[-1])
    dataset(NOISY, dataroot_gt=write_video(Path("v.mp4"), draw_clip("v", 20)))
    assert max(array.nbytes for array in kept) == 16 * 24 * 3 and len(kept) == 21


def test_a_video_that_changes_during_a_run_is_an_error():
    found = dataset(NOISY, dataroot_gt=write_video(Path("v.mp4"), draw_clip("v")))
    write_video(Path("v.mp4"), draw_clip("another"))
    clear_cache()
    with pytest.raises(InputError, match="has changed"):
        found[0]


def test_videos_pair_with_folders_and_a_root_may_be_one_clip():
    shutil.rmtree("lq/b")
    write_video(Path("lq/b_lq.avi"), draw_clip("b", scale=2))
    sample = dataset(WHOLE)[1]
    assert sample["folder"] == "b" and sample["lq_path"][7] == os.path.join("lq", "b_lq.avi", "00000007")
    assert np.array_equal(pixels(sample["L"]), [*read_frames("lq/b_lq.avi")])
    alone = dataset(WHOLE, dataroot_gt="gt/a/", dataroot_lq="lq/b_lq.avi")
    assert len(alone) == 1 and alone[0]["folder"] == "a"
    write_video(Path("gt/a.avi"), draw_clip("a"))
    several = dataset(WHOLE, dataroot_gt=None, dataroot_lq=["gt", "lq"])
    assert [sample["folder"] for sample in several] == ["1/a", "2/a", "a.avi", "b", "b_lq"]
    assert files_of(several, {"dataroot_lq": "gt"})["count"] == 5


def test_test_clips_pair_by_name_and_have_paths_also_when_kept(caplog):
    write_clips("lq", ["0"], scale=2)
    Path("list.txt").write_bytes(b"b\r\na\r\nb\r\n")
    found = dataset(WHOLE, meta_info_file="list.txt", cache_data=True, num_frame=-1)
    first = found[1]
    shutil.rmtree("gt")
    assert [len(found), first["folder"], first["lq_path"][1]] == [2, "b", os.path.join("lq", "b", "00000001.png")]
    assert np.array_equal(pixels(found[1]["H"]), draw_clip("b")) and not caplog.text
    assert np.array_equal(pixels(first["L"]), draw_clip("b", scale=2))


def test_frames_are_in_the_order_of_their_numbers_and_a_shift_is_pointed_out(caplog):
    roots = {"dataroot_gt": write_numbered("h", count=12), "dataroot_lq": write_numbered("l", count=12, first=1)}
    assert numbers(dataset(WHOLE, scale=1, **roots)[0]["H"]) == tuple(range(12))
    assert "0 gets the input 1" in caplog.text


def test_deep_and_grey_frames_are_read_as_8_bit_rgb():
    write_image("deep/0.png", np.full((4, 4), 100 * 257 + 90, np.uint16))
    assert torch.equal(
        dataset(WHOLE, dataroot_gt=None, dataroot_lq="deep")[0]["L"], torch.full((1, 3, 4, 4), 100) / 255
    )


def test_test_noise_is_the_published_field_and_leaves_the_global_generator_alone(caplog):
    found, state = dataset(WHOLE, dataroot_lq="./gt", scale=1, sigma=51), torch.get_rng_state()
    for sample in found:
        field = (sample["L"][:, :3] - sample["H"]) * 5
        assert field.flatten()[:4].tolist() == pytest.approx([-1.1258, -1.1524, -0.2506, -0.4339], abs=1e-4)
        assert sample["L"][:, 3].unique().tolist() == pytest.approx([0.2]) and len(sample["lq_path"]) == 8
    assert torch.equal(state, torch.get_rng_state()) and not caplog.text
    assert dataset(WHOLE, scale=1, sigma=51) and "dataroot_lq (lq) is not read" in caplog.text


@pytest.mark.parametrize("changes", [{"dataroot_gt": None}, {"dataset_type": "singlevideorecurrenttestdataset"}])
def test_inputs_alone_get_the_level_and_no_noise(changes):
    sample = dataset(WHOLE, sigma=51, **changes)[0]
    assert "H" not in sample and np.array_equal(pixels(sample["L"][:, :3]), draw_clip("a", scale=2))
    assert sample["L"][:, 3].unique().tolist() == pytest.approx([0.2])


def test_the_noisy_baseline_of_real_clips(reference):
    with zipfile.ZipFile(reference / "datasets" / "video_clips.zip") as archive:
        archive.extractall(members=[name for name in archive.namelist() if "/test/GT/" in name])
    scores = {}
    for sample in dataset(WHOLE, dataroot_gt="video_clips/test/GT", dataroot_lq=None, scale=1, sigma=25):
        frames = zip(pixels(sample["L"][:, :3].clamp(0, 1)).copy(), pixels(sample["H"]).copy())
        scores[sample["folder"]] = np.mean([cv2.PSNR(*pair) for pair in frames])
    assert scores == pytest.approx({"box": 20.39, "carphone": 20.66, "walkers": 20.33}, abs=0.006)


@pytest.mark.parametrize(
    ("changes", "L", "H"),
    [
        ({"num_frame": -1}, "1234567", "1234567"),
        ({"num_frame": 5}, "23456", "23456"),
        ({"num_frame": 4, "pad_sequence": True}, "23455", "23455"),
        ({"num_frame": 3, "pad_sequence": True, "mirror_sequence": True}, "345543", "345543"),
        ({"dataset_type": "VideoRecurrentTrainVimeoVFIDataset", "temporal_scale": 2}, "1357", "4"),
    ],
)
def test_vimeo_training_frames(changes, L, H):
    write_numbered("im", VIMEO_CLIPS[:1], 7, "im{}.png", 1)
    sample = dataset(VIMEO, **changes)[0]
    assert ["".join(map(str, numbers(sample[key]))) for key in "LH"] == [L, H] and sample["key"] == VIMEO_CLIPS[0]


def test_each_vimeo_sample_is_reversed_on_its_own():
    found = dataset(VIMEO, dataroot_gt=write_numbered("im", "a", 7, "im{}.png", 1), num_frame=3, random_reverse=True)
    assert drawn(found, 0) == {(3, 4, 5), (5, 4, 3)}
    assert len({random.seed(1) or numbers(found[0]["H"]) for _ in range(3)}) == 1


def test_colours_are_jittered_alike_on_both_sides():
    write_vimeo("im", size=(8, 8))
    sample = dataset(VIMEO, dataset_type="VideoRecurrentTrainVimeoVFIDataset", color_jitter=True)[0]
    change = np.abs(pixels(sample["H"])[0].astype(int) - draw_clip(VIMEO_CLIPS[0], 7, (8, 8))[3]).mean()
    assert torch.allclose(sample["L"][3], sample["H"][0], atol=1e-6) and 0.5 < change < 30


def test_targets_with_only_the_fourth_frame_serve_testing_but_not_training():
    write_numbered("im", VIMEO_CLIPS, 7, "im{}.png", 1)
    roots = {"dataroot_gt": str(write_clips("im4.lmdb", VIMEO_CLIPS, 1, (8, 8), file="im{}.png", first=4))}
    with pytest.raises(InputError, match="has only im4"):
        dataset(VIMEO, **roots)
    listed = {"meta_info_file": str(write_list("list.txt", VIMEO_CLIPS[::-1], 7, first=None)), "phase": "test"}
    both = {"num_frame": 3, "pad_sequence": True, "mirror_sequence": True}
    sample = dataset(VIMEO, dataset_type="VideoTestVimeo90KDataset", **roots, **listed, **both)[2]
    assert numbers(sample["L"]) == (3, 4, 5, 5, 5, 5, 4, 3) and sample["H"].shape == (1, 3, 8, 8)
    assert [sample[key] for key in ("folder", "idx", "border")] == ["00001/0001", "2/3", 0]
    assert sample["centre"].tolist() == [1, 6]
    assert len({Path(path).stem for path in sample["lq_path"]}) == 8 and sample["gt_path"][0].endswith("im4.png")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("VFI_DAVIS", {3: (0, 2, 4, 6), 5: (2, 4, 6, 8)}),
        ("VFI_Vid4", {1: (0, 0, 2, 4), 3: (0, 2, 4, 6), 5: (2, 4, 6, 8), 7: (4, 6, 8, 9), 9: (6, 8, 9, 9)}),
    ],
)
def test_interpolation_sets_take_the_odd_frames(kind, expected):
    found = list(dataset({"dataset_type": kind, "dataroot_gt": write_numbered("n", "ba", 10)}))
    assert [sample["folder"] for sample in found] == [f"{name}/{target}" for name in "ab" for target in expected]
    assert {numbers(sample["H"])[0]: numbers(sample["L"]) for sample in found} == expected
    assert all(len(set(sample["lq_path"])) == 4 for sample in found)


def test_ucf101_is_cut_to_its_middle():
    frames = draw_clip("u", 5, (226, 232))
    for name, frame in zip("01t23", frames):
        write_image(f"ucf/0/frame{name}.png", frame)
    sample = dataset({"dataset_type": "VFI_UCF101", "dataroot_gt": "ucf"})[0]
    assert np.array_equal(pixels(torch.cat([sample["L"], sample["H"]])), frames[[0, 1, 3, 4, 2], 1:225, 4:228])
    with pytest.raises(InputError, match='"a" needs frame0'):
        dataset({"dataset_type": "VFI_UCF101", "dataroot_gt": "gt"})


def test_the_preview_shows_a_few_frames_of_each_side():
    opt = {"datasets": {"test": WHOLE}, "n_channels": 3}
    assert write_preview(opt, "test", dataset(WHOLE), 4, Path("sheet.png")) == 2
    assert 8 * 144 < cv2.imread("sheet.png").shape[1] < 9 * 144


def test_every_key_of_kairs_files_is_known(reference, tmp_path, monkeypatch, caplog):
    import main_train

    caplog.set_level(logging.WARNING)
    paths = sorted((reference / "kair" / "video_options").glob("*/*.json"))
    for path in paths:
        values, folder = read_layers(str(path), []).values, tmp_path / path.stem
        blocks = {**values["datasets"], "train": {**values["datasets"]["train"], "gt_size": 8}}
        for block in blocks.values():
            furnish(folder, block, values["scale"], max(block["num_frame"], 2), (8, 8))
        monkeypatch.chdir(folder)
        rest = {"task": "t", "model": "plain", "scale": values["scale"], "netG": {"net_type": "dncnn"}}
        Path("opt.json").write_text(json.dumps({**rest, "train": {"total_iter": 1}, "datasets": blocks}))
        caplog.clear()
        opt = dict_to_nonedict(main_train.checked_options(read_layers("opt.json", []), "opt.json"))
        sample, tests = loader.build_dataset(opt, "train")[0], loader.testing_sets(opt)
        assert sample["H"].shape[1:] == (3, 8, 8) and sample["L"].shape[-1] == 8 // values["scale"]
        assert "H" in tests["test"].dataset[0]
        assert ["has clips of" in text for text in caplog.messages] == [True] * path.name.startswith("007"), path
    assert len(paths) == 15


NAMES = st.from_regex(r"[aé图0][a0 ._/é-]{0,6}[a0]", fullmatch=True)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(NAMES, st.integers(1, 999), st.integers(0, 99)), min_size=1, max_size=3),
    st.sampled_from([" ", "\t", "  ", ",", "; "]),
    st.sampled_from(["\n", "\r\n\r\n", " \r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_listed_clips_come_back(tmp_path_factory, clips, gap, end, encoding):
    path = tmp_path_factory.getbasetemp() / "clips.txt"
    lines = (gap.join([name, str(count), "(4, 4, 3)", f"{first:05}"]) + end for name, count, first in clips)
    path.write_bytes("".join(lines).encode(encoding))
    assert [entry[:3] for entry in read_clip_list(str(path))] == clips


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text(' \t\n,;"#()x7a\0', max_size=20))
def test_any_text_gives_named_clips_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text(f"first\n{text}", encoding="utf-8")
    try:
        assert all(entry.name and entry.name in text for entry in read_clip_list(str(path))[1:])
    except InputError as error:
        assert str(path) in str(error)
