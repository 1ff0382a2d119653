"""MS-SSIM, NIQE, LPIPS and DISTS."""

import json
import sys

import cv2
import numpy as np
import pytest
import torch
import torchvision
from scipy.io import savemat
from skimage import data

import kairkit
from kairkit.core.errors import InputError
from kairkit.media.arrays import uint2tensor3
from kairkit.media.imageio import read_image, write_image
from kairkit.metrics.niqe import calculate_niqe
from kairkit.metrics.select import PerceptualOptions, image_scores
from tests.support.harness import assert_identical, draw_photos
from tests.support.recipes import write_formula_vgg

PHOTO = data.astronaut()


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    return {name: str(write_formula_vgg(folder / f"{name}.pth", name)) for name in ("alexnet", "vgg16")}


def test_the_values_are_the_originals(reference):
    for case in json.loads((reference / "basicsr/cases/losses.json").read_text())["metrics"]:
        H = read_image(reference / f"images/set5/HR/{case['image']}.png")
        (small,) = (reference / "images/set5/LR_bicubic/X4").glob(f"{case['image']}*")
        E = read_image(small).repeat(4, 0).repeat(4, 1)
        pair = (uint2tensor3(image[: E.shape[0] // 16 * 16, : E.shape[1] // 16 * 16]) for image in (E, H))
        assert image_scores(*pair, names=["ms_ssim"])["ms_ssim"] == pytest.approx(case["ms_ssim"], abs=1e-4)
        if case["image"] in ("baby", "butterfly"):  # the others depend on rounding
            assert image_scores(uint2tensor3(H), None, names=["niqe"])["niqe"] == pytest.approx(
                case["niqe_H"], abs=5e-3
            )
    published = str(reference / "basicsr/cases/niqe_model.npz")
    assert calculate_niqe(PHOTO) == pytest.approx(calculate_niqe(PHOTO, model_path=published), abs=1e-5)


def test_niqe_rises_with_blur_and_with_noise_and_is_undefined_for_a_blank():
    noisy = (PHOTO + np.random.default_rng(0).normal(0, 25, PHOTO.shape)).clip(0, 255)
    assert 2 < calculate_niqe(PHOTO) < 4 and calculate_niqe(cv2.GaussianBlur(PHOTO, None, 2)) > 5 < calculate_niqe(
        noisy
    )
    assert image_scores(torch.full((1, 200, 200), 0.3), None, names=["niqe"]) == {}


def test_niqe_takes_another_model(tmp_path):
    savemat(tmp_path / "a.mat", {"mu_prisparam": np.ones((1, 36)), "cov_prisparam": np.eye(36)})
    np.savez(tmp_path / "a.npz", mu_pris_param=np.ones(36), cov_pris_param=np.eye(36))
    np.savez(tmp_path / "b.npz", mean=np.ones(3), covariance=np.eye(3))
    from_mat, from_npz = (calculate_niqe(PHOTO, model_path=str(tmp_path / name)) for name in ("a.mat", "a.npz"))
    assert from_mat == from_npz != calculate_niqe(PHOTO)
    for name in ("b.npz", "absent.npz"):
        with pytest.raises(InputError, match=f"test.niqe_path: cannot read .*{name}"):
            calculate_niqe(PHOTO, model_path=str(tmp_path / name))


@pytest.mark.parametrize(("metric", "net"), [("lpips", "alex"), ("lpips", "vgg"), ("dists", "vgg")])
def test_lpips_and_dists_are_those_of_torchmetrics(backbones, monkeypatch, metric, net):
    from torchmetrics.functional import image as theirs

    path = backbones["alexnet" if net == "alex" else "vgg16"]
    H = uint2tensor3(PHOTO[100:150, 200:270])
    E = (H + 0.2 * torch.randn_like(H)).clamp(0, 1).mul(255).round() / 255
    options = PerceptualOptions(lpips_net=net, lpips_path=path, dists_path=path)
    ours = image_scores(E, H, border=2, names=[metric], options=options)[metric]

    # In place of torchvision's download, and of its classifier of 120 million weights.
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: torch.load(path))
    monkeypatch.setattr(torch.nn, "Linear", type("Unused", (torch.nn.Identity,), {}))
    monkeypatch.setattr(torch.nn.init, "normal_", lambda *_: None)
    monkeypatch.setattr(torch.nn.Linear, "weight", torch.zeros(1), raising=False)
    monkeypatch.setattr(torch.nn.Linear, "bias", torch.zeros(1), raising=False)
    pair = E[None, :, 2:-2, 2:-2], H[None, :, 2:-2, 2:-2]
    if metric == "lpips":
        wanted = theirs.learned_perceptual_image_patch_similarity(*pair, net, normalize=True)
    else:
        wanted = theirs.deep_image_structure_and_texture_similarity(*pair)
    assert ours == pytest.approx(wanted.item(), rel=1e-5) and ours > 0.01


def test_each_of_them_decides_what_is_best(project, backbones):
    (project.folder / "large").mkdir()
    write_image(project.folder / "large/a.png", PHOTO[:180, 150:350])
    metrics = {"ms_ssim": max, "niqe": min, "lpips": min, "dists": min}
    common = {
        "datasets.test.dataroot_H": "large",
        "train.total_iter": 4,
        "train.checkpoint_test": 2,
        "train.E_decay": 0,
    }
    common |= {"test.lpips_path": backbones["alexnet"], "test.dists_path": backbones["vgg16"]}
    for name, choose in metrics.items():
        text = project.train(common | {"task": name, "test.metrics": [name, "psnr"]}).ok().text
        scores = {record["step"]: record[name] for record in project.metrics("test", name)}
        assert len(set(scores.values())) == 2 and "Nothing says" not in text
        assert_identical(
            project.load("best/best_G.pth", name), project.load(f"{choose(scores, key=scores.get)}_G.pth", name)
        )
    assert "lpips with alex" in project.scores(common | {"task": "lpips", "test.metrics": ["lpips"]})["protocol"]


def test_inputs_without_targets_are_scored_and_what_is_left_out_is_named(project):
    project.write("mine.py", "def light(E):\n    return E.mean()\n\nlight.needs_target = False")
    write_image(draw_photos(project.folder / "real", 1) / "!photo.png", PHOTO[:100, 150:350])
    project.options["datasets"]["test"] = {"dataset_type": "l", "dataroot_L": "real"}
    project.replace(test={"metrics": ["niqe", "psnr", "mine.py:light"]})
    text = project.train().ok().text
    assert "psnr is left out for !photo.png, as it needs a target." in text
    assert "niqe is left out for 0.png, as it needs grey or RGB, and at least 96 x 192 pixels" in text
    scores = project.scores()
    assert [list(item) for item in scores["items"]] == [["name", "niqe", "light"], ["name", "light"]]
    assert scores["mean"]["niqe"] == scores["items"][0]["niqe"] and (project.models() / "best/best_G.pth").exists()


def test_a_folder_of_results_gets_the_scores_of_its_pictures(tmp_path, backbones):
    images = PHOTO[:180, 150:350], PHOTO[1:181, 150:350]
    for name, image in zip(("E/a_SR.png", "H/a.png"), images):
        write_image(tmp_path / name, image)
    paths, names = {"lpips_path": backbones["alexnet"], "dists_path": backbones["vgg16"]}, ["lpips", "dists", "ms_ssim"]
    expected = image_scores(*map(uint2tensor3, images), border=2, names=names, options=PerceptualOptions(**paths))
    assert kairkit.score(tmp_path / "E", tmp_path / "H", {"test": paths}, scale=2, metrics=names).mean == expected


def test_a_lacking_extra_or_backbone_stops_the_run_before_its_first_step(project, monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    project.train({"test.metrics": ["lpips"]}).refused("AlexNet", str(tmp_path / "checkpoints"), "test.lpips_path")
    monkeypatch.setitem(sys.modules, "torchmetrics.functional.image.dists", None)
    project.train({"test.metrics": ["dists"]}).refused("'metrics' extra")
    assert not project.saved_steps()


def test_an_image_that_the_border_leaves_nothing_of_is_named(project):
    project.train({"test.border": 20}).refused("0.png: PSNR needs", "test.border")
