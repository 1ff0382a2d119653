"""Word maps: their boxes, their loss, and the features that training keeps."""

import json

import pytest
import torch

from kairkit.core.errors import InputError
from kairkit.weights.files import read_weights
from models import model_grounding
from models.loss_grounding import map_loss
from models.network_wordmaps import WordMaps
from models.parts.anchors import coverage, grid_overlaps, iou
from tests.models.test_grounding import LEFT, OPTIONS, RIGHT, ROWS, locate, make_project, printed_box

BACKBONE = {"name": "convnet", "widths": [32], "strides": [2], "frozen": True}
RECIPE = {"train.total_iter": 40, "train.G_optimizer_lr": 0.3, "train.checkpoint_print": 0}


@pytest.fixture
def project(tmp_path):
    made = make_project(tmp_path)
    made.write("maps.json", json.dumps(OPTIONS | {"netG": {"net_type": "wordmaps", "backbone": BACKBONE}}))
    yield made
    made.close()


@pytest.fixture
def seen(monkeypatch):
    """One entry for each pass through the backbone."""
    passes, see = [], WordMaps.see
    monkeypatch.setattr(WordMaps, "see", lambda self, images: passes.append(len(images)) or see(self, images))
    return passes


def train(project, changes=()):
    return project.train(ROWS | RECIPE | dict(changes), opt="maps.json")


def test_a_boxs_cells_overlap_every_box_of_the_grid_as_the_box_does():
    box = torch.tensor([[-0.5, -0.2, 1.0, 0.6]])  # whole cells of a 4 x 5 grid
    anchors, overlaps = grid_overlaps(coverage(box, 4, 5))
    assert len(anchors) == 10 * 15
    torch.testing.assert_close(overlaps, iou(box[:, None], anchors))


def test_a_box_within_one_cell_still_has_a_loss_to_learn_from():
    box, maps = torch.tensor([[0.1, -0.6, 0.3, -0.1]]), torch.zeros(1, 2, 2, requires_grad=True)
    torch.testing.assert_close(coverage(box, 2, 2), torch.tensor([[[0, 0], [0.1, 0]]]))
    map_loss(maps, box).backward()
    assert (maps.grad < 0).tolist() == [[[False, False], [True, False]]]


def test_words_find_colours_wherever_they_are_and_each_image_is_encoded_once(project, seen):
    train(project).ok()
    assert seen == [1, 1] and project.metrics("test")[-1]["acc_iou50"] == 100
    for image, box in (("images/0.png", LEFT), ("images/1.png", RIGHT)):
        assert printed_box(locate(project, "the red box", image=image)) == pytest.approx(box, abs=5)


def test_the_control_cannot_tell_the_images_apart(project):
    train(project, {"netG.use_img": False}).ok()
    assert project.metrics("test")[-1]["acc_iou50"] <= 50


def test_kept_features_change_nothing_and_moved_images_have_none(project, seen, monkeypatch):
    short = {"train.total_iter": 3, "datasets.test": None}
    train(project, short | {"task": "kept"}).ok()
    train(project, short | {"task": "moved", "datasets.train.shift": 0.1}).ok()
    monkeypatch.setattr(model_grounding, "_ROOM_FOR_FEATURES", 0)
    train(project, short | {"task": "afresh"}).ok()
    assert len(seen) == 2 + 12 + 12
    kept, afresh = (read_weights(project.models(name) / "3_G.pth").tensors for name in ("kept", "afresh"))
    assert kept["embedding.weight"].any() and torch.equal(kept["embedding.weight"], afresh["embedding.weight"])


def test_two_ranks_resume_exactly(project):
    changes = ROWS | RECIPE | {"train.checkpoint_print": 1, "train.G_scheduler_t_max": 4}
    for task, steps in (("whole", 4), ("run", 2), ("run", 4)):
        project.train_on_ranks(2, changes | {"task": task, "train.total_iter": steps}, opt="maps.json")
    project.assert_same_run(4)


def test_what_word_maps_cannot_use_is_refused(project):
    project.write("vectors.txt", "red 1 0\nblue 0 1\n")
    assert "learns its own" in train(project, {"path.word_vectors": "vectors.txt"}).text
    assert '"frozen": true' in train(project, {"netG.backbone.frozen": False}).text


def test_a_transformers_patches_are_the_map():
    pytest.importorskip("timm")
    sizes = {"img_size": 28, "dynamic_img_size": True, "depth": 1, "embed_dim": 12}
    network = WordMaps({"name": "timm/vit_small_patch14_reg4_dinov2", "frozen": True, "arguments": sizes})
    assert network.see(torch.rand(1, 3, 28, 42)).shape == (1, 2, 3, 12)
    with pytest.raises(InputError, match="resize_img"):
        network.see(torch.rand(1, 3, 30, 30))
