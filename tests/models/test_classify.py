"""The classification task through its commands, on synthetic pictures whose class is their colour."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from data.dataset_classes import list_classes
from data.select_dataset import define_Dataset
from kairkit.config.options import read_layers
from kairkit.core.errors import InputError
from kairkit.media.csv_files import write_csv
from kairkit.media.preparation import preparation_of, prepare
from kairkit.metrics.classes import score_logits, summarize_classes
from models.select_network import define_G
from tests.support.harness import ROOT, Project

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
CONVNET = {"name": "convnet", "widths": [6, 8]}
RESNET = {"name": "resnet18", "width": 4, "stem": "cifar"}
OPTIONS = {
    "task": "run",
    "model": "classify",
    "gpu_ids": [],
    "path": {"root": "runs"},
    "datasets": {
        "train": {"dataset_type": "classes", "dataroot": "train", "image_size": 16, "dataloader_batch_size": 6},
        "test": {"dataset_type": "classes", "dataroot": "val", "resize": 18, "dataloader_batch_size": 2},
    },
    "netG": {"net_type": "classifier", "backbone": CONVNET},
    "train": {
        "label_smoothing": 0.1,
        "G_optimizer_type": "sgd",
        "G_optimizer_lr": 0.2,
        "G_scheduler_type": "cosine",
        "G_scheduler_warmup": 2,
        "G_scheduler_t_max": 30,
        "manual_seed": 1,
        "total_iter": 30,
        "checkpoint_print": 1,
        "checkpoint_save": 30,
        "checkpoint_test": 30,
    },
}
SHORT = {"train.total_iter": 4, "train.checkpoint_save": 2, "train.checkpoint_test": 2}


def draw_classes(folder, count, seed):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.array(colour) + rng.integers(-40, 40, (20, 24 + index, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{name}{index}.png")


def make_project(folder):
    draw_classes(folder / "train", 4, seed=0)
    draw_classes(folder / "val", 3, seed=1)
    return Project(folder, OPTIONS)


@pytest.fixture
def project(tmp_path):
    made = make_project(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    trained = make_project(tmp_path_factory.mktemp("trained"))
    trained.train().ok()
    return trained.models() / "best" / "best_G.pth"


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_it_learns_and_a_class_missing_from_validation_shifts_nothing(project, weights):
    shutil.rmtree(project.folder / "val" / "blue")
    scores = project.scores(None, "--model_path", weights, "--output", "out")
    assert scores["mean"]["top1"] == scores["mean"]["top5"] == 100
    assert scores["per_class"] == {"green": 100, "red": 100}
    assert scores["classes"] == list(COLOURS)
    assert scores["confusion_matrix"] == [[0, 0, 0], [0, 3, 0], [0, 0, 3]]
    assert (project.folder / "out" / "test" / "confusion_E.png").is_file()


def test_scores_by_hand():
    classes = list("abcdefg")
    logits = torch.arange(7.0).flip(0).repeat(4, 1)  # always a, then b, ...
    scores = score_logits(logits, torch.tensor([0, 0, 4, 5]), classes)
    summary = summarize_classes([dict(zip(scores, values)) for values in zip(*scores.values())], classes)
    assert (summary["top1"], summary["top5"]) == (50, 75)
    assert summary["loss"] == pytest.approx(logits[0].logsumexp(0) - (6 + 6 + 2 + 1) / 4)
    assert summary["per_class"] == {"a": 100, "e": 0, "f": 0}
    assert [row[0] for row in summary["confusion_matrix"]] == [2, 0, 0, 0, 1, 1, 0]
    assert score_logits(torch.full((1, 7), torch.nan), torch.tensor([0]), classes)["top5"] == 0


def test_the_weights_alone_label_files_as_validation_does(project, weights):
    losses = {item["name"]: item["loss"] for item in project.scores(None, "--model_path", weights)["items"]}
    shutil.copy(project.folder / "val" / "red" / "red0.png", project.folder / "val" / "=1+1.png")
    (project.folder / "val" / "broken.png").write_bytes(b"no picture")
    command = ("main_test", "--model_path", weights, "--input", "val")
    assert "broken.png" in project.command(*command, "--output", "out").refused("1 of the files").text
    formula, *rows = read_csv(project.folder / "out" / "predictions.csv")
    assert (formula["file"], formula["class"]) == ("'=1+1.png", "red") and len(rows) == 9
    for row in rows:
        folder, name = row["file"].split("/")
        assert row["class"] == folder
        assert float(row["probability"]) == pytest.approx(np.exp(-losses[name]), abs=2e-6)

    assert "red0.png,red," in project.command(*command[:-1], "val/red/red0.png").ok().text
    project.command(*command[:-1], "val/red", "--output", "out/predictions.csv").ok()
    notes = project.write("notes.csv", "mine")
    project.command(*command, "--output", notes).refused("other than predictions")
    assert notes.read_text() == "mine"


def test_no_cell_can_act_as_a_formula(tmp_path):
    texts = ["=a", "+a", "-a", "@a", " =a", "\t=a", "\r=a", "a;=b", 'a;"=b', "\uff1da"]
    write_csv(tmp_path / "x.csv", ["=h"], [[text] for text in [*texts, "a-b,c é", -1.5]])
    cells = [row["'=h"] for row in read_csv(tmp_path / "x.csv")]
    assert cells[-2:] == ["a-b,c é", "-1.5"]
    for text, cell in zip(texts, cells):
        assert cell.replace("'", "") == text
        assert all(part.strip(' "')[:1] in "'a" for part in cell.replace("\t", ";").replace("\r", ";").split(";"))


def test_foreign_weights_take_classes_and_size_from_the_training_block(project, weights):
    shutil.rmtree(project.folder / "val" / "blue")
    torch.save({"model_state_dict": dict(torch.load(weights)), "top1": 1.0}, project.folder / "foreign.pth")
    ours, foreign = (project.scores(None, "--model_path", path)["mean"] for path in (weights, "foreign.pth"))
    assert foreign == ours
    assert "red0.png,red," in project.test(None, "--model_path", "foreign.pth", "--input", "val/red").ok().text


@pytest.mark.parametrize(
    "backbone", [CONVNET, {**RESNET, "variant": "quant", "calibration_batches": 3}], ids=["convnet", "quant"]
)
def test_a_resume_is_exact(project, backbone):
    project.replace(netG={"net_type": "classifier", "backbone": backbone, "standardize": True})
    changes = {**SHORT, "train.E_decay": 0.5, "datasets.train.auto_augment": "trivial", "datasets.train.erase": 0.5}
    project.train({**changes, "task": "whole"}).ok()
    project.train({**changes, "train.total_iter": 2}).ok()
    assert "Resuming from step 2" in project.train(changes).ok().text
    project.assert_same_run(4)


def test_two_ranks_resume_exactly_and_count_each_sample_once(project):
    project.train_on_ranks(2, {**SHORT, "task": "whole"})
    project.train_on_ranks(2, {**SHORT, "train.total_iter": 2})
    project.train_on_ranks(2, SHORT)
    project.assert_same_run(4)
    alone, shared = project.scores(SHORT)["mean"], project.metrics("test")[-1]
    assert alone == pytest.approx({name: shared[name] for name in alone})


def test_two_ranks_train_as_one_process_without_batchnorm(project):
    project.replace(netG={"net_type": "classifier", "backbone": {**RESNET, "variant": "fused"}})
    changes = {**SHORT, "train.G_optimizer_lr": 0.01}
    project.train({**changes, "task": "whole"}).ok()
    project.train_on_ranks(2, changes)
    torch.testing.assert_close(project.load("4_G.pth"), project.load("4_G.pth", "whole"))


@pytest.mark.parametrize("frozen", [True, False])
def test_a_backbone_file_starts_a_probe_or_a_fine_tune(project, weights, frozen):
    start = {key: tensor for key, tensor in torch.load(weights).items() if not key.startswith("fc.")}
    torch.save({"encoder": {f"module.resnet.{key}": tensor for key, tensor in start.items()}}, project.folder / "a.pkl")
    changes = {"path.backbone_init_from": "a.pkl", "netG.backbone.frozen": frozen, "netG.standardize": True}
    project.train({**changes, "train.G_optimizer_wd": 0.01}).ok()
    end = project.load("30_G.pth")
    assert {torch.equal(end[key], tensor) for key, tensor in start.items()} == {frozen}
    assert project.metrics("test")[-1]["top1"] == 100


def test_a_file_of_a_backbone_with_other_strides_is_refused(project, weights):
    project.test({"netG.backbone.strides": [1, 2]}, "--model_path", weights).refused("netG.backbone.strides [2, 2]")
    changes = {"netG.backbone.downsample": "maxpool", "path.backbone_init_from": str(weights)}
    project.train(changes).refused("netG.backbone.downsample")


def test_from_floating_point_to_calibrated_and_fine_tuned_8_bits(project):
    project.replace(netG={"net_type": "classifier", "backbone": RESNET})
    project.train({"train.G_optimizer_lr": 0.05}).ok()
    exact = project.scores()["mean"]
    assert project.scores({"netG.backbone.variant": "fused"})["mean"] == pytest.approx(exact, abs=1e-4)
    project.test({"netG.backbone.variant": "tf"}).refused("netG.backbone.variant")
    quant = {"netG.backbone.variant": "quant", "path.init_from": "runs/run/models/30_G.pth", **SHORT}
    project.test(quant).refused("no scales")

    project.train({**quant, "task": "calibrated", "train.G_optimizer_lr": 0}).ok()
    rounded = project.scores({**quant, "task": "calibrated"})["mean"]
    assert rounded["top1"] == exact["top1"] and 0 < abs(rounded["loss"] - exact["loss"]) < 0.02
    singly = project.scores({**quant, "task": "calibrated", "datasets.test.dataloader_batch_size": 1})["mean"]
    assert singly == pytest.approx(rounded, abs=1e-3)

    project.train({**quant, "task": "tuned", "train.G_optimizer_lr": 1e-3}).ok()
    before, after = (project.load("4_G.pth", task)["conv1.weight"] for task in ("calibrated", "tuned"))
    assert not torch.equal(before, after)
    project.command("main_test", "--model_path", project.models("tuned") / "4_G.pth", "--input", "val").ok()


def test_a_users_backbone_trains_but_is_never_run_on_a_files_word(project):
    project.write("own.py", "from torch import nn\ndef Own(width): return nn.Sequential(nn.Conv2d(3, width, 3))")
    project.replace(netG={"net_type": "classifier", "backbone": {"name": "own.py:Own", "arguments": {"width": 5}}})
    project.train(SHORT).ok()
    assert project.load("4_G.pth")["linear_head.weight"].shape == (3, 5)
    project.test().ok()
    alone = project.command("main_test", "--model_path", project.models() / "4_G.pth", "--input", "val")
    alone.refused("trained with own.py:Own", "Give --opt")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"netG.backbone.widht": 3, "train.label_smoothing": 2}, ["2 faults", 'Did you mean "width', "smoothing"]),
        ({"netG.num_classes": 2}, ["netG.num_classes", "3 classes"]),
        ({"datasets.train.dataroot": "train/red"}, ["no class", "one folder for each class"]),
        ({"datasets.test.resize": 8}, ["resize", "at least image_size"]),
        ({"datasets.test.classes": ["red", "green", "blue"]}, ["differ from those of the training"]),
    ],
)
def test_wrong_options_are_explained(project, changes, words):
    project.train(changes, "--check").refused(*words)


def test_folders_are_listed_by_class(project):
    train, val = (str(project.folder / name) for name in ("train", "val"))
    assert list_classes([train, val + "/"]).labels == [*np.repeat(range(3), 4), *np.repeat(range(3), 3)]
    assert list_classes(val, ["red", "x", "blue", "green"]).labels[::3] == [2, 3, 0]
    assert list_classes(val + "/red", flat=True).labels is None
    with pytest.raises(InputError, match=r'does not know: red\. Did you mean "Red"'):
        list_classes(val, ["blue", "green", "Red"])


@pytest.mark.parametrize("crop", ["resized", "padded", "centre"])
def test_any_kind_of_file_gives_rgb_of_one_size(project, crop):
    folder = project.folder / "train" / "red"
    for mode, name in {"L": "a.JPEG", "CMYK": "b.jpg", "RGBA": "c.png", "I;16": "d.png"}.items():
        Image.new(mode, (9, 40), 200).save(folder / name)
    (folder / "notes.txt").write_text("stray")
    block = {"dataset_type": "classes", "dataroot": folder.parent, "phase": "train", "image_size": 16}
    dataset = define_Dataset({**block, "crop": crop, "auto_augment": "rand", "erase": 0.5})
    samples = torch.stack([dataset[index]["L"] for index in range(len(dataset))])
    assert samples.shape == (16, 3, 16, 16) and samples.dtype == torch.float32
    assert samples.min() >= 0 and 0.5 < samples.max() <= 1


def test_the_preparation_is_imagenets():
    from torchvision import transforms

    preparation = preparation_of({})
    assert preparation == {"image_size": 224, "resize": 256, "interpolation": "bilinear"}
    assert preparation_of({"image_size": 448, "meta": {"preparation": preparation}})["resize"] == 512
    pixels = np.random.default_rng(0).integers(0, 256, (375, 500, 3), dtype=np.uint8)
    usual = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])
    torch.testing.assert_close(prepare(pixels, preparation), usual(Image.fromarray(pixels)), rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize("name", sorted({p.stem for p in (ROOT / "options/classify").glob("*.json")} - {"default"}))
def test_a_recipe_passes_its_check(project, name):
    path = ROOT / "options" / "classify" / f"{name}.json"
    assert name in ("small", "finetune") or "Not run to the end" in path.read_text()
    recipe, changes = read_layers(path).values, {"datasets.train.image_size": 32}
    for block, folder in {"train": "train", "test": "val"}.items():
        own = {"dataroot": folder, "dataloader_batch_size": 2, "dataloader_num_workers": 0}
        changes |= {f"datasets.{block}.{key}": value for key, value in own.items()}
    if name != "small":
        changes |= {"netG.backbone.name": "resnet50", "netG.backbone.width": 4}
    if "init_from" in recipe["path"]:
        block = {"net_type": "classifier", "backbone": {"name": "resnet50", "width": 4}, "num_classes": 3}
        torch.save(define_G({"netG": block}).state_dict(), project.folder / "start.pth")
        changes["path.init_from"] = "start.pth"
    text = project.train(changes, "--check", opt=path).ok().text
    assert ".json, line" not in text, text
