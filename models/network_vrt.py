"""VRT (Liang et al., 2022), written from a description of its layers.

Inside, clips and flows are N x T x h x w x C: every pixel is a token.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import ClipLimits, Limits

from .parts.layers import conv
from .parts.video.blocks import GatedMlp, Recompute, ResidualGroup, block_group
from .parts.video.checks import require_clip
from .parts.video.flow import warp_corners
from .parts.video.frames import FrameConv, numbered, per_frame, resized
from .parts.video.guided_conv import GuidedConv, flows_ahead, then_zeros
from .parts.video.spynet import SPyNet
from .parts.video.upsampler import HEAD_WIDTH, upsampler
from .parts.video.windows import Window
from .starting_weights import StartingWeights

_HALVINGS = (0, 1, 2, 3, 2, 1, 0)  # of each stage's resolution
_STAGES = len(_HALVINGS)
_LAST_DROP_RATE = 0.2


class VRT(nn.Module):
    """A U-Net of seven stages that attend within and between frames and align neighbours, then refinement groups.

    Args:
        upscale: Enlargement: 3 or a power of two. In an option file it defaults to `scale`.
        img_size: [frames, height, width]. Only the frames count, and only if `pa_frames` is 0.
        window_size: [frames, rows, columns] of an attention window. A clip's sides are at least 8 times as long.
        depths: Number of blocks in each of the seven stages, then in each refinement group.
        indep_reconsts: The refinement groups that take each frame alone, as indices into `depths`. By default the
            last two.
        embed_dims: Width for each entry of `depths`: one multiple of 4 for the stages, and one number for the rest.
        num_heads: Number of attention heads for each entry of `depths`.
        spynet_path: File or address of the flow network's first weights. Not needed if whole weights are loaded.
        pa_frames: Number of neighbours that are aligned with each frame. With 0, the network gives the one frame in
            the middle of the clip instead.
        deformable_groups: Groups of channels that have offsets of their own in the alignment.
        nonblind_denoising: The input has the noise level as a fourth channel.
        use_checkpoint_attn: Save memory in training by computing the attention again in the backward pass.
        use_checkpoint_ffn: The same for the blocks' MLPs.
        no_checkpoint_attn_blocks: Exceptions to `use_checkpoint_attn`, as indices into `depths`.
        no_checkpoint_ffn_blocks: Exceptions to `use_checkpoint_ffn`, likewise.
    """

    def __init__(
        self,
        *,
        upscale: PositiveInt = 4,
        img_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (6, 64, 64),
        window_size: tuple[PositiveInt, PositiveInt, PositiveInt] = (6, 8, 8),
        depths: Sequence[PositiveInt] = (8,) * 7 + (4,) * 6,
        indep_reconsts: Sequence[NonNegativeInt] | None = None,
        embed_dims: Sequence[PositiveInt] = (120,) * 7 + (180,) * 6,
        num_heads: Sequence[PositiveInt] = (6,) * 13,
        spynet_path: StartingWeights = None,
        pa_frames: Literal[0, 2, 4, 6] = 2,
        deformable_groups: PositiveInt = 12,
        nonblind_denoising: bool = False,
        use_checkpoint_attn: bool = False,
        use_checkpoint_ffn: bool = False,
        no_checkpoint_attn_blocks: Sequence[NonNegativeInt] = (),
        no_checkpoint_ffn_blocks: Sequence[NonNegativeInt] = (),
    ) -> None:
        super().__init__()
        _check_sizes(depths, embed_dims, num_heads, indep_reconsts or ())
        _check_task(upscale, pa_frames, nonblind_denoising, img_size[0])
        if indep_reconsts is None:
            indep_reconsts = range(len(depths))[-2:]
        frames, rows, columns = window_size
        self.upscale, self.neighbours = upscale, pa_frames // 2
        channels, dim, last_dim = 3 + bool(nonblind_denoising), embed_dims[0], embed_dims[-1]
        coarsest = 2 ** max(_HALVINGS)
        self.limits = ClipLimits(
            channels,
            3,
            upscale,
            multiple=coarsest,
            minimum=coarsest * max(rows, columns),
            grid=coarsest,
            frames=Limits(minimum=2 if pa_frames else img_size[0]),
            window=(frames, rows, columns),
            interpolates_from=None if pa_frames else img_size[0],
        )

        self.conv_first = FrameConv(channels + (2 * 4 * 3 if pa_frames else 0), dim)  # two neighbours' four corners
        if pa_frames:
            self.spynet = SPyNet(spynet_path)
        refinement: list[nn.Module] = [numbered({1: nn.LayerNorm(dim), 2: nn.Linear(dim, last_dim)})]
        all_rates = (_LAST_DROP_RATE * index / (sum(depths) - 1) for index in range(sum(depths)))
        everywhere = Recompute(use_checkpoint_attn, use_checkpoint_ffn)
        for index, (depth, heads) in enumerate(zip(depths, num_heads)):
            rates = list(islice(all_rates, depth))
            recompute = everywhere.at(index, no_checkpoint_attn_blocks or (), no_checkpoint_ffn_blocks or ())
            if index < _STAGES:
                stage = _Stage(index, dim, heads, self.limits.window, rates, recompute)
                if pa_frames:
                    stage.add_alignment(dim, self.neighbours, deformable_groups)
                self.add_module(f"stage{index + 1}", stage)
            else:
                window = (1 if index in indep_reconsts else frames, rows, columns)
                blocks = block_group(last_dim, heads, window, rates, recompute, gated=True)
                refinement.append(ResidualGroup(last_dim, blocks))
        self.stage8 = nn.Sequential(*refinement)
        self.norm = nn.LayerNorm(last_dim)
        self.conv_after_body = nn.Linear(last_dim, dim)

        if not pa_frames:
            self.linear_fuse = conv(img_size[0] * dim, HEAD_WIDTH, 1)
        elif upscale > 1:
            self.conv_before_upsample = nn.Sequential(FrameConv(dim, HEAD_WIDTH), nn.LeakyReLU(0.01))
            self.upsample = upsampler(upscale)
        self.conv_last = FrameConv(HEAD_WIDTH if upscale > 1 else dim, 3) if pa_frames else nn.Conv2d(HEAD_WIDTH, 3, 7)

    def forward(self, x: Tensor) -> Tensor:
        require_clip(x, self.limits, "VRT")
        clip = x.movedim(2, -1)
        return (self._restore(clip) if self.neighbours else self._interpolate(clip)).movedim(-1, 2).contiguous()

    def _restore(self, clip: Tensor) -> Tensor:
        rgb, noise_level = clip[..., :3], clip[..., 3:]
        flows, corners = [], []
        for frames in (rgb, rgb.flip(1)):
            to_next = self.spynet(frames, max(_HALVINGS) + 1)
            flows.append([flows_ahead(flow, self.neighbours) for flow in to_next])
            corners.append(then_zeros(per_frame(warp_corners, frames[:, 1:], to_next[0])))
        features = self._features(torch.cat([rgb, corners[0], corners[1].flip(1), noise_level], dim=-1), flows)
        if self.upscale == 1:
            return self.conv_last(features) + rgb
        # Frame by frame, since nothing else is as large as the enlarged features.
        details = [self.conv_last(self.upsample(self.conv_before_upsample(frame))) for frame in features.split(1, 1)]
        return torch.cat(details, dim=1) + resized(rgb, self.upscale)

    def _interpolate(self, clip: Tensor) -> Tensor:
        mean = clip.mean((1, 2, 3), keepdim=True)
        stacked = self._features(clip - mean, []).movedim(-1, 2).flatten(1, 2)
        fused = F.leaky_relu(self.linear_fuse(stacked), 0.2)
        return self.conv_last(F.pad(fused, (3, 3, 3, 3), "reflect")).movedim(1, -1)[:, None] + mean

    def _features(self, clip: Tensor, flows: list[list[Tensor]]) -> Tensor:
        """`flows` has, for the clip and for its reverse, those of each resolution."""
        x = shallow = self.conv_first(clip)
        skips: dict[int, Tensor] = {}
        for number, halvings in enumerate(_HALVINGS, start=1):
            x = self.get_submodule(f"stage{number}")(x, *(direction[halvings] for direction in flows))
            if halvings in skips:
                x = x + skips.pop(halvings)
            else:
                skips[halvings] = x
        return shallow + self.conv_after_body(self.norm(self.stage8(x)))


class _Stage(nn.Module):
    """A change of resolution, blocks on pairs of frames, blocks on longer windows, and perhaps an alignment."""

    def __init__(
        self, index: int, dim: int, heads: int, window: Window, drop_rates: list[float], recompute: Recompute
    ) -> None:
        super().__init__()
        self.halvings = _HALVINGS[index]
        if index == 0:
            self.reshape = numbered({1: nn.LayerNorm(dim)})
        else:
            cells, width = (_Fold(), 4 * dim) if self.halvings > _HALVINGS[index - 1] else (_Unfold(), dim // 4)
            self.reshape = nn.Sequential(cells, nn.LayerNorm(width), nn.Linear(width, dim))
        mutual = 3 * len(drop_rates) // 4
        pairs = (2, *window[1:])
        self.residual_group1 = block_group(dim, heads, pairs, drop_rates[:mutual], recompute, gated=True, mutual=True)
        self.linear1 = nn.Linear(dim, dim)
        restarted = drop_rates[: len(drop_rates) - mutual]  # as the published networks were trained
        self.residual_group2 = block_group(dim, heads, window, restarted, recompute, gated=True)
        self.linear2 = nn.Linear(dim, dim)

    def add_alignment(self, dim: int, neighbours: int, groups: int) -> None:
        self.pa_deform = GuidedConv(dim, neighbours, groups, max_residue=10 / 2**self.halvings)
        self.pa_fuse = GatedMlp(3 * dim, 3 * dim, dim)

    def forward(self, x: Tensor, flows: Tensor | None = None, reversed_flows: Tensor | None = None) -> Tensor:
        x = self.reshape(x)
        x = x + self.linear1(self.residual_group1(x))
        x = x + self.linear2(self.residual_group2(x))
        if flows is None:
            return x
        future, past = self.pa_deform(x, flows), self.pa_deform(x.flip(1), reversed_flows).flip(1)
        return self.pa_fuse(torch.cat([x, future, past], dim=-1))


class _Fold(nn.Module):
    """Each 2 x 2 cell into the channels, column by column."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).movedim(3, 5).flatten(4)


class _Unfold(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(4, (2, 2, -1)).movedim(5, 3).flatten(4, 5).flatten(2, 3)


def _check_sizes(depths: Sequence[int], dims: Sequence[int], heads: Sequence[int], independent: Sequence[int]) -> None:
    if not _STAGES < len(depths) == len(dims) == len(heads):
        raise ValueError(
            f"depths ({len(depths)} entries), embed_dims ({len(dims)}) and num_heads ({len(heads)}) need one for each "
            f"of the {_STAGES} stages, and for each refinement group, of which there is at least one"
        )
    if len(set(dims[:_STAGES])) > 1 or dims[0] % 4 or len(set(dims[_STAGES:])) > 1:
        raise ValueError(
            f"embed_dims must have one multiple of 4 in its first {_STAGES} entries, and one number in all the others, "
            f"not {list(dims)}"
        )
    if not all(_STAGES <= index < len(depths) for index in independent):
        raise ValueError(
            f"indep_reconsts names refinement groups, which are entries {_STAGES} to {len(depths) - 1} of depths, "
            f"not {list(independent)}"
        )


def _check_task(upscale: int, pa_frames: int, nonblind: bool, frames: int) -> None:
    if upscale != 3 and upscale.bit_count() != 1:
        raise ValueError(f"upscale must be 3 or a power of two, not {upscale}")
    if pa_frames not in (0, 2, 4, 6):
        raise ValueError(f"pa_frames must be 0, 2, 4 or 6, not {pa_frames}")
    if not pa_frames and (upscale != 1 or nonblind or frames < 2):
        raise ValueError(
            "pa_frames 0 interpolates a frame, which needs upscale 1, no nonblind_denoising, and at least 2 frames in "
            "img_size"
        )
