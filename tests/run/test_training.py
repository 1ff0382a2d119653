"""The loop and the base class, as users meet them."""

import contextlib
import io
import json
import math
import os
import re
import shutil
import struct
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import main_test
from kairkit.media.imageio import read_image
from models.model_base import ModelBase
from models.select_model import define_Model
from tests.support.harness import ROOT, USER, assert_identical
from tests.support.setups import BATCH, GAN, SETUPS, tiny_model


def test_what_a_run_leaves(project):
    project.train({"datasets.test_2": {"dataset_type": "dncnn", "dataroot_H": "train", "sigma_test": 50}}).ok()
    log = (project.run() / "train.log").read_text()
    assert re.search(
        r"^\d\d-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} : <epoch:  8, iter:       8, lr:2\.000e-03> G_loss: \S+ $", log, re.M
    )
    assert re.search(
        r" : ---2-->      1\.png \| \d\d\.\d\ddB\n.* <epoch:  3, iter:       4, Average PSNR : \d\d\.\d\ddB\n\n", log
    )
    assert "Networks name: DnCNN" in log and "  task: run\n" in log

    first, last = project.metrics("test")
    assert list(last)[2:] == [f"{s}{n}{m}" for n in ("", "E_") for s in ("", "test_2/") for m in ("psnr", "ssim")]
    assert first["psnr"] < last["psnr"] != last["E_psnr"] and last["test_2/psnr"] < last["psnr"]
    assert read_image(project.run() / "images/0/0_8.png", 1).shape == (40, 48, 1)
    assert (project.run() / "images/test_2/4/4_8.png").exists()

    board = EventAccumulator(str(project.run())).Reload()
    assert [event.step for event in board.Scalars("train/G_loss")] == list(range(1, 9))
    assert board.Scalars("test/E_psnr")[-1].value == pytest.approx(last["E_psnr"])
    assert board.Images("test/test/0")[-1].width > 3 * 48  # input, output and target


def test_validation_is_optional_and_changes_nothing(project):
    project.train({"netG.act_mode": "BR", "task": "whole"}).ok()
    project.train({"netG.act_mode": "BR", "datasets.test": None}).ok()
    project.assert_same_run(8)


def test_total_epoch_ends_the_run_and_the_last_step_is_saved(project):
    project.train({"train": {"total_iter": None, "total_epoch": 3.5, "checkpoint_save": 100}}).ok()
    assert project.saved_steps() == [math.ceil(3.5 * 5 / 6)]


@pytest.mark.parametrize("key", ["pretrained_netG", "init_from"])
def test_weights_start_a_fresh_run_and_its_own_checkpoint_wins(project, key):
    project.train({"task": "first"}).ok()
    shutil.copy(project.models("first") / "8_G.pth", project.folder / "start.pth")
    changes = {f"path.{key}": "start.pth", "train.G_optimizer_lr": 0}
    assert f"fresh run in {os.path.join('runs', 'run')}, from {key}" in project.train(changes).ok().text
    for label in "GE":
        assert_identical(project.load(f"2_{label}.pth"), project.load("8_G.pth", "first"))
    (project.folder / "start.pth").unlink()
    assert "Resuming from step 8" in project.train({**changes, "train.total_iter": 9}).ok().text


def test_backbone_init_from_leaves_the_head_fresh(project):
    project.replace(netG={"net_type": USER + "DropoutNet"})
    project.train({"task": "first"}).ok()
    project.train({"path.backbone_init_from": "runs/first/models/8_G.pth", "train.G_optimizer_lr": 0}).ok()
    ours, theirs = project.load("2_G.pth"), project.load("8_G.pth", "first")
    assert torch.equal(ours["backbone.0.weight"], theirs["backbone.0.weight"])
    assert not torch.equal(ours["head.1.weight"], theirs["head.1.weight"])


def test_a_folder_of_kairs_resumes_from_its_newest_whole_set(project):
    project.train({"train.total_iter": 6}).ok()
    for path in [*project.models().glob("*_state.pth"), project.models() / "run.json", project.models() / "6_E.pth"]:
        path.unlink()
    text = project.train({"train.G_optimizer_lr": 1e-3}).ok().text
    assert "6_E.pth is missing" in text and "Resuming from KAIR's step 4" in text
    assert "initial_lr 0.002; the options say 0.001" in text
    assert project.load("8_optimizerG.pth")["state"][0]["step"] == 8


@pytest.mark.parametrize("setup", [{"train.G_lossfn_type": "l2"}, {"train.G_lossfn_type": "l2sum"}, GAN])
def test_accumulation_gives_the_whole_batchs_step(project, setup):
    setup = {**setup, "train.G_optimizer_type": "sgd", "train.G_optimizer_lr": 1e-4}
    if "netD" in setup:
        setup.update({"netD.norm_type": "instance", "train.gan_type": "lsgan", "train.D_optimizer_type": "sgd"})
    project.train({**setup, "task": "whole"}).ok()
    project.train({**setup, "train.accumulation_steps": 3}).ok()
    torch.testing.assert_close(project.load("8_G.pth"), project.load("8_G.pth", "whole"), atol=1e-6, rtol=1e-5)
    assert project.metrics("train")[-1]["G_loss"] == pytest.approx(
        project.metrics("train", "whole")[-1]["G_loss"], 1e-4
    )


@pytest.mark.parametrize("model", ["plain", USER + "KairStyle"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_covers_the_training_pass_only(model, precision, dtype):
    task, seen = tiny_model({"precision": precision, "G_optimizer_lr": 1e-3}, model=model, path={}), []
    task.netG.module.model[0].register_forward_hook(lambda layer, _, output: seen.append(output.dtype))
    before = task.netG.module.model[0].weight.clone()
    if model != "plain" and precision == "fp16":
        with pytest.raises(ValueError, match=r"fp16.*cannot be used"):
            task.train_step(BATCH, 1)
        return
    for step in range(1, 9):  # fp16 first has to find its scale
        task.train_step(BATCH, step)
    task.test()
    assert seen == [dtype] * 8 + [torch.float32]
    assert task.netG.module.model[0].weight.dtype == torch.float32
    assert not torch.equal(task.netG.module.model[0].weight, before)


def test_a_subclass_that_steps_by_itself_is_refused_accumulation(project):
    project.train({"model": USER + "KairStyle", "train.accumulation_steps": 2}).refused(
        "accumulation_steps", "KairStyle"
    )


def test_clipping_bounds_the_step():
    model = tiny_model({"G_optimizer_type": "sgd", "G_optimizer_lr": 1, "G_optimizer_clipgrad": 1e-2})
    before = torch.nn.utils.parameters_to_vector(model.netG.parameters())
    model.train_step(BATCH, 1)
    moved = torch.nn.utils.parameters_to_vector(model.netG.parameters()) - before
    assert moved.norm().item() == pytest.approx(1e-2, rel=1e-3)


@pytest.mark.parametrize("kind", ["adam", "adamw", "sgd"])
def test_decay_can_spare_norms_and_biases(kind):
    model = tiny_model({"G_optimizer_type": kind, "G_optimizer_wd": 0.5, "G_optimizer_wd_skip_norm_bias": True})
    assert type(model.G_optimizer).__name__.lower() == kind
    before = {name: parameter.clone() for name, parameter in model.netG.named_parameters()}
    for parameter in model.netG.parameters():
        parameter.grad = torch.zeros_like(parameter)
    model.G_optimizer.step()
    for name, parameter in model.netG.named_parameters():
        assert torch.equal(parameter, before[name]) == (parameter.ndim == 1)


@pytest.mark.parametrize(("warmup", "decay"), [(False, 0.9), (True, 2 / 11)])
def test_the_average_takes_its_decay_and_copies_buffers(warmup, decay):
    model = tiny_model({"E_decay": 0.9, "E_warmup": warmup, "G_optimizer_lr": 0.1})
    before = model.netE.model[0].weight.clone()
    model.train_step(BATCH, 1)
    G = model.netG.module
    torch.testing.assert_close(model.netE.model[0].weight, decay * before + (1 - decay) * G.model[0].weight)
    assert_identical(dict(model.netE.named_buffers()), dict(G.named_buffers()))


def test_merging_folds_G_and_E_and_keeps_their_outputs():
    model = tiny_model({"E_decay": 0.5})
    model.train_step(BATCH, 1)
    before = [network.eval()(BATCH["L"]) for network in (model.netG, model.netE)]
    model.merge_bnorm_train()
    for network, output in zip((model.netG, model.netE), before):
        assert not list(network.buffers())
        torch.testing.assert_close(network(BATCH["L"]), output)
    assert len(model.schedulers) == 1 and not model.G_optimizer.state


def test_every_hook_of_kairs_is_there_and_the_base_needs_three_options():
    hooks = """init_train load save define_loss define_optimizer define_scheduler feed_data optimize_parameters test
    current_visuals current_losses current_log update_learning_rate current_learning_rate requires_grad print_network
    info_network print_params info_params describe_network describe_params get_bare_model model_to_device save_network
    load_network save_optimizer load_optimizer update_E merge_bnorm_train merge_bnorm_test"""
    base = ModelBase({"path": {"models": "models"}, "gpu_ids": None, "is_train": True})
    assert all(callable(getattr(base, hook)) for hook in hooks.split())
    network = torch.nn.Linear(1, 1)
    assert base.model_to_device(network).module is base.get_bare_model(network) is network


def test_own_code_loads_beside_its_option_file(project):
    project.write("mine/utils.py", "WEIGHT = 3")
    project.write("mine/task.py", """
import torch.nn.functional as F
from models.model_base import ModelBase
from models.select_network import define_G
from utils import utils_image
from .utils import WEIGHT

class Task(ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def compute_losses(self):
        self.E = self.netG(self.batch["L"])
        return {"loss": F.l1_loss(self.E, self.batch["H"]), "seen": self.E.new_tensor(WEIGHT * self.opt["mine"])}
""")  # fmt: skip
    project.write("mine/opt.json", '{"extends": "../opt.json", "model": "task.py:Task", "mine": 2}')
    project.train(opt="mine/opt.json").ok()
    project.train({"task": "whole"}).ok()
    assert project.metrics("train")[0]["seen"] == 6
    assert_identical(dict(project.load("8_E.pth")), dict(project.load("8_E.pth", "whole")))
    assert project.scores(opt="mine/opt.json")["mean"]["psnr"] == project.scores({"task": "whole"})["mean"]["psnr"]
    project.command("main_test", "--model_path", "runs/run/models/8_G.pth").refused("task.py:Task", "--opt")


def test_a_loss_of_ones_own(project):
    project.train({"task": "whole", "train": {"G_lossfn_type": "l2", "G_lossfn_weight": 0.5}}).ok()
    project.train({"train": {"G_lossfn_type": USER + "huber", "G_lossfn_args": {"delta": 9}}}).ok()
    torch.testing.assert_close(project.load("8_G.pth"), project.load("8_G.pth", "whole"))


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(project):
    import fcntl
    import pty
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 140, 0, 0))
    command = [sys.executable, ROOT / "main_train.py", "--opt", "opt.json"]
    with subprocess.Popen(command, cwd=project.folder, stderr=theirs) as process:
        shown = b""
        while b"Finished" not in shown and b"Error" not in shown:
            shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert re.search(rb"\d/8 \[.*<.*G_loss .* lr 0.002 data wait \d+%", shown)


def test_a_script_in_kairs_manner(project, monkeypatch):
    from torch.utils.data import DataLoader

    from data.select_dataset import define_Dataset
    from utils import utils_dist, utils_image, utils_logger, utils_option

    monkeypatch.chdir(project.folder)
    for _ in range(2):
        opt = utils_option.parse("opt.json", is_train=True)
        opt["rank"], opt["world_size"] = utils_dist.get_dist_info()
        utils_image.mkdirs(path for key, path in opt["path"].items() if "pretrained" not in key)
        step, opt["path"]["pretrained_netG"] = utils_option.find_last_checkpoint(opt["path"]["models"], net_type="G")
        utils_option.save(opt)
        opt = utils_option.dict_to_nonedict(opt)
        utils_logger.logger_info(str(project.folder), os.path.join(opt["path"]["log"], "train.log"))
        model = define_Model(opt)
        model.init_train()
        for batch in DataLoader(define_Dataset(opt["datasets"]["train"]), batch_size=2, drop_last=True):
            step += 1
            model.update_learning_rate(step)
            model.feed_data(batch)
            model.optimize_parameters(step)
        model.save(step)
        model.testx8()
        assert list(model.current_visuals()) == ["L", "E", "H"] and model.current_results()["E"].shape == (2, 1, 16, 16)
        assert model.netG.training and isinstance(model.current_log()["G_loss"], float)
    assert "Resuming from KAIR's step 4" in project.train().ok().text


class TestMainTest:
    def test_scores_equal_those_of_validation_and_say_their_protocol(self, project):
        sr = {"scale": 2, "n_channels": 3, "netG": {"net_type": "imdn", "nc": 8, "nb": 1}}
        sr |= {f"datasets.{name}.dataset_type": "sr" for name in ("train", "test")}
        project.train(sr).ok()
        scores = project.scores(sr, "--model_path", "runs/run/models/8_G.pth")
        for name in ("psnr", "ssim", "psnr_y", "ssim_y"):
            assert scores["mean"][name] == project.metrics("test")[-1][name]
        assert [item["name"] for item in scores["items"]] == ["0.png", "1.png"] and "bicubic_psnr_y" in scores["mean"]
        text = project.test(sr, "--x8", "--output", "out").ok().text
        assert all(word in text for word in ("border 2", "rounded Y", "x8", "8_G.pth", "mean of 2"))
        assert read_image(project.folder / "out/test/0_E.png").shape == (40, 48, 3)

    @pytest.mark.parametrize("mode", ["max", "min"])
    def test_the_newest_step_is_taken_and_E_only_if_it_scored_better(self, project, mode):
        project.train({"train.best_mode": mode}).ok()
        last = project.metrics("test")[-1]
        label = "E" if (last["E_psnr"] > last["psnr"]) == (mode == "max") else "G"
        assert f"Using {label} of the newest step, 8" in project.test().ok().text

    def test_weights_run_alone_and_photos_are_not_degraded(self, project):
        project.train({"netG.act_mode": "BR", "merge_bn": True, "merge_bn_startpoint": 3}).ok()
        weights = project.load("8_G.pth")
        for key in list(weights)[-2:]:  # this DnCNN now finds no noise
            weights[key].zero_()
        torch.save(weights, project.folder / "w.pth")
        project.command("main_test", "--model_path", "w.pth", "--input", "test", "--output", "out", "--tile", 16).ok()
        assert (read_image(project.folder / "out/1.png") == read_image(project.folder / "test/1.png")).all()

    def test_faults(self, project):
        project.test().refused("no weights")
        project.command("main_test").refused("--opt", "--model_path")
        project.train().ok()
        project.test({"netG.act_mode": "L"}).refused("act_mode")
        project.test({"netG.nb": 4, "train.G_param_strict": False}).refused("8_")
        project.test({}, "--input", "test").refused("--output")
        project.write("test/broken.png", "no picture")
        project.test({}, "--input", "test", "--output", "out").refused("1 of the files")
        assert len(list((project.folder / "out").iterdir())) == 2

    def test_infinite_scores_stay_valid_json(self, project):
        from kairkit.run.report.records import to_json

        assert json.loads(to_json({"mean": {"psnr": math.inf}})) == {"mean": {"psnr": "inf"}}


def test_usrnets_self_ensemble_turns_the_kernel_with_the_image():
    """With a prior that does nothing, USRNet only inverts the blur, so every turn must agree on the blurred image."""
    from scipy.ndimage import convolve

    netG = {**SETUPS["plain4"]["netG"], "act_mode": "R", "n_iter": 1}
    model, scale = tiny_model(model="plain4", netG=netG), 3
    model.netG.module.p.forward = lambda x: x[:, :1]
    torch.nn.init.constant_(model.netG.module.h.mlp[4].bias, -12)
    kernel = torch.zeros(5, 5)
    kernel[0, 1], kernel[2, 2] = 0.7, 0.3
    model.feed_data({"L": BATCH["L"][:1, :, :8], "k": kernel[None, None], "sf": torch.tensor([scale]),
                     "sigma": torch.zeros(1, 1, 1, 1)}, need_H=False)  # fmt: skip
    model.testx8()
    again = convolve(model.E[0, 0].numpy(), kernel.numpy(), mode="wrap")[::scale, ::scale]
    torch.testing.assert_close(torch.from_numpy(again), model.L[0, 0], atol=0.02, rtol=0)


def test_scores_print_whatever_the_outputs_encoding(project, monkeypatch):
    project.train().ok()
    (project.folder / "test" / "0.png").rename(project.folder / "test" / "\u732b.png")
    monkeypatch.chdir(project.folder)
    with contextlib.redirect_stdout(io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True)):
        assert main_test.main(["--opt", "opt.json"]) == 0
        assert rb"\u732b" in printed.getvalue()


def test_a_missing_folder_is_named_with_its_key(project):
    project.train({"datasets.test.dataroot_H": "nowhere"}).refused("'nowhere'", "Set datasets.test.dataroot_H.")
