import json

import numpy as np
import pytest
import torch
from scipy.fft import dctn

from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.media.arrays import augment_img, to_float
from kairkit.media.imageio import read_image, write_image
from tests.support.harness import draw_photos

HARMLESS = {"blur_prob": 0, "second_blur_prob": 0, "final_sinc_prob": 0, "gt_usm": False} | {
    key + ending: value
    for key, value in {
        "resize_prob": [0, 0, 1],
        "gaussian_noise_prob": 1,
        "noise_range": [0, 0],
        "jpeg_range": [100, 100],
    }.items()
    for ending in ("", "2")
}


def dataset(folder, phase="train", **options):
    return define_Dataset({"dataset_type": "realesrgan", "phase": phase, "dataroot_H": str(folder), **options})


def drawn(data, seed, index=0):
    seed_generators(seed)
    return data[index]


@pytest.fixture
def photos(tmp_path):
    return draw_photos(tmp_path / "photos", 2, (70, 101))


@pytest.mark.parametrize(
    ("scale", "H_size", "side", "channels"),
    [(4, 32, 32, 3), (3, None, 255, 3), (1, 9, 9, 1), (8, 8, 8, 3), (2, 420, 420, 1)],
)
def test_any_scale_and_size_gives_samples_that_depend_on_the_seed_alone(photos, scale, H_size, side, channels):
    data = dataset(photos, scale=scale, H_size=H_size, n_channels=channels)
    for seed in range(6):
        sample, again = drawn(data, seed), drawn(data, seed)
        assert sample["H"].shape == (channels, side, side) and sample["L"].shape == (channels, *[side // scale] * 2)
        assert torch.equal(sample["L"], again["L"]) and torch.equal(sample["H"], again["H"])
        assert torch.equal((sample["L"] * 255).round().clamp(0, 255) / 255, sample["L"])
    assert not torch.equal(drawn(data, 0)["L"], drawn(data, 1)["L"])


def test_input_and_target_show_the_same_place(photos):
    data = dataset(photos, scale=1, H_size=24, n_channels=1, use_rot=True, **HARMLESS)
    for seed in range(20):
        sample = drawn(data, seed)
        assert (sample["L"] - sample["H"]).abs().max() < 1.5 / 255


@pytest.mark.parametrize(
    ("hflip", "rot", "count"), [(False, False, 1), (True, False, 2), (False, True, 4), (True, True, 8)]
)
def test_flips_are_switched(tmp_path, hflip, rot, count):
    image = read_image(draw_photos(tmp_path, 1, (16, 16)) / "0.png")
    data = dataset(tmp_path, H_size=16, use_hflip=hflip, use_rot=rot, gt_usm=False)
    targets = [drawn(data, seed)["H"].permute(1, 2, 0) for seed in range(60)]
    modes = {mode for mode in range(8) for H in targets if np.array_equal(H, to_float(augment_img(image, mode)))}
    assert len(modes) == count and 0 in modes and (4 in modes) == hflip


def test_sharpening_of_input_and_target_is_chosen_apart(photos):
    both, source, neither = (
        drawn(dataset(photos, H_size=32, **changes), 0)
        for changes in ({}, {"gt_usm": False, "source_usm": True}, {"gt_usm": False})
    )
    assert torch.equal(both["L"], source["L"]) and not torch.equal(source["L"], neither["L"])
    assert torch.equal(source["H"], neither["H"]) and not torch.equal(both["H"], source["H"])


def test_a_test_set_is_fixed_whatever_else_lies_in_the_folder(photos):
    first = drawn(dataset(photos, "test"), 0, 1)
    assert np.array_equal(first["H"].permute(1, 2, 0), to_float(read_image(photos / "1.png"))[:68, :100])
    assert torch.equal(dataset(photos, "test", source_usm=False)[1]["L"], first["L"])
    write_image(photos / "00.png", read_image(photos / "1.png"))
    more = dataset(photos, "test")
    assert torch.equal(drawn(more, 5, 2)["L"], first["L"]) and not torch.equal(more[1]["L"], first["L"])
    assert not torch.equal(dataset(photos, "test", test_seed=1)[2]["L"], first["L"])


@pytest.mark.parametrize(
    "fault",
    [
        {"H_size": 30},
        {"crop_size": 128},
        {"crop_size": 402},
        {"jpeg_range2": [0, 50]},
        {"noise_range": [30, 1]},
        {"blur_sigma": [1]},
        {"kernel_prob2": [1]},
        {"kernel_list": ["round"]},
        {"resize_prob": [0, 0, 0]},
        {"resize_prob2": [1, 1]},
        {"sinc_prob": 10},
    ],
)
def test_wrong_options_are_named(photos, fault):
    with pytest.raises(InputError, match=f"datasets.train.{next(iter(fault))}: "):
        dataset(photos, **fault)


def measures_of(sample):
    """Figures of a 64 x 64 input against its target, by which two random pipelines can be compared."""
    L = sample["L"].double().numpy() * 255
    B = sample["H"].double().numpy().reshape(3, 64, 4, 64, 4).mean((2, 4)) * 255
    a, b = (dctn(image.mean(0), norm="ortho") for image in (L, B))
    radius = np.hypot(*np.ogrid[:64, :64])
    low, mid, high, top, outer = (
        (p < radius) & (radius <= q) for p, q in ((2, 8), (8, 24), (24, 48), (64, 99), (32, 99))
    )
    steps = [
        np.abs(np.diff(plane, axis=1))[:, :56].reshape(64, 7, 8).mean((0, 1)) for plane in (L.mean(0), L.mean(0).T)
    ]
    powers = {
        "error": np.mean((L - B) ** 2),
        "chroma": np.mean((L - B - (L - B).mean(0)) ** 2),
        "floor": np.median(a[high] ** 2),
        "energy_top": np.mean(a[top] ** 2),
        "chroma_top": np.mean(dctn(L - L.mean(0), axes=(1, 2), norm="ortho")[:, outer] ** 2),
    }
    bands = {"gain_low": low, "gain_mid": mid, "gain_high": high}
    return {
        **{name: np.log10(power + 0.01) for name, power in powers.items()},
        **{name: (a * b)[band].sum() / (b * b)[band].sum() for name, band in bands.items()},
        "blocks": np.mean([each.max() / each.mean() for each in steps]),
    }


@pytest.mark.parametrize("number", [0, 1])
def test_samples_are_distributed_as_the_originals(reference, number):
    case, count = json.loads((reference / "basicsr/cases/pipeline_stats.json").read_text())["cases"][number], 360
    data = dataset(reference / "images/mcmaster", gt_usm=False, source_usm=True, **case["changes"])
    found = [measures_of(drawn(data, seed, seed % len(data))) for seed in range(count)]
    for name, golden in case["measures"].items():
        error = golden["std"] * (1 / case["draws"] + 1 / count) ** 0.5
        assert abs(np.mean([each[name] for each in found]) - golden["mean"]) < 4 * error, name
