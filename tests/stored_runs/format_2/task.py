"""A task with nested state, some of it made in mid-run."""

import enum
from collections import deque, namedtuple
from types import SimpleNamespace

import numpy as np
import torch

from models.model_plain import ModelPlain

Pair = namedtuple("Pair", "count rng")


class Phase(enum.Enum):
    WARM, MAIN = 1, 3


class Pool:
    def __init__(self):
        self.recent = deque(maxlen=3)


class Task(ModelPlain):
    def define_loss(self):
        super().define_loss()
        self.parts = {"norms": [torch.nn.BatchNorm2d(1, affine=False)], "pair": Pair(0, np.random.default_rng(5))}
        self.phase, self.late = Phase.WARM, None

    def compute_losses(self):
        pair = self.parts["pair"] = self.parts["pair"]._replace(count=self.parts["pair"].count + 1)
        if pair.count == 2:
            self.phase, self.late = Phase.MAIN, SimpleNamespace(pool=Pool(), table=np.ones(2), sum=torch.zeros(()))
            next(self.netG.parameters()).requires_grad_(False)
        self.parts["norms"][0](self.H)
        weight = self.phase.value * self.parts["norms"][0].running_mean.sum()
        if self.late:
            self.late.pool.recent.append(pair.rng.random())
            self.late.table *= 1.1
            self.late.sum += 1
            weight = weight * sum(self.late.pool.recent) * self.late.table.sum() * self.late.sum
        return {"G_loss": weight * super().compute_losses()["G_loss"]}
