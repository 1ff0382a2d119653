"""Stacks, bands and deep images through training, scoring, `--input`, export and Python."""

import json
import math
import shutil

import numpy as np
import pytest
import tifffile
import torch

import kairkit
from kairkit.media.imageio import read_image, read_picture, write_image
from kairkit.run.report.html import read_data
from tests.support.harness import ROOT, Project
from tests.support.science import numbers, save_offset_network

BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def write_stack(project, name, stack, **layout):
    (path := project.folder / name).parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, stack, **layout)
    return stack


def pairs(project, **sections):
    block = {"dataset_type": "plain", "dataroot_H": "H", "dataroot_L": "L"}
    project.replace(datasets={"train": block | {"H_size": 16, "dataloader_batch_size": 4}, "test": block}, **sections)


@pytest.mark.parametrize(
    ("dtype", "data_range", "error", "protocol"),
    [
        ("uint16", None, 16, "16 bit; grey"),
        ("uint16", 4095, 1, "16 bit, from 0 to 4095; grey"),
        ("int16", [-1000, 3000], 2, "16 bit, from -1000 to 3000; grey"),
        ("float32", None, 2**-12, "float; grey"),
        ("float64", [0, 500], 0.125, "float, from 0 to 500; grey"),
    ],
)
def test_a_pair_is_scored_and_saved_at_its_depth(project, dtype, data_range, error, protocol):
    black, white = data_range if isinstance(data_range, list) else (0, data_range or {"u": 65535, "f": 1}[dtype[0]])
    clean = np.linspace(black, white - error, 400).astype(dtype).reshape(20, 20, 1)
    write_image(project.folder / "H/a.tif", clean)
    write_image(project.folder / "L/a.tif", noisy := (clean + error).astype(dtype))
    pairs(project, data_range=data_range)
    weights = save_offset_network(project.folder / "w.pth")
    scores = project.scores(None, "--model_path", weights, "--output", "out")
    assert scores["mean"]["psnr"] == pytest.approx(20 * math.log10((white - black) / error), abs=0.005)
    assert scores["protocol"].startswith(protocol)
    (result,) = (project.folder / "out/test").iterdir()
    found = read_picture(result).pixels
    assert result.name == ("a_E.png" if dtype == "uint16" else "a_E.tif") and found.dtype == dtype
    assert np.allclose(found, noisy, rtol=1e-6, atol=0)


def test_stacks_train_page_by_page_and_the_weights_keep_the_range(project):
    for side in "HL":
        stack = write_stack(project, f"{side}/a.tif", numbers((12, 24, 24), "uint16") >> 4, imagej=True)
    pairs(project, data_range=4095)
    workers = {"datasets.train.dataloader_num_workers": 1, "datasets.train.dataloader_start_method": "spawn"}
    assert "Number of train images: 12" in project.train({"task": "whole"}).ok().text
    project.train({"train.total_iter": 3, **workers}).ok()
    project.train().ok()
    project.assert_same_run(8)
    assert read_data(project.run() / "report.html")["protocol"].startswith("16 bit, from 0 to 4095")
    assert read_picture(project.run() / "images/a#12/a#12_8.png").pixels.dtype == np.uint16

    weights = project.models() / "8_G.pth"
    project.command("main_test", "--model_path", weights, "--input", "L", "--output", "out").ok()
    result = tifffile.imread(project.folder / "out/a.tif")
    model = kairkit.load(weights)
    with torch.no_grad():
        wanted = model.task.netG(torch.from_numpy(stack / np.float32(4095))[:, None])[:, 0].clamp(0, 1) * 4095
    assert result.dtype == np.uint16 and np.abs(result - wanted.numpy()).max() < 0.51
    assert np.array_equal(model(project.folder / "L/a.tif"), result)
    assert np.array_equal(model(stack[5]), result[5])
    with_range = project.scores()
    pairs(project, data_range=None)
    assert project.scores() == with_range
    assert "data_range 4095" in project.train({"task": "tuned", "path.pretrained_netG": str(weights)}).ok().text


def test_stacks_of_a_pair_need_as_many_pages(project):
    write_stack(project, "H/a.tif", numbers((6, 24, 24), "uint8"))
    write_stack(project, "L/a.tif", numbers((5, 24, 24), "uint8"))
    pairs(project)
    project.train().refused("has 6 pages", "has 5")


def test_a_missing_range_is_not_skipped_like_damage(project):
    write_stack(project, "floats/a.tif", np.linspace(-3, 70, 1600, dtype=np.float32).reshape(40, 40))
    changes = {"datasets.train.dataroot_H": ["train", "floats"], "datasets.train.skip_unreadable": True}
    project.train(changes).refused("from -3 to 70", "data_range")
    project.train(changes, "--check").refused("from -3 to 70", "data_range")
    project.train(changes | {"data_range": [70, -3]}).refused("data_range", "black the lower")
    project.train(changes | {"data_range": [-3, 70]}).ok()


def test_12_bits_without_a_range_get_a_hint(project):
    write_stack(project, "dim/a.tif", numbers((40, 40), "uint16") >> 4)
    assert "set data_range" in project.train({"datasets.train.dataroot_H": "dim"}).ok().text


@pytest.mark.parametrize(
    ("bands", "kind", "network"),
    [
        (2, "fdncnn", {"net_type": "fdncnn", "in_nc": 3, "nc": 4, "nb": 3}),
        (4, "dncnn", {"net_type": "dncnn", "nc": 4, "nb": 3}),
        (6, "sr", {"net_type": "compact", "nc": 4, "nb": 1}),
        (130, "srmd", {"net_type": "srmd", "in_nc": 146, "nc": 4, "nb": 3}),
    ],
)
def test_any_number_of_bands(project, bands, kind, network):
    scale = 2 if "sr" in kind else 1
    image = write_stack(project, "bands/a.tif", numbers((32, 40, bands), "uint16"), **BANDS)
    block = {"dataset_type": kind, "dataroot_H": "bands", "H_size": 16, "dataloader_batch_size": 2}
    network = {"in_nc": bands, "out_nc": bands} | network
    project.replace(n_channels=bands, scale=scale, netG=network, datasets={"train": block, "test": block})
    project.train({"train.total_iter": 2}).ok()
    assert tifffile.imread(project.run() / "images/a/a_2.tif").shape == image.shape
    assert read_data(project.run() / "report.html")["protocol"].startswith(f"16 bit; {bands} bands")
    project.command(
        "main_export", "--model_path", project.models() / "2_G.pth", "--format", "onnx", "--output", "net.onnx"
    ).ok()
    results = []
    for weights in (project.models() / "2_G.pth", project.folder / "net.onnx"):
        project.command("main_test", "--model_path", weights, "--input", "bands", "--output", "out").ok()
        results.append(tifffile.imread(project.folder / "out/a.tif").astype(int))
    assert results[0].shape == (32 * scale, 40 * scale, bands) and np.abs(results[0] - results[1]).max() <= 1
    assert np.array_equal(kairkit.load(project.models() / "2_G.pth")(image), results[0])
    refusal = project.test(None, "--input", "test/0.png", "--output", "out")
    assert refusal.status == 2 and f"has 3 bands, but n_channels is {bands}" in refusal.text


def test_a_classifier_takes_floats_and_pages(project):
    for name in ("cat", "dog"):
        (project.folder / "classes").mkdir(exist_ok=True)
        write_stack(project, f"classes/{name}/a.tif", 100 * numbers((5, 16, 16), "float32"))
    data = {"dataset_type": "classes", "dataroot": "classes", "image_size": 16, "dataloader_batch_size": 4}
    network = {"net_type": "classifier", "backbone": {"name": "convnet", "widths": [4], "strides": [2]}}
    project.replace(model="classify", n_channels=3, data_range=100, netG=network, datasets={"train": data})
    assert "Number of train images: 10" in project.train().ok().text
    text = project.command("main_test", "--model_path", project.models() / "8_G.pth", "--input", "classes").ok().text
    assert "dog/a#5.tif," in text


class TestInputRange:
    def level(self, project, *flags):
        write_image(project.folder / "in/a.png", np.full((16, 16), 100, np.uint8))
        project.command("main_test", *flags, "--input", "in", "--output", "out").ok()
        return read_image(project.folder / "out/a.png").mean()

    def test_foreign_weights_and_their_exports(self, project):
        flags = (
            "--model_path",
            save_offset_network(project.folder / "w.pth", offset=10),
            "--set",
            "netG.input_range=255",
        )
        assert self.level(project, *flags) == 90
        for kind, name in [("onnx", "w.onnx"), ("safetensors", "w.safetensors")]:
            project.command("main_export", *flags, "--format", kind).ok()
            assert self.level(project, "--model_path", name) == 90

    def test_trained_weights_keep_it(self, project):
        save_offset_network(project.folder / "w.pth", offset=10)
        changes = {"netG.input_range": 255, "path.pretrained_netG": "w.pth", "train.G_optimizer_lr": 1e-9}
        project.train(changes | {"train.total_iter": 2}).ok()
        project.train(changes).ok()
        for label in "GE":
            assert self.level(project, "--model_path", project.models() / f"8_{label}.pth") == 90
        project.test().refused("netG.input_range 255")

    @pytest.mark.parametrize("kind", ["FLOAT16", "DOUBLE"])
    def test_a_foreign_graph_of_another_precision(self, project, kind):
        from onnx import TensorProto, helper, save_model

        precision = getattr(TensorProto, kind)
        ends = [helper.make_tensor_value_info(name, precision, [1, 1, "h", "w"]) for name in "xy"]
        nodes, ten = [helper.make_node("Sub", ["x", "ten"], ["y"])], helper.make_tensor("ten", precision, [], [10])
        graph = helper.make_graph(nodes, "darker", ends[:1], ends[1:], [ten])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        save_model(model, project.folder / "w.onnx")
        assert self.level(project, "--opt", "opt.json", "--model_path", "w.onnx", "--set", "netG.input_range=255") == 90
        # An argument of the user's own class is inside the graph already.
        project.write("net.py", "from torch import nn\ndef Net(input_mean, input_std): return nn.Conv2d(1, 1, 1)")
        project.replace(netG={"net_type": "net.py:Net", "input_mean": [0.5], "input_std": [2], "input_range": 255})
        assert self.level(project, "--opt", "opt.json", "--model_path", "w.onnx") == 90


def test_a_run_of_format_1_keeps_its_files_pages_and_scores(tmp_path):
    stored = ROOT / "tests" / "stored_runs" / "format_1"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    project, stack = Project(tmp_path, json.loads((stored / "opt.json").read_text())), numbers((5, 40, 48), "uint16")
    for folder in ("train", "test"):  # the same pixels, as the first of several channels of 16 bits
        first = read_image(tmp_path / folder / "0.png", 1)[..., 0] * np.uint16(257)
        (tmp_path / folder / "0.png").unlink()
        write_stack(project, f"{folder}/0.tif", np.stack([first, ~first, first // 2]), imagej=True)
        np.save(tmp_path / folder / "more.npy", stack)
    assert "1 .npy" in project.train({"train.total_iter": 6}).ok().text
    assert "Number of train images: 3" in project.train().ok().text  # from a checkpoint of today's format
    expected = torch.load(stored / "expected_8_G.pth", weights_only=True)
    torch.testing.assert_close(project.load("8_G.pth"), expected, atol=1e-5, rtol=1e-4)
    assert read_data(project.run() / "report.html")["protocol"].startswith("8 bit")
    assert "Number of train images: 10" in project.train({"task": "new"}).ok().text


def test_a_cropped_pair_is_announced(project):
    write_image(project.folder / "H/a.png", numbers((41, 40), "uint8"))
    write_image(project.folder / "L/a.png", numbers((20, 20), "uint8"))
    block = {"dataset_type": "sr", "dataroot_H": "H", "dataroot_L": "L", "H_size": 16}
    project.replace(scale=2, datasets={"train": block}, netG={"net_type": "compact", "in_nc": 1, "out_nc": 1, "nb": 1})
    assert "They are cropped" in project.train({"train.total_iter": 1}).ok().text
