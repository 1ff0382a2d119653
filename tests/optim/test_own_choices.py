"""Optimisers and schedules of the user's, named as `file.py:Name` or `package.module:Name`."""

import pytest
import torch
from torch.optim import lr_scheduler

from kairkit.core.errors import InputError
from kairkit.optim.optimizers import build_optimizer
from kairkit.optim.schedules import Schedule, ScheduleOptions

MINE = """
import torch

class Signed(torch.optim.SGD):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad.sign_()
        super().step()

class Halving(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):  # from the last rate, so that it cannot simply be told the step
        return [group["lr"] / (2 if self.last_epoch else 1) for group in self.optimizer.param_groups]

def harmonic(position, offset=1):
    return offset / (position + offset)
"""


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"type": "mine.py:Halving"}, [2**-n for n in range(8)]),
        ({"type": "mine.py:harmonic", "args": {"offset": 2}, "warmup": 2}, [0.5, 1, *(2 / n for n in range(2, 8))]),
        ({"type": "torch.optim.lr_scheduler:ExponentialLR", "gamma": 0.9}, [0.9**n for n in range(8)]),
    ],
)
def test_they_set_the_rate_and_resume_exactly(project, schedule, factors):
    project.write("mine.py", MINE)
    changes = {f"train.G_scheduler_{key}": value for key, value in schedule.items()}
    changes |= {"train.G_optimizer_type": "mine.py:Signed", "train.G_optimizer_momentum": 0.5}
    project.train({**changes, "task": "whole"}).ok()
    assert [record["lr"] for record in project.metrics("train", "whole")] == pytest.approx([2e-3 * f for f in factors])
    assert project.load("8_optimizerG.pth", "whole")["param_groups"][0]["momentum"] == 0.5
    project.train({**changes, "train.total_iter": 5}).ok()
    project.train(changes).ok()
    project.assert_same_run(8)


def test_a_scheduler_of_torchs_gives_its_own_rates_and_momenta_in_any_order():
    ours, theirs = (torch.optim.Adam([torch.zeros(1, requires_grad=True)]) for _ in range(2))
    args = {"max_lr": 0.1, "total_steps": 10}
    schedule = Schedule(ours, ScheduleOptions(type="torch.optim.lr_scheduler:OneCycleLR", args=args))
    scheduler, expected = lr_scheduler.OneCycleLR(theirs, **args), {}
    for step in range(1, 10):
        expected[step] = [theirs.param_groups[0][key] for key in ("lr", "betas")]
        theirs.step()
        scheduler.step()
    for step in (7, 8, 2, 9, 1):
        schedule.step(step)
        assert [ours.param_groups[0][key] for key in ("lr", "betas")] == expected[step]


def test_an_optimiser_gets_the_settings_that_it_names_and_its_args():
    section = {"G_optimizer_type": "torch.optim:RAdam", "G_optimizer_wd": 0.1, "G_optimizer_args": {"eps": 1e-3}}
    optimizer = build_optimizer([torch.nn.Linear(1, 1)], section, "G")
    assert type(optimizer) is torch.optim.RAdam
    assert [optimizer.defaults[key] for key in ("lr", "weight_decay", "eps")] == [1e-4, 0.1, 1e-3]
    with pytest.raises(InputError, match=r"Rprop does not take.*weight_decay"):
        build_optimizer([torch.nn.Linear(1, 1)], {"G_optimizer_type": "torch.optim:Rprop", "G_optimizer_wd": 0.1}, "G")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer_type": "adamv"}, ['there is no optimiser "adamv"', "Did you mean"]),
        ({"optimizer_type": "absent.py:Mine"}, ["G_optimizer_type", "there is no file"]),
        ({"optimizer_type": "builtins:dict"}, ["G_optimizer_type"]),
        ({"scheduler_type": "cosin"}, ['Did you mean "cosine"']),
        ({"scheduler_type": "cosine", "scheduler_args": {"T_max": 3}}, ["G_scheduler_args", "of your own"]),
        ({"scheduler_type": "torch.optim.lr_scheduler:StepLR", "scheduler_warmup": 99}, ["StepLR", "step_size"]),
        ({"scheduler_type": "torch.optim.lr_scheduler:ReduceLROnPlateau"}, ['"plateau"']),
    ],
)
def test_faults_are_named(project, changes, words):
    project.train({f"train.G_{key}": value for key, value in changes.items()}).refused(*words)
