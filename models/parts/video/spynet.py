"""SPyNet (Ranjan and Black, 2017): optical flow, refined from coarse to fine."""

from collections import OrderedDict
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import InputError
from kairkit.core.files import user_path
from kairkit.weights.addresses import local_file
from kairkit.weights.files import load_weights

from ..layers import conv
from .flow import warp

_LEVELS = 6
_COARSEST = 2 ** (_LEVELS - 1)
_WHERE_TO_GET = (
    "Get spynet_sintel_final-3d2a1287.pth from https://github.com/JingyunLiang/VRT/releases, and name the file or its "
    "address. With null, the flow is learnt from scratch: then also set train.fix_iter to 0."
)


class SPyNet(nn.Module):
    """Starts from the weights in `path`, a file or an address, if there is one."""

    constant_buffers = derived_buffers = ("mean", "std")  # SPyNet's own file lacks them
    mean: Tensor
    std: Tensor

    def __init__(self, path: str | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        self.basic_module = nn.ModuleList(_level() for _ in range(_LEVELS))
        self.pretrained = bool(path)
        if path:
            try:
                self._load(path)
            except InputError as error:
                raise InputError(f"spynet_path: {error}") from error

    def _load(self, path: str) -> None:
        if not (file := user_path(local_file(path))).is_file():
            raise InputError(f"there is no file {path}. {_WHERE_TO_GET}")
        load_weights(self, file)

    def forward(self, clip: Tensor, resolutions: int = 1) -> list[Tensor]:
        """The flows from each frame to the next, at full resolution, half of it and so on.

        `clip` is N x T x h x w x 3, and a flow N x (T - 1) x h x w x 2. Under autocast they stay float32.
        """
        batch, frames, height, width, _ = clip.shape
        rounded = [side + -side % _COARSEST for side in (height, width)]
        images = F.interpolate(clip.flatten(0, 1).movedim(-1, 1), rounded, mode="bilinear")
        pyramid = [(images - self.mean) / self.std]
        while len(pyramid) < _LEVELS:
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))

        flows: list[Tensor] = []
        for level, images in zip(self.basic_module, reversed(pyramid)):
            images = images.unflatten(0, (batch, frames))
            earlier, later = images[:, :-1].flatten(0, 1), images[:, 1:].flatten(0, 1)
            if flows:
                guess = 2 * F.interpolate(flows[-1], scale_factor=2, mode="bilinear", align_corners=True)
            else:
                guess = torch.zeros_like(earlier[:, :2])
            flows.append(guess + level(torch.cat([earlier, warp(later, guess, padding="border"), guess], dim=1)))

        results = []
        for halvings in range(resolutions):
            flow = F.interpolate(flows.pop(), (height >> halvings, width >> halvings), mode="bilinear")
            flow = torch.stack([flow[:, 0] * (width / rounded[1]), flow[:, 1] * (height / rounded[0])], dim=-1)
            results.append(flow.unflatten(0, (batch, frames - 1)))
        return results


def _level() -> nn.Module:
    layers = [layer for widths in pairwise((8, 32, 64, 32, 16, 2)) for layer in (conv(*widths, 7), nn.ReLU(True))]
    return nn.Sequential(OrderedDict(basic_module=nn.Sequential(*layers[:-1])))
