"""What every backbone offers, and how a network takes the key names of the model inside it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """Maps N x 3 x H x W, RGB in [0, 1], to N x `num_features`. It normalises the images itself."""

    num_features: int
    pretrained = False
    """Whether it holds downloaded weights, which initialisation then leaves alone."""
    head_name = "fc"
    """Where the files of this model keep the classifier that a backbone lacks."""

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.normalize = Normalize(mean, std)

    def forward(self, x: Tensor) -> Tensor:
        return self.stages(x)[-1].mean((2, 3))

    def stages(self, x: Tensor) -> list[Tensor]:
        """The last feature map at each resolution, from fine to coarse."""
        raise NotImplementedError

    @property
    def stage_layout(self) -> Mapping[int, int]:
        """For each stage, its stride in pixels of the image and its channels."""
        raise NotImplementedError

    @property
    def stage_strides(self) -> list[int]:
        return list(self.stage_layout)

    @property
    def stage_channels(self) -> list[int]:
        return list(self.stage_layout.values())


class Normalize(nn.Module):
    constant_buffers = ("mean", "std")
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def store_as(module: nn.Module, names: Mapping[str, str]) -> None:
    """Let state dicts hold keys under other prefixes: `{"model.": ""}` drops one. The first that fits counts."""
    module.register_state_dict_post_hook(partial(_rename, dict(names)))
    module.register_load_state_dict_pre_hook(partial(_rename, {stored: own for own, stored in names.items()}))


def _rename(names: Mapping[str, str], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    ours = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    for key, value in ours.items():
        old = next((old for old in names if key.startswith(old)), "")
        state[prefix + names.get(old, "") + key.removeprefix(old)] = value
