"""Test samples against KAIR's values, and training samples against its distributions."""

import json

import numpy as np
import pytest

from data.select_dataset import define_Dataset
from kairkit.core.seed import seed_generators
from kairkit.degradations import kernels
from kairkit.media.imageio import read_image, write_image
from utils.utils_image import imresize_np, tensor2single3

TEST_CASES = """l l_grey_as_rgb dncnn_grey dncnn_colour dnpatch ffdnet fdncnn sr_x2 sr_x3 sr_x4_grey sr_paired srmd dpsr
usrnet usrnet_x2 jpeg_colour jpeg_grey jpeg_grey_from_colour plain plainpatch"""
TRAIN_CASES = """dncnn ffdnet fdncnn dpsr srmd usrnet motion_kernel gaussian_kernel jpeg_grey jpeg_colour bsrgan_x4
bsrgan_x2 bsrgan_plus_x4 bsrgan_plus_x4_sharp_shuffled"""
GENERATORS = {
    "motion_kernel": kernels.random_motion_kernel,
    "gaussian_kernel": kernels.random_shifted_gaussian,
}


@pytest.fixture
def cases(reference, monkeypatch):
    monkeypatch.chdir(reference / "kair")  # where kernels/ is
    return reference / "kair/cases/data"


def save(recipe, reference, folder):
    top, left, height, width = recipe["crop"]
    image = read_image(reference / recipe["file"], None)[top : top + height, left : left + width]
    if step := recipe.get("posterize"):
        image = image // step * step + step // 2
    write_image(folder / "image.png", image)
    return str(folder)


@pytest.mark.parametrize("name", TEST_CASES.split())
def test_test_sample(name, cases, reference, tmp_path):
    case, golden = json.loads((cases / "test_samples.json").read_text())[name], np.load(cases / "test_samples.npz")
    roots = {key: save(recipe, reference, tmp_path / key) for key, recipe in case["inputs"].items()}
    sample = define_Dataset(case["options"] | roots)[0]
    assert set(case["keys"]) <= set(sample)
    for key in (key for key in case["keys"] if not key.endswith("_path")):
        ours, theirs = np.asarray(sample[key]), golden[f"{name}.{key}"]
        assert ours.shape == theirs.shape
        error = np.abs(ours - theirs)
        if name.startswith("usrnet") and key == "L":  # truncation may fall either way in flat areas
            assert error.max() < 1 / 255 + 1e-5 and (error > 1e-5).mean() <= 0.01
        else:
            assert error.max() <= 1e-5, key


def kernel_measures(kernel):
    rows, columns = np.indices(kernel.shape)
    row, column = (kernel * rows).sum(), (kernel * columns).sum()
    spread = np.sqrt((kernel * ((rows - row) ** 2 + (columns - column) ** 2)).sum())
    return {"k_max": kernel.max(), "k_row": row, "k_col": column, "k_spread": spread}


def sample_measures(sample):
    L, H = tensor2single3(sample["L"]), tensor2single3(sample["H"])
    image, planes = L[..., : H.shape[2]], L[0, 0, H.shape[2] :]
    if "k" in sample:
        return kernel_measures(sample["k"][0].numpy()) | {"sf": sample["sf"], "level": 255 * sample["sigma"].item()}
    residual = image - imresize_np(H, len(L) / len(H))
    psnr = -10 * np.log10(np.mean(residual**2) + 1e-20)
    measures = {
        "noise_std": 255 * residual.std(),
        "residual_std": 255 * residual[2:-2, 2:-2].std(),
        "psnr": psnr,
        "psnr_vs_bicubic": psnr,
        "H_mean": 255 * H.mean(),
        "mean_shift": 255 * residual.mean(),
        "gradient": 255 * np.mean([np.abs(np.diff(image, axis=axis)).mean() for axis in (0, 1)]),
        "chroma_residual": 255 * (residual - residual.mean(axis=2, keepdims=True)).std(),
    }
    if len(planes):
        measures |= {"level": 255 * planes[-1], "code_0": planes[0], "code_norm": np.linalg.norm(planes[:-1])}
    return measures | ({"level": 255 * sample["C"].item()} if "C" in sample else {})


@pytest.mark.parametrize("name", TRAIN_CASES.split())
def test_training_distribution(name, cases, reference, tmp_path):
    case, count = json.loads((cases / "train_stats.json").read_text())["cases"][name], 400
    if name in GENERATORS:
        rng = np.random.default_rng(0)
        draws = [kernel_measures(GENERATORS[name](rng)) for _ in range(count)]
    else:
        dataset = define_Dataset(
            case["options"] | {"phase": "train", "dataroot_H": save(case["image"], reference, tmp_path)}
        )
        seed_generators(0)
        draws = [sample_measures(dataset[0]) for _ in range(count)]
    for measure, golden in case["measures"].items():
        tolerance = 4 * golden["std"] * np.sqrt(1 / case["draws"] + 1 / count)
        assert np.mean([draw[measure] for draw in draws]) == pytest.approx(golden["mean"], abs=tolerance), measure
