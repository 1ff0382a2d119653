"""Denoising from noisy images alone."""

import numpy as np
import torch

from kairkit.media.imageio import read_image, write_image
from models.model_neighbors import _neighbouring_places, _pixels_at
from tests.support.harness import ROOT, draw_photos

RECIPE = ROOT / "options/denoising/noisy_only.json"


def test_each_pair_is_two_neighbours_of_one_cell():
    grid = torch.stack(torch.meshgrid(torch.arange(32.0), torch.arange(48.0), indexing="ij"))[None]
    first, second = _pixels_at(grid, _neighbouring_places(grid))
    assert torch.equal(first // 2, grid[..., :16, :24]) and torch.equal(second // 2, first // 2)
    assert ((first - second).abs().sum(1) == 1).all()
    assert len(torch.cat([first % 2, second % 2], 1)[0].flatten(1).unique(dim=1).T) == 8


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
    project.train(changes | {"task": "odd", "datasets.train.H_size": 31}, opt=RECIPE).refused("H_size must be even")
