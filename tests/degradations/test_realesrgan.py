"""Real-ESRGAN's operations against direct formulas and the original's values."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from kairkit.degradations import realesrgan
from kairkit.degradations.float_jpeg import float_jpeg
from kairkit.degradations.noise import poisson_of_levels
from kairkit.degradations.operations import blur
from kairkit.degradations.realesrgan import Degradation, Noise, Round, add_noise, resize
from kairkit.degradations.sharpening import sharpen, sharpen_batch
from kairkit.media.arrays import to_float


def picture(height, width, channels=3):
    return np.random.default_rng(0).random((height, width, channels), np.float32)


def as_batch(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None]


@pytest.mark.parametrize("mode", ["area", "bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "channels"), [((7, 9), 3), ((10, 15), 1), ((31, 44), 3), ((1, 1), 1)])
def test_resizing_is_torchs(mode, size, channels):
    image = picture(20, 30, channels)
    assert (as_batch(resize(image, size, mode)) - F.interpolate(as_batch(image), size, mode=mode)).abs().max() < 1e-5


@pytest.mark.parametrize("shape", [(70, 61, 3), (12, 9, 1), (1, 5, 3)])
def test_a_batch_is_sharpened_as_an_image_is(shape):
    image = picture(*shape)
    assert np.abs(sharpen(image) - image).max() > 0.05
    assert (sharpen_batch(as_batch(image)) - as_batch(sharpen(image))).abs().max() < 1e-5


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_does_not_ring_at_the_edge_and_takes_quality_100(channels):
    assert np.ptp(float_jpeg(np.full((21, 19, channels), 0.7, np.float32), 30)) < 1e-5
    grey = picture(21, 19, 1).repeat(channels, axis=2)
    assert np.abs(float_jpeg(grey, 100) - grey).max() < 1e-3 < np.abs(float_jpeg(grey, 90) - grey).max()


@pytest.mark.parametrize(("level", "white"), [(255, 256), (100, 256), (3, 256), (128, 1), (200, 16)])
def test_counts_are_poisson_into_the_tails(level, white):
    counts = poisson_of_levels(np.full(400_000, level, np.uint8), white, np.random.default_rng(0))
    law = stats.poisson(level * white / 255)
    edges = np.unique([-1, *law.ppf([1e-4, 1e-3, *np.linspace(0.01, 0.99, 30), 0.999, 0.9999]), np.inf])
    found = np.histogram(counts, edges + 0.5)[0]
    assert stats.chisquare(found, np.diff(law.cdf(edges)) * len(counts)).pvalue > 1e-3
    assert not poisson_of_levels(np.zeros(10_000, np.uint8), white, np.random.default_rng(0)).any()


@pytest.mark.parametrize("is_grey", [False, True])
@pytest.mark.parametrize(("noise", "deviation"), [((10, True), 10 / 255), ((0.5, False), 0.5 * (0.5 / 64) ** 0.5)])
def test_noise_has_its_strength_and_grey_noise_one_plane(noise, deviation, is_grey):
    image = np.tile(np.arange(108, 148, dtype=np.float32)[:, None, None] / 255, (5, 200, 3))  # 40 levels
    added = (add_noise(image, Noise(*noise, is_grey), np.random.default_rng(0)) - image).reshape(-1, 3)
    assert added.std() == pytest.approx(deviation, rel=0.02) and abs(added.mean()) < 1e-3
    assert np.corrcoef(added.T)[0, 2] == pytest.approx(int(is_grey), abs=0.02)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_input_stays_in_line_with_its_target(mode):
    ramp = np.tile(np.linspace(0, 1, 400, dtype=np.float32)[:, None], (400, 1, 1))
    rounds = (Round(None, factor, mode, Noise(0), 100) for factor in (0.1524, 1))
    small = Degradation(*rounds, mode, None, True).apply(ramp, 4, np.random.default_rng(0))
    assert np.abs(small - resize(ramp, (100, 100), "area"))[:, 2:-2].max() < 1 / 255


class TestAgainstTheOriginal:
    @pytest.fixture
    def golden(self, reference):
        path = reference / "basicsr/cases/degradation.json"
        with np.load(path.with_suffix(".npz")) as arrays:
            return {**json.loads(path.read_text()), **arrays, "x": to_float(arrays["image"])}

    def test_kernels(self, golden):
        for case in golden["kernels"]:
            if case["family"] == "sinc":
                kernel = realesrgan.sinc_kernel(case["size"], case["omega"])
            else:
                shape = (case["sigma1"], case["sigma2"]), case["theta"], case.get("beta", 1)
                kernel = realesrgan.bell_kernel(case["size"], *shape, plateau=case["family"] == "plateau")
            assert np.abs(kernel - golden[case["array"]]).max() < 1e-7, case

    def test_filters(self, golden):
        x = golden["x"]
        assert np.abs(blur(x, golden["skew_kernel"][::-1, ::-1]) - golden["filtered"]).max() < 1e-5
        assert np.abs(sharpen(x) - golden["sharpened"]).max() < 1e-5
        assert (sharpen_batch(as_batch(x)) - as_batch(golden["sharpened"])).abs().max() < 1e-5

    def test_resizing_and_jpeg(self, golden):
        for case in (case for case in golden["resize"] if "size" in case):
            assert np.abs(resize(golden["x"], case["size"], case["mode"]) - golden[case["array"]]).max() < 1e-5, case
        for case in golden["jpeg"]:
            assert np.abs(float_jpeg(golden["x"], case["quality"]) - golden[case["array"]])[:32, :48].max() < 1e-5, case

    def test_photons(self, golden):
        for case in golden["poisson"]:
            for key, is_grey in (("v_grey", True), ("v_colour", False)):
                levels = realesrgan.levels_of(golden["x"] * np.float32(case["times"]), is_grey)
                assert realesrgan.photons_of_white(levels) == case[key], case

    def test_chains(self, golden):
        for case in golden["chains"]:
            rounds = (
                Round(
                    golden.get(case[f"kernel{n}"]), case[f"factor{n}"], case[f"mode{n}"], Noise(0), case[f"quality{n}"]
                )
                for n in (1, 2)
            )
            degradation = Degradation(*rounds, case["mode3"], golden[case["sinc"]], case["jpeg_last"])
            small = degradation.apply(sharpen(to_float(golden[case["H"]])), case["scale"], np.random.default_rng(0))
            off = np.abs(np.rint(small * 255) - golden[case["L"]])
            assert off.max() <= 1 and off.mean() <= 0.01, case
