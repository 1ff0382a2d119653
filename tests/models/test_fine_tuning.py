"""What a small, unbalanced set of classes needs: balance, a careful backbone, mixing, a split and honest scores."""

import json
import shutil
from collections import Counter

import pytest
import torch

import kairkit
from kairkit.metrics.classes import summarize_classes
from kairkit.stream.sampler import BalancedStream
from tests.models.test_classify import OPTIONS, draw_classes
from tests.support.harness import ROOT, Project

STEPS = {"train.total_iter": 4, "train.checkpoint_save": 1, "train.checkpoint_test": 2}
CAREFUL = {"train.backbone_frozen_iter": 2, "train.backbone_lr_mul": 0.25}
EVERYTHING = STEPS | CAREFUL | {"datasets.train.dataloader_balanced": True, "train.rare_class_margin": 0.3}
EVERYTHING |= {"train.mixup": 0.2, "train.cutmix": 1}
SEEN = """
import json
from models.model_classify import ModelClassify

class Seen(ModelClassify):
    def compute_logits(self):
        with open("seen.jsonl", "a") as file:
            print(json.dumps([self.netG.training, self.batch["label"].tolist()]), file=file)
        return super().compute_logits()
"""


@pytest.fixture
def project(tmp_path):
    draw_classes(tmp_path / "train", 8, seed=0)
    draw_classes(tmp_path / "val", 3, seed=1)
    for path in [*sorted((tmp_path / "train/green").iterdir())[2:], *sorted((tmp_path / "train/red").iterdir())[2:]]:
        path.unlink()
    made = Project(tmp_path, OPTIONS)
    yield made
    made.close()


def labels_seen(project, changes):
    project.write("seen.py", SEEN)
    project.train(STEPS | {"model": "seen.py:Seen"} | changes).ok()
    passes = [json.loads(line) for line in (project.folder / "seen.jsonl").read_text().splitlines()]
    return ([label for trains, labels in passes if trains == side for label in labels] for side in (True, False))


def test_classes_take_turns_and_each_goes_through_all_its_samples():
    members = [[0, 2, 4, 5, 6, 7], [1, 3], [8]]
    drawn = [BalancedStream(9, 4, seed=1, members=members).index(k) for k in range(36)]
    assert Counter(drawn) == {**dict.fromkeys(members[0], 2), 1: 6, 3: 6, 8: 12}
    stream = BalancedStream(9, 4, seed=1, members=members)
    assert [stream.index(k) for k in reversed(range(36))] == drawn[::-1]
    assert [BalancedStream(9, 4, seed=2, members=members).index(k) for k in range(36)] != drawn


@pytest.mark.parametrize(("balanced", "counts"), [(True, [8, 8, 8]), (False, [16, 4, 4])])
def test_balanced_training_sees_each_class_equally_often(project, balanced, counts):
    trained, _ = labels_seen(project, {"datasets.train.dataloader_balanced": balanced})
    assert torch.tensor(trained).bincount().tolist() == counts


def test_a_margin_handicaps_rare_classes_in_training_alone(project):
    still = {"train.total_iter": 1, "train.G_optimizer_lr": 0, "netG.head_std": 1e-9, "train.label_smoothing": 0}
    project.train(still | {"train.rare_class_margin": 0.5, "datasets.train.dataloader_batch_size": 12}).ok()
    shares = torch.tensor([8.0, 2, 2]).sqrt() / (8**0.5 + 2 * 2**0.5)
    assert project.metrics("train")[-1]["G_loss"] == pytest.approx(-shares.log() @ torch.tensor([8.0, 2, 2]) / 12)
    assert project.metrics("test")[-1]["loss"] == pytest.approx(torch.tensor(3.0).log())


def test_balance_needs_classes(project):
    views = {"datasets.train.dataset_type": "views", "datasets.train.dataloader_balanced": True}
    project.train(views).refused("dataloader_balanced", "targets")


@pytest.mark.parametrize("key", ["train.mixup", "train.cutmix"])
def test_mixing_shares_out_the_labels_in_training_alone(project, key):
    trained, tested = map(torch.tensor, labels_seen(project, {key: 5}))
    assert trained.shape == (24, 3) and torch.allclose(trained.sum(1), torch.ones(24)) and trained.amax(1).min() < 0.9
    assert tested.dtype == torch.int64


def changed(project, step):
    before, after = (project.load(f"{number}_G.pth") for number in (step - 1, step))
    return {key for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.parametrize("keeps", [False, True])
def test_the_backbone_waits_and_then_trains_at_its_own_rate(project, keeps):
    project.train(STEPS | CAREFUL | {"train.backbone_keep_statistics": keeps, "train.G_optimizer_reuse": True}).ok()
    keys = set(project.load("1_G.pth"))
    statistics = {key for key in keys if "running" in key or "tracked" in key}
    assert statistics and changed(project, 2) == {"fc.weight", "fc.bias"}
    assert changed(project, 3) == (keys - statistics if keeps else keys)
    head, backbone = project.load("4_optimizerG.pth")["param_groups"]
    assert len(head["params"]) == 2 and backbone["lr"] == pytest.approx(0.25 * head["lr"])


def test_a_resume_is_exact_and_follows_a_wait_that_is_called_off(project):
    project.train(EVERYTHING | {"task": "whole", "datasets.train.dataloader_num_workers": 2}).ok()
    for step in (1, 2, 4):
        project.train(EVERYTHING | {"train.total_iter": step}).ok()
    project.assert_same_run(4)
    shutil.rmtree(project.run())
    project.train(STEPS | {"train.total_iter": 1, "train.backbone_frozen_iter": 9}).ok()
    project.train(STEPS | {"train.total_iter": 2}).ok()
    assert changed(project, 2) == set(project.load("1_G.pth"))
    project.train(STEPS | CAREFUL).refused("backbone_lr_mul was null", "`options`")


def test_two_ranks_release_the_backbone_as_one_does(project):
    changes = STEPS | CAREFUL | {"train.backbone_keep_statistics": True, "datasets.train.dataloader_balanced": True}
    project.train(changes | {"task": "alone"}).ok()
    project.train_on_ranks(2, changes)
    torch.testing.assert_close(project.load("4_G.pth"), project.load("4_G.pth", "alone"), atol=1e-6, rtol=0)


def test_a_network_without_a_backbone_refuses_its_keys(project):
    project.write("own.py", "import torch\ndef Flat():\n    return torch.nn.Linear(16, 3)")
    project.replace(netG={"net_type": "own.py:Flat"})
    project.train(CAREFUL).refused("train.backbone_frozen_iter", "no part named `backbone`")


def test_one_folder_is_split_and_a_shared_one_is_noticed(project):
    same = STEPS | {"datasets.test.dataroot": "./train/"}
    assert "training has seen" in project.train(same, "--check").ok().text
    split = same | {"datasets.train.holdout": 0.25}
    text = project.train(split).ok().text
    held = project.scores(split)["items"]
    assert "training has seen" not in text and f"{len(held)} of 12 files are held out" in text
    assert f"Number of train images: {12 - len(held)}," in text and len({item["label"] for item in held}) == 3
    project.test(split | {"datasets.train.holdout": 0.5}).refused("training held out 0.25")
    project.train(split | {"datasets.train.holdout": 0.5}).refused("holdout was 0.25")
    assert len(project.scores(split | {"datasets.test.dataroot": "val"})["items"]) == 9
    shutil.copytree(project.folder / "train", project.folder / "copy")
    assert "training has seen" in project.test({"datasets.test.dataroot": "copy"}).ok().text


def test_corrected_predictions_are_labels_for_the_next_run(project):
    project.train({"datasets.train.dataloader_balanced": True}).ok()
    project.test(None, "--input", "val", "--output", "labels.csv").ok()
    listed = {f"datasets.{name}.dataroot": "val" for name in ("train", "test")}
    listed |= {"task": "next", "datasets.train.labels": "labels.csv", "datasets.train.holdout": 0.3}
    assert "--input may replace" in project.train(STEPS | listed).ok().text
    items = project.scores(listed)["items"]
    assert items == project.scores(listed | {"datasets.train.labels": None})["items"]
    assert 3 <= len(items) <= 6 and all(item["file"].startswith(item["label"]) for item in items)


def test_a_teacher_of_other_classes_is_named(project, caplog):
    project.train({"train.total_iter": 1}).ok()
    project.train({"train.total_iter": 1, "task": "other", "datasets.train.classes": ["red", "green", "blue"]}).ok()
    task = kairkit.load(project.models() / "1_G.pth").task
    assert task.load_frozen(project.models() / "1_G.pth")(torch.rand(1, 3, 16, 16)).shape == (1, 3)
    assert "stand for" not in caplog.text
    task.load_frozen(project.models("other") / "1_G.pth")
    assert "stand for red, green" in caplog.text


def test_the_scores_of_an_unbalanced_set_by_hand():
    pairs = ["aa"] * 6 + ["ab", "ad", "bb", "ba", "ca"]
    items = [
        {"name": str(n), "label": true, "prediction": guess, "top1": 100 * (true == guess), "top5": 100, "loss": n % 9}
        for n, (true, guess) in enumerate(pairs)
    ]
    summary = summarize_classes(items, list("abcde"))
    assert summary["balanced_accuracy"] == pytest.approx(100 * (6 / 8 + 1 / 2 + 0) / 3)
    assert summary["macro_f1"] == pytest.approx(100 * (12 / 16 + 2 / 4 + 0 + 0) / 4)
    assert list(summary["worst_mistakes"]) == ["7", "6", "10", "9"] and "warning" not in summary
    assert summary["worst_mistakes"]["7"] == "a, taken for d"
    assert "warning" not in summarize_classes(items[:6], list("abcde"))


def test_a_model_that_predicts_one_class_alone_is_named(project, page):
    tiny = {"train.total_iter": 2, "train.G_optimizer_lr": 5, "netG.head_std": 1e-9, "train.backbone_frozen_iter": 2}
    warning = 'calls all 9 samples "blue"'
    assert project.train(tiny).ok().text.count(warning) == 1
    assert warning in project.test(tiny).ok().text
    page.open(project.run() / "report.html")
    assert warning in page.texts(".warning")[0]
    assert all(title.split("/")[0] in ("green", "red") for title in page.texts(".worst .card h3"))
    assert "green/green0.png" in page.texts(".summary th")


def test_the_recipe_needs_only_data_size_and_backbone(project):
    changes = {f"datasets.{name}.dataroot": folder for name, folder in (("train", "more"), ("test", "val"))}
    draw_classes(project.folder / "more", 16, seed=2)
    changes |= {"datasets.train.image_size": 16, "netG.backbone": {"name": "convnet", "widths": [32]}}
    changes |= {"datasets.train.dataloader_num_workers": 0}
    recipe = ROOT / "options/classify/finetune.json"
    assert "its weights are random" in project.train(changes, opt=recipe).ok().text
    assert project.scores(changes, opt=recipe)["mean"]["balanced_accuracy"] == 100
