"""The dataset of random views, and its distortions against torchvision's."""

import random

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from data import distortions
from data.select_dataset import define_Dataset
from kairkit.core.errors import InputError
from kairkit.core.seed import seed_generators
from kairkit.media.imageio import read_image, write_image
from tests.support.harness import draw_photos

UNCHANGED = {"crop_area": [1, 1], "flip": False, "jitter_prob": 0, "grey_prob": 0, "blur_prob": 0}


def views(root, phase="train", **options):
    return define_Dataset({"dataset_type": "views", "dataroot": str(root), "phase": phase, "image_size": 16, **options})


@pytest.mark.parametrize(
    ("ours", "theirs", "amount", "levels"),
    [
        (distortions.scale_brightness, v2.functional.adjust_brightness, 1.4, 1),
        (distortions.scale_contrast, v2.functional.adjust_contrast, 0.6, 1),
        (distortions.scale_contrast, v2.functional.adjust_contrast, 1.8, 1),
        (distortions.scale_saturation, v2.functional.adjust_saturation, 1.8, 1),
        (distortions.turn_hue, v2.functional.adjust_hue, 0.1, 6),  # 8-bit hues lie up to 8.5 levels apart
        (distortions.turn_hue, v2.functional.adjust_hue, -0.5, 6),
        (distortions.blur, lambda image, sigma: v2.functional.gaussian_blur(image, [11, 11], [sigma] * 2), 0.7, 1),
        (distortions.blur, lambda image, sigma: v2.functional.gaussian_blur(image, [11, 11], [sigma] * 2), 2.0, 1),
    ],
)
def test_a_distortion_equals_torchvisions_but_for_rounding(tmp_path, ours, theirs, amount, levels):
    image = read_image(draw_photos(tmp_path, 1, (100, 110)) / "0.png")
    expected = 255 * theirs(torch.tensor(image).permute(2, 0, 1) / 255, amount).permute(1, 2, 0).numpy()
    assert np.abs(ours(image, amount) - expected).max() <= levels < np.abs(image - expected).max()


def test_windows_lie_inside_and_cover_their_ranges():
    random.seed(0)
    top, left, height, width = np.array([distortions.random_window(300, 400, (0.2, 0.6)) for _ in range(2000)]).T
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 300, 400)
    assert np.percentile(height * width / 120_000, [0, 100]) == pytest.approx([0.2, 0.6], abs=0.01)
    assert np.percentile(width / height, [0, 50, 100]) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.02)
    assert distortions.random_window(3, 400, (0.9, 1)) == (0, 198, 3, 4)


def test_shrinking_does_not_alias():
    noise = np.random.default_rng(0).integers(0, 256, (260, 270, 3), np.uint8)
    assert distortions.resize(noise, 16, cubic=False).std() < noise.std() / 10


def test_views_differ_and_depend_on_the_seed_alone(tmp_path):
    draw_photos(tmp_path, 2)

    def sample(dataset, seed):
        seed_generators(seed)
        return dataset[0]["L"]

    dataset = views(tmp_path, views=3)
    first, other, again = (sample(dataset, seed) for seed in (1, 2, 1))
    assert (first.shape, first.dtype) == ((3, 3, 16, 16), torch.float32) and 0 <= first.min() < first.max() <= 1
    assert torch.equal(first, again) and torch.equal(first, sample(views(tmp_path, views=3), 1))
    assert not torch.equal(first, other) and not torch.equal(first[0], first[1])


@pytest.mark.parametrize(
    ("change", "share"),
    [({}, 0), ({"flip": True}, 0.5), ({"jitter_prob": 0.8}, 0.8), ({"grey_prob": 0.2}, 0.2), ({"blur_prob": 0.1}, 0.1)],
)
def test_each_distortion_comes_as_often_as_asked(tmp_path, change, share):
    original = torch.tensor(read_image(draw_photos(tmp_path, 1, (16, 16)) / "0.png")).permute(2, 0, 1) / 255
    seed_generators(0)
    changed = (views(tmp_path, views=600, **UNCHANGED | change)[0]["L"] != original).flatten(1).any(1)
    assert changed.float().mean().item() == pytest.approx(share, abs=0.06 if share else 0)


@pytest.mark.parametrize("pixels", [np.full((40, 50, 3), 51 * 257, np.uint16), np.full((1, 70), 51, np.uint8)])
def test_deep_grey_and_thin_images_give_views(tmp_path, pixels):
    write_image(tmp_path / "odd.png", pixels)
    torch.testing.assert_close(views(tmp_path, **UNCHANGED)[0]["L"], torch.full((2, 3, 16, 16), 0.2))


def test_a_test_set_has_labels_only_with_several_classes(tmp_path):
    for name in "ba":
        draw_photos(tmp_path / "classes" / name, 2)
    draw_photos(tmp_path / "single" / "images", 2)
    dataset = views(tmp_path / "classes", "test")
    assert [dataset[index]["label"] for index in range(4)] == [0, 0, 1, 1] and dataset[0]["L"].shape == (3, 16, 16)
    assert "label" not in views(tmp_path / "single", "test")[0]
    assert "label" not in views(tmp_path / "single" / "images", "test")[0]


@pytest.mark.parametrize("fault", [{"views": 1}, {"crop_area": [0.9, 0.2]}, {"jitter": [0.4, 0.4, 0.4, 0.6]}])
def test_senseless_options_are_refused(tmp_path, fault):
    with pytest.raises(InputError, match=next(iter(fault))):
        views(draw_photos(tmp_path, 1), **fault)
