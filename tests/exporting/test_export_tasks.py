"""Each task exports, or is refused with the reason."""

import pytest
import torch

from kairkit.exporting import formats
from kairkit.nn.onnx import OnnxNetwork
from tests.support.contrastive_parts import CONVNET, class_project
from tests.support.exporting import fold_wrongly, run_export
from tests.support.harness import Project, draw_photos
from tests.support.videos import draw_videos

pytest.importorskip("onnxscript")


def test_a_classifier_exports_in_every_format(project):
    for seed, name in enumerate(("cat", "dog", "eel")):
        draw_photos(project.folder / "classes" / name, 4, seed=seed)
    data = {"dataset_type": "classes", "dataroot": "classes", "image_size": 16, "dataloader_batch_size": 6}
    netG = {"net_type": "classifier", "backbone": {"name": "convnet", "widths": [8, 8], "strides": [1, 2]}}
    project.replace(model="classify", n_channels=3, datasets={"train": data, "test": data}, netG=netG)
    project.train().ok()
    weights = project.models() / "8_G.pth"
    source = project.scores(None, "--model_path", weights)["mean"]
    for kind, name in [("fused", "a.pth"), ("safetensors", "a.safetensors"), ("onnx", "a.onnx")]:
        run_export(project, kind, "--model_path", weights, "--output", name).ok()
        assert project.scores(None, "--model_path", name)["mean"] == pytest.approx(source, abs=1e-4)
    torch.save(dict(torch.load(weights)), project.folder / "foreign.pth")
    gone = {"datasets.test.dataroot": "gone", "datasets.test.image_size": None}
    checked = run_export(project, "fused", "--opt", "opt.json", "--model_path", "foreign.pth", changes=gone).ok()
    assert "3 x 16 x 16" in checked.text
    larger = {"datasets.train.image_size": 20}  # calibration brings these to the size of the test
    text = run_export(project, "int8", "--opt", "opt.json", "--output", "b.onnx", changes=larger).ok().text
    assert "Cost in top1" in text
    project.command("main_test", "--model_path", "b.onnx", "--input", "test", "--output", "out").ok()
    assert "0.png" in next((project.folder / "out").glob("*.csv")).read_text()
    project.test({"datasets.test.image_size": 24}, "--model_path", "a.onnx").refused("batch x 3 x 16 x 16")


@pytest.mark.parametrize(("task", "kind"), [("simclr", "int8"), ("moco", "onnx")])
def test_an_encoder_exports_its_features(tmp_path, task, kind):
    project = class_project(tmp_path, task)
    project.train().ok()
    weights = project.models() / "4_G.pth"
    run_export(project, "fused", "--model_path", weights, "--output", "a.pth").ok()
    source = ("--opt", "opt.json") if kind == "int8" else ("--model_path", weights)
    text = run_export(project, kind, *source, "--output", "a.onnx").ok().text
    assert OnnxNetwork(tmp_path / "a.onnx")(torch.rand(3, 3, 16, 16)).shape == (3, CONVNET["widths"][-1])
    if kind == "int8":
        assert "Cost in knn_top1" in text
    else:
        own, *exported = (project.scores(None, "--model_path", name)["mean"] for name in (weights, "a.pth", "a.onnx"))
        assert exported == [own, own]


def test_a_burst_denoiser_exports_for_any_number_of_frames(tmp_path):
    project = class_project(tmp_path, "burst")
    backbone = {"name": "convnet", "widths": [4], "strides": [2]}
    project.replace(netG={"net_type": "burst", "backbone": backbone, "widths": [4, 4]})
    project.train().ok()
    weights = project.models() / "4_G.pth"
    for kind, name in [("fused", "a.pth"), ("onnx", "a.onnx")]:
        run_export(project, kind, "--model_path", weights, "--output", name).ok()
        own, exported = (project.scores({"datasets.test.N": 6}, "--model_path", path) for path in (weights, name))
        assert exported["mean"]["psnr"] == pytest.approx(own["mean"]["psnr"], abs=1e-3)


def test_a_gan_exports_its_generator(project):
    gan = {"gan_type": "gan", "F_lossfn_weight": 0, "D_lossfn_weight": 0.1, "total_iter": 2}
    netD = {"net_type": "discriminator_patchgan", "in_nc": 1, "base_nc": 4, "n_layers": 1}
    project.replace(model="gan", netD=netD, train=project.options["train"] | gan)
    project.train().ok()
    run_export(project, "onnx", "--opt", "opt.json", "--output", "a.onnx").ok()
    assert project.scores(None, "--model_path", "a.onnx")["mean"] == pytest.approx(project.scores()["mean"], abs=1e-3)


@pytest.mark.parametrize(("task", "reason"), [("clips", "lack the backbone"), ("grounding", "LSTM")])
def test_clips_and_grounding_export_as_weights_only(tmp_path, monkeypatch, task, reason):
    if task == "clips":
        data = {"dataroot": "videos", "image_size": 16}
        draw_videos(tmp_path / "videos", 1)
        netG = {"net_type": "rnn", "hidden": 4}
    else:
        data = {"synthetic_scenes": 2, "resize_img": 16}
        netG = {"net_type": "zsgnet", "levels": [5, 5], "nc": 4, "nb": 1, "emb_dim": 4, "lstm_dim": 4}
    data |= {"dataset_type": task, "dataloader_batch_size": 2}
    options = {"task": "run", "model": task, "gpu_ids": [], "train": {"total_iter": 1, "manual_seed": 1}}
    options |= {"datasets": {"train": data, "test": data}, "netG": netG | {"backbone": CONVNET}}
    project = Project(tmp_path, options)
    project.train().ok()
    for kind in ("onnx", "int8"):
        run_export(project, kind, "--opt", "opt.json").refused(f'"{netG["net_type"]}"', reason)
    source = project.scores()["mean"]
    for kind, name in [("fused", "a.pth"), ("safetensors", "a.safetensors")]:
        run_export(project, kind, "--opt", "opt.json", "--output", name).ok()
        assert project.scores(None, "--model_path", name)["mean"] == pytest.approx(source, abs=1e-3)
    monkeypatch.setattr(formats, "fold_batchnorm", fold_wrongly)
    run_export(project, "fused", "--opt", "opt.json").refused("differs", status=1)
