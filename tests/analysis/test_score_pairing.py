import random

import pytest

from kairkit.analysis.score.pairing import beside_targets, pair_results, split_folder
from kairkit.media.naming import NamedFile

TOOLS = """{} {}_SR {}x4 {}x4_SR {}_x4_SR {}_SwinIR {}x4_SwinIR {}_out {}_E {}x4_E {}-4x {}SR {}_LRBI_x4 {}.png_out
{}_EDSR_Lx4_official {}_001_MSRResNet_x4_f64b16"""


def files(names):
    names = names.split() if isinstance(names, str) else names
    return [NamedFile(name, 0, tuple(name.split("/")[:-1]), name.split("/")[-1]) for name in names]


def paired(results, targets, suffix=None):
    pairs = pair_results(files(results), files(targets), suffix).pairs
    return {target.path: result.path for target, result in pairs.items()}


@pytest.mark.parametrize("target", ["{}", "{}_HR", "{}_GT", "{}_HR_x4", "{}HR"])
@pytest.mark.parametrize("result", TOOLS.split())
def test_names_as_tools_write_them(result, target):
    stems = ["baby", "img1", "img10", "img1_2", "box4", "0801", "rain"]
    expected = {target.format(stem): result.format(stem) for stem in stems}
    assert paired(list(expected.values())[::-1], list(expected)) == expected


@pytest.mark.parametrize(
    ("results", "targets"),
    [
        ("baby_SR birdx4 head_out woman_MyNet", "baby bird head woman"),
        ("BABY_sr Bird", "baby bird"),
        ("a_SR A_SR", "a A"),
        ("img_001_SRF_4_LR_out img_002_SRF_4_LR_out", "img_001_SRF_4_HR img_002_SRF_4_HR"),
        ("img_001_SR img_002x4", "img_001_SRF_4_HR img_002_SRF_4_HR"),
        ("i_SRF_2_SR i_SRF_4_SR", "i_SRF_2_HR i_SRF_4_HR"),
        ("baby_out baby_out_out", "baby baby_out"),
        ("a_2_net a_2_2_net", "a a_2"),
        ("rain-1_out rain-10_out", "norain-1 norain-10"),
        ("SR_baby SR_bird", "baby bird"),
        ("1_NOISY_SRGB_010 1_NOISY_SRGB_011", "1_GT_SRGB_010 1_GT_SRGB_011"),
        ("a/0_SR b/0_SR", "a/0 b/0"),
        ("out/a_x4/0 out/b_SR/0", "a/0 b/0"),
        ("a/0 b/0", "Vid4/a/HR/0 Vid4/b/HR/0"),
        ("0_SR 1_SR", "a/0 b/1"),
        ("Set5/baby_SR", "baby"),
        ("0_SR a/0_SR", "0 a/0"),
        ("0_E 0~2_E 0~3_E", "a/0 b/0 c/0"),
    ],
)
def test_these_pair_in_order(results, targets):
    assert paired(results, targets) == dict(zip(targets.split(), results.split(), strict=True))


@pytest.mark.parametrize(
    ("results", "targets", "stray"),
    [
        ("img10_SR", "img1", "img10_SR"),
        ("img1_2_SR", "img1", "img1_2_SR"),
        ("img1_2_MyNet", "img1", "img1_2_MyNet"),
        ("img1_2 img2_2", "img1 img2", "img1_2 img2_2"),
        ("cat_dog_SR bird_SR", "cat bird", "cat_dog_SR"),
        ("cat_dog bird", "cat bird", "cat_dog"),
        ("cat_old bird_net fox_net", "cat bird fox", "cat_old"),
        ("babylon_SR", "baby", "babylon_SR"),
        ("i_SRF_2_SR", "i_SRF_4_HR", "i_SRF_2_SR"),
        ("tile_x2", "tile_x1", "tile_x2"),
        ("b/0_SR", "a/0", "b/0_SR"),
    ],
)
def test_another_pictures_result_is_not_taken(results, targets, stray):
    pairing = pair_results(files(results), files(targets))
    assert pairing.strays == files(stray) and files(targets)[0] in pairing.missing


@pytest.mark.parametrize(
    ("results", "targets"),
    [
        ("a_SR a_out b_SR", "a b"),
        ("a a_SR b_SR", "a b"),
        ("a_SR a_SR_old b_SR", "a b"),
        ("a_one a_two b_one b_two", "a b"),
        ("ax4 ax4_net_x4 bx4 bx4_net_x4", "a b"),
        ("X2/a X4/a", "a"),
        ("0_SR", "a/0 b/0"),
        ("0_E 0~3_E", "a/0 b/0 c/0"),
        ("a_dog b_dog", "a a_dog b"),
    ],
)
def test_a_doubt_is_never_settled_by_chance(results, targets):
    assert files(targets)[0] in pair_results(files(results), files(targets)).ambiguous


def test_a_suffix_settles_it():
    assert paired("a_SR a_out b_SR", "a b", "_sr") == {"a": "a_SR", "b": "b_SR"}
    assert paired("a/a_5000 a/a_10000", "a", "_5000") == {"a": "a/a_5000"}
    assert paired("a a_SR", "a", "") == {"a": "a"}


def test_one_folder_may_hold_both_sides():
    assert split_folder(files("a a_SR b b_SR"), None) == (files("a_SR b_SR"), files("a b"))
    assert split_folder(files("a_HR a_net"), None) == (files("a_net"), files("a_HR"))
    assert split_folder(files("cat cat_dog bird"), None) is None
    assert split_folder(files("img1 img1_2"), None) is None
    assert beside_targets(files("a_HR a_LR b_HR b_LR")) == files("a_LR b_LR")
    assert beside_targets(files("street_high street_low park")) == []


@pytest.mark.parametrize("seed", range(4))
def test_with_files_lost_on_both_sides_no_pair_is_wrong_and_none_is_lost(seed):
    rng = random.Random(seed)
    names = [f"{word}{n}{part}" for word in ("img", "", "img_") for n in (1, 2, 10, 11) for part in ("", "_1", "_2")]
    for _ in range(150):
        stems = [f"{rng.choice(['', 'a/', 'b/']) if seed % 2 else ''}{name}" for name in rng.sample(names, 12)]
        suffix = rng.choice(["", "_SR", "x4", "x4_SR", "_x4_SR", "_SwinIR", "_out", "_E", "_MyNet_v2"])
        mark = rng.choice(["", "_HR", "_SRF_4_HR"])
        results, targets = rng.sample(stems, rng.randint(9, 12)), rng.sample(stems, rng.randint(9, 12))
        pairing = pair_results(files([s + suffix for s in results]), files([s + mark for s in targets]))
        found = {target.path: result.path for target, result in pairing.pairs.items()}
        assert found == {stem + mark: stem + suffix for stem in targets if stem in results}
        assert {file.path for file in pairing.missing} == {stem + mark for stem in targets if stem not in results}
        assert {file.path for file in pairing.strays} == {stem + suffix for stem in results if stem not in targets}
