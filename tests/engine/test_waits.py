"""Between log lines, the loop never waits for a GPU: counted over whole iterations, on the pretend one."""

import pytest
from tqdm import tqdm

from kairkit.engine import tally
from kairkit.run import progress
from models.select_model import MODELS
from tests.support.harness import USER
from tests.support.pretend_gpu import pretend_gpu
from tests.support.recipes import write_formula_vgg
from tests.support.setups import BATCHNORM, GAN
from tests.support.stalls import QUIET, between_log_lines, on_two_gpus, stalls_by_step
from tests.support.tasks import tiny_task

NONE = [[]] * 3
ONE = [["transfers.read_numbers"]] * 3


@pytest.fixture(autouse=True)
def on_a_terminal(monkeypatch):
    class Shown(tqdm):
        def __init__(self, **options):
            super().__init__(**options | {"disable": False, "mininterval": 0})

    monkeypatch.setattr(progress, "tqdm", Shown)


def stalls(project, changes):
    with pretend_gpu() as gpu, stalls_by_step(gpu) as steps:
        project.train(changes | QUIET).ok()
    return between_log_lines(steps)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", MODELS.entries)
def test_no_task_waits(tmp_path, name, fast):
    project, changes, _ = tiny_task(name, tmp_path)
    assert stalls(project, changes | {"train.fast": fast, "train.G_optimizer_clipgrad": 1}) == NONE


SETUPS = {
    **{name: {"train.G_optimizer_type": name} for name in ("adamw", "sgd", "lars", "muon")},
    "fp16": {"train.precision": "fp16", "train.G_optimizer_clipgrad": 1},
    "accumulation": {"train.accumulation_steps": 2, "train.E_warmup": True},
    "gan in fp16": {**GAN, "train.precision": "fp16", "train.accumulation_steps": 2, "train.D_init_iters": 2},
    "clipped weights": {"train.G_regularizer_clipstep": 1},
    "folded": {"merge_bn": True, "merge_bn_startpoint": 1},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_no_option_waits(project, setup):
    assert stalls(project, BATCHNORM | SETUPS[setup]) == NONE


def test_soap_waits_once(project):
    assert stalls(project, {"train.G_optimizer_type": "soap"}) == ONE


def test_the_perceptual_loss_does_not_wait(project):
    vgg = {"F_lossfn_weight": 1, "F_feature_layer": 2, "F_vgg_path": str(write_formula_vgg(project.folder / "vgg.pth"))}
    assert stalls(project, GAN | {"train": vgg, "train.fast": True}) == NONE


OWN = """
import torch
from models.model_plain import ModelPlain

class Own(ModelPlain):
    def {}
"""
OPTIMIZER = "define_optimizer(self): self.G_optimizer = torch.optim.{}(self.netG.parameters(), 1e-3, {})"


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("compute_losses(self): return {'loss': (self.netG(self.L) - self.H).square().mean()}", NONE),
        (OPTIMIZER.format("AdamW", "fused=True"), NONE),
        ("after_update(self, step): super().after_update(step)", ONE),
        ("update_E(self, decay): super().update_E(decay)", ONE),
        ("optimize_parameters(self, step): super().optimize_parameters(step)", ONE),
        ("current_log(self): return dict(self.log_dict)", ONE),
        ("feed_data(self, data): super().feed_data(data); self.log_dict['fed'] = 1.0", [[], *ONE[1:]]),
        (OPTIMIZER.format("RMSprop", ""), ONE),
        (OPTIMIZER.format("SGD", "momentum=0.9, fused=True"), ONE),
        ("init_train(self): super().init_train(); self.G_optimizer.register_step_post_hook(lambda *_: None)", ONE),
    ],
)
def test_a_users_task_waits_once_only_if_it_must(project, method, expected):
    project.write("own.py", OWN.format(method))
    assert stalls(project, BATCHNORM | {"model": "own.py:Own"}) == expected


def test_a_task_that_steps_itself_waits_once_for_the_guard(project):
    found = stalls(project, BATCHNORM | {"model": USER + "KairStyle"})
    assert [step.count("transfers.read_numbers") for step in found] == [1] * 3


def test_a_run_without_log_lines_waits_now_and_then(project, monkeypatch):
    monkeypatch.setattr(tally, "MOST_UNSETTLED", 2)
    assert stalls(project, {}) == [[], ONE[0], []]


@pytest.mark.parametrize("name", ["gan", "moco"])
def test_no_rank_waits(tmp_path, name):
    project, changes, _ = tiny_task(name, tmp_path)
    outcomes, by_rank = on_two_gpus(project, changes | QUIET | {"train.precision": "fp16"})
    assert all(outcome.ok() for outcome in outcomes)
    assert [between_log_lines(steps) for steps in by_rank] == [NONE, NONE]
