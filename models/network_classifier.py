"""A backbone and a linear layer, stored under the key names of the model that the backbone comes from."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from kairkit.core.files import StrPath
from kairkit.weights.files import load_weights, read_weights
from kairkit.weights.folding import fold_batchnorm

from .backbones import BackboneSpec, build_backbone
from .backbones.base import store_as
from .backbones.quantization import quantize
from .backbones.resnet import VARIANTS


class Classifier(nn.Module):
    """Maps N x 3 x H x W, RGB in [0, 1], to N x `num_classes` logits.

    Args:
        backbone: The backbone's name, or a section with its `name` and options.
        num_classes: By default as many as the training set has.
        standardize: Bring each feature to mean 0 and variance 1 first, so that one learning rate suits any frozen
            backbone.
        head_std: Standard deviation of the linear layer's first weights.
        background_class: The weights have one more output, at index 0, as some from TensorFlow do. It is dropped.
    """

    def __init__(
        self,
        backbone: BackboneSpec = "resnet50",
        num_classes: PositiveInt = 1000,
        standardize: bool = False,
        head_std: PositiveFloat = 0.01,
        background_class: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.backbone = build_backbone(backbone)
        self.standardize = Standardize(self.backbone.num_features) if standardize else nn.Identity()
        self.head = nn.Linear(self.backbone.num_features, num_classes + background_class)
        nn.init.normal_(self.head.weight, std=head_std)
        nn.init.zeros_(self.head.bias)
        if rounding := getattr(self.backbone, "rounding", None):
            quantize(self.head, rounding)
        store_as(self, {"head.": f"{self.backbone.head_name}.", "standardize.": "standardize.", "backbone.": ""})

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.standardize(self.backbone(x)))[:, -self.num_classes :]


class Standardize(nn.Module):
    """BatchNorm without weights, under names that do not make a folded network's file look unfolded."""

    mean: Tensor
    variance: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x.float(), self.mean, self.variance, training=self.training and len(x) > 1, eps=1e-6)


def load_classifier(network: nn.Module, path: StrPath, *, strict: bool, param_key: str) -> None:
    """`load_weights`, where a folded or rounding ResNet also takes the file of the network that it is made from."""
    keys = read_weights(path, param_key).tensors
    folded = isinstance(network, Classifier) and getattr(network.backbone, "batchnorm_folded", False)
    if not folded or any(".rounder." in key for key in keys):
        load_weights(network, path, strict=strict, param_key=param_key)
        return
    block = dict(vars(network)["spec"])
    tensorflow = VARIANTS[block["backbone"]["variant"]].tensorflow
    block["backbone"] = block["backbone"] | {"variant": "tf" if tensorflow else "default"}
    source = Classifier(**{key: value for key, value in block.items() if key != "net_type"})
    load_weights(source, path, strict=strict, param_key=param_key)
    fold_batchnorm(source)
    network.load_state_dict(network.state_dict() | source.state_dict())
