"""A backbone's pooled vector and skips, and a frozen encoder that turns them into features for every pixel."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.nn.frozen import freeze
from kairkit.weights.description import described_network
from kairkit.weights.files import load_backbone
from kairkit.weights.newest import encoder_file

from . import Backbone, build_backbone, without_download

__all__ = ["frozen_encoder"]


def frozen_encoder(
    path: StrPath, width: int | None = None, *, backbone: str | Mapping[str, Any] | None = None, stages: int = 2
) -> "DenseFeatures":
    """A frozen network from ... x 3 x H x W, RGB in [0, 1], to ... x `width` x H x W.

    Args:
        path: Weights that hold a backbone, such as SimCLR's or MoCo's, or a run's folder for its newest.
        width: Channels to keep. By default all.
        backbone: As `netG.backbone`. Needed for foreign weights, which do not describe themselves.
        stages: How many of the backbone's first stages give a skip.
    """
    path = encoder_file(path)
    network = build_backbone(without_download(backbone or _described_backbone(path)))
    load_backbone(network, path)
    return freeze(DenseFeatures(network, width, stages))


class DenseFeatures(nn.Module):
    """The frame, its stages from fine to coarse, and the pooled vector, each brought to the frame's size and joined.

    Each part gives its first channels, in shares as equal as can be: a cut after joining would drop whole parts.
    """

    def __init__(self, backbone: Backbone, width: int | None, stages: int) -> None:
        super().__init__()
        self.backbone, self.stages = backbone, stages
        channels = [*skip_channels(backbone, stages), backbone.stage_channels[-1]]
        self.width = sum(channels) if width is None else width
        if not 0 < self.width <= sum(channels):
            raise InputError(f"width: is {width}, but this encoder gives from 1 to {sum(channels):,} channels.")
        in_turn = [part for channel in range(max(channels)) for part, count in enumerate(channels) if channel < count]
        self.shares = [in_turn[: self.width].count(part) for part in range(len(channels))]

    def forward(self, frames: Tensor) -> Tensor:
        size = frames.shape[-2:]
        h, skips = encode(self.backbone, frames.reshape(-1, *frames.shape[-3:]), self.stages)
        parts = [part[:, :share] for part, share in zip([*skips, h[..., None, None]], self.shares) if share]
        joined = torch.cat([F.interpolate(part, size, mode="bilinear") for part in parts], dim=1)
        return joined.reshape(*frames.shape[:-3], self.width, *size)


def encode(backbone: Backbone, images: Tensor, stages: int) -> tuple[Tensor, list[Tensor]]:
    """The pooled vector h, and the skips: the images themselves, then the backbone's first `stages` maps."""
    maps = backbone.stages(images)
    return maps[-1].mean((2, 3)), [images, *maps[:stages]]


def skip_channels(backbone: Backbone, stages: int) -> list[int]:
    if not 0 <= stages <= len(backbone.stage_channels):
        raise InputError(f"skips are asked of {stages} stages, but the backbone has {len(backbone.stage_channels)}.")
    return [3, *backbone.stage_channels[:stages]]


def _described_backbone(path: StrPath) -> Mapping[str, Any]:
    spec = described_network(path)[1].get("backbone")
    if not isinstance(spec, Mapping):
        raise InputError(f'{path} does not say which backbone it holds. Name it, as in backbone="resnet50".')
    if is_reference(str(spec.get("name"))):
        raise InputError(f"{path} names {spec['name']}, and code is never run on a file's word. Give it as `backbone`.")
    return spec
