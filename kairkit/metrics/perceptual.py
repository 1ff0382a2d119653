"""MS-SSIM, LPIPS and DISTS, by torchmetrics. Images are N x C x h x w in [0, 1]."""

import functools
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor, nn

from kairkit.core.errors import import_extra
from kairkit.weights.imagenet import fill_layers, layers_of

LPIPS_BACKBONES = {"alex": "alexnet", "vgg": "vgg16"}


def ms_ssim(estimate: Tensor, target: Tensor) -> float:
    """The mean over the bands, which torchmetrics would pool at each level."""
    measure = _torchmetrics("ssim", "ms_ssim").multiscale_structural_similarity_index_measure
    return float(measure(estimate.transpose(0, 1), target.transpose(0, 1), data_range=1.0))


@torch.no_grad()
def lpips(pair: Sequence[Tensor], net: str = "alex", path: str | None = None) -> float:
    return float(_lpips_network(net, path, pair[0].device)(*_in_rgb(pair), normalize=True))


@torch.no_grad()
def dists(pair: Sequence[Tensor], path: str | None = None) -> float:
    return float(_dists_network(path, pair[0].device)(*_in_rgb(pair)))


def _in_rgb(images: Sequence[Tensor]) -> list[Tensor]:
    return [image.expand(-1, 3, -1, -1) for image in images]


# torchmetrics can only download its backbones, so it is handed ours where it would ask torchvision.
@functools.lru_cache(maxsize=2)
def _lpips_network(net: str, path: str | None, device: torch.device) -> nn.Module:
    module = _torchmetrics("lpips", "lpips")
    with patch.object(module, "_get_tv_model_features", return_value=_layers(LPIPS_BACKBONES[net], path, "lpips")):
        return module._LPIPS(net=net).eval().to(device)


@functools.lru_cache(maxsize=2)
def _dists_network(path: str | None, device: torch.device) -> nn.Module:
    module = _torchmetrics("dists", "dists")
    with patch.object(module, "vgg16", return_value=SimpleNamespace(features=_layers("vgg16", path, "dists"))):
        return module.DISTSNetwork().eval().to(device)


def _layers(name: str, path: str | None, metric: str) -> nn.Module:
    layers = layers_of(name)
    fill_layers(layers, name, path, f"test.{metric}_path")
    return layers


def _torchmetrics(module: str, metric: str) -> ModuleType:
    return import_extra(f"torchmetrics.functional.image.{module}", "metrics", f"The metric {metric}")
