"""The VGG19 perceptual loss."""

import pickle
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from kairkit.core.errors import InputError, raise_if_out_of_memory, some
from kairkit.core.files import StrPath, user_path
from kairkit.core.nested import map_tensors

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class VGGFeatureExtractor(nn.Module):
    """Frozen VGG19 features of an image: a tensor for one layer, a list for a list.

    Args:
        feature_layer: Positions in torchvision's `features`. The default is each level's last convolution.
        use_input_norm: Standardise with ImageNet's mean and deviation.
        use_range_norm: Before that, map [-1, 1] to [0, 1].
        vgg_path: A file with the weights, in place of torchvision's download.
        use_bn: Use the VGG19 with BatchNorm.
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
    ) -> None:
        super().__init__()
        self.list_outputs = not isinstance(feature_layer, int)
        self.taps = [feature_layer] if isinstance(feature_layer, int) else list(feature_layer)
        self.use_input_norm, self.use_range_norm = use_input_norm, use_range_norm
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(_IMAGENET_STD).view(1, 3, 1, 1))
        self.features = _vgg19_layers(self.taps, use_bn)
        _load_vgg19(self.features, vgg_path, use_bn)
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


class PerceptualLoss(nn.Module):
    """The distance between two images' VGG19 features. The other arguments are `VGGFeatureExtractor`'s.

    Args:
        weights: One for each listed layer, or one for all. A layer given as a bare number is not weighted.
        lossfn_type: `l1`; anything else means the mean squared difference.
    """

    precision = torch.float32
    """Of VGG19's passes in training. The distance is always taken in float32."""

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
        estimated, wanted = self._features(x), self._features(gt.detach())
        if isinstance(estimated, Tensor):
            return self.lossfn(estimated, wanted)
        return torch.stack([weight * self.lossfn(a, b) for weight, a, b in zip(self.weights, estimated, wanted)]).sum()

    def _features(self, x: Tensor) -> Tensor | list[Tensor]:
        if self.precision == torch.float32 or not self.training:
            return self.vgg(x)
        with torch.autocast(x.device.type, self.precision):
            return map_tensors(self.vgg(x), lambda features: features.float())


def _one_for_each(weights: float | Sequence[float], count: int) -> list[float]:
    listed = list(weights) if isinstance(weights, Sequence) else [weights]
    if len(listed) != 1 and len(listed) < count:
        raise InputError(f"train.F_weights: has {len(listed)} entries for {count} layers. Give one for each, or one.")
    return (listed * count)[:count]


def _vgg19_layers(taps: list[int], use_bn: bool) -> nn.Sequential:
    from torchvision.models import vgg

    layers = list(vgg.make_layers(vgg.cfgs["E"], batch_norm=use_bn))
    if not taps or any(before >= after for before, after in pairwise([-1, *taps, len(layers)])):
        raise InputError(f"train.F_feature_layer: must be increasing numbers from 0 to {len(layers) - 1}, not {taps}.")
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.ReLU):
            layer.inplace = index - 1 not in taps  # in place, it would overwrite the feature just taken
    return nn.Sequential(*layers[: taps[-1] + 1])


def _load_vgg19(features: nn.Sequential, path: StrPath | None, use_bn: bool) -> None:
    stored = _file_weights(path) if path else _torchvision_weights(use_bn)
    stored = {key.removeprefix("features."): tensor for key, tensor in stored.items()}
    wanted = {key: tensor for key, tensor in features.state_dict().items() if "num_batches" not in key}
    if unfit := [key for key, tensor in wanted.items() if key not in stored or stored[key].shape != tensor.shape]:
        raise InputError(
            f"train.F_vgg_path: {path or 'the file in the hub cache'} is not torchvision's VGG19: it lacks "
            f"{some(f'features.{key}' for key in unfit)}, or has them in other shapes."
        )
    features.load_state_dict({key: stored[key] for key in wanted}, strict=False)


def _file_weights(path: StrPath) -> Mapping[str, Tensor]:
    from kairkit.weights.files import read_weights

    try:
        return read_weights(user_path(path)).tensors
    except InputError as error:
        raise InputError(f"train.F_vgg_path: {error}") from error


def _torchvision_weights(use_bn: bool) -> Mapping[str, Tensor]:
    from torchvision.models import VGG19_BN_Weights, VGG19_Weights

    weights = (VGG19_BN_Weights if use_bn else VGG19_Weights).IMAGENET1K_V1
    try:
        return weights.get_state_dict(check_hash=True, weights_only=True)
    except (OSError, HTTPException, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise_if_out_of_memory(error)
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        raise InputError(
            f"The perceptual loss needs VGG19's weights, which could be neither read from {cached} nor downloaded "
            f"({error}). Fetch {weights.url} on another machine, and put it there or name it in train.F_vgg_path. "
            "To train without this loss, set train.F_lossfn_weight to 0."
        ) from error
