"""Attention inside the windows of a clip, N x T x h x w x C."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from kairkit.nn.attention import attend

from .checks import require_divisor
from .windows import Window, Windows, token_positions


class WindowAttention(nn.Module):
    """Self-attention with a learned bias for every offset between two tokens.

    With `mutual`, windows have two frames, and each also attends to the other alone (Liang et al., 2022).
    """

    constant_buffers = ("relative_position_index", "position_bias")
    relative_position_index: Tensor
    position_bias: Tensor

    def __init__(self, dim: int, heads: int, window: Window, *, shifted: bool, mutual: bool) -> None:
        super().__init__()
        require_divisor("each entry of num_heads", heads, dim, "its entry of embed_dims")
        self.heads, self.window, self.shifted = heads, window, shifted
        spans = [2 * side - 1 for side in window]
        table = torch.empty(math.prod(spans), heads)
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        frame, row, column = token_positions(window).unbind(1)
        place = (frame * spans[1] + row) * spans[2] + column
        self.register_buffer("relative_position_index", place[:, None] - place + len(table) // 2)
        self.register_buffer("position_bias", _sine_code(*window[1:], dim) if mutual else None)
        self.qkv_self = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(2 * dim if mutual else dim, dim)
        self.qkv_mut = nn.Linear(dim, 3 * dim) if mutual else None

    def forward(self, clip: Tensor) -> Tensor:
        layout = Windows(clip.shape[1:4], self.window, self.shifted)
        windows = layout.cut(clip)
        tokens = windows.shape[-2]
        # For a shrunken window this corner holds other offsets than its tokens have. The published weights expect it.
        bias = self.relative_position_bias_table[self.relative_position_index[:tokens, :tokens]].movedim(-1, 0)
        attended = layout.with_masks(partial(self._among_all, bias), self.qkv_self(windows))
        if self.qkv_mut is not None:
            qkv = self.qkv_mut(windows + self.position_bias.repeat(1, 2, 1))
            attended = torch.cat([layout.with_masks(self._between_frames, qkv), attended], dim=-1)
        return layout.join(self.proj(attended))

    def _among_all(self, bias: Tensor, qkv: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = qkv.chunk(3, dim=-1)
        return self._attend(queries, keys, values, bias + mask)

    def _between_frames(self, qkv: Tensor, mask: Tensor) -> Tensor:
        """A frame's places get what the other frame's queries find in it."""
        area = len(mask) // 2
        queries, keys, values = qkv.unflatten(1, (2, area)).chunk(3, dim=-1)
        bias = mask[:area, :area].expand(self.heads, -1, -1)
        attended = self._attend(queries.flip(1).flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), bias)
        return attended.reshape(len(qkv), 2 * area, -1)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """Of count x tokens x C each."""
        queries, keys, values = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (queries, keys, values))
        return attend(queries, keys, values, bias[None].to(queries.dtype).contiguous()).transpose(1, 2).flatten(2)


def _sine_code(rows: int, columns: int, dim: int) -> Tensor:
    """1 x (rows * columns) x dim. One half of the channels tells the row, and the other the column."""
    half = dim // 2
    frequencies = 10000.0 ** -(torch.arange(0, half, 2) / half)
    codes = []
    for length in (rows, columns):
        angles = torch.arange(1, length + 1)[:, None] * (2 * math.pi / (length + 1e-6)) * frequencies
        codes.append(torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1))
    return torch.cat([codes[0].repeat_interleave(columns, dim=0), codes[1].repeat(rows, 1)], dim=1)[None]
