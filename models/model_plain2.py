"""Restoration with a second input: G(L, C), where for FFDNet C is the noise level."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .model_plain import ModelPlain
from .parts.photos import noise_level


class ModelPlain2(ModelPlain):
    def feed_data(self, data: Mapping[str, Any], need_H: bool = True) -> None:
        super().feed_data(data, need_H)
        self.C = self.from_batch("C")

    def netG_forward(self) -> None:
        self.E = self.netG(self.L, self.C)

    def photo_batches(self) -> Callable[[Tensor], dict[str, Tensor]]:
        level = torch.full((1, 1, 1, 1), noise_level(self.opt))
        return lambda L: {"L": L, "C": level}
