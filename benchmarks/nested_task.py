"""A user's task with state at several depths, for `kill_and_resume.py`. All of it weighs the loss."""

import copy
import enum
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.model_plain import ModelPlain


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


class Draws(NamedTuple):
    taken: int
    rng: np.random.Generator


class Weighted(nn.Module):
    """A loss with a learnt weight, and a count of its calls."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.zeros(())), 0

    def forward(self, loss: Tensor) -> Tensor:
        self.calls += 1
        return loss * (-self.weight).exp() * min(self.calls / 30, 1) + self.weight


class History:
    def __init__(self) -> None:
        self.inner = SimpleNamespace(recent=deque([0.0], maxlen=5), phase=Phase.WARM)


class NestedTask(ModelPlain):
    def define_loss(self) -> None:
        super().define_loss()
        self.terms = {"pixels": [Weighted(), Weighted()]}
        self.draws, self.history = [Draws(0, np.random.default_rng(1))], History()
        self.teacher = copy.deepcopy(self.netG.module).requires_grad_(False).eval()

    def define_optimizer(self) -> None:
        super().define_optimizer()
        self.G_optimizer.add_param_group({"params": [term.weight for term in self.terms["pixels"]]})

    def compute_losses(self) -> dict[str, Tensor]:
        loss, inner, draws = super().compute_losses()["G_loss"], self.history.inner, self.draws[0]
        self.draws[0] = draws._replace(taken=draws.taken + 1)
        inner.recent.append(loss.item())
        inner.phase = Phase.MAIN if draws.taken == 9 else inner.phase
        weighted = sum(term(loss * draws.rng.random()) for term in self.terms["pixels"])
        distance = (self.E - self.teacher(self.L)).square().mean()
        return {"G_loss": weighted * inner.phase.value, "teacher_loss": distance * sum(inner.recent)}
