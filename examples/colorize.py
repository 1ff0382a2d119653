"""A whole task: give a grey photo its colours back."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from models.model_base import ModelBase
from models.select_network import define_G


class ModelColorize(ModelBase):
    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def compute_losses(self) -> dict[str, Tensor]:
        self.H = self.batch["H"]  # N x 3 x h x w
        self.L = self.H.mean(1, keepdim=True)
        self.E = self.netG(self.L)
        return {
            "colour_loss": F.l1_loss(self.E, self.H),
            "brightness_loss": 0.5 * F.l1_loss(self.E.mean(1, keepdim=True), self.L),
        }
