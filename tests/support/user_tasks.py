"""Tasks, networks and datasets as users write them. Option files in the tests name this file."""

import os
import random
import signal
import time
from collections import OrderedDict, deque
from multiprocessing import reduction

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from data.dataset_dncnn import DatasetDnCNN
from models.model_base import ModelBase
from models.model_plain import ModelPlain
from models.select_network import define_G


class DropoutNet(nn.Module):
    def __init__(self, width: int = 6):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Conv2d(width, 1, 3, padding=1))

    def forward(self, x):
        return x - self.head(self.backbone(x))


class SpareLayerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Conv2d(1, 1, 3, padding=1), nn.Conv2d(1, 1, 1)

    def forward(self, x):
        return self.used(x)


class KairStyle(ModelBase):
    """Does everything by hand, as under KAIR, and saves only its network."""

    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def init_train(self):
        self.load()
        self.netG.train()
        self.adam = torch.optim.Adam(self.netG.parameters(), self.opt["train"]["G_optimizer_lr"])
        self.schedulers.append(torch.optim.lr_scheduler.MultiStepLR(self.adam, [3, 6], 0.5))
        self.log_dict = OrderedDict()

    def load(self):
        if self.opt["path"]["pretrained_netG"] is not None:
            self.load_network(self.opt["path"]["pretrained_netG"], self.netG)

    def save(self, iter_label):
        self.save_network(self.save_dir, self.netG, "G", iter_label)

    def feed_data(self, data, need_H=True):
        self.L, self.H = data["L"].to(self.device), data["H"].to(self.device)

    def optimize_parameters(self, current_step):
        self.adam.zero_grad()
        loss = F.l1_loss(self.netG(self.L), self.H)
        loss.backward()
        self.adam.step()
        self.log_dict["G_loss"] = loss.item()

    def test(self):
        self.netG.eval()
        with torch.no_grad():
            self.E = self.netG(self.L)
        self.netG.train()

    def current_log(self):
        return self.log_dict

    def current_visuals(self, need_H=True):
        return {"L": self.L[0].cpu(), "E": self.E[0].cpu(), "H": self.H[0].cpu()}


class Pool:
    def __init__(self):
        self.targets = []


class Stateful(ModelPlain):
    """Keeps state in everyday attributes, draws from every generator, and freezes a layer at one step."""

    def init_train(self):
        super().init_train()
        self.recent, self.calls, self.pool = deque(maxlen=3), 0, Pool()
        self.own_generator, self.table = np.random.default_rng(5), np.zeros(2)
        self.normaliser = nn.BatchNorm2d(1, affine=False).to(self.device)

    def compute_losses(self):
        self.calls += 1
        if self.calls == 2:
            next(self.netG.parameters()).requires_grad_(False)
        self.normaliser(self.H)
        self.table += self.own_generator.random(2)
        self.pool.targets = [*self.pool.targets[-1:], self.H]
        self.running = getattr(self, "running", 0) * 0.5 + self.L.mean()
        loss = super().compute_losses()["G_loss"]
        self.recent.append(loss.item())
        weight = sum(self.recent) + self.table.sum() + random.random() + np.random.rand() + self.running
        return {"G_loss": loss * (weight + self.normaliser.running_mean + self.pool.targets[0].mean()).sum()}


class AroundTheWrapper(ModelPlain):
    def netG_forward(self):
        self.E = self.netG.module(self.L)


class Troubled(ModelPlain):
    """Meets the trouble that the environment variable TROUBLE names, as `kind step [rank]`."""

    def strikes(self, kind, step):
        planned = os.environ.get("TROUBLE", "").split()
        return planned[:2] == [kind, str(step)] and planned[2:] in ([], [os.environ.get("RANK")])

    def train_step(self, batch, step):
        if self.strikes("kill", step):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.strikes("hang", step):
            print("hanging", flush=True)
            while True:
                signal.pause()
        if self.strikes("memory", step):
            torch.empty(2**60, dtype=torch.uint8)
        super().train_step(batch, step)

    def save_network(self, save_dir, network, network_label, iter_label):
        super().save_network(save_dir, network, network_label, iter_label)
        if self.strikes("kill-in-save", iter_label):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.strikes("disk-full", iter_label):
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
            try:
                super().save_network(save_dir, network, "E", iter_label)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    def test(self):
        if self.strikes("kill-in-validation", self.state.step):
            os.kill(os.getpid(), signal.SIGKILL)
        super().test()


class Spoilt(DatasetDnCNN):
    """The first sample of each of `bad_steps` is infinite, or meets another `fault`."""

    def set_step(self, seed, step):
        self.bad, self.drawn = step in (self.opt["bad_steps"] or ()), 0

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        self.drawn += 1
        if self.bad and self.drawn == 1 and os.environ.get("RANK", "1") == "1":
            if self.opt["fault"] == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.opt["fault"] == "bus":
                os.kill(os.getpid(), signal.SIGBUS)  # what touching a full /dev/shm gives
            if self.opt["fault"] == "bus-in-handover":
                reduction.send_handle = _hang_up_and_die
            sample["L"] = sample["L"] + float("inf")
        return sample


def _hang_up_and_die(connection, *_):
    """A dying process loses its connections a moment before it is seen to be dead. This draws that moment out."""
    connection.close()
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGBUS)


def huber(output, target, delta=1.0):
    return F.huber_loss(output, target, delta=delta)
