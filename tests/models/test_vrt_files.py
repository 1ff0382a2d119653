"""The video task on whole option files: KAIR's recorded run, its 15 files, and our recipes."""

import json
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kairkit.config.options import read_layers
from models.select_network import VIDEO_NETWORKS, build_network
from tests.run.test_training_golden import build
from tests.support.harness import ROOT, Project
from tests.support.video_data import furnish
from tests.support.video_networks import TINY_VIDEO

RECIPES = sorted(path for path in (ROOT / "options/video").glob("*.json") if path.stem != "default")
PUBLISHED = {
    "vrt_reds": "vrt_videosr_bi_reds_6frames",
    "vrt_vimeo_bd": "vrt_videosr_bi_vimeo_7frames",
    "vrt_gopro": "vrt_videodeblurring_dvd",
    "vrt_davis": "vrt_videodenoising_davis",
    "vrt_interpolation": "vrt_videofi_vimeo_4frames",
    "rvrt_vimeo_bd": "rvrt_videosr_bd_vimeo_14frames",
    "rvrt_gopro": "rvrt_videodeblurring_gopro",
    "rvrt_davis": "rvrt_videodenoising_davis",
    "basicvsr_reds": "basicvsr",
}
# These also save and report. The others take the same step and test one sample, by `--check`.
RUN_WHOLE = ("small", "basicvsr_reds", "vrt_interpolation", "rvrt_davis", "vrt/001", "vrt/003", "rvrt/004")
_KEPT = ("net_type", "upscale", "pa_frames")


def test_the_recorded_release_of_the_flow_and_the_alignment(reference, tmp_path):
    case = json.loads((reference / "kair/cases/video/vrt_fix_iter.json").read_text())
    formulas, tolerance = runpy.run_path(str(reference / "kair/weights.py")), case["tolerance"]
    model = build(tmp_path, case["opt"])
    formulas["fill"](network := model.get_bare_model(model.netG))
    first = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    model.init_train()
    model.netG.eval()
    for entry in case["steps"]:
        model.update_learning_rate(step := entry["step"])
        rates = [group["lr"] for group in model.G_optimizer.param_groups]
        assert rates == pytest.approx(entry["lr_G"], rel=tolerance["lr_rtol"], abs=0)
        probes = {key: formulas["probe"](f"{key}{step}", [2, 3, 3, 3]) for key in "LH"}
        model.feed_data({key: F.interpolate(probe, 40, mode="bilinear")[None] for key, probe in probes.items()})
        model.optimize_parameters(step)
        assert dict(model.current_log()) == pytest.approx(entry["log"], abs=tolerance["log_atol"])
        moved = {part: [] for part in entry["moved"]}
        for name, weight in network.named_parameters():
            moved[next((part for part in moved if part in name), "other")].append((weight - first[name]).flatten())
        distances = {part: torch.cat(changes).square().mean().sqrt().item() for part, changes in moved.items()}
        assert distances == pytest.approx(entry["moved"], rel=tolerance["moved_rtol"], abs=0)
    state, groups = model.G_optimizer.state, [group["params"] for group in model.G_optimizer.param_groups]
    counts = [{"tensors": len(group), "adam_step": int(state[group[0]]["step"])} for group in groups]
    assert counts == case["groups"]


def run_small(folder, path, whole):
    """One step and a validation, with other paths and sizes alone. Returns what was printed."""
    opt = read_layers(path).values
    scale, netG, train = opt.get("scale", 1), opt["netG"], opt["datasets"]["train"]
    for block in opt["datasets"].values():
        roots = {"dataroot_lq": block.get("dataroot_lq") or block["dataroot_gt"]}
        furnish(folder, block | roots, scale, 4, (16 * scale, 24 * scale))
    sizes = {key: value for key, value in TINY_VIDEO.get(netG["net_type"], {}).items() if key not in _KEPT}
    sizes |= {"img_size": [4, 16, 16]} if netG["net_type"] == "vrt" else {}
    sizes |= {"deformable_groups": 6} if netG.get("pa_frames") else {}
    sizes |= {"inputconv_groups": [1] * 6} if "inputconv_groups" in netG else {}
    changes = {f"netG.{key}": value for key, value in sizes.items()}
    changes |= {"netG.spynet_path": None} if "spynet_path" in netG else {}
    changes |= {"path.root": "runs", "path.pretrained_netG": None, "gpu_ids": [0], "train.total_iter": 1}
    blocks = {"gt_size": 16 * scale, "dataloader_batch_size": 1, "dataloader_num_workers": 0}
    blocks |= {} if "vimeo" in train["dataset_type"].lower() else {"num_frame": 4}
    project = Project(folder)
    changes |= {f"datasets.train.{key}": value for key, value in blocks.items()}
    text = project.train(changes, *["--check"] * (not whole), opt=path).ok().text
    assert ".json, line" not in text and "--set:" not in text, text  # how a notice about a key begins
    if not whole:
        assert "one step ran" in text
        return text
    (run,) = (folder / "runs").iterdir()
    assert project.saved_steps(run.name) == [1]
    assert np.isfinite(project.metrics("test", run.name)[-1]["psnr"])
    return text


@pytest.mark.parametrize("number", [*(f"vrt/00{n}" for n in range(1, 10)), *(f"rvrt/00{n}" for n in range(1, 7))])
def test_a_file_of_kairs_trains_and_validates(reference, tmp_path, number):
    (path,) = (reference / "kair/video_options").glob(f"{number}_*.json")
    text = run_small(tmp_path, path, number in RUN_WHOLE)
    assert ("Warning" in text) == (number == "vrt/007"), text  # it trains on a test clip


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_trains_and_validates(tmp_path, path):
    assert "Warning" not in (text := run_small(tmp_path, path, path.stem in RUN_WHOLE)), text
    assert path.stem == "small" or "Not run to the end" in path.read_text()


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_recipes_network_is_the_published_one(reference, recipe):
    case = json.loads((reference / f"kair/cases/networks/full_{PUBLISHED[recipe]}.json").read_text())
    block = read_layers(ROOT / f"options/video/{recipe}.json").values["netG"]
    with torch.device("meta"):
        state = build_network(block | {"spynet_path": None}, VIDEO_NETWORKS).state_dict()
    assert [[key, list(tensor.shape)] for key, tensor in state.items()] == case["state_dict"]
