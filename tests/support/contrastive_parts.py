"""What the tests of self-supervised tasks share: tiny projects, and parts that their option files name."""

import torch
from torch import nn

from kairkit.core.ranks import get_rank
from models.model_moco import ModelMoCo
from tests.support.harness import Project, draw_photos

HERE = f"{__file__}:"
CONVNET = {"name": "convnet", "widths": [4, 6, 8], "strides": [2, 2, 1]}
WITHOUT_BATCHNORM = {"name": HERE + "plain_backbone", "widths": None, "strides": None}
_SCHEDULE = {"manual_seed": 1, "total_iter": 4, "checkpoint_print": 1, "checkpoint_save": 2, "checkpoint_test": 4}


def options(model, dataset_type, netG, train=(), **dataset):
    return {
        "task": "run",
        "model": model,
        "gpu_ids": [],
        "datasets": {
            "train": {"dataset_type": dataset_type, "dataroot": "train", "dataloader_batch_size": 8, **dataset},
            "test": {"dataset_type": dataset_type, "dataroot": "test", "dataloader_batch_size": 4, **dataset},
        },
        "netG": netG,
        "train": {"G_optimizer_lr": 0.01, **_SCHEDULE, **dict(train)},
    }


_ENCODER = {"net_type": "encoder", "backbone": CONVNET, "projector": [8, 5]}
OPTIONS = {
    "simclr": options("simclr", "views", _ENCODER, {"G_optimizer_type": "lars", "G_optimizer_lr": 1}, image_size=16),
    "moco": options("moco", "views", _ENCODER, {"queue_size": 11, "key_momentum": 0.75}, image_size=16),
    "linear": options(
        "classify",
        "classes",
        {"net_type": "classifier", "backbone": {**CONVNET, "frozen": True}, "standardize": True},
        image_size=16,
    ),
    "burst": options(
        "burst", "burst", {"net_type": "burst", "backbone": CONVNET, "widths": [4, 4, 4]}, N=3, H_size=12, sigma=25
    ),
}


def class_project(folder, task):
    """12 training and 9 test images in three classes."""
    for number, name in enumerate("abc"):
        draw_photos(folder / "train" / name, 4, (20, 24), seed=number)
        draw_photos(folder / "test" / name, 3, (20, 24), seed=10 + number)
    return Project(folder, OPTIONS[task])


def under(prefix, state):
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def plain_backbone():
    return nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.Tanh(), nn.Conv2d(6, 8, 3, 2))


class MoCoShowingQueues(ModelMoCo):
    """Each rank writes its own queue, before the stepper can share any buffer."""

    def after_update(self, current_step):
        super().after_update(current_step)
        torch.save(self.netQueue.state_dict(), f"queue_{self.opt['task']}_{get_rank()}_{current_step}.pth")


class MoCoWithBadKeys(ModelMoCo):
    def train_step(self, batch, step):
        if step == 3:
            batch["L"][0, 1] = torch.inf
        super().train_step(batch, step)
