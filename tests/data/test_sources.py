"""Lists of images, name templates, databases, and switches for flips and colours."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.media.imageio import read_image, write_image
from kairkit.media.listing import READ_SUFFIXES
from kairkit.media.lists import read_list
from tests.support.basicsr import draw_pairs, pack
from tests.support.harness import draw_photos


@pytest.fixture(autouse=True)
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_pairs(Path("gt"), Path("lq"))


def dataset(listing=None, **block):
    if listing is not None:
        Path("list.txt").write_bytes(listing if isinstance(listing, bytes) else listing.encode())
        block["meta_info"] = "list.txt"
    return define_Dataset({"dataset_type": "sr", "scale": 2, "dataroot_H": "gt", "dataroot_L": "lq", **block})


def files(found):
    return [" ".join(found.files(item)).replace(os.sep, "/") for item in range(len(found))]


@pytest.mark.parametrize(
    "listing",
    [
        "2.png\n0.png",
        '"2.png"," 2.png"\n,\n"0.png"," 0.png"\n',
        "2.png (32,40,3)\r\n\r\n# none\r\n./0.png (32, 40, 3) 1\r\n",
        "2.png, 2.png\n0.png,0.png\n",
        '"2.png"\t"2.png"\r0.png;0.png;',
        "2.png\n0.png\n".encode("utf-16"),
        "2.png\n0.png\n".encode("utf-8-sig"),
    ],
)
def test_a_list_as_it_is_saved(listing):
    assert files(dataset(listing)) == ["gt/2.png lq/2.png", "gt/0.png lq/0.png"]


def test_listed_paths_with_folders_spaces_and_templates():
    draw_pairs(Path("gt/my set, v1.2"), Path("lq/my set, v1.2"), template="{}_s")
    expected = ["gt/my set, v1.2/1.png lq/my set, v1.2/1_s.png"]
    assert files(dataset("my set, v1.2\\1.png (1,2,3)", filename_tmpl="{}_s")) == expected
    assert files(dataset("gt/my set, v1.2/1.png, lq/my set, v1.2/1_s.png", dataroot_H=".", dataroot_L=".")) == [
        expected[0].replace("gt/", "./gt/").replace("lq/", "./lq/")
    ]
    assert files(dataset("my set, v1.2/1.png")) == ["gt/my set, v1.2/1.png lq/1.png"]
    assert files(dataset("0.png, 1.png", dataset_type="l")) == ["lq/1.png"]
    assert files(dataset("1.png\n1.png", dataset_type="dncnn", dataroot_L=None)) == ["gt/1.png"] * 2


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("0.png\n7.png", r"1 of the 2 images .*7.png \(line 2\)"),
        ("name,shape\n0.png", "line 1: should be an image's path"),
        ("0.png\n1.png cat", "line 2: should be"),
        ("0.png, 0.png, 0.png", "line 1: should be"),
        ("0.png, 0.png\n1.png", "line 2: has one image"),
        ("0.png\nsub/0.png", "line 2: .* both get the input"),
        ("\n", "lists no images"),
        ("a" * 100_000, "line 1: should be"),
    ],
    ids=lambda text: text[:12],
)
def test_a_faulty_list_is_refused(listing, cause):
    draw_photos(Path("gt/sub"), 1)
    with pytest.raises(InputError, match=cause):
        dataset(listing)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.from_regex(r"[aé图1][a1 .,()_é]{0,6}\.(png|JPG)", fullmatch=True), min_size=1, max_size=4),
    st.booleans(),
)
def test_listed_names_come_back(tmp_path_factory, names, shapes):
    path = tmp_path_factory.getbasetemp() / "names.txt"
    path.write_text("".join(f"{name}{' (4,4,3)' * shapes}\n" for name in names), encoding="utf-8")
    assert [entry.paths for entry in read_list(str(path), READ_SUFFIXES)] == [(name,) for name in names]


def test_pairs_that_look_swapped_are_pointed_out(caplog):
    same = {"dataset_type": "plain", "dataroot_H": ".", "dataroot_L": "."}
    shutil.copy("gt/0.png", "lq/0.png")
    assert dataset("gt/0.png, lq/0.png", **same) and not caplog.text
    assert dataset("lq/0.png, gt/0.png", **same) and "each input first" in caplog.text


def test_a_template_picks_its_inputs():
    for template in ("s_{}", "t_{}"):
        draw_pairs(Path("gt"), Path("mixed"), template=template)
    assert files(dataset(dataroot_L="mixed", filename_tmpl="t_{}"))[2] == "gt/2.png mixed/t_2.png"
    draw_pairs(Path("both"), Path("both"), count=1, template="{}_small")
    assert files(dataset(dataroot_H="both", dataroot_L="both", filename_tmpl="{}_small")) == [
        "both/0.png both/0_small.png"
    ]
    os.remove("mixed/t_1.png")
    with pytest.raises(InputError, match=r"no input.*1\.png"):
        dataset(dataroot_L="mixed", filename_tmpl="t_{}")


def test_a_larger_target_is_trimmed_on_request_but_another_scale_never():
    draw_photos(Path("gt"), 3, (39, 57))
    with pytest.raises(InputError, match="does not fit scale 2"):
        dataset()
    assert dataset(trim_H=True)[0]["H"].shape == (3, 32, 40)
    draw_photos(Path("gt"), 3, (64, 80))
    with pytest.raises(InputError, match="imply scale 4"):
        dataset(trim_H=True)


@pytest.mark.parametrize("listed", [True, False])
def test_a_database_gives_what_its_files_give_and_is_not_written(listed):
    for side in ("gt", "lq"):
        os.rename(f"{side}/1.png", f"{side}/1.5 b.png")
        (pack(Path(side), Path(f"{side}.lmdb"), listed) / "lock.mdb").unlink()
    packed, loose = dataset(dataroot_H="gt.lmdb", dataroot_L="lq.lmdb/"), dataset()
    assert len(packed) == 3 and all(torch.equal(packed[n][key], loose[n][key]) for n in range(3) for key in "HL")
    assert not Path("gt.lmdb/lock.mdb").exists()


def test_a_rewritten_database_is_not_served_from_the_cache():
    for seed in (1, 2):
        shutil.rmtree("large.lmdb", ignore_errors=True)
        pack(draw_photos(Path("large"), 2, (96, 96), seed), Path("large.lmdb"))
        packed, loose = (dataset(dataroot_H=root, dataroot_L=None) for root in ("large.lmdb", "large"))
        assert all(torch.equal(packed[n]["H"], loose[n]["H"]) for n in range(2))


def test_faults_of_a_database_are_named(monkeypatch):
    def refusal():
        with pytest.raises(InputError) as caught:
            dataset(dataroot_H="gt.lmdb", dataroot_L=None)
        return str(caught.value)

    data = pack(Path("gt"), Path("gt.lmdb")) / "data.mdb"
    Path("gt.lmdb/meta_info.txt").write_text("9.png (1,1,3) 1")
    assert 'no image under the key "9"' in refusal()
    os.truncate(data, 3 * 4096)
    assert "cut off" in refusal() or "Cannot read the database" in refusal()
    data.write_bytes(b"other" * 9000)
    assert "Cannot read the database" in refusal()
    monkeypatch.setitem(sys.modules, "lmdb", None)
    assert "'lmdb' extra" in refusal()


@pytest.mark.parametrize("kind", ["sr", "plainpatch", "dncnn", "noisy"])
@pytest.mark.parametrize(
    ("hflip", "rot", "count"), [(False, False, 1), (True, False, 2), (False, True, 4), (None, False, 8)]
)
def test_switches_for_flips(kind, hflip, rot, count):
    image = read_image(draw_photos(Path("one"), 1, (8, 8)) / "0.png")
    roots = {"dataroot_H": "one", "dataroot_L": "one" if kind in ("plainpatch", "noisy") else None}
    found = dataset(dataset_type=kind, phase="train", H_size=8, use_hflip=hflip, use_rot=rot, **roots)
    samples = (found[0]["L" if kind == "noisy" else "H"] for _ in range(80))
    seen = {(255 * sample).round().byte().permute(1, 2, 0).numpy().tobytes() for sample in samples}
    assert len(seen) == count and image.tobytes() in seen
    assert (image[:, ::-1].tobytes() in seen) == (hflip is not False)


def test_luma_is_the_unrounded_y():
    write_image("red/0.png", np.full((80, 80, 3), (255, 0, 0), np.uint8))
    block = {"dataroot_H": "red", "dataroot_L": None, "n_channels": 1}
    assert dataset(**block)[0]["H"].mean() == pytest.approx(76 / 255)
    for image in (dataset(**block, luma=True)[0][key] for key in "HL"):
        assert len(image) == 1 and image.mean() == pytest.approx((16 + 65.481) / 255, rel=1e-5)
    with pytest.raises(InputError, match="n_channels must be 1"):
        dataset(luma=True)
