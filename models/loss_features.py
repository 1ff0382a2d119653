"""The perceptual loss on any frozen network: a VGG, or a backbone."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, Literal

import pydantic
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError, did_you_mean, some
from kairkit.core.files import user_path
from kairkit.nn.frozen import freeze
from kairkit.weights.addresses import local_file
from kairkit.weights.files import load_backbone
from kairkit.weights.imagenet import VGG_PLANS
from kairkit.weights.newest import encoder_file

from .backbones import BackboneOptions, build_backbone, without_download
from .backbones.base import Backbone
from .loss import CharbonnierLoss
from .loss_perceptual import NetworkLoss, VGGFeatureExtractor

_CRITERIA: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": F.l1_loss,
    "l2": F.mse_loss,
    "charbonnier": CharbonnierLoss(eps=1e-12),
    "fro": lambda a, b: torch.linalg.vector_norm(a - b),
}
_VGG = re.compile(r"vgg(11|13|16|19)(_bn)?", re.IGNORECASE)
_LEVEL_WEIGHTS = (0.1, 0.1, 1, 1, 1)  # Real-ESRGAN's
_PATH_OPTION = 'this loss\'s "path"'


def _vgg_or_backbone(spec: Any) -> Any:
    if not _VGG.fullmatch(str(spec)):
        BackboneOptions.of(spec)
    return spec


class FeatureLoss(NetworkLoss):
    """The distance between the features that a frozen network finds in two images.

    Args:
        backbone: `vgg19`, another of torchvision's VGGs such as `vgg16`, or any backbone.
        layer_weights: A weight for each layer: `conv5_4`, `relu2_2` or `pool1` in a VGG; `stage1` and so on, or a
            module's name, in a backbone. By default Real-ESRGAN's five, or 1 for each stage.
        path: A file or an address with the network's weights. By default they are downloaded.
        criterion: The distance. `fro` is the Euclidean norm over the batch.
        feature_weight: Factor on the distance between the features.
        style_weight: Factor on the distance between their Gram matrices.
        use_input_norm: VGG: standardise with ImageNet's mean and deviation. A backbone always does as it was trained.
        range_norm: First map [-1, 1] to [0, 1].
    """

    def __init__(
        self,
        backbone: Annotated[str | dict[str, Any], pydantic.BeforeValidator(_vgg_or_backbone)] = "vgg19",
        layer_weights: Annotated[dict[str, NonNegativeFloat], pydantic.Field(min_length=1)] | None = None,
        path: str | None = None,
        criterion: Literal["l1", "l2", "charbonnier", "fro"] = "l1",
        feature_weight: NonNegativeFloat = 1,
        style_weight: NonNegativeFloat = 0,
        use_input_norm: bool = True,
        range_norm: bool = False,
    ) -> None:
        super().__init__()
        if not (feature_weight or style_weight):
            raise ValueError("feature_weight and style_weight are both 0")
        self.criterion, self.range_norm = criterion, range_norm
        self.feature_weight, self.style_weight = feature_weight, style_weight
        self.network: nn.Module
        if vgg := _VGG.fullmatch(str(backbone)):
            depth, use_bn = int(vgg[1]), bool(vgg[2])
            taps = _vgg_taps(depth, use_bn, layer_weights)
            self.network = VGGFeatureExtractor(list(taps), use_input_norm, False, path, use_bn, depth, _PATH_OPTION)
            self.weights = list(taps.values())
        else:
            self.network = layers = _Layers(_trained_backbone(backbone, path), list(layer_weights or ()))
            self.weights = [(layer_weights or {}).get(name, 1) for name in layers.names]
        self._least_side = 2 ** sum(isinstance(part, nn.MaxPool2d) for part in self.network.modules()) if vgg else 1

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[1] not in (1, 3):
            raise InputError(f"The perceptual loss is for grey or RGB, and n_channels is {x.shape[1]}.")
        if min(x.shape[-2:]) < self._least_side:
            raise InputError(f"The perceptual loss needs patches of at least {self._least_side} pixels. Raise H_size.")
        images = ((image + 1) / 2 if self.range_norm else image for image in (x.to(y.dtype), y.detach()))
        distance, terms = _CRITERIA[self.criterion], []
        for weight, found, wanted in zip(self.weights, *(self.features(self.network, image) for image in images)):
            if self.feature_weight:
                terms.append(self.feature_weight * weight * distance(found, wanted))
            if self.style_weight:
                terms.append(self.style_weight * weight * distance(_gram(found), _gram(wanted)))
        return torch.stack(terms).sum()


class _Layers(nn.Module):
    """The outputs of a backbone's stages and modules of these names. Without any, of all its stages."""

    def __init__(self, backbone: Backbone, names: Sequence[str]) -> None:
        super().__init__()
        self.backbone = freeze(backbone)
        modules = self._modules_by_name()
        try:
            stages = [f"stage{number}" for number, _ in enumerate(backbone.stage_layout, 1)]
        except InputError:  # a transformer has none
            stages = []
        self.stages, self.names = stages, list(names or stages)
        known = some([*stages, *(name for name in modules if name.count(".") < 2)], 12)
        if not self.names:
            raise ValueError(f"this backbone has no stages, so name its layers in layer_weights, from {known}")
        for name in self.names:
            if name not in stages and name not in modules:
                raise ValueError(f'it has no layer "{name}".{did_you_mean(name, [*stages, *modules])} It has {known}')

    def _modules_by_name(self) -> dict[str, nn.Module]:
        model = getattr(self.backbone, "model", self.backbone)
        return {name: module for name, module in model.named_modules() if name}

    def forward(self, x: Tensor) -> list[Tensor]:
        x, found = x.expand(-1, 3, -1, -1), {}
        names = {module: name for name, module in self._modules_by_name().items() if name in self.names}

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                found[names[module]] = output.clone()  # a ReLU after it may work in place

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_hook(keep))
            found.update(zip(self.stages, self.backbone.stages(x) if self.stages else [self.backbone(x)]))
        if silent := [name for name in self.names if name not in found]:
            raise InputError(f"The perceptual loss gets no tensor from the layer {silent[0]}. Name one inside it.")
        return [found[name] for name in self.names]


def _trained_backbone(spec: str | Mapping[str, Any], path: str | None) -> Backbone:
    options = BackboneOptions.of(spec)
    if not (path or options.downloads or is_reference(options.name)):
        raise ValueError(
            f'{options.name} would have random weights. Name a file of trained ones in "path", or a pretrained '
            "backbone such as timm/resnet18.a1_in1k"
        )
    backbone = build_backbone(without_download(spec) if path else spec)
    if path:
        load_backbone(backbone, encoder_file(user_path(local_file(path))))
    return backbone


def _vgg_taps(depth: int, use_bn: bool, layer_weights: Mapping[str, float] | None) -> dict[int, float]:
    """The weights by their layers' positions in torchvision's `features`, in rising order."""
    from torchvision.models import vgg

    names, last_convolutions, level, number = [], [], 1, 0
    for width in vgg.cfgs[VGG_PLANS[f"vgg{depth}"]]:
        if width == "M":
            names.append(f"pool{level}")
            last_convolutions.append(f"conv{level}_{number}")
            level, number = level + 1, 0
        else:
            number += 1
            names += [f"{kind}{level}_{number}" for kind in ("conv", *["bn"] * use_bn, "relu")]
    weights = layer_weights or dict(zip(last_convolutions, _LEVEL_WEIGHTS))
    if unknown := [name for name in weights if name not in names]:
        hint = did_you_mean(unknown[0], names, "Its layers have names such as conv5_1, relu2_1 and pool1.")
        raise ValueError(f'VGG{depth} has no layer "{unknown[0]}".{hint}')
    return {position: weights[name] for position, name in enumerate(names) if name in weights}


def _gram(features: Tensor) -> Tensor:
    """N x C x C, from maps or from a transformer's N x tokens x C."""
    rows = features.mT if features.ndim == 3 else features.reshape(*features.shape[:2], -1)
    return rows @ rows.mT / rows[0].numel()
