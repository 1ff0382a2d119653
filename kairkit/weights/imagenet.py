"""The convolutions of torchvision's VGGs and AlexNet with their ImageNet weights, for perceptual losses and scores."""

import pickle
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path

import torch
from torch import Tensor, nn

from kairkit.core.errors import InputError, raise_if_out_of_memory, some
from kairkit.core.files import StrPath, user_path
from kairkit.weights.addresses import local_file
from kairkit.weights.files import read_weights

VGG_PLANS = {"vgg11": "A", "vgg13": "B", "vgg16": "D", "vgg19": "E"}


def layers_of(name: str) -> nn.Sequential:
    """The model's `features`, without building its far larger classifier. The weights are not yet set."""
    from torchvision.models import alexnet, vgg

    if name == "alexnet":
        with torch.device("meta"):
            return alexnet().features.to_empty(device="cpu")
    return vgg.make_layers(vgg.cfgs[VGG_PLANS[name.removesuffix("_bn")]], batch_norm=name.endswith("_bn"))


def fill_layers(layers: nn.Sequential, name: str, path: StrPath | None, option: str, otherwise: str = "") -> None:
    """From the file or address that `option` gives as `path`, else from torchvision's download."""
    try:
        stored = read_weights(user_path(local_file(path))).tensors if path else None
    except InputError as error:
        raise InputError(f"{option}: {error}") from error
    stored = {key.removeprefix("features."): t for key, t in (stored or _download(name, option, otherwise)).items()}
    wanted = {key: tensor for key, tensor in layers.state_dict().items() if "num_batches" not in key}
    if unfit := [key for key, tensor in wanted.items() if key not in stored or stored[key].shape != tensor.shape]:
        raise InputError(
            f"{option}: {path or 'the file in the hub cache'} is not torchvision's {_title(name)}: it lacks "
            f"{some(f'features.{key}' for key in unfit)}, or has them in other shapes. The file and the chosen "
            "backbone must be the same network."
        )
    layers.load_state_dict({key: stored[key] for key in wanted}, strict=False)


def _download(name: str, option: str, otherwise: str) -> Mapping[str, Tensor]:
    from torchvision.models import get_model_weights

    weights = get_model_weights(name)["IMAGENET1K_V1"]
    try:
        return weights.get_state_dict(check_hash=True, weights_only=True)
    except (OSError, HTTPException, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise_if_out_of_memory(error)
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        raise InputError(
            f"{_title(name)}'s weights are needed, and could be neither read from {cached} nor downloaded ({error}). "
            f"Fetch {weights.url} on another machine, and put it there or name it in {option}.{otherwise}"
        ) from error


def _title(name: str) -> str:
    return "AlexNet" if name == "alexnet" else name.upper()
