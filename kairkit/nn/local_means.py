"""Means over a window in place of the whole map, so that large images look like training patches (Chu et al., 2022)."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.nn.modes import evaluation_mode

_WINDOW_OVER_PATCH = 1.5


class LocalMean(nn.Module):
    """The first map that it gets is that of a training patch, and sets its window."""

    def __init__(self, patch: Sequence[int]) -> None:
        super().__init__()
        self.patch = patch
        self.window: list[int] = []

    def forward(self, x: Tensor) -> Tensor:
        sides = x.shape[-2:]
        if not self.window:
            self.window = [side * int(_WINDOW_OVER_PATCH * whole) // whole for side, whole in zip(sides, self.patch)]
        mean = x.mean((-2, -1), keepdim=True)
        if not torch.compiler.is_exporting() and all(side <= length for side, length in zip(sides, self.window)):
            return mean
        local = (x - mean).float()  # running sums stay small, and so precise
        for length in reversed(self.window):
            local = _means_along_rows(local, length).mT
        return local.to(x.dtype) + mean


def _means_along_rows(x: Tensor, length: int) -> Tensor:
    """Near an end, the window is the nearest that fits."""
    width = x.shape[-1]
    places = torch.arange(width, device=x.device)
    stops = (places + length - (length - 1) // 2).clamp(min=length).clamp(max=width)
    starts = (stops - length).clamp(min=0)
    sums = F.pad(x.cumsum(-1), (1, 0))
    return (sums.index_select(-1, stops) - sums.index_select(-1, starts)) / (stops - starts)


def localize_means(network: nn.Module, patch: Sequence[int], run: Callable[[], object]) -> None:
    """Replace each global average pooling. `run` passes one patch through the network."""
    places = [
        (parent, name)
        for parent in network.modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.AdaptiveAvgPool2d) and child.output_size in (1, (1, 1))
    ]
    if not places:
        raise ValueError("train_size is for a network with global average pooling, and this has none")
    for parent, name in places:
        setattr(parent, name, LocalMean(patch))
    with evaluation_mode(network):
        run()
