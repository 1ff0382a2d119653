"""Classifiers of clips: a frozen backbone for the frames, and a head over their features."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from kairkit.nn.frozen import freeze

from .backbones import BackboneSpec, build_backbone
from .backbones.base import Backbone
from .parts.sequences import pack

Share = Annotated[float, Field(ge=0, lt=1)]

_CELLS = {"gru": nn.GRU, "lstm": nn.LSTM}
_ONNX_OBSTACLE = "it reads features that the task computes from a video file, so its graph would lack the backbone"


class MeanOverTime(nn.Module):
    """The `cnn` head, which is a perceptron on the mean of the frames' features, and so blind to their order.

    Args:
        num_classes: By default as many as the training set has.
        backbone: The backbone's name, or a section with its `name` and options. It is always frozen.
        hidden: Units of the hidden layer.
        dropout: The share of them that training drops.
    """

    onnx_obstacle = _ONNX_OBSTACLE

    def __init__(
        self,
        num_classes: PositiveInt,
        backbone: BackboneSpec = "timm/resnet50.a1_in1k",
        hidden: PositiveInt = 512,
        dropout: Share = 0.5,
    ) -> None:
        super().__init__()
        self.backbone = _frozen_backbone(backbone)
        self.head = nn.Sequential(
            nn.Linear(self.backbone.num_features, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, num_classes),
        )

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Logits from the backbone's N x T x C features, of which each clip's first `lengths` are real."""
        real = torch.arange(features.shape[1], device=features.device) < lengths[:, None]
        return self.head(features.where(real[..., None], 0).sum(dim=1) / lengths[:, None])


class Recurrent(nn.Module):
    """The `rnn` head: a linear layer on the state after each clip's last real frame.

    Args:
        num_classes: By default as many as the training set has.
        backbone: The backbone's name, or a section with its `name` and options. It is always frozen.
        cell: The recurrent layer.
        hidden: Its units in each direction.
        bidirectional: Also read the clip backwards, and join the two final states.
        dropout: The share of the final state that training drops.
    """

    onnx_obstacle = _ONNX_OBSTACLE

    def __init__(
        self,
        num_classes: PositiveInt,
        backbone: BackboneSpec = "timm/resnet50.a1_in1k",
        cell: Literal["gru", "lstm"] = "gru",
        hidden: PositiveInt = 512,
        bidirectional: bool = False,
        dropout: Share = 0,
    ) -> None:
        super().__init__()
        self.backbone = _frozen_backbone(backbone)
        self.rnn = _CELLS[cell](self.backbone.num_features, hidden, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden * (1 + bidirectional), num_classes))

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Logits from the backbone's N x T x C features, of which each clip's first `lengths` are real."""
        _, states = self.rnn(pack(features, lengths))
        directions = states[0] if isinstance(self.rnn, nn.LSTM) else states
        return self.head(torch.cat(tuple(directions), dim=1))


def _frozen_backbone(spec: BackboneSpec) -> Backbone:
    """With constant buffers: if ranks shared them after each step, the cache's key would be hashed anew each time."""
    backbone = freeze(build_backbone(spec))
    for layer in backbone.modules():
        vars(layer)["constant_buffers"] = tuple(name for name, _ in layer.named_buffers(recurse=False))
    return backbone
