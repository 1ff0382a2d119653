"""Option files in BasicSR's format, through the commands."""

import copy
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch

import kairkit
from kairkit.config.layers import Layers
from kairkit.config.options import read_layers
from kairkit.config.yaml_file import read_yaml
from tests.support.basicsr import ADAM, ADVERSARY, GONE, PAIRS, TINY, draw_pairs, line_of, pack, write_options
from tests.support.harness import assert_identical
from tests.support.recipes import write_formula_vgg

GAN = {"model_type": "ESRGANModel", **ADVERSARY}
REAL = {"model_type": "RealESRGANModel", "gt_size": 16, **ADVERSARY, "datasets.train.type": "RealESRGANDataset"}
REAL |= {"datasets.train.dataroot_lq": GONE}
NAFNET = {"model_type": "ImageRestorationModel", "scale": 1, "network_g": {"type": "NAFNetLocal", "width": 4}}
NAFNET |= {"network_g.train_size": [1, 3, 8, 8], "datasets.train.dataroot_gt": "lq", "datasets.val.dataroot_gt": "lq"}
PERCEPTUAL = {"type": "PerceptualLoss", "layer_weights": {"conv1_2": 1}}


@pytest.fixture
def theirs(project, monkeypatch):
    """Writes `x.yml`, beside pairs of images."""
    monkeypatch.chdir(project.folder)
    draw_pairs(project.folder / "gt", project.folder / "lq")
    return lambda changes=(), name="x.yml": write_options(project.folder / name, changes).name


def ours(theirs, changes=(), **more):
    return read_layers(theirs(changes), **more).values


def weights(project, name="tiny", file="4_G.pth"):
    return torch.load(project.folder / "experiments" / name / "models" / file, weights_only=True)


def records(project, name="tiny"):
    return [
        json.loads(line) for line in (project.folder / f"experiments/{name}/metrics.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("changes", [{}, GAN, REAL, NAFNET], ids=["sr", "gan", "real", "nafnet"])
def test_a_resumed_run_and_the_translations_are_the_whole_run(project, theirs, changes):
    file = theirs(changes)
    project.command("main_train", "-opt", file, "--force_yml", "name=whole").ok()
    project.train(None, "--force_yml", "train:total_iter=2", "logger:print_freq=2", opt=file).ok()
    assert "Resuming from step 2" in project.train(None, "--auto_resume", opt=file).ok().text
    text = project.command("kairkit.__main__", "translate", "-opt", file, "--force_yml", "name=stay").ok().text
    assert "unknown" not in project.train(opt=project.write("stay.json", text)).ok().text
    for name in ("tiny", "stay"):
        assert_identical(weights(project, name), weights(project, "whole"))
    exported = project.command("main_export", "-opt", file, "--format", "onnx", "--output", "x.onnx")
    assert exported.ok() and "psnr" in project.test(None, "--model_path", "x.onnx", opt=file).ok().text


def test_a_test_file_finds_the_weights_of_a_run_made_here_and_writes_pictures(project, theirs):
    project.train(opt=theirs()).ok()
    changes = {"train": GONE, "datasets.train": GONE, "val.save_img": True, "path.param_key_g": "params_ema"}
    file = theirs(changes | {"path.pretrain_network_g": "experiments/tiny/models/net_g_latest.pth"}, "test.yml")
    scores = project.scores(opt=file)
    assert scores["weights"].endswith("4_E.pth") and scores["mean"]["psnr"] == pytest.approx(
        records(project)[-1]["E_psnr"]
    )
    assert len(list(project.folder.glob("results/tiny/visualization/Drawn/*_E.png"))) == 3
    project.test(None, "--force_yml", "val:suffix=../again", opt=file).ok()
    assert len(list(project.folder.glob("results/tiny/visualization/Drawn/*again/*_E.png"))) == 3
    project.train(opt=file).refused("test.yml", "main_test.py")


def test_g_and_its_average_start_from_their_own_weights(project, theirs):
    project.train(opt=theirs()).ok()
    start = {"params": weights(project), "params_ema": weights(project, file="4_E.pth")}
    torch.save(start, "start.pth")
    changes = {"name": "next", "path.pretrain_network_g": "start.pth", "train.optim_g.lr": 0, "train.total_iter": 1}
    project.train(opt=theirs(changes)).ok()
    for key, tensor in weights(project, "next", "1_E.pth").items():
        assert torch.equal(weights(project, "next", "1_G.pth")[key], start["params"][key])
        torch.testing.assert_close(tensor, 0.9 * start["params_ema"][key] + 0.1 * start["params"][key])


def test_basicsrs_own_run_is_left_alone_and_its_weights_start_another(project, theirs):
    project.train(opt=theirs({"name": "earlier"})).ok()
    folder = project.folder / "experiments/tiny"
    project.write("experiments/tiny/training_states/10.state", "theirs")
    (folder / "models").mkdir()
    for step in (9, 10):
        torch.save({"params": dict(weights(project, "earlier"))}, folder / f"models/net_g_{step}.pth")
    before = sorted(folder.rglob("*"))
    text = project.train(None, "--auto_resume", opt=theirs()).refused("BasicSR's", "net_g_10.pth").text
    advice = text[text.index("--force_yml") :].split()
    assert "net_g_10.pth" in project.train(None, *advice, opt="x.yml").ok().text
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(
    ("key", "value", "words", "more"),
    [
        ("model_type", "VideoRecurrentModel", "not supported", {}),
        ("model_type", "ImageCleanModel", "Restormer", {}),
        ("use_amp", True, "would change the result", {}),
        ("datasets.train.gt_sizes", [8, 16], "would change the result", {}),
        ("datasets.train.accum_iter", 2, "would change the result", {}),
        ("train.mixing_augs", {"mixup": True}, "would change the result", {}),
        ("train.fft_opt", {"type": "FFTLoss"}, "not supported", {}),
        ("train.ema_decy", 0.9, 'Did you mean "ema_decay"', {"train.ema_decay": GONE}),
        ("train.val_freq", 3, "belongs to val", {}),
        ("train.pixel_opt.type", "WeightedTVLoss", "not supported", {}),
        ("train.pixel_opt.reduction", "none", "should be", {}),
        ("train.pixel_opt.eps", 1, "unknown key", {}),
        ("train.scheduler.type", "VibrateLR", "not supported", {}),
        ("train.scheduler.milestones", 5, "list", {}),
        ("train.optim_g.betas", [0.9, 2], "less than 1", {}),
        ("train.optim_g", ADAM | {"momentum": 0.5}, "momentum", {}),
        ("train.perceptual_opt", PERCEPTUAL | {"layer_weights": {"conv9_9": 1}}, "conv9_9", {}),
        ("train.scheduler.restart_weights", [1, 1], "2 entries", {}),
        ("path.resume_state", "a/training_states/5.state", "net_g_5.pth", {}),
        ("path.pretrain_network_g", "gone.pth", "gone.pth", {}),
        ("datasets.train.gt_size", 15, "Use 14 or 16", {}),
        ("datasets.train.type", "SingleImageDataset", "no pairs", {}),
        ("datasets.val.dataroot_gt", "gone", "no folder", {}),
        ("datasets.train.meta_info_file", "gone.txt", "Cannot read", {}),
        ("datasets.train.filename_tmpl", "{name}", "{} in it once", {}),
        ("datasets.train.dataroot_gt", "gt", ".lmdb", {"datasets.train.io_backend.type": "lmdb"}),
        ("datasets.val.color", "y", "as in datasets.train", {}),
        ("network_g.upscale", 4, "top-level scale is 2", {}),
        ("network_g.num_feat", -1, "greater than 0", {}),
        ("network_g.dropout", 0.5, "unknown key", {}),
        ("network_g.type", "ECBSR", "file.py:Name", {}),
        ("val.metrics.psnr.type", "calculate_fid", "not supported", {}),
        ("noise_range2", [9, 1], "least, greatest", REAL),
        ("high_order_degradation", False, "should be true", REAL),
        ("train.gan_opt.gan_type", "ragan", "vanilla", GAN),
    ],
)
def test_an_error_names_the_users_key_and_line(project, theirs, key, value, words, more):
    file = theirs(more | {key: value})
    project.train(None, "--check", opt=file).refused(key, line_of(project.folder / file, key), words)


def test_errors_of_forced_values_missing_keys_and_calls(project, theirs):
    project.train(None, "--force_yml", "train:total_iter=many", opt=theirs()).refused("--force_yml: train.total_iter")
    project.train({"datasets.train.H_size": 15}, opt="x.yml").refused("--set: datasets.train.H_size")
    project.train(opt=theirs({"train.total_iter": GONE, "name": GONE})).refused("2 faults", "total_iter: is required")
    with pytest.raises(kairkit.InputError, match=r"line \d+: datasets.train.gt_size"):
        kairkit.train(theirs({"datasets.train.gt_size": 15}))


@pytest.mark.parametrize("value", [None, "", [[1]], {"a": 1}, True, -1.5])
def test_any_key_may_hold_any_value_without_a_traceback(theirs, value):
    values, lines = read_yaml(Path(theirs(REAL | {"train.perceptual_opt": PERCEPTUAL})))
    refused = 0
    for *above, key in lines:
        changed = copy.deepcopy(values)
        reduce(dict.get, above, changed)[key] = value
        try:
            Layers().add_translated(changed, "x.yml")
        except kairkit.InputError as error:
            refused += "x.yml" in str(error)
    assert refused > 10


def test_their_keys_are_refused_where_ours_belong(project, theirs):
    project.write(
        "child.yml", f"extends: {theirs()}\nname: child\nnetwork_g: {{num_feat: 2}}\ntrain: {{optim_g: {{lr: 1}}}}"
    )
    project.train(opt="child.yml").refused("3 faults", "line 2: name", "kairkit's task", "train.optim_g", "--force_yml")
    changes = {"datasets.train.dataroot_gt": "gt", "train:total_iter": 3}
    project.train(changes, opt="x.yml").refused("2 faults", "kairkit's datasets.train.dataroot_H")
    assert not (project.folder / "experiments").exists()


def test_a_dict_in_their_keys_trains_and_advice_fits_a_run_of_ours(project, theirs):
    assert kairkit.train(TINY, {"train.total_iter": 2}).step == 2
    project.train(opt=theirs({"path.resume_state": "experiments/tiny/models/2_state.pth"})).refused(
        "leave this key out"
    )
    assert "change name (line 1)" in project.train(opt=theirs({"train.total_iter": 2, "train.optim_g.lr": 1})).text
    file = theirs({"name": "next", "path.pretrain_network_g": "experiments/tiny/models/net_g_9.pth"})
    assert "net_g_latest.pth" in project.train(None, "--check", opt=file).refused("net_g_9.pth").text


def test_keys_without_effect_warn_unless_they_are_off(project, theirs):
    changes = {"note": "mine", "train.optim_d": ADAM, "train.mixup": False, "use_amp": False}
    file = project.folder / theirs(changes)
    file.write_text(f"scale: 4\n{file.read_text()}")
    text = project.train(None, "--check", opt=file).ok().text
    assert text.count("Warning") == 3 and "note: has no effect" in text and "optim_d: has no effect" in text
    assert "scale is already set on line 1" in text


@pytest.mark.parametrize(
    ("num_gpu", "present", "launched", "gpu_ids", "batch"),
    [("auto", 0, 0, [0], 2), ("auto", 2, 0, [0, 1], 4), (1, 2, 0, [0], 2), (3, 2, 0, [0, 1, 2], 4), (1, 4, 4, [0], 8)],
)
def test_the_batch_counts_for_each_gpu(theirs, monkeypatch, caplog, num_gpu, present, launched, gpu_ids, batch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: present)
    for name, value in {"RANK": 0, "WORLD_SIZE": launched}.items() if launched else ():
        monkeypatch.setenv(name, str(value))
    values = ours(theirs, {"num_gpu": num_gpu})
    assert (values["gpu_ids"], values["datasets"]["train"]["dataloader_batch_size"]) == (gpu_ids, batch)
    assert ("its batch is 4 and not 6" in caplog.text) == (num_gpu == 3)


def test_two_launched_processes_train_as_one_with_both_batches(project, theirs):
    project.train_on_ranks(2, opt=theirs())
    project.train(opt=theirs({"name": "one", "datasets.train.batch_size_per_gpu": 4})).ok()
    torch.testing.assert_close(weights(project), weights(project, "one"))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adamax", "ASGD", "RMSprop", "Rprop"])
def test_an_optimiser_has_torchs_defaults(theirs, name):
    from kairkit.optim.optimizers import build_optimizer

    layer = torch.nn.Linear(1, 1)
    train = ours(theirs, {"train.optim_g": {"type": name, "lr": 0.5}})["train"]
    assert build_optimizer([layer], train, "G").defaults == getattr(torch.optim, name)(layer.parameters(), 0.5).defaults


def test_nafnets_defaults(theirs):
    metrics = {"a": {"type": "calculate_ssim", "crop_border": 0}, "b": {"type": "calculate_niqe", "crop_border": 4}}
    values = ours(
        theirs,
        NAFNET
        | {
            "val.metrics": metrics,
            "val.use_image": False,
            "datasets.train.use_hflip": GONE,
            "datasets.train.use_flip": False,
        },
    )
    assert values["train"]["G_optimizer_clipgrad"] == 0.01 and values["datasets"]["train"]["use_hflip"] is False
    assert values["test"] == {
        "metrics": ["ssim_3d", "niqe"],
        "border": 0,
        "borders": {"niqe": 4},
        "y_rounded": False,
        "quantize": False,
    }
    assert "G_optimizer_clipgrad" not in ours(theirs, NAFNET | {"train.use_grad_clip": False})["train"]


def test_what_real_esrgan_sharpens(theirs):
    changes = {"percep_gt_usm": False, "gan_gt_usm": True, "train.perceptual_opt": PERCEPTUAL, "queue_size": 7}
    values = ours(theirs, REAL | changes | {"train.ldl_opt": {"type": "L1Loss"}})
    sharpened = {entry["name"]: entry.get("sharpen", False) for entry in values["train"]["G_losses"]}
    assert sharpened == {"l_g_pix": True, "l_g_ldl": False, "l_g_percep": False} and values["train"]["D_sharpen"]
    assert (values["datasets"]["train"]["gt_usm"], values["datasets"]["train"]["source_usm"]) == (False, True)


def test_vgg_is_found_where_basicsr_keeps_it(project, theirs):
    (project.folder / "experiments/pretrained_models").mkdir(parents=True)
    write_formula_vgg("experiments/pretrained_models/vgg19-dcbb9e9d.pth")
    file = theirs({"train.pixel_opt": GONE, "train.perceptual_opt": PERCEPTUAL | {"style_weight": 1}})
    assert "l_percep" in project.train(None, "--check", opt=file).ok().text


def test_a_network_of_ones_own_gets_its_arguments_and_whole_windows(project, theirs):
    project.write(
        "arch.py",
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, scale, window_size):\n"
        "        super().__init__(nn.Conv2d(1, (scale * window_size) ** 2, window_size, window_size))\n"
        "        self.append(nn.PixelShuffle(scale * window_size))\n",
    )
    changes = {"model_type": "SwinIRModel", "network_g": {"type": "arch.py:Net", "scale": 2, "window_size": 8}}
    changes |= {"datasets.train.color": "y", "datasets.val.color": "y", "val.metrics.psnr.test_y_channel": True}
    project.train(opt=theirs(changes)).ok()
    assert weights(project)["0.weight"].shape == (256, 1, 8, 8) and "psnr" in records(project)[-1]


def test_mean_and_std_train_as_on_standardised_images_and_go_with_the_weights(project, theirs):
    scaled = {f"datasets.{name}.{key}": [0.5] * 3 for name in ("train", "val") for key in ("mean", "std")}
    nearest = {"train.optim_g.lr": 0, "train.total_iter": 1, "path.pretrain_network_g": "zero.pth"}
    project.train(opt=theirs()).ok()
    torch.save({key: 0 * tensor for key, tensor in weights(project).items()}, "zero.pth")
    for name, changes in (("plain", {}), ("scaled", scaled)):
        project.train(opt=theirs(nearest | changes | {"name": name})).ok()
    plain, standardised = records(project, "plain"), records(project, "scaled")
    assert standardised[0]["l_pix"] == pytest.approx(2 * plain[0]["l_pix"], rel=1e-4)
    assert standardised[1]["psnr"] == pytest.approx(plain[1]["psnr"])

    project.train(opt=theirs(scaled | {"name": "trained"})).ok()
    file, image = "experiments/trained/models/4_G.pth", torch.rand(3, 8, 8)
    torch.save(dict(weights(project, "trained")), "bare.pth")
    torch.testing.assert_close(kairkit.load(file)(image), kairkit.load("bare.pth", "x.yml")(image))
    project.test(None, "--model_path", file, opt=theirs()).refused("input_mean")


def test_databases_lists_and_templates_give_the_run_of_plain_folders(project, theirs):
    for side in ("gt", "lq"):
        pack(project.folder / side, project.folder / f"{side}.lmdb")
    draw_pairs(project.folder / "more", project.folder / "named", count=5, template="{}x2")
    project.write("list.txt", "0.png (32,40,3)\n1.png (32,40,3)\n2.png (32,40,3)\n")
    packed = {"dataroot_gt": "gt.lmdb", "dataroot_lq": "lq.lmdb", "io_backend": {"type": "lmdb"}}
    listed = {"dataroot_gt": "more", "dataroot_lq": "named", "filename_tmpl": "{}x2", "meta_info_file": "list.txt"}
    project.train(opt=theirs()).ok()
    shutil.copytree("lq", "gt/not_searched")
    for name, block in (("packed", packed | {"num_worker_per_gpu": 1}), ("listed", listed), ("nested", PAIRS)):
        project.train(opt=theirs({"name": name} | {f"datasets.train.{k}": v for k, v in block.items()})).ok()
        assert_identical(weights(project, name), weights(project))
