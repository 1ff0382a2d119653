"""E, the moving average of G's weights."""

import torch
from pydantic import Field
from torch import nn

from utils.utils_schema import Options


class AverageOptions(Options):
    decay: float = Field(0, ge=0, lt=1)
    """Decay of E, the moving average of G's weights. 0: there is no E."""
    warmup: bool = False
    """Let E forget its start quickly: the decay at step n is at most (1 + n) / (10 + n)."""

    def decay_at(self, step: int) -> float:
        return min(self.decay, (1 + step) / (10 + step)) if self.warmup else self.decay


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float) -> None:
    """Move the parameters towards the network's, matched by name, and copy its buffers. A decay of 0 copies all."""
    ours, theirs = dict(average.named_parameters()), dict(network.named_parameters())
    targets: list[torch.Tensor] = [ours[name] for name in theirs]
    sources: list[torch.Tensor] = list(theirs.values())
    if targets and decay:
        torch._foreach_lerp_(targets, sources, 1 - decay)
        targets, sources = [], []
    buffers = dict(average.named_buffers())
    for name, buffer in network.named_buffers():
        targets.append(buffers[name])
        sources.append(buffer)
    for target, source in zip(targets, sources):
        target.copy_(source)
