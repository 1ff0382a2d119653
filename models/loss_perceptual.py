"""The VGG19 perceptual loss, with KAIR's names and arguments."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.core.nested import map_tensors
from kairkit.weights.imagenet import fill_layers, layers_of

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_KAIRS_OPTION = "train.F_vgg_path"


class VGGFeatureExtractor(nn.Module):
    """Frozen VGG19 features of an image: a tensor for one layer, a list for a list.

    Args:
        feature_layer: Positions in torchvision's `features`. The default is each level's last convolution.
        use_input_norm: Standardise with ImageNet's mean and deviation.
        use_range_norm: Before that, map [-1, 1] to [0, 1].
        vgg_path: A file with the weights, in place of torchvision's download.
        use_bn: Use the VGG19 with BatchNorm.
        depth: For another of torchvision's VGGs.
        option: What messages call `vgg_path`.
    """

    constant_buffers = ("mean", "std")
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        feature_layer: int | Sequence[int] = (2, 7, 16, 25, 34),
        use_input_norm: bool = True,
        use_range_norm: bool = False,
        vgg_path: StrPath | None = None,
        use_bn: bool = False,
        depth: int = 19,
        option: str = _KAIRS_OPTION,
    ) -> None:
        super().__init__()
        self.list_outputs = not isinstance(feature_layer, int)
        self.taps = [feature_layer] if isinstance(feature_layer, int) else list(feature_layer)
        self.use_input_norm, self.use_range_norm = use_input_norm, use_range_norm
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(_IMAGENET_STD).view(1, 3, 1, 1))
        name = f"vgg{depth}{'_bn' * use_bn}"
        self.features = _up_to_last_tap(layers_of(name), self.taps)
        otherwise = " To train without this loss, set train.F_lossfn_weight to 0." * (option == _KAIRS_OPTION)
        fill_layers(self.features, name, vgg_path, option, otherwise)
        self.pretrained = True
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "VGGFeatureExtractor":
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        x = x.expand(-1, 3, -1, -1)
        if self.use_range_norm:
            x = (x + 1) / 2
        if self.use_input_norm:
            x = (x - self.mean) / self.std
        outputs = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.taps:
                outputs.append(x)
        return outputs if self.list_outputs else x


class NetworkLoss(nn.Module):
    """A loss that runs a frozen network."""

    precision = torch.float32
    """Of the network's passes in training. The distance is always taken in float32."""

    def features(self, network: nn.Module, x: Tensor) -> Any:
        if self.precision == torch.float32 or not self.training:
            return network(x)
        with torch.autocast(x.device.type, self.precision):
            return map_tensors(network(x), lambda features: features.float())


class PerceptualLoss(NetworkLoss):
    """The distance between two images' VGG19 features. The other arguments are `VGGFeatureExtractor`'s.

    Args:
        weights: One for each listed layer, or one for all. A layer given as a bare number is not weighted.
        lossfn_type: `l1`; anything else means the mean squared difference.
    """

    def __init__(
        self,
        feature_layer: int | Sequence[int] = (2, 7, 16, 25, 34),
        weights: float | Sequence[float] = (0.1, 0.1, 1.0, 1.0, 1.0),
        lossfn_type: str = "l1",
        use_input_norm: bool = True,
        use_range_norm: bool = False,
        vgg_path: StrPath | None = None,
    ) -> None:
        super().__init__()
        self.weights = [1.0] if isinstance(feature_layer, int) else _one_for_each(weights, len(feature_layer))
        self.vgg = VGGFeatureExtractor(feature_layer, use_input_norm, use_range_norm, vgg_path)
        self.lossfn = nn.L1Loss() if lossfn_type.lower() == "l1" else nn.MSELoss()

    def forward(self, x: Tensor, gt: Tensor) -> Tensor:
        estimated, wanted = self.features(self.vgg, x), self.features(self.vgg, gt.detach())
        if isinstance(estimated, Tensor):
            return self.lossfn(estimated, wanted)
        return torch.stack([weight * self.lossfn(a, b) for weight, a, b in zip(self.weights, estimated, wanted)]).sum()


def _one_for_each(weights: float | Sequence[float], count: int) -> list[float]:
    listed = list(weights) if isinstance(weights, Sequence) else [weights]
    if len(listed) != 1 and len(listed) < count:
        raise InputError(f"train.F_weights: has {len(listed)} entries for {count} layers. Give one for each, or one.")
    return (listed * count)[:count]


def _up_to_last_tap(layers: nn.Sequential, taps: list[int]) -> nn.Sequential:
    if not taps or any(before >= after for before, after in pairwise([-1, *taps, len(layers)])):
        raise InputError(f"train.F_feature_layer: must be increasing numbers from 0 to {len(layers) - 1}, not {taps}.")
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.ReLU):
            layer.inplace = index - 1 not in taps  # in place, it would overwrite the feature just taken
    return layers[: taps[-1] + 1]
