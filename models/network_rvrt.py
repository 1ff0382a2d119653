"""RVRT (Liang et al., 2022), written from a description of its layers.

Inside, a clip is a list of pairs of frames, each N x 2 x h x w x C: every pixel is a token.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from kairkit.nn.limits import ClipLimits, Limits

from .parts.video.attention import WindowAttention
from .parts.video.blocks import Recompute, ResidualGroup, block_group
from .parts.video.checks import require_clip, require_divisor
from .parts.video.frames import FrameConv, numbered, resized
from .parts.video.guided_attention import GuidedAttention, pair_guides
from .parts.video.spynet import SPyNet
from .parts.video.upsampler import HEAD_WIDTH, upsampler
from .starting_weights import StartingWeights

_PASSES = ("backward_1", "forward_1", "backward_2", "forward_2")
_EXTRACTION, _PROPAGATION, _RECONSTRUCTION = range(3)
_ENLARGEMENT = 4  # from the features to the output

Three = tuple[PositiveInt, PositiveInt, PositiveInt]


class RVRT(nn.Module):
    """Features pass along the clip four times, in pairs of frames, aligned by deformable attention.

    Args:
        upscale: 4, or 1, for which the features have a quarter of the resolution. In an option file it defaults to
            `scale`.
        clip_size: Frames that are taken together. It must be 2.
        img_size: Has no effect.
        window_size: [frames, rows, columns] of an attention window.
        num_blocks: Number of groups in extraction, in each pass, and in reconstruction.
        depths: Number of blocks in a group, likewise.
        embed_dims: Width, likewise. The first two are equal.
        num_heads: Number of attention heads, likewise.
        inputconv_groups: Groups of the first convolution in extraction, the four passes, and reconstruction.
        spynet_path: File or address of the flow network's first weights. Not needed if whole weights are loaded.
        deformable_groups: Groups of channels that have offsets of their own in the alignment.
        attention_heads: Number of heads in the alignment.
        attention_window: [rows, columns] of the samples that the alignment takes from a frame.
        nonblind_denoising: The input has the noise level as a fourth channel. Needs `upscale` 1.
        use_checkpoint_attn: Save memory in training by computing the attention again in the backward pass.
        use_checkpoint_ffn: The same for the blocks' MLPs.
        no_checkpoint_attn_blocks: The passes, 0 to 3, that are exceptions to `use_checkpoint_attn`.
        no_checkpoint_ffn_blocks: The same for `use_checkpoint_ffn`.
        cpu_cache_length: Outside training, a clip with more frames keeps its features in the CPU's memory.
    """

    def __init__(
        self,
        *,
        upscale: PositiveInt = 4,
        clip_size: PositiveInt = 2,
        img_size: Three = (2, 64, 64),
        window_size: Three = (2, 8, 8),
        num_blocks: Three = (1, 2, 1),
        depths: Three = (2, 2, 2),
        embed_dims: Three = (144, 144, 144),
        num_heads: Three = (6, 6, 6),
        inputconv_groups: Sequence[PositiveInt] = (1, 1, 1, 1, 1, 1),
        spynet_path: StartingWeights = None,
        deformable_groups: PositiveInt = 12,
        attention_heads: PositiveInt = 12,
        attention_window: tuple[PositiveInt, PositiveInt] = (3, 3),
        nonblind_denoising: bool = False,
        use_checkpoint_attn: bool = False,
        use_checkpoint_ffn: bool = False,
        no_checkpoint_attn_blocks: Sequence[NonNegativeInt] = (),
        no_checkpoint_ffn_blocks: Sequence[NonNegativeInt] = (),
        cpu_cache_length: NonNegativeInt = 100,
    ) -> None:
        super().__init__()
        if upscale not in (1, _ENLARGEMENT):
            raise ValueError(f"upscale must be 1 or {_ENLARGEMENT}, not {upscale}")
        if nonblind_denoising and upscale != 1:
            raise ValueError(f"nonblind_denoising needs upscale 1, not {upscale}")
        if clip_size != 2:
            raise ValueError(f"clip_size must be 2, not {clip_size}")
        if embed_dims[0] != embed_dims[1]:
            raise ValueError(f"the first two of embed_dims must be equal, not {embed_dims[0]} and {embed_dims[1]}")
        if len(inputconv_groups) != len(_PASSES) + 2:
            raise ValueError(f"inputconv_groups needs {len(_PASSES) + 2} entries, not {len(inputconv_groups)}")
        self.upscale, self.cpu_cache_length = upscale, cpu_cache_length
        channels, dim, step = 3 + bool(nonblind_denoising), embed_dims[0], _ENLARGEMENT // upscale
        frames, rows, columns = window_size
        pairs = Limits(multiple=2, minimum=2, grid=2)
        self.limits = ClipLimits(
            channels, 3, upscale, multiple=step, minimum=step, grid=step, frames=pairs, window=(frames, rows, columns)
        )
        everywhere = Recompute(use_checkpoint_attn, use_checkpoint_ffn)

        def trunk(kind: int, in_dim: int, groups: int, recompute: Recompute = everywhere) -> nn.Module:
            width, window = embed_dims[kind], (frames if kind == _PROPAGATION else 1, rows, columns)
            for number in (in_dim, width):
                require_divisor("each entry of inputconv_groups", groups, number, "its convolution's channels")
            rates = [0.0] * depths[kind]
            body = (
                ResidualGroup(width, block_group(width, num_heads[kind], window, rates, recompute, gated=False))
                for _ in range(num_blocks[kind])
            )
            first = FrameConv(in_dim, width, groups=groups)
            main = numbered({1: first, 3: nn.LayerNorm(width), 5: nn.Sequential(*body), 7: nn.LayerNorm(width)})
            return nn.Sequential(OrderedDict(main=main))

        self.spynet = SPyNet(spynet_path)
        self.feat_extract = trunk(_EXTRACTION, dim if upscale == 1 else channels, inputconv_groups[0])
        if upscale == 1:
            act = nn.LeakyReLU(0.1)
            halve, again = FrameConv(channels, dim, stride=2), FrameConv(dim, dim, stride=2)
            self.feat_extract = numbered({1: halve, 2: act, 3: again, 4: act, 6: self.feat_extract})
        self.backbone, self.deform_align = nn.ModuleDict(), nn.ModuleDict()
        for index, name in enumerate(_PASSES):
            recompute = everywhere.at(index, no_checkpoint_attn_blocks or (), no_checkpoint_ffn_blocks or ())
            self.backbone[name] = trunk(_PROPAGATION, (index + 2) * dim, inputconv_groups[index + 1], recompute)
            self.deform_align[name] = GuidedAttention(dim, deformable_groups, attention_heads, attention_window)
        self.reconstruction = trunk(_RECONSTRUCTION, (len(_PASSES) + 1) * dim, inputconv_groups[-1])
        self.conv_before_upsampler = nn.Sequential(FrameConv(embed_dims[-1], HEAD_WIDTH, 1), nn.LeakyReLU(0.1))
        self.upsampler = upsampler(_ENLARGEMENT)
        self.conv_last = FrameConv(HEAD_WIDTH, 3)
        for module in self.modules():
            if isinstance(module, WindowAttention):
                nn.init.zeros_(module.relative_position_bias_table)

    def forward(self, x: Tensor) -> Tensor:
        require_clip(x, self.limits, "RVRT")
        clip = x.movedim(2, -1)
        rgb = clip[..., :3]
        # The backward pass would keep the features on the device anyway.
        store = torch.device("cpu") if x.shape[1] > self.cpu_cache_length and not self.training else x.device
        features = [[self.feat_extract(pair).to(store)] for pair in clip.split(2, dim=1)]  # one more for each pass

        small = resized(rgb, self.upscale / _ENLARGEMENT, "bicubic")
        guides = [pair_guides(self.spynet(frames)[0].flip(1)) for frames in (small, small.flip(1))]
        for index, name in enumerate(_PASSES):
            guides[index % 2] = self._propagate(name, features, guides[index % 2], x.device)

        restored = []
        for found, pair in zip(features, rgb.split(2, dim=1)):
            merged = self.reconstruction(torch.cat(found, dim=-1).to(x.device))
            details = self.conv_last(self.upsampler(self.conv_before_upsampler(merged)))
            restored.append((details + resized(pair, self.upscale)).movedim(-1, 2))
        return torch.cat(restored, dim=1).contiguous()

    def _propagate(
        self, name: str, features: list[list[Tensor]], guides: list[Tensor], device: torch.device
    ) -> list[Tensor]:
        """Add one pass's features to each pair's list. Gives the guides for the next pass in this direction."""
        backward = name.startswith("backward")
        earlier: tuple[Tensor, Tensor] | None = None
        refined: list[Tensor] = []
        for found in reversed(features) if backward else features:
            inputs = [pair.to(device).flip(1) if backward else pair.to(device) for pair in found]
            if earlier is None:
                aligned = torch.zeros_like(inputs[-1])
            else:
                aligned, guide = self.deform_align[name](inputs[-1], *earlier, guides[len(refined)])
                refined.append(guide)
            result = aligned + self.backbone[name](torch.cat([*inputs, aligned], dim=-1))
            found.append((result.flip(1) if backward else result).to(found[0].device))
            earlier = inputs[-1], result
        return refined
