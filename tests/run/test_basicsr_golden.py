"""BasicSR's real option files, and its recorded trajectories and rates."""

import json
import math
import runpy

import numpy as np
import pytest
import torch

from kairkit.config.options import dict_to_nonedict, read_layers, resolve
from main_train import declarations
from models.select_model import define_Model
from models.select_network import define_G
from tests.run.test_training_golden import read_case, under
from tests.support.basicsr import TINY, furnish, write_options
from tests.support.recipes import write_formula_vgg

FILES = [
    *("basicsr/test_ESRGAN_x4", "basicsr/test_MSRResNet_x4_woGT", "basicsr/train_EDSR_Mx2", "basicsr/train_ESRGAN_x4"),
    *("basicsr/train_MSRResNet_x4", "basicsr/train_SwinIR_SRx2_scratch", "hat/HAT_tile_example"),
    *("hat/train_HAT-S_SRx2_from_scratch", "nafnet/NAFNet-width32", "realesrgan/finetune_realesrgan_x4plus_pairdata"),
    *("realesrgan/train_realesrgan_x4plus", "realesrgan/train_realesrnet_x2plus"),
]


@pytest.fixture(scope="module")
def torch_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch") / "hub/checkpoints"
    folder.mkdir(parents=True)
    return write_formula_vgg(folder / "vgg19-dcbb9e9d.pth").parents[2]


@pytest.fixture(autouse=True)
def local_vgg(torch_home, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(torch_home))


@pytest.fixture
def in_float64():
    """In float32, the last bit of a target decides on which side of a kink `realesrgan_paired` goes on."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def build(path):
    opt = resolve(read_layers(path), path, True, lambda opt: (d for d in declarations(opt) if "datasets" not in d.path))
    return define_Model(dict_to_nonedict(opt))


def test_no_file_is_left_out_and_that_of_redux_is_refused(reference, project):
    found = {f"{path.parent.name}/{path.stem}" for path in (reference / "basicsr/options").glob("*/*.yml")}
    assert found == {*FILES, "redux/SPAN_OTF_gan"}
    project.train(opt=reference / "basicsr/options/redux/SPAN_OTF_gan.yml").refused("model_type", "traiNNer-redux")


@pytest.mark.parametrize("name", FILES)
def test_a_real_file_takes_steps_or_scores(reference, project, name):
    path = reference / f"basicsr/options/{name}.yml"
    changes = ["--auto_resume", "--force_yml", *furnish(project.folder, path)]
    ours = read_layers(path).values
    if "train" in ours["datasets"]:
        text = project.train(None, *changes, opt=path).ok().text
        run = project.folder / "experiments" / ours["task"]
        records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        assert (run / "models/2_G.pth").is_file() and math.isfinite(records[0]["G_loss"])
        assert ("val" in ours["datasets"]) == any(key.startswith("psnr") for key in records[-1])
    else:
        text = project.test(None, *changes, opt=path).ok().text
        assert len(list(project.folder.glob(f"results/{ours['task']}/visualization/Set5/*.png"))) == 2
        assert "label:    Set5" in text and ("woGT" in name or "ssim" in text)
    assert "unknown key" not in text and "has no effect" not in text


@pytest.mark.parametrize("name", ["sr_model", "realesrgan_paired", "esrgan"])
def test_trajectory(reference, tmp_path, in_float64, name):
    case, arrays = read_case(reference / f"basicsr/cases/trajectories/{name}.json")
    arrays = {key: array.double() for key, array in arrays.items()}
    model, tolerance = build(write_options(tmp_path / "case.yml", options=case["opt"])), case["tolerance"]
    for label in "GD":
        if weights := under(arrays, f"init/{label}/"):
            model.get_bare_model(getattr(model, f"net{label}")).load_state_dict(weights)
    model.init_train()
    ours = {"l_g_gan": "D_loss", "out_d_real": "D_real", "out_d_fake": "D_fake"}
    for entry in case["steps"]:
        model.train_step(under(arrays, f"batch/{entry['step']}/"), entry["step"])
        for label in [label for label in "GD" if f"lr_{label}" in entry]:
            rate = getattr(model, f"{label}_optimizer").param_groups[0]["lr"]
            assert rate == pytest.approx(entry[f"lr_{label}"], rel=tolerance["lr"]["rtol"], abs=0)
        for key in entry["log"].keys() - {"l_d_real", "l_d_fake"}:  # D's own terms show in its weights
            np.testing.assert_allclose(model.current_log()[ours.get(key, key)], entry["log"][key], **tolerance["log"])
    for key, expected in under(arrays, "final/").items():
        label, _, tensor = key.partition("/")
        if f"final/{key}" not in case["not_compared"]:
            found = model.get_bare_model(getattr(model, f"net{label}")).state_dict()[tensor]
            torch.testing.assert_close(found, expected, **tolerance["weights"])


def test_learning_rates(reference, tmp_path):
    golden = json.loads((reference / "basicsr/cases/lr.json").read_text())
    for case in golden["cases"]:
        changes = {f"train.{key}": case[key] for key in ("scheduler", "warmup_iter")}
        changes |= {"train.total_iter": golden["total_iter"], "train.optim_g.lr": golden["lr"]}
        model = build(write_options(tmp_path / "case.yml", changes))
        model.init_train()
        for step, rate in enumerate(case["rates"], 1):
            model.update_learning_rate(step)
            assert model.current_learning_rate() == pytest.approx(rate, rel=golden["rtol"], abs=0), case["scheduler"]


@pytest.mark.parametrize("model_type", ["SRModel", "ImageRestorationModel"])
def test_scores(reference, project, model_type):
    """Without weights, the network repeats each pixel, which is the recorded estimate."""
    folder = reference / "images/set5"
    pairs = {
        "type": "PairedImageDataset",
        "dataroot_gt": str(folder / "HR"),
        "dataroot_lq": str(folder / "LR_bicubic/X4"),
    }
    on_y = {"crop_border": 4, "test_y_channel": True}
    metrics = {"a": {"type": "calculate_psnr", **on_y}, "b": {"type": "calculate_ssim", "crop_border": 0}}
    metrics |= {"c": {"type": "calculate_ssim", **on_y}} if model_type == "SRModel" else {}
    changes = {"model_type": model_type, "scale": 4, "network_g.upscale": 4, "val.metrics": metrics}
    path = write_options(project.folder / "x.yml", changes | {"datasets": {"test": pairs}})
    state = define_G(read_layers(path).values).state_dict()
    torch.save({"params": {key: 0 * tensor for key, tensor in state.items()}}, project.folder / "zero.pth")
    items = project.scores(None, "--force_yml", "path:pretrain_network_g=zero.pth", opt=path)["items"]
    for item, golden in zip(
        items, json.loads((reference / "basicsr/cases/losses.json").read_text())["metrics"], strict=True
    ):
        for name in ("psnr_y", "ssim_y", "ssim") if model_type == "SRModel" else ("psnr_y", "ssim_3d"):
            assert item[name] == pytest.approx(golden["ssim_rgb" if name == "ssim" else name], abs=1e-4)


def test_nafnets_local_means(reference, tmp_path):
    case = json.loads((reference / "basicsr/cases/networks/nafnet_local.json").read_text())
    path = write_options(tmp_path / "case.yml", options=TINY | {"network_g": case["network_g"], "scale": 1})
    network, formulas = define_G(read_layers(path).values).eval(), runpy.run_path(str(reference / "kair/weights.py"))
    assert sorted([key, list(t.shape)] for key, t in network.state_dict().items()) == sorted(case["state_dict"])
    formulas["fill"](network)
    with torch.no_grad():
        output = network(*formulas["arguments"](case["inputs"])).numpy()
    expected = np.load(reference / "basicsr/cases/networks/nafnet_local.npz")["output"]
    assert np.abs(output - expected).max() <= case["output"]["atol"]
