"""Denoising from noisy images alone."""

import numpy as np
import pytest
import torch

from kairkit.media.imageio import read_image, write_image
from models.model_neighbors import from_neighbors
from tests.support.harness import ROOT, draw_photos

RECIPE = ROOT / "options/denoising/noisy_only.json"


@pytest.mark.parametrize("size", [(8, 10), (7, 9)])
def test_the_target_shares_no_pixel_with_the_input(size):
    images = torch.rand(2, 3, *size, requires_grad=True)
    target = from_neighbors(images, 0.25)
    target.square().sum().backward()
    assert target.shape == images[..., ::2, ::2].shape
    assert not images.grad[..., ::2, ::2].any() and images.grad[..., 1::2, :].all()


def test_the_target_has_no_offset_and_at_full_sharpness_no_blur():
    y, x = torch.meshgrid(torch.arange(12.0), torch.arange(12.0), indexing="ij")
    for surface, sharpness in [(2 * y - x, 0), (y * y + 3 * x * x + x * y, 1)]:
        assert torch.equal(from_neighbors(surface[None, None], sharpness)[0, 0, 1:, 1:], surface[2::2, 2::2])


def test_the_recipe_learns_without_clean_images_and_scores_them_if_they_are_given(project):
    rng = np.random.default_rng(0)
    for path in draw_photos(project.folder / "noisy", 4, (64, 64)).iterdir():
        clean = read_image(path, 1)
        write_image(path, (clean + rng.normal(0, 25, clean.shape)).clip(0, 255).round().astype(np.uint8))
    changes = {"datasets.train.dataroot_L": "noisy", "datasets.train.H_size": 32, "gpu_ids": []}
    changes |= {"netG.nc": 8, "netG.nb": 4, "train.total_iter": 150, "train.precision": "fp32"}
    project.train(changes, opt=RECIPE).ok()
    assert not project.metrics("test", "denoising_noisy_only")
    scores = project.scores(changes | {"datasets.test.dataroot_H": "test"}, opt=RECIPE)["mean"]
    assert 19.5 < scores["input_psnr"] < 21 and scores["psnr"] > scores["input_psnr"] + 5
