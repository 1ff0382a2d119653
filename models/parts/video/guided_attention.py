"""RVRT's alignment: a pair of frames attends to the pair before it, at offsets that start from the optical flow.

Pairs are N x 2 x h x w x C. Each frame has two sources in the earlier pair: first the frame in its own place, then the
other. Guides are the flows to them, N x 2 frames x 2 sources x h x w x 2.
"""

import math

import torch
from torch import Tensor, nn

from ..layers import gelu_mlp
from .checks import require_divisor
from .deformable import deformable_attention
from .flow import followed_by, warp
from .frames import FrameConv, numbered, per_frame

_HIDDEN = 64
_MAX_RESIDUE = 10


def pair_guides(to_previous: Tensor) -> list[Tensor]:
    """For each pair but the first, from the flows of each frame but the first, N x (T - 1) x h x w x 2."""
    flows, guides = to_previous.movedim(-1, 2).unbind(1), []
    for start in range(0, len(flows) - 1, 2):
        from_1_to_0, from_2_to_1, from_3_to_2 = flows[start : start + 3]
        from_2_to_0 = followed_by(from_2_to_1, from_1_to_0)
        from_3 = (followed_by(from_3_to_2, onward) for onward in (from_2_to_1, from_2_to_0))
        guides.append(torch.stack([from_2_to_0, from_2_to_1, *from_3], dim=1).unflatten(1, (2, 2)).movedim(3, -1))
    return guides


class GuidedAttention(nn.Module):
    def __init__(self, dim: int, groups: int, heads: int, window: tuple[int, int]) -> None:
        super().__init__()
        require_divisor("deformable_groups", groups, 4 * dim, "four times the first of embed_dims")
        require_divisor("attention_heads", heads, 2 * dim, "twice the first of embed_dims")
        self.groups, self.heads, self.window = groups, heads, window
        self.proj_q, self.proj_k, self.proj_v = (numbered({1: nn.Linear(dim, 2 * dim)}) for _ in range(3))
        self.mlp = numbered({1: gelu_mlp(dim, 2 * dim)})
        hidden = [FrameConv(3 * dim + 4, _HIDDEN, 1), *(FrameConv(_HIDDEN, _HIDDEN) for _ in range(4))]
        self.conv_offset = nn.Sequential(
            *(layer for convolution in hidden for layer in (convolution, nn.LeakyReLU(0.1))),
            FrameConv(_HIDDEN, 4 * groups * math.prod(window), 1),
        )
        for parameter in self.conv_offset[-1].parameters():
            nn.init.zeros_(parameter)
        self.proj = numbered({1: nn.Linear(2 * dim, dim)})

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, guides: Tensor) -> tuple[Tensor, Tensor]:
        """The earlier pair's `values` as the pair of `queries` sees them, and better guides."""
        flows = guides.unbind(2)
        warped = (per_frame(warp, source, flow) for source, flow in zip((values, values.flip(1)), flows))
        residues = self.conv_offset(torch.cat([queries, *warped, *flows], dim=-1)).to(guides.dtype)
        residues = residues.movedim(-1, 2).contiguous().unflatten(2, (2, self.groups, -1, 2))
        offsets = _MAX_RESIDUE * residues.tanh() + guides.flip(-1).movedim(-1, 3)[:, :, :, None, None]

        sources = _as_sources(self.proj_k(keys)), _as_sources(self.proj_v(values))
        aligned = per_frame(
            lambda frames: deformable_attention(frames, *sources, offsets.flatten(0, 1), self.window, self.heads),
            self.proj_q(queries),
        )
        aligned = self.proj(aligned)
        return aligned + self.mlp(aligned), offsets.mean((3, 4)).movedim(3, -1).flip(-1)


def _as_sources(pair: Tensor) -> Tensor:
    """2N frames x 2 sources x C x h x w."""
    pair = pair.movedim(-1, 2)
    return torch.stack([pair, pair.flip(1)], dim=1).flatten(0, 1)
