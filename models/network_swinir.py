"""SwinIR (Liang et al., 2021).

Between convolutions, maps are N x H x W x C: every pixel is a token.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kairkit.nn.attention import attend
from kairkit.nn.limits import Limits
from kairkit.nn.padding import pad_to_multiple

from .parts.layers import chain, conv, drop_path, gelu_mlp, upsample, upsampling_factors

_RGB_MEAN = (0.4488, 0.4371, 0.4040)
_HEAD_WIDTH = 64


class SwinIR(nn.Module):
    """Groups of shifted-window attention blocks between a convolution and an upsampling head.

    Args:
        img_size: Size of a training input: a number or [height, width]. If it exceeds `window_size`, it only sets
            the shape of the stored masks. Otherwise it becomes the window, and no block is shifted.
        in_chans: Channels of the input and the output.
        embed_dim: Width, a multiple of every number of heads.
        depths: Number of blocks in each group.
        num_heads: Number of attention heads in each group.
        window_size: Side of an attention window.
        mlp_ratio: Hidden width of a block's MLP over `embed_dim`.
        drop_path_rate: Stochastic depth of the last block. It rises from 0 at the first.
        use_checkpoint: Save memory in training by computing each block again in the backward pass.
        upscale: Enlargement. In an option file it defaults to `scale`.
        img_range: Factor on the input, undone on the output: 255 for the published JPEG models, otherwise 1.
        upsampler: The head: classical (`pixelshuffle`), lightweight (`pixelshuffledirect`), real-world
            (`nearest+conv`), or none, for denoising and JPEG.
        resi_connection: What closes each group: one convolution, or three narrower ones.
    """

    constant_buffers = ("mean",)
    mean: Tensor

    def __init__(
        self,
        *,
        img_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 64,
        in_chans: PositiveInt = 3,
        embed_dim: PositiveInt = 96,
        depths: Sequence[PositiveInt] = (6, 6, 6, 6),
        num_heads: Sequence[PositiveInt] = (6, 6, 6, 6),
        window_size: PositiveInt = 7,
        mlp_ratio: PositiveFloat = 4.0,
        drop_path_rate: float = 0.1,
        use_checkpoint: bool = False,
        upscale: PositiveInt = 2,
        img_range: PositiveFloat = 1.0,
        upsampler: Literal["", "pixelshuffle", "pixelshuffledirect", "nearest+conv"] | None = "",
        resi_connection: Literal["1conv", "3conv"] = "1conv",
    ) -> None:
        super().__init__()
        size = (img_size, img_size) if isinstance(img_size, int) else img_size
        self.window = min(window_size, *size)
        self.shift = window_size // 2 if min(size) > window_size else 0
        if self.shift and any(side % window_size for side in size):
            raise ValueError(f"img_size ({img_size}) must be a multiple of window_size ({window_size})")
        if not depths or len(num_heads) < len(depths):
            raise ValueError(f"depths ({len(depths)} entries) and num_heads ({len(num_heads)}) need one for each group")
        if not 0 <= drop_path_rate < 1:
            raise ValueError(f"drop_path_rate must be at least 0 and below 1, not {drop_path_rate}")
        self.upscale, self.upsampler, self.img_range = upscale, upsampler, img_range
        mean = torch.tensor(_RGB_MEAN if in_chans == 3 else [0.0])
        self.register_buffer("mean", mean.view(1, -1, 1, 1), persistent=False)

        self.conv_first = conv(in_chans, embed_dim)
        self.patch_embed = nn.Sequential(OrderedDict(norm=nn.LayerNorm(embed_dim)))
        self.layers = nn.ModuleList()
        drop_rates = (drop_path_rate * index / max(sum(depths) - 1, 1) for index in range(sum(depths)))
        for depth, heads in zip(depths, num_heads):
            blocks = [
                _Block(embed_dim, heads, self.window, self.shift if index % 2 else 0, size, mlp_ratio, drop_rate)
                for index, drop_rate in enumerate(islice(drop_rates, depth))
            ]
            self.layers.append(_Group(blocks, _mixer(embed_dim, resi_connection), use_checkpoint))
        self.norm = nn.LayerNorm(embed_dim)
        self.conv_after_body = _mixer(embed_dim, resi_connection)
        head = _head(upsampler, embed_dim, in_chans, upscale)
        self.head_names = list(head)
        for name, layer in head.items():
            self.add_module(name, layer)

        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

        # A group's first block sees across a window, and each later one half a window further.
        in_attention = sum(self.window - 1 + (depth - 1) * math.ceil(self.window / 2) for depth in depths)
        in_convolutions = 4 + (len(depths) + 1) * (1 if resi_connection == "1conv" else 2)
        grid = math.lcm(window_size, self.window)
        self.limits = Limits(
            in_chans, in_chans, upscale, minimum=grid // 2 + 1, grid=grid, reach=in_attention + in_convolutions
        )

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        image = (pad_to_multiple(x, self.limits.grid, "reflect") - self.mean) * self.img_range
        shallow = self.conv_first(image)

        tokens = self.patch_embed(shallow.permute(0, 2, 3, 1))
        mask = _shift_mask(tokens.shape[1], tokens.shape[2], self.window, x.device) if self.shift else None
        for group in self.layers:
            tokens = group(tokens, mask)
        x = shallow + self.conv_after_body(self.norm(tokens).permute(0, 3, 1, 2))

        for name in self.head_names:
            x = getattr(self, name)(x)
        if not self.upsampler:
            x = x + image
        return (x / self.img_range + self.mean)[..., : height * self.upscale, : width * self.upscale]


class _Group(nn.Module):
    """Attention blocks and a convolution, inside one skip."""

    def __init__(self, blocks: list["_Block"], mixer: nn.Module, use_checkpoint: bool) -> None:
        super().__init__()
        self.residual_group = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
        self.conv = mixer
        self.use_checkpoint = use_checkpoint

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        recompute = self.use_checkpoint and self.training
        x = tokens
        for block in self.residual_group["blocks"].children():
            x = checkpoint(block, x, mask, use_reentrant=False) if recompute else block(x, mask)
        return tokens + self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Block(nn.Module):
    # Checkpoints carry the mask for `img_size`. It is never read: the input's size decides the mask.
    constant_buffers = derived_buffers = ("attn_mask",)

    def __init__(
        self, dim: int, heads: int, window: int, shift: int, size: tuple[int, int], mlp_ratio: float, drop_rate: float
    ) -> None:
        super().__init__()
        self.window, self.shift, self.drop_rate = window, shift, drop_rate
        self.register_buffer("attn_mask", _shift_mask(*size, window) if shift else None)
        self.norm1 = nn.LayerNorm(dim)
        self.attn = _WindowAttention(dim, heads, window)
        self.norm2 = nn.LayerNorm(dim)
        self.mlp = gelu_mlp(dim, int(dim * mlp_ratio))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + drop_path(self._attend(self.norm1(x), mask), self.drop_rate, self.training)
        return x + drop_path(self.mlp(self.norm2(x)), self.drop_rate, self.training)

    def _attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.shift:
            x = x.roll((-self.shift, -self.shift), dims=(1, 2))
        windows = self.attn(_to_windows(x, self.window), mask if self.shift else None)
        x = _from_windows(windows, self.window, x.shape)
        return x.roll((self.shift, self.shift), dims=(1, 2)) if self.shift else x


class _WindowAttention(nn.Module):
    """Self-attention inside each window, with a learned bias for every offset between two tokens."""

    constant_buffers = ("relative_position_index",)
    relative_position_index: Tensor

    def __init__(self, dim: int, heads: int, window: int) -> None:
        super().__init__()
        if dim % heads:
            raise ValueError(f"embed_dim ({dim}) must be a multiple of each entry of num_heads ({heads})")
        self.heads = heads
        span = 2 * window - 1
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(span**2, heads), std=0.02))
        position = (torch.arange(window)[:, None] * span + torch.arange(window)).flatten()
        self.register_buffer("relative_position_index", position[:, None] - position + span**2 // 2)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        count, tokens, dim = windows.shape
        qkv = self.qkv(windows).view(count, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        bias = self.relative_position_bias_table.T[:, self.relative_position_index].to(qkv.dtype).contiguous()
        by_hand = self.training and windows.is_cpu  # its fused kernel cannot train the bias; torch's fallback is slow
        if mask is not None:
            # exp(-100) is subnormal, and a CPU multiplies those many times as slowly. exp(-200) is zero.
            mask = 2 * mask if by_hand else mask
            # An image's windows join the head axis: fused kernels take four axes, and the batch shares one mask.
            bias = (bias + mask[:, None].to(qkv.dtype)).flatten(0, 1)
            qkv = qkv.reshape(3, -1, bias.shape[0], tokens, dim // self.heads)
        queries, keys, values = qkv.unbind()
        if by_hand:
            attended = ((queries * (dim // self.heads) ** -0.5) @ keys.mT + bias).softmax(-1) @ values
        else:
            attended = attend(queries, keys, values, bias[None].contiguous())
        # Kernels differ in the layout that they return, so a reshape traced as a view would break the ONNX export.
        attended = attended.unflatten(1, (-1, self.heads)).transpose(2, 3).clone(memory_format=torch.contiguous_format)
        return self.proj(attended.view(count, tokens, dim))


def _to_windows(x: Tensor, window: int) -> Tensor:
    """N x H x W x C to (N * windows) x window^2 x C."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // window, window, width // window, window, channels)
    return x.transpose(2, 3).reshape(-1, window**2, channels)


def _from_windows(windows: Tensor, window: int, shape: torch.Size) -> Tensor:
    batch, height, width, channels = shape
    x = windows.reshape(batch, height // window, width // window, window, window, channels)
    return x.transpose(2, 3).reshape(shape)


def _shift_mask(height: int, width: int, window: int, device: torch.device | None = None) -> Tensor:
    """Keeps apart the tokens that only the roll made neighbours: windows x window^2 x window^2."""
    wrapped_rows, wrapped_columns = (torch.arange(n, device=device) >= n - window // 2 for n in (height, width))
    zones = 2 * wrapped_rows[:, None].int() + wrapped_columns.int()
    zones = _to_windows(zones[None, :, :, None], window)
    return torch.where(zones == zones.transpose(1, 2), 0.0, -100.0)


def _mixer(dim: int, kind: str) -> nn.Module:
    if kind == "1conv":
        return conv(dim, dim)
    if kind != "3conv" or dim < 4:
        raise ValueError(f'resi_connection must be "1conv" or, from embed_dim 4 on, "3conv", not "{kind}"')
    narrow = dim // 4
    return chain(conv(dim, narrow), nn.LeakyReLU(0.2), conv(narrow, narrow, 1), nn.LeakyReLU(0.2), conv(narrow, dim))


def _head(upsampler: str | None, dim: int, channels: int, scale: int) -> dict[str, nn.Module]:
    """The layers from features to image, in order, under their names in checkpoints."""
    if not upsampler:
        if scale != 1:
            raise ValueError(f"without an upsampler nothing is enlarged: name one, or set upscale to 1, not {scale}")
        return {"conv_last": conv(dim, channels)}
    if upsampler == "pixelshuffledirect":
        return {"upsample": chain(conv(dim, channels * scale**2), nn.PixelShuffle(scale))}

    width = _HEAD_WIDTH
    head = {"conv_before_upsample": chain(conv(dim, width), nn.LeakyReLU(0.01, inplace=True))}
    if upsampler == "pixelshuffle":
        head["upsample"] = chain(*(upsample(width, width, upsampler, factor) for factor in upsampling_factors(scale)))
    elif upsampler == "nearest+conv":
        if scale != 4:
            raise ValueError(f'upsampler "nearest+conv" enlarges by 4, so upscale cannot be {scale}')
        act = nn.LeakyReLU(0.2, inplace=True)
        for step in ("up1", "up2"):
            head |= {step: nn.Upsample(scale_factor=2), f"conv_{step}": conv(width, width), f"act_{step}": act}
        head |= {"conv_hr": conv(width, width), "act_hr": act}
    else:
        raise ValueError(f'there is no upsampler "{upsampler}"')
    return head | {"conv_last": conv(width, channels)}
