"""The network of contrastive learning: a backbone, and a projector that only the loss looks through."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from .backbones import BackboneSpec, build_backbone

ProjectorWidths = Annotated[list[PositiveInt], Field(min_length=1)]
ProjectorStyle = Literal["bias", "batchnorm", "plain"]


class Encoder(nn.Module):
    """Maps N x 3 x H x W, RGB in [0, 1], to the projections z. Later tasks use the features h of its `backbone`.

    Args:
        backbone: The backbone's name, or a section with its `name` and options.
        projector: Outputs of each linear layer. By default two layers: the backbone's width, then 128.
        projector_style: What each linear layer has: a bias, a BatchNorm, or neither.
    """

    def __init__(
        self,
        backbone: BackboneSpec = "resnet50",
        projector: ProjectorWidths | None = None,
        projector_style: ProjectorStyle = "bias",
    ) -> None:
        super().__init__()
        self.backbone = build_backbone(backbone)
        features = self.backbone.num_features
        widths = projector or [features, 128]
        self.projector = build_projector(features, widths, projector_style)
        self.dim = widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.projector(self.backbone(x))


def build_projector(features: int, widths: Sequence[int], style: ProjectorStyle) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([features, *widths]):
        layers.append(nn.Linear(inputs, outputs, bias=style == "bias"))
        if style == "batchnorm":
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers[:-1])
