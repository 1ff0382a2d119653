"""A task with each kind of state that format 1 kept."""

from collections import deque

import numpy as np
import torch

from models.model_plain import ModelPlain


class Pool:
    def __init__(self):
        self.total = 0.0


class Task(ModelPlain):
    def define_scheduler(self):
        self.schedulers.append(torch.optim.lr_scheduler.MultiStepLR(self.G_optimizer, [3, 6], 0.5))
        self.calls, self.recent, self.pool = 0, deque(maxlen=3), Pool()
        self.rng, self.normaliser = np.random.default_rng(5), torch.nn.BatchNorm2d(1, affine=False)

    def compute_losses(self):
        self.calls += 1
        if self.calls == 2:
            next(self.netG.parameters()).requires_grad_(False)
        self.normaliser(self.H)
        self.recent.append(self.rng.random())
        self.pool.total += self.calls
        weight = sum(self.recent) * self.pool.total * self.normaliser.running_mean.sum()
        return {"G_loss": weight * super().compute_losses()["G_loss"]}
