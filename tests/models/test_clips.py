"""Clip classification: the heads, the cache of features, and the commands."""

import csv
import shutil

import pytest
import torch

from kairkit.engine.guard import changing_buffers
from kairkit.media.video import read_frames
from models.model_clips import HEADS
from models.parts.clip_features import ClipFeatures
from models.select_network import build_network
from tests.support.harness import ROOT, Project, assert_identical
from tests.support.videos import draw_frames, draw_videos, write_frames, write_video

BACKBONE = {"name": "convnet", "widths": [8, 16], "strides": [2, 2]}
PREPARATION = {"image_size": 16, "resize": 16, "interpolation": "bilinear"}
OPTIONS = {
    "task": "run",
    "model": "clips",
    "gpu_ids": [],
    "datasets": {
        "train": {"dataset_type": "clips", "dataroot": "train", "image_size": 16, "dataloader_batch_size": 6},
        "test": {"dataset_type": "clips", "dataroot": "test"},
    },
    "netG": {"net_type": "rnn", "backbone": BACKBONE, "hidden": 16},
    "train": {"total_iter": 4, "manual_seed": 1, "G_optimizer_lr": 0.02, "checkpoint_print": 1, "checkpoint_test": 2},
}
LONG = {"train.total_iter": 150} | {f"train.checkpoint_{event}": 50 for event in ("print", "test", "save")}
every_head = pytest.mark.parametrize(
    "head",
    [{"net_type": "cnn"}, {"net_type": "rnn"}, {"net_type": "rnn", "cell": "lstm", "bidirectional": True}],
    ids=["cnn", "gru", "two-way lstm"],
)


def make_project(folder):
    draw_videos(folder / "train", 4)
    draw_videos(folder / "test", 3, seed=10)
    return Project(folder, OPTIONS)


@pytest.fixture
def project(tmp_path):
    made = make_project(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("clips"))
    project.train(LONG).ok()
    return project


@pytest.fixture
def decoded(monkeypatch):
    """The clips that went through the backbone."""
    clips = []
    monkeypatch.setattr(
        "kairkit.models.parts.clip_features.read_frames", lambda *args: clips.append(args[0]) or read_frames(*args)
    )
    return clips


def network(head):
    torch.manual_seed(0)
    return build_network({"backbone": BACKBONE, "num_classes": 3, "hidden": 8} | head, HEADS).eval()


def label(project, source, *flags):
    return project.command("main_test", "--model_path", project.models() / "150_G.pth", "--input", source, *flags)


@every_head
def test_padding_changes_no_result(head):
    classify, features = network(head), torch.randn(2, 5, 16)
    features[0, 3:] = torch.nan
    alone = [classify(clip[None, :length], torch.tensor([length])) for clip, length in zip(features, (3, 5))]
    torch.testing.assert_close(classify(features, torch.tensor([3, 5])), torch.cat(alone))


@every_head
def test_only_a_recurrent_head_sees_the_order(head):
    classify, features, lengths = network(head), torch.randn(1, 5, 16), torch.tensor([5])
    same = torch.allclose(classify(features, lengths), classify(features.flip(1), lengths), atol=1e-6)
    assert same == (head["net_type"] == "cnn")


@every_head
def test_ranks_have_no_statistics_of_the_backbone_to_share(head):
    built = network(head).train()
    assert list(built.buffers()) and not changing_buffers([built]) and not built.backbone.training


def test_features_are_computed_again_only_when_something_has_changed(tmp_path, decoded):
    clip, backbone = str(write_video(tmp_path / "a.mp4", draw_frames("grow"))), network({"net_type": "cnn"}).backbone

    def computes(step=1, flip=False, **preparation):
        decoded.clear()
        ClipFeatures(backbone, BACKBONE, PREPARATION | preparation)(clip, step, flip)
        return bool(decoded)

    assert computes() and not computes()
    assert computes(step=2) and computes(flip=True) and computes(resize=20) and computes(interpolation="bicubic")
    backbone = network({"net_type": "rnn"}).backbone
    assert not computes()
    next(backbone.parameters())[0, 0, 0, 0] += 1
    assert computes() and not computes()
    next(buffer for name, buffer in backbone.named_buffers() if name.endswith("running_mean")).add_(1)
    assert computes()
    write_video(tmp_path / "a.mp4", draw_frames("still"))
    assert computes()


def test_each_clip_meets_the_backbone_once_and_the_cache_changes_no_bit(project, decoded, monkeypatch):
    project.train({"train.total_iter": 6}).ok()
    project.scores()
    assert len(decoded) == len(set(decoded)) == 12 + 9
    monkeypatch.setenv("KAIRKIT_CACHE_GB", "0")
    project.train({"train.total_iter": 6, "task": "whole"}).ok()
    assert len(decoded) > 3 * 21
    project.assert_same_run(6)


def test_the_rnn_learns_the_direction_of_time_which_the_mean_cannot(trained):
    scores = trained.scores()
    assert scores["mean"]["top1"] == 100 and scores["classes"] == ["grow", "shrink", "still"]
    mean = {"task": "mean", "netG.net_type": "cnn", "netG.dropout": 0}
    trained.train(LONG | mean).ok()
    per_class = trained.scores(mean)["per_class"]
    assert per_class["still"] == 100 and per_class["grow"] + per_class["shrink"] < 150


def test_the_best_weights_and_tensorboards_events_are_kept_and_the_backbone_stays(trained):
    best = max(trained.metrics("test"), key=lambda record: record["top1"])
    assert_identical(trained.load("best/best_G.pth"), trained.load(f"{best['step']}_G.pth"))
    assert b"top1" in b"".join(path.read_bytes() for path in trained.run().glob("events.out.tfevents.*"))
    trained.train({"task": "idle", "train.total_iter": 1, "train.G_optimizer_lr": 0}).ok()
    start, end = trained.load("1_G.pth", "idle"), trained.load("150_G.pth")
    assert all(torch.equal(start[key], end[key]) == key.startswith("backbone.") for key in end)
    assert not any(end[key].any() for key in end if key.endswith("running_mean"))


def test_the_weights_alone_label_a_video_a_folder_of_frames_or_many(trained):
    assert "shrink1.mp4,shrink," in label(trained, "test/shrink/shrink1.mp4").ok().text
    shutil.copytree(trained.folder / "test" / "still", trained.folder / "mixed")
    write_frames(trained.folder / "mixed" / "pictures", draw_frames("grow", 11))
    assert "pictures,grow," in label(trained, "mixed/pictures").ok().text
    trained.write("mixed/broken.mp4", "no video")
    assert "broken.mp4" in label(trained, "mixed", "--output", "out").refused("1 of the files").text
    with open(trained.folder / "out" / "predictions.csv", newline="") as file:
        found = {row["file"]: row["class"] for row in csv.DictReader(file)}
    assert found == {"pictures": "grow"} | {f"still{index}.mp4": "still" for index in range(3)}


def test_a_list_without_labels_gives_one_number_for_each_row(trained):
    trained.write("list.csv", "Video_name;Video_category\nstill0;still\ngrow2;grow\nshrink1;shrink\n")
    flags = "--set", "test.clip_list=list.csv"
    label(trained, "test", *flags).refused("needs --output")
    label(trained, "test", *flags, "--output", "listed").ok()
    assert (trained.folder / "listed" / "predictions.txt").read_text() == "2\n0\n1\n"
    trained.write("listed/predictions.txt", "my notes")
    label(trained, "test", *flags, "--output", "listed").refused("something other than predictions")


def test_a_resume_is_exact(project):
    changes = {"netG.dropout": 0.3, "datasets.train.flip": True, "datasets.train.segments": 3, "train.E_decay": 0.5}
    project.train(changes | {"task": "whole", "train.total_iter": 7}).ok()
    project.train(changes | {"train.total_iter": 3}).ok()
    project.train(changes | {"train.total_iter": 7}).ok()
    project.assert_same_run(7)


def test_two_ranks_give_the_weights_and_scores_of_one_process(project):
    changes = {"train.G_optimizer_type": "sgd", "train.G_optimizer_lr": 0.1, "datasets.train.segments": 4}
    project.train(changes | {"task": "whole"}).ok()
    project.train_on_ranks(2, changes)
    torch.testing.assert_close(project.load("4_G.pth"), project.load("4_G.pth", "whole"), rtol=0, atol=1e-6)
    assert project.metrics("test")[-1] == pytest.approx(project.metrics("test", "whole")[-1], abs=1e-5)


@pytest.mark.parametrize("recipe", ["small_cnn", "small_rnn", "resnet50_cnn", "resnet50_rnn"])
def test_recipes_pass_the_check(project, recipe):
    changes = {"netG.backbone": BACKBONE, "datasets.train.dataloader_batch_size": 2}
    for name in ("train", "test"):
        changes |= {f"datasets.{name}.dataroot": name, f"datasets.{name}.dataloader_num_workers": 0}
    text = project.train(changes, "--check", opt=ROOT / f"options/clips/{recipe}.json").ok().text
    assert "unknown key" not in text
