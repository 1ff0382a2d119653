import numpy as np
import pytest
import torch

import kairkit
from kairkit.inference.luma import takes_luma, through_luma
from kairkit.media.color import rgb2ycbcr
from kairkit.media.imageio import read_image
from tests.support.harness import TINY, Project, draw_photos

SQUARE = """
import torch

class Square(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 1)

    def forward(self, x):
        return 0.4 + x.square() / 4 + 0 * super().forward(x)
"""


@pytest.fixture
def project(tmp_path):
    draw_photos(tmp_path / "train", 2)
    train = {"dataset_type": "plain", "dataroot_H": "train", "dataroot_L": "train", "H_size": 16, "luma": True}
    datasets = {"train": train | {"dataloader_batch_size": 2}}
    return Project(tmp_path, TINY | {"datasets": datasets, "train": {"total_iter": 1}})


def test_the_network_gets_the_y_that_it_was_trained_on(project):
    project.write("own.py", SQUARE)
    project.replace(netG={"net_type": "own.py:Square"})
    project.train().ok()
    project.test(None, "--input", "train", "--output", "out").ok()
    photo, result = (read_image(project.folder / name / "0.png", 3) / 255 for name in ("train", "out"))
    unclipped = ((result > 0) & (result < 1)).all(2)
    assert unclipped.mean() > 0.3
    assert np.abs(rgb2ycbcr(result) - 0.4 - rgb2ycbcr(photo) ** 2 / 4)[unclipped].max() < 0.5 / 255


def test_the_weights_alone_say_so(project):
    project.train().ok()
    project.test(None, "--input", "train", "--output", "out").ok()
    model, photo = kairkit.load(project.models() / "1_G.pth"), read_image(project.folder / "train/0.png", 3)
    assert np.array_equal(model(photo), read_image(project.folder / "out/0.png", 3))
    assert model(photo[..., 0]).shape == photo.shape[:2]


def test_colours_survive_at_any_scale():
    photo = torch.tensor([0.9, 0.2, 0.4]).view(1, 3, 1, 1)
    result = through_luma(lambda Y: Y.repeat(1, 1, 2, 2))(photo.expand(1, 3, 4, 5))
    torch.testing.assert_close(result, photo.expand(1, 3, 8, 10), atol=1e-4, rtol=0)


def test_a_test_set_decides_only_without_a_training_set():
    test = {"test": {"luma": True}}
    assert takes_luma({"datasets": test}) and not takes_luma({"datasets": test | {"train": {"luma": False}}})
