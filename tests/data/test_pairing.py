import os
from pathlib import Path

import pytest

from data.pairing import common_size, list_pairs
from kairkit.core.errors import InputError


def pair(folder, targets, inputs, pair_by="name"):
    for side, names in (("H", targets), ("L", inputs)):
        for name in names:
            (folder / side / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / side / name).touch()
    paths_H, paths_L = list_pairs(str(folder / "H"), str(folder / "L"), pair_by)
    relative = lambda path, side: os.path.relpath(path, folder / side).replace(os.sep, "/")  # noqa: E731
    return {relative(high, "H"): relative(low, "L") for high, low in zip(paths_H, paths_L)}


@pytest.mark.parametrize(
    "pairs",
    [
        {"1.png": "1x4.png", "10.png": "10x4.png", "2.png": "2x4.png"},
        {"a.png": "a.JPG", "b [1].tif": "b [1].webp", "é.png": "e\u0301.png"},
        {"a_gt.png": "a_LR.png", "a_b_gt.png": "a_b_LR.png"},
        {"img_1_SRF_4_HR.png": "img_1_SRF_4_LR.png", "img_11_SRF_4_HR.png": "img_11_SRF_4_LR.png"},
        {"1/GT_SRGB_010.PNG": "1/NOISY_SRGB_010.PNG", "2/GT_SRGB_010.PNG": "2/NOISY_SRGB_010.PNG"},
        {"0001_s001.png": "0001x2_s001.png", "0001_s002.png": "0001x2_s002.png"},
        {"0001.png": "0001x4d.png", "0002.png": "0002_LRx4.png", "0003.png": "0003.png"},
        {
            "box2.png": "box2x2.png",
            "box3.png": "box3x2.png",
            "photo.png": "photox2.png",
            "photo_gt.png": "photo_gtx2.png",
        },
        {"a/sharp/1.png": "a/blur/1.png", "b/sharp/1.png": "b/blur/1.png"},
        {"hr_1.png": "X2/lr_1.png", "hr_2.png": "X2/lr_2.png"},
        {"day/1.png": "1.png", "night/2.png": "2.png"},
    ],
)
def test_usual_names_pair_up(tmp_path, pairs):
    assert pair(tmp_path, pairs, pairs.values()) == pairs


def test_lists_of_folders_may_repeat_names(tmp_path):
    for folder in ("H1", "H2", "L1", "L2"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.png").touch()
    _, inputs = list_pairs([str(tmp_path / "H2"), str(tmp_path / "H1")], [str(tmp_path / "L2"), str(tmp_path / "L1")])
    assert inputs == [str(tmp_path / "L2" / "1.png"), str(tmp_path / "L1" / "1.png")]


def pair_within(folder, names, root_H="", root_L=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    sides = list_pairs(str(folder / root_H), str(folder / root_L))
    return dict(zip(*([Path(path).relative_to(folder).as_posix() for path in paths] for paths in sides)))


@pytest.mark.parametrize(
    ("pairs", "roots"),
    [
        ({"1/GT_SRGB_010.PNG": "1/NOISY_SRGB_010.PNG", "2/GT_SRGB_010.PNG": "2/NOISY_SRGB_010.PNG"}, ()),
        ({"low_light_1_mean.JPG": "low_light_1_real.JPG"}, ()),
        ({"a/sharp/1.png": "a/blur/1.png", "b/sharp/1.png": "b/blur/1.png"}, ()),
        ({"1.png": "1x2.png", "2.png": "2_LR.png"}, ()),
        ({"1_gt.png": "1.png"}, ()),
        ({"1.png": "small/1.png"}, ("", "small")),
        ({"best/1.png": "1.png"}, ("best", "")),
    ],
)
def test_one_folder_may_hold_both_sides(tmp_path, pairs, roots):
    assert pair_within(tmp_path, [*pairs, *pairs.values()], *roots) == pairs


def test_no_file_becomes_its_own_input_in_silence(tmp_path, caplog):
    assert pair_within(tmp_path, ["a.png"]) == {"a.png": "a.png"} and "its own input" in caplog.text
    with pytest.raises(InputError, match=r"one folder.*a\.png"):
        pair_within(tmp_path, ["b_gt.png", "b_noisy.png"])


def test_orphans_of_both_sides_are_listed(tmp_path):
    with pytest.raises(InputError, match=r'(?s)lone\.png.*stray_LR\.png.*"pair_by": "position"') as caught:
        pair(tmp_path, ["fine.png", "lone.png"], ["fine_LR.png", "stray_LR.png"])
    assert "fine" not in str(caught.value)


def test_several_scales_in_one_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"same partner: .*ax2\.png, .*ax3\.png"):
        pair(tmp_path, ["a.png"], ["X2/ax2.png", "X3/ax3.png"])


def test_leftovers_of_different_scenes_are_not_joined(tmp_path):
    with pytest.raises(InputError, match="without a partner"):
        pair(tmp_path, ["a/1.png", "b/1.png"], ["a/1.png", "c/1.png"])


def test_position_pairs_unrelated_names_in_equal_numbers(tmp_path):
    assert pair(tmp_path, ["a.png", "b.png"], ["1.png", "2.png"], "position") == {"a.png": "1.png", "b.png": "2.png"}
    with pytest.raises(InputError, match=r"has 2 images.*has 3"):
        pair(tmp_path, [], ["3.png"], "position")


@pytest.mark.parametrize(
    ("size_H", "size_L", "scale", "shared"),
    [
        ((103, 100), (25, 25), 4, (25, 25)),
        ((101, 100), (26, 25), 4, (25, 25)),
        ((107, 96), (48, 48), 2, (48, 48)),
        ((100, 101), (102, 100), 1, (100, 100)),
    ],
)
def test_rounding_is_cropped(size_H, size_L, scale, shared):
    assert common_size("H", size_H, "L", size_L, scale) == shared


@pytest.mark.parametrize(
    ("size_L", "scale", "message"),
    [
        ((60, 80), 4, "imply scale 2"),
        ((30, 40), 1, "imply scale 4"),
        ((120, 160), 2, "imply scale 1"),
        ((240, 320), 2, "swapped"),
        ((80, 60), 2, "no whole scale"),
        ((56, 80), 2, "no whole scale"),
    ],
)
def test_wrong_scale_is_explained(size_L, scale, message):
    with pytest.raises(InputError, match=message):
        common_size("H", (120, 160), "L", size_L, scale)
