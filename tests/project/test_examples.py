"""The example tasks, and the parts of the base that they rest on."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import kairkit
from kairkit.core.errors import InputError
from kairkit.media.imageio import read_image
from kairkit.media.masks import UNLABELLED, read_mask
from models.select_network import build_network
from tests.support.harness import ROOT, Project, draw_photos

SEGMENT, DISTIL = (ROOT / "examples" / f"{name}.json" for name in ("segment", "distil"))
COLOURS = np.array([(30, 30, 30), (220, 40, 40), (40, 40, 220)])
SMALL = {
    "netG.nc": [8, 8, 8, 8],
    "datasets.train.H_size": 16,
    "datasets.train.void": 255,
    "datasets.train.dataloader_batch_size": 4,
    "train.G_optimizer_lr": 1e-2,
    "train.manual_seed": 0,
    "train.total_iter": 40,
}


@pytest.mark.parametrize("name", ["colorize", "distil", "segment"])
def test_an_example_is_short(name):
    assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) <= (25 if name == "colorize" else 60)


def draw_scenes(folder, sizes, seed):
    """Blocks whose colour is their class. The masks have a palette, and a void first row."""
    rng = np.random.default_rng(seed)
    for part in ("images", "masks"):
        (folder / part).mkdir(parents=True)
    for number, (height, width) in enumerate(sizes):
        classes = rng.integers(0, 3, (6, 6)).repeat(6, 0).repeat(6, 1)[:height, :width].astype(np.uint8)
        pixels = COLOURS[classes] + rng.integers(-30, 30, (height, width, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / f"{number}.bmp")
        classes[0] = 255
        mask = Image.fromarray(classes)
        mask.putpalette(rng.integers(0, 256, 768).tolist())
        mask.save(folder / "masks" / f"{number}.png")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("segment"))
    draw_scenes(project.folder / "scenes/train", [(32, 32), (30, 36), (12, 20)], seed=0)
    draw_scenes(project.folder / "scenes/val", [(21, 35), (32, 24)], seed=1)
    assert "WARNING" not in project.train(SMALL, opt=SEGMENT).ok().text.upper()
    return project


def test_the_masks_of_input_have_the_miou_of_validation(segmenter):
    text = segmenter.test(SMALL, "--input", "scenes/val/images", "--output", "found", opt=SEGMENT).ok().text
    assert "WARNING" not in text.upper()
    true, found = (
        np.concatenate([np.array(Image.open(segmenter.folder / folder / f"{n}.png"))[1:].ravel() for n in range(2)])
        for folder in ("scenes/val/masks", "found")
    )
    iou = [100 * ((true == c) & (found == c)).sum() / ((true == c) | (found == c)).sum() for c in range(3)]
    scores = segmenter.scores(SMALL, opt=SEGMENT)
    assert list(scores["iou"].values()) == pytest.approx(iou) and min(iou) > 80
    assert scores["mean"]["miou"] == pytest.approx(np.mean(iou)) == segmenter.metrics("test", "segment")[-1]["miou"]


def test_deep_images_stacks_and_arrays_give_the_same_mask(segmenter, monkeypatch):
    photo = read_image(segmenter.folder / "scenes/val/images/0.bmp")
    (own := segmenter.folder / "own").mkdir()
    tifffile.imwrite(own / "deep.tif", photo.astype(np.uint16) * 257)
    tifffile.imwrite(own / "stack.tif", np.stack([photo, photo]), photometric="rgb")
    Image.fromarray(photo).convert("RGBA").save(own / "alpha.png")
    segmenter.test(SMALL, "--input", "own", "--output", "masks", opt=SEGMENT).ok()
    monkeypatch.chdir(segmenter.folder)
    mask = kairkit.load(segmenter.models("segment") / "40_G.pth", SEGMENT, {"netG.nc": [8] * 4})(photo)
    assert mask.dtype == np.uint8 and mask.shape == photo.shape[:2] and set(mask.ravel()) == {0, 1, 2}
    written = [np.array(Image.open(f"masks/{name}.png")) for name in ("deep", "alpha")]
    assert all(np.array_equal(mask, other) for other in (*written, *tifffile.imread("masks/stack.tif")[..., 0]))


def test_only_a_key_that_the_dataset_does_not_name_is_in_doubt(segmenter):
    text = segmenter.train(SMALL | {"datasets.train.viod": 0}, "--check", opt=SEGMENT).ok().text
    assert text.upper().count("WARNING") == 1 and "datasets.train.viod: not a key" in text


def test_a_segmenter_resumes_exactly(segmenter):
    short = SMALL | {"train.G_scheduler_t_max": 4, "train.checkpoint_print": 1, "train.E_decay": 0.5}
    for task, steps in (("whole", 4), ("run", 2), ("run", 4)):
        segmenter.train(short | {"task": task, "train.total_iter": steps}, opt=SEGMENT).ok()
    segmenter.assert_same_run(4)


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.array([[0, 2, 9]], np.uint8), [0, 2, UNLABELLED]),
        (np.array([[0, 2, 9]], np.uint16), [0, 2, UNLABELLED]),
        (np.array([[False, True, True]]), [0, 1, 1]),
        (np.array([[[1] * 3, [2] * 3, [0] * 3]], np.uint8), [1, 2, 0]),
        (np.array([[[1, 0, 0]] * 3], np.uint8), "is no mask"),
        (np.array([[0, 255, 0]], np.uint8), "holds the value 255"),
        (np.array([[0, 1]], np.uint8), "is 2x1, but its image is 3x1"),
    ],
)
def test_a_mask_is_read_or_refused(tmp_path, pixels, expected):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    if isinstance(expected, list):
        assert read_mask(tmp_path / "mask.png", (1, 3, 3), 3, void=9).ravel().tolist() == expected
    else:
        with pytest.raises(InputError, match=expected):
            read_mask(tmp_path / "mask.png", (1, 3, 3), 3, void=9)


def test_a_damaged_palette_mask_is_named(tmp_path):
    draw_scenes(tmp_path, [(32, 32)], seed=0)
    path = tmp_path / "masks/0.png"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"0\.png"):
        read_mask(path, (32, 32), 3, 255)


def test_black_and_white_are_two_classes_unless_white_is_void(tmp_path):
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(path := tmp_path / "mask.png")
    assert [read_mask(path, (1, 2), 2, void).ravel().tolist() for void in (None, 255)] == [[0, 1], [0, UNLABELLED]]


OWN = """
import torch
from models.model_base import ModelBase
from models.select_network import define_G
from models.model_plain import ModelPlain

class Flow(ModelPlain):
    def result_to_values(self, result):
        return torch.cat([result, -100 * result], 1)

class Large(ModelPlain):
    def result_to_values(self, result):
        return result[:, 0].long() + 300

class Residual(ModelPlain):
    def compute_losses(self):
        self.E = self.netG(self.L) + self.L
        return {"G_loss": self.pixel_loss()}

class Noisier(ModelPlain):
    def compute_losses(self):
        self.E = self.netG(self.L + torch.randn_like(self.L)).clamp(0, 1)
        return {"G_loss": self.pixel_loss()}

class Depth(ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def compute_losses(self):
        self.E, self.H = self.netG(self.batch["L"]), 2 + 8 * self.batch["H"]
        return {"depth_loss": (self.E - self.H).abs().mean()}

class Masked(ModelPlain):
    def compute_losses(self):
        return {"G_loss": self.netG(self.batch["mask"]).mean()}
"""


def test_floats_are_written_unclipped_and_whole_numbers_never_wrap(project):
    project.write("own.py", OWN)
    project.train({"model": "own.py:Flow", "train.total_iter": 1}).ok()
    project.test({"model": "own.py:Flow"}, "--input", "test", "--output", "out").ok()
    flow = tifffile.imread(project.folder / "out/0.tif")
    assert flow.shape == (40, 48, 2) and np.array_equal(flow[..., 1], -100 * flow[..., 0]) and flow.min() < -10
    project.test({"model": "own.py:Large"}, "--input", "test", "--output", "out").refused("torch.int32")


@pytest.mark.parametrize(("task", "warnings"), [("Residual", 1), ("Noisier", 0)])
def test_training_another_result_than_validation_runs_is_noticed(project, task, warnings):
    project.write("own.py", OWN)
    text = project.train({"model": f"own.py:{task}", "train.total_iter": 2}).ok().text
    assert text.count("trains an E that is not netG's output") == warnings


def test_a_target_that_scores_would_clip_is_named_and_the_loss_decides(project):
    changes = {"model": "own.py:Depth", "train.total_iter": 4, "test.metrics": ["psnr"]}
    project.write("own.py", OWN)
    text = project.train(changes).ok().text
    assert "clip to [0, 1]" in text and "not a key" not in text
    assert next(iter(project.scores(changes)["mean"])) == "depth_loss"
    assert "clip to" not in project.test(changes | {"test.quantize": False}).ok().text


def test_the_entries_of_a_batch_are_told(project):
    entries = "L (6 x 1 x 16 x 16 float32)"
    assert entries in project.train(None, "--check").ok().text
    project.write("own.py", OWN)
    project.train({"model": "own.py:Masked"}).refused("own.py, line", "has no 'mask'", entries)


FLOW = """
import torch
from models.model_base import ModelBase
from models.select_network import define_G
{manual}
class Task(ModelFlow):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def compute_losses(self):
        return dict(G_loss=self.netG(*[self.batch["H"].repeat(1, 3, 1, 1)] * 2).abs().mean())

class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(6, 2, 1)

    def forward(self, *frames):
        return super().forward(torch.cat(frames, 1))
"""


def test_the_manuals_task_for_pairs_of_files(project, monkeypatch):
    page = (ROOT / "docs/new-task.md").read_text(encoding="utf-8")
    project.write(
        "flow.py", FLOW.format(manual=next(b for b in page.split("```") if "ModelFlow" in b)[len("python") :])
    )
    project.replace(model="flow.py:Task", netG={"net_type": "flow.py:Net"})
    project.train({"train.total_iter": 1}).ok()
    for name, count in (("first", 2), ("second", 1)):
        draw_photos(project.folder / "pairs" / name, count, seed=count)
    project.test(None, "--input", "pairs").refused("needs --output")
    project.test(None, "--input", "pairs", "--output", "out").refused("1 of the files")
    monkeypatch.chdir(project.folder)
    flow = kairkit.load(options="opt.json")([read_image(f"pairs/{name}/0.png") for name in ("first", "second")])
    assert flow.shape == (40, 48, 2) and np.allclose(tifffile.imread("out/0.tif"), flow)


@pytest.fixture
def student(project):
    """A teacher with BatchNorm, and the changes that make a student of it."""
    project.train({"task": "teacher", "netG.act_mode": "BR", "train.total_iter": 2}).ok()
    changes = {"datasets.train.dataroot_H": "train", "datasets.test.dataroot_H": "test", "datasets.train.H_size": 16}
    changes |= {"task": "run", "netG.nc": 4, "netG.nb": 2, "train.manual_seed": 0, "train.checkpoint_print": 1}
    return changes | {"train.teacher_weights": "runs/teacher/models/2_G.pth", "train.G_scheduler_t_max": 30}


def test_a_student_follows_its_teacher_and_needs_it_for_nothing_else(project, student, monkeypatch):
    monkeypatch.chdir(project.folder)
    stored = project.load("2_G.pth", "teacher")
    stored[list(stored)[-1]] -= 0.3  # so that it is brighter than any target
    torch.save(dict(stored), "foreign.pth")
    brightness = []
    for weight in (0, 20):
        changes = student | {"task": f"by_{weight}", "train.teacher_loss_weight": weight, "train.total_iter": 30}
        changes |= {"train.teacher_weights": "foreign.pth", "train.G_optimizer_lr": 0.02}
        project.train(changes, opt=DISTIL).ok()
        text = project.test(changes | {"train.teacher_weights": "gone.pth"}, "--output", "out", opt=DISTIL).ok().text
        assert "WARNING" not in text.upper()
        brightness.append(read_image("out/test/0_E.png").mean() / 255)
    assert brightness[1] - brightness[0] > 0.15


def test_a_student_resumes_exactly_and_its_teacher_stays(project, student, monkeypatch):
    for task, steps in (("whole", 4), ("run", 2), ("run", 4)):
        project.train(student | {"task": task, "train.total_iter": steps}, opt=DISTIL).ok()
    project.assert_same_run(4)
    monkeypatch.chdir(project.folder)
    task = kairkit.load(project.models() / "4_G.pth", DISTIL, student).task
    teacher = task.load_frozen(student["train.teacher_weights"]).train()
    teacher(torch.rand(2, 1, 8, 8))
    torch.testing.assert_close(teacher.module.state_dict(), project.load("2_G.pth", "teacher"), atol=0, rtol=0)
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    with pytest.raises(InputError, match="another shape"):
        task.load_frozen(student["train.teacher_weights"], build_network({"net_type": "dncnn"}))
    project.train(student | {"task": "new", "train.teacher_weights": "gone.pth"}, opt=DISTIL).refused("gone.pth")
