"""VRT's alignment: a deformable convolution of the frames ahead, whose offsets start from the optical flow.

Clips and flows are N x T x h x w x C. The past is the future of the reversed clip.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import conv
from .checks import require_divisor
from .deformable import deformable_conv
from .flow import followed_by, warp
from .frames import per_frame

_TAPS = 9


def flows_ahead(to_next: Tensor, steps: int) -> Tensor:
    """From each frame but the last to the next `steps` frames, along the channels. Zero where the clip has ended."""
    flows = [to_next]
    for skipped in range(1, steps):
        exists = ahead(torch.ones_like(to_next), skipped)
        flows.append(exists * per_frame(followed_by, flows[-1], ahead(to_next, skipped)))
    return torch.cat(flows, dim=-1)


def ahead(clip: Tensor, steps: int) -> Tensor:
    """In each frame's place, the one that comes `steps` later, or zeros."""
    return then_zeros(clip[:, steps:], min(steps, clip.shape[1]))


def then_zeros(clip: Tensor, frames: int = 1) -> Tensor:
    return F.pad(clip, (0, 0, 0, 0, 0, 0, 0, frames)) if frames else clip


class GuidedConv(nn.Module):
    """Aligns `neighbours` frames. An offset lies at most `max_residue` pixels from the flow."""

    def __init__(self, dim: int, neighbours: int, groups: int, max_residue: float) -> None:
        super().__init__()
        require_divisor("half of pa_frames", neighbours, dim, "the stages' embed_dims")
        require_divisor("half of pa_frames", neighbours, _TAPS * groups, f"{_TAPS} times deformable_groups")
        require_divisor("deformable_groups", groups, neighbours * dim, "the stages' embed_dims times half of pa_frames")
        self.neighbours, self.groups, self.max_residue = neighbours, groups, max_residue
        bound = (dim * _TAPS) ** -0.5
        self.weight = nn.Parameter(torch.empty(dim, dim, 3, 3).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(dim))
        widths = ((neighbours + 1) * dim + 2 * neighbours, dim, dim)
        hidden = [layer for width in widths for layer in (conv(width, dim), nn.LeakyReLU(0.1, inplace=True))]
        self.conv_offset = nn.Sequential(*hidden, conv(dim, 3 * _TAPS * groups))
        for parameter in self.conv_offset[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, clip: Tensor, flows: Tensor) -> Tensor:
        """`flows` are those of `flows_ahead`. The last frame gets zeros."""
        later = torch.cat([ahead(clip[:, 1:], step) for step in range(self.neighbours)], dim=-1)
        return then_zeros(per_frame(self._align, clip[:, :-1], later, flows))

    def _align(self, own: Tensor, later: Tensor, flows: Tensor) -> Tensor:
        count, _, height, width = own.shape
        warped = map(warp, later.chunk(self.neighbours, dim=1), flows.split(2, dim=1))
        predicted = self.conv_offset(torch.cat([*warped, own, flows], dim=1)).to(flows.dtype)
        residues, modulation = predicted.split(2 * _TAPS * self.groups, dim=1)
        residues = self.max_residue * residues.tanh().reshape(count, self.neighbours, -1, 2, height, width)
        offsets = residues + flows.unflatten(1, (self.neighbours, 1, 2)).flip(3)
        offsets = offsets.reshape(count, self.groups, _TAPS, 2, height, width)
        modulation = modulation.sigmoid().unflatten(1, (self.groups, _TAPS))
        return deformable_conv(later, offsets, modulation, self.weight, self.bias)
