"""A burst denoiser: each frame is encoded, a scene's encodings are shared, and a decoder makes an image of each."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from .backbones import BackboneSpec, build_backbone
from .backbones.features import encode, skip_channels
from .network_encoder import ProjectorStyle, ProjectorWidths, build_projector

_VECTOR_CHANNELS = 32
_AVERAGED = {"h": ("h",), "skip": ("skips",), "full": ("h", "skips")}


class DenoisingBlock(nn.Module):
    """Maps B x N x 3 x H x W, for any N and size, to each frame's entry in `images`, `h` and, with a projector, `z`.

    Args:
        backbone: The encoder's name, or a section with its `name` and options, such as `frozen`.
        widths: Channels of the decoder at each skip: at the frame itself, then at as many of the backbone's first
            stages as there are further entries.
        agg_enc_fxn: `id` decodes each frame from its own encoding, and `mean` from the average over its scene.
        agg_enc_type: What `mean` averages: the vector `h`, the skips with the frame among them, or both.
        projector: Outputs of each linear layer of a projector of h, which only `train.contrastive_weight` needs.
        projector_style: What each of those layers has: a bias, a BatchNorm, or neither.
    """

    def __init__(
        self,
        backbone: BackboneSpec = "resnet50",
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (64, 128, 256),
        agg_enc_fxn: Literal["id", "mean"] = "mean",
        agg_enc_type: Literal["h", "skip", "full"] = "full",
        projector: ProjectorWidths | None = None,
        projector_style: ProjectorStyle = "plain",
    ) -> None:
        super().__init__()
        self.backbone = build_backbone(backbone)
        self.frozen = not any(parameter.requires_grad for parameter in self.backbone.parameters())
        features = self.backbone.stage_channels[-1]
        self.projector = build_projector(features, projector, projector_style) if projector else None
        self.stages = len(widths) - 1
        self.decoder = Decoder(features, skip_channels(self.backbone, self.stages), widths)
        self.averages = _AVERAGED[agg_enc_type] if agg_enc_fxn == "mean" else ()

    def forward(self, frames: Tensor, blind: bool = False) -> dict[str, Tensor]:
        """With `blind`, nothing of frame i reaches the image of frame i + 1, so it can serve as that one's target."""
        scenes = frames.shape[:2]
        h, skips = encode(self.backbone, frames.flatten(0, 1), self.stages)
        projected = {} if self.projector is None else {"z": self.projector(h).unflatten(0, scenes)}
        h, skips = h.unflatten(0, scenes), [skip.unflatten(0, scenes) for skip in skips]

        shared = F.normalize(h, dim=-1)
        if "h" in self.averages:
            shared = F.normalize(_average(shared, blind), dim=-1)
        if "skips" in self.averages:
            skips = [_average(skip, blind) for skip in skips]
        distinct = 1 if len(self.averages) == 2 and not blind else scenes[1]  # equal encodings are decoded once
        shared, *skips = (encoding[:, :distinct].flatten(0, 1) for encoding in (shared, *skips))
        images = self.decoder(shared, skips).unflatten(0, (-1, distinct))
        return {"images": images.expand_as(frames), "h": h, **projected}


def _average(encodings: Tensor, blind: bool) -> Tensor:
    """For each frame of B x N x ..., the mean over its scene, or with `blind` over all but the frame before it."""
    if not blind:
        return encodings.mean(1, keepdim=True).expand_as(encodings)
    # Added up afresh: subtracting the frame from the total would leave its rounding error behind.
    others = [encodings.roll(-shift, 1) for shift in range(encodings.shape[1] - 1)]
    return sum(others[1:], others[0]) / len(others)


class Decoder(nn.Module):
    """From the coarsest skip to the frame: enlarge, join the skip, convolve twice. The result corrects the frame."""

    def __init__(self, features: int, skips: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.vector = nn.Linear(features, _VECTOR_CHANNELS)
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(coarser + skip, width, 3, padding=1),
                nn.LeakyReLU(0.1, inplace=True),
                nn.Conv2d(width, width, 3, padding=1),
                nn.LeakyReLU(0.1, inplace=True),
            )
            for coarser, skip, width in zip([*widths[1:], _VECTOR_CHANNELS], skips, widths, strict=True)
        )
        self.tail = nn.Conv2d(widths[0], 3, 1)
        nn.init.zeros_(self.tail.weight)  # starts as the plain average
        nn.init.zeros_(self.tail.get_parameter("bias"))

    def forward(self, h: Tensor, skips: Sequence[Tensor]) -> Tensor:
        x = self.vector(h)[..., None, None]
        # Noise is faint beside the brightness. Uncentred, the decoder takes hundreds of steps to notice it.
        centred = (skips[0] - 0.5) * 4
        for level, skip in zip(reversed(self.levels), reversed([centred, *skips[1:]])):
            x = level(torch.cat([F.interpolate(x, skip.shape[-2:]), skip.to(x.dtype)], dim=1))
        return skips[0] + self.tail(x)
