"""Borders for single metrics, unrounded scores, and SSIM over the channels."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from kairkit.core.errors import InputError
from kairkit.metrics.pictures import calculate_ssim_3d
from kairkit.metrics.protocol import describe_protocol, score_visuals


def test_a_metric_may_have_its_own_border():
    H = torch.full((3, 20, 20), 0.4)
    E = torch.nn.functional.pad(H[:, 2:-2, 2:-2], [2] * 4)
    opt = {"test": {"metrics": ["psnr", "ssim"], "border": 0, "borders": {"ssim": 2}}}
    scores = score_visuals({"E": E, "H": H}, opt)
    assert scores == pytest.approx({"psnr": -10 * np.log10(0.16 * 144 / 400), "ssim": 1})
    assert "border 2 for ssim" in describe_protocol(opt)
    with pytest.raises(InputError, match="niqe is not among"):
        describe_protocol({"test": {"metrics": ["psnr"], "borders": {"niqe": 2}}})


def test_without_quantize_nothing_is_clipped():
    visuals = {"E": torch.full((3, 4, 4), 1.001), "H": torch.ones(3, 4, 4)}
    scores = [score_visuals(visuals, {"test": {"quantize": flag}})["psnr"] for flag in (True, False)]
    assert scores == pytest.approx([np.inf, 60], abs=0.01)


@pytest.mark.parametrize("shape", [(14, 17, 3), (14, 17)])
def test_ssim_3d_slides_over_every_axis(shape):
    def blur(image):
        return gaussian_filter(image, 1.5, mode="nearest", radius=5)

    a, noise = np.random.default_rng(0).uniform(0, 200, (2, *shape))
    b = a + noise / 4
    light = (2 * blur(a) * blur(b) + 2.55**2) / (blur(a) ** 2 + blur(b) ** 2 + 2.55**2)
    spread = blur(a * a + b * b) - blur(a) ** 2 - blur(b) ** 2
    structure = (2 * (blur(a * b) - blur(a) * blur(b)) + 7.65**2) / (spread + 7.65**2)
    assert calculate_ssim_3d(a, b) == pytest.approx((light * structure).mean(), abs=1e-9)
