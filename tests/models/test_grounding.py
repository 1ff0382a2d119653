"""Grounding through the commands."""

import json
import re

import numpy as np
import pytest
import torch

from kairkit.media.imageio import read_image, write_image
from tests.support.harness import ROOT, Project, draw_photos

LEFT, RIGHT = [4, 8, 28, 32], [44, 12, 76, 36]
OPTIONS = {
    "task": "run",
    "model": "grounding",
    "gpu_ids": [],
    "datasets": {
        "train": {"dataset_type": "grounding", "synthetic_scenes": 50, "resize_img": 32, "dataloader_batch_size": 4},
        "test": {"dataset_type": "grounding", "synthetic_scenes": 5, "dataloader_batch_size": 2},
    },
    "netG": {
        "net_type": "zsgnet",
        "backbone": {"name": "convnet", "widths": [4, 8, 8, 8], "strides": [2, 2, 2, 2]},
        **{"levels": [4, 6], "nc": 16, "nb": 1, "emb_dim": 8, "lstm_dim": 8, "scale_factor": 1.5},
    },
    "train": {"total_iter": 4, "manual_seed": 1, "G_optimizer_lr": 0.01, "checkpoint_print": 1},
}
ROWS = {
    f"datasets.{name}.{key}": v
    for name in ("train", "test")
    for key, v in (("dataroot", "images"), ("labels", "rows.csv"))
}


def make_project(folder):
    """With ROWS it has two images, each with a red and a blue box, which change places."""
    lines = ["img_id,bbox,query"]
    for index, boxes in enumerate([(LEFT, RIGHT), (RIGHT, LEFT)]):
        image = np.zeros((40, 80, 3), np.uint8)
        for (x1, y1, x2, y2), channel, word in zip(boxes, (0, 2), ("red", "blue")):
            image[y1:y2, x1:x2, channel] = 255
            lines.append(f'{index}.png,"{[x1, y1, x2, y2]}",the {word} box')
        write_image(folder / "images" / f"{index}.png", image)
    project = Project(folder, OPTIONS)
    project.write("rows.csv", "\n".join(lines))
    return project


@pytest.fixture
def project(tmp_path):
    made = make_project(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("grounding"))
    project.train(ROWS | {"train.total_iter": 150, "train.checkpoint_print": 0}).ok()
    return project


def locate(project, query, *flags, image="images/0.png"):
    weights = project.models() / "best" / "best_G.pth"
    return project.command("main_test", "--model_path", weights, "--input", image, "--query", query, *flags)


def printed_box(outcome):
    return json.loads(re.search(r"y2 = (\[.*\])", outcome.ok().text)[1])


def test_it_learns_what_a_network_without_the_phrase_cannot(trained):
    scores = trained.scores(ROWS)
    assert list(scores["mean"]) == ["acc_iou50", "MaxPos", "iou"] and scores["mean"]["acc_iou50"] == 100
    assert [entry["id"] for entry in scores["predictions"]] == [0, 1, 2, 3]
    assert scores["predictions"][1]["pred_boxes"] == pytest.approx(RIGHT, abs=4)
    assert trained.scores(ROWS | {"test.acc_iou_threshold": 1})["mean"]["acc_iou100"] == 0
    blind = trained.test(ROWS | {"netG.use_lang": False}, "--json", "blind.json").ok()
    assert "was trained with netG.use_lang" in blind.text
    assert json.loads((trained.folder / "blind.json").read_text())["mean"]["acc_iou50"] <= 50


def test_scoring_names_the_words_that_the_model_lacks(trained):
    trained.write("new.csv", f'img_id,bbox,query\n0.png,"{LEFT}",the red box\n0.png,"{LEFT}",the crimson box\n')
    text = trained.test(ROWS | {"datasets.test.labels": "new.csv"}).ok().text
    assert "1 of 2 phrases have words the model lacks: crimson" in text


def test_validation_pictures_show_both_boxes_and_the_phrase(trained):
    picture = read_image(trained.run() / "images" / "0" / "0_150.png")
    photo, caption = picture[:160], picture[160:]
    rows, columns = (photo == (0, 255, 120)).all(2).nonzero()
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([4 * edge for edge in LEFT], abs=4)
    assert (photo == (255, 130, 0)).all(2).any() and (caption > 200).all(2).any()


def test_the_weights_alone_print_and_draw_the_box_of_a_phrase(trained):
    assert printed_box(locate(trained, "the blue box")) == pytest.approx(RIGHT, abs=4)
    x1, y1, _, _ = box = printed_box(locate(trained, "The RED box!", "--output", "out"))
    assert box == pytest.approx(LEFT, abs=4)
    assert tuple(read_image(trained.folder / "out" / "0.png")[int(y1) + 5, int(x1) + 1]) == (255, 130, 0)


def test_bad_requests(trained):
    locate(trained, " ").refused("--query")
    locate(trained, "ein Hund").refused("knows no word", "blue")
    assert "does not heed them: big" in locate(trained, "the big red box").ok().text
    draw_photos(trained.folder / "mixed", 1)
    trained.write("mixed/1.png", "no picture")
    assert "drawn in" in locate(trained, "the red box", image="mixed").refused("1 of the files").text


def test_word_vectors_stay_fixed_and_bring_words_that_training_never_showed(project):
    vectors = project.write("glove.txt", "the 1 0 0\ncrimson 0 1 0\nrare 1 1 1\nred 0 1 0\nblue 0 0 1\n")
    changes = ROWS | {"path.word_vectors": "glove.txt", "train.common_words": 2, "train.G_optimizer_wd": 0.1}
    assert "count as blanks: box" in project.train(changes).ok().text
    vectors.unlink()  # the weights hold all that is needed from here on
    project.train(changes | {"train.total_iter": 6}).ok()
    assert project.load("6_G.pth")["embedding.weight"].tolist() == [
        [0, 0, 0],
        [1, 0, 0],
        [0, 1, 0],
        [0, 1, 0],
        [0, 0, 1],
    ]
    assert printed_box(locate(project, "the crimson")) == printed_box(locate(project, "the red"))
    assert project.scores(changes)["mean"]["iou"] == pytest.approx(project.metrics("test")[-1]["iou"])


def test_fine_tuning_keeps_each_word_with_its_vector(trained):
    changes = {"task": "tuned", "path.init_from": str(trained.models() / "150_G.pth"), "train.G_optimizer_lr": 0}
    assert "count as blanks: bottom, circle" in trained.train(changes).ok().text
    assert torch.equal(
        trained.load("4_G.pth", "tuned")["embedding.weight"], trained.load("150_G.pth")["embedding.weight"]
    )


def test_a_resume_is_exact_also_after_the_rate_fell_on_a_plateau(project):
    changes = {"train.G_scheduler_type": "plateau", "train.G_scheduler_patience": 0, "train.checkpoint_test": 1}
    changes |= {"datasets.train.shift": 0.2, "train.total_iter": 8}
    project.train(changes | {"task": "whole"}).ok()
    project.train(changes | {"train.total_iter": 5}).ok()
    project.train(changes).ok()
    project.assert_same_run(8)
    best, rate = -1, 0.01
    for step, validation in zip(project.metrics("train"), project.metrics("test"), strict=True):
        assert step["lr"] == pytest.approx(rate, rel=1e-6, abs=0)
        best, rate = max(best, validation["acc_iou50"]), rate * (1 if validation["acc_iou50"] > best else 0.1)
    assert project.metrics("train")[4]["lr"] < 0.01


def test_two_ranks_give_the_weights_and_scores_of_one_process(project):
    # Frozen, the backbone's BatchNorm takes no statistics from the batch.
    changes = {"netG.backbone.frozen": True, "train.G_optimizer_type": "sgd", "train.G_optimizer_lr": 0.05}
    changes |= {"train.matching_threshold": 0.3}  # so that the ranks' counts of positives differ
    project.train(changes | {"task": "whole"}).ok()
    project.train_on_ranks(2, changes)
    torch.testing.assert_close(project.load("4_G.pth"), project.load("4_G.pth", "whole"), rtol=0, atol=1e-6)
    assert project.metrics("test")[-1] == pytest.approx(project.metrics("test", "whole")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("small", {}),
        ("small", ROWS | {"train.fast": True, "train.accumulation_steps": 2}),
        ("zsgnet", ROWS | {"netG.backbone": {"name": "resnet50", "width": 4}, "datasets.train.resize_img": 64}),
    ],
)
def test_recipes_pass_the_check(project, recipe, changes):
    sizes = {"dataloader_batch_size": 2, "dataloader_num_workers": 0}
    changes = changes | {f"datasets.{name}.{key}": value for name in ("train", "test") for key, value in sizes.items()}
    changes |= {"datasets.train.synthetic_scenes": 10}
    assert (
        "unknown key" not in project.train(changes, "--check", opt=ROOT / f"options/grounding/{recipe}.json").ok().text
    )
