"""Transformer blocks on clips, N x T x h x w x C."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..layers import drop_path, gelu_mlp
from .attention import WindowAttention
from .windows import Window


class Recompute(NamedTuple):
    """The branches of a block that are computed again in the backward pass, to save memory."""

    attention: bool
    mlp: bool

    def at(self, index: int, keep_attention: Collection[int], keep_mlp: Collection[int]) -> "Recompute":
        return Recompute(self.attention and index not in keep_attention, self.mlp and index not in keep_mlp)


def recomputed(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Keeps only the inputs for the backward pass. `function` must draw no random numbers."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


class GatedMlp(nn.Module):
    def __init__(self, in_dim: int, hidden: int, out_dim: int) -> None:
        super().__init__()
        self.fc11 = nn.Linear(in_dim, hidden)
        self.fc12 = nn.Linear(in_dim, hidden)
        self.fc2 = nn.Linear(hidden, out_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc11(x)) * self.fc12(x))


class Block(nn.Module):
    def __init__(self, dim: int, attention: nn.Module, mlp: nn.Module, drop_rate: float, recompute: Recompute) -> None:
        super().__init__()
        self.drop_rate, self.recompute = drop_rate, recompute
        self.norm1 = nn.LayerNorm(dim)
        self.attn = attention
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = mlp

    def forward(self, clip: Tensor) -> Tensor:
        clip = clip + self._branch(lambda x: self.attn(self.norm1(x)), clip, self.recompute.attention)
        return clip + self._branch(lambda x: self.mlp(self.norm2(x)), clip, self.recompute.mlp)

    def _branch(self, layers: Callable[[Tensor], Tensor], clip: Tensor, recompute: bool) -> Tensor:
        branch = recomputed(layers, clip) if recompute else layers(clip)
        return drop_path(branch, self.drop_rate, self.training)


def block_group(
    dim: int,
    heads: int,
    window: Window,
    drop_rates: Sequence[float],
    recompute: Recompute,
    *,
    gated: bool,
    mutual: bool = False,
) -> nn.Module:
    """A block for each rate of stochastic depth. Every second one shifts its windows."""
    blocks = nn.Sequential()
    for index, drop_rate in enumerate(drop_rates):
        attention = WindowAttention(dim, heads, window, shifted=index % 2 == 1, mutual=mutual)
        mlp = GatedMlp(dim, 2 * dim, dim) if gated else gelu_mlp(dim, 2 * dim)
        blocks.append(Block(dim, attention, mlp, drop_rate, recompute))
    return nn.Sequential(OrderedDict(blocks=blocks))


class ResidualGroup(nn.Module):
    """Blocks and a linear layer, inside one skip."""

    def __init__(self, dim: int, blocks: nn.Module) -> None:
        super().__init__()
        self.residual_group = blocks
        self.linear = nn.Linear(dim, dim)

    def forward(self, clip: Tensor) -> Tensor:
        return clip + self.linear(self.residual_group(clip))
