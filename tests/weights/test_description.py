"""Weights whose tensors fit a network that computes something else."""

import json

import pytest
import torch

from kairkit.weights.description import spec_differences
from tests.support.harness import USER

LEAKY = {"netG.act_mode": "L"}


def test_testing_refuses_another_activation_even_if_it_is_the_default(project):
    project.train(LEAKY).ok()
    project.test(LEAKY).ok()
    for mode in ("R", None):
        project.test({"netG.act_mode": mode}).refused("8_", 'was trained with netG.act_mode "L"')


def test_fine_tuning_with_another_activation_warns(project):
    project.train().ok()
    start = {"path.pretrained_netG": str(project.models() / "8_G.pth"), "train.total_iter": 1}
    assert "was trained with" not in project.train({**start, "task": "same"}).ok().text
    assert 'was trained with netG.act_mode "R"' in project.train({**start, **LEAKY, "task": "other"}).ok().text


def test_only_keys_that_both_sides_have_and_that_matter_differ():
    then = {"nc": 4, "dropout": 0.1, "gone": 1, "backbone": {"width": 8, "arguments": {}}}
    now = {"nc": 4, "dropout": 0.5, "added": 1, "backbone": {"width": 9, "arguments": {"a": 1}, "added": 1}}
    assert list(spec_differences(then, now)) == [("backbone.width", 8, 9), ("backbone.arguments", {}, {"a": 1})]


OWN = """
from torch import nn

class Net(nn.Module):
    def __init__(self, gain: float = 1, **more):
        super().__init__()
        self.layer, self.gain = nn.Conv2d(1, 1, 1), gain

    def forward(self, x):
        return self.gain * self.layer(x)
"""


@pytest.mark.parametrize("model", ["plain", USER + "KairStyle"])
@pytest.mark.parametrize(("key", "value"), [("gain", 2), ("offset", None), ("other", 1)])
def test_any_argument_that_differs_is_named_once(project, model, key, value):
    project.write("mine.py", OWN)
    project.replace(model=model, netG={"net_type": "mine.py:Net", "offset": 3})
    project.train({"train.E_decay": 0}).ok()
    assert "was trained with" not in project.test().ok().text
    tuned = {"task": "tuned", "path.pretrained_netG": "runs/run/models/8_G.pth"}
    for outcome in (project.test({f"netG.{key}": value}), project.train({f"netG.{key}": value, **tuned})):
        assert outcome.ok().text.count(f"was trained with netG.{key}") == 1


def test_weights_of_another_task_are_named(project):
    project.train({"model": USER + "KairStyle"}).ok()
    assert 'was trained with model "user_tasks.py:KairStyle"' in project.test().ok().text


@pytest.mark.parametrize("damage", [{"options": None}, {"meta": [1]}, {"options": {"netG": "dncnn"}}])
def test_a_description_of_the_wrong_shape_is_refused(project, damage):
    project.train({"train.total_iter": 1}).ok()
    weights = project.load("1_G.pth")
    note = weights._metadata["kairkit"]
    note["description"] = json.dumps(json.loads(note["description"]) | damage)
    torch.save(weights, project.folder / "w.pth")
    project.command("main_test", "--model_path", "w.pth", "--input", "test", "--output", "out").refused("is damaged")
