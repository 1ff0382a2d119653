"""Networks whose weights were trained on another scale than [0, 1]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from kairkit.config.schema import Options
from kairkit.core.errors import InputError
from kairkit.core.nested import map_tensors


class RangeOptions(Options):
    input_range: PositiveFloat = 1
    """White as the weights know it: 255 for those trained on 0 to 255. The network's first input is multiplied by it,
    and its output divided."""


class MeanOptions(Options):
    input_mean: list[float] | None = None
    """With `input_std`: the network, its losses and a discriminator work on (x - mean) / std. One value for each
    channel, or one for all. Scores and results are of the images themselves."""
    input_std: list[PositiveFloat] | None = None
    """See `input_mean`."""


SCALE_OPTIONS = (RangeOptions, MeanOptions)


@dataclass(frozen=True)
class _Scale:
    white: float
    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> "_Scale":
        return cls(spec.get("input_range", 1), spec.get("input_mean") or (0,), spec.get("input_std") or (1,))

    def standardized(self, x: Tensor, undo: bool = False) -> Tensor:
        if not any(self.mean) and set(self.std) == {1}:
            return x
        if {len(self.mean), len(self.std)} - {1, x.shape[1]}:
            raise InputError(f"netG.input_mean and netG.input_std need one value, or one for each of {x.shape[1]}.")
        # Plane by plane, as a tensor of the numbers would have to wait for a GPU.
        planes = zip(x.unbind(1), [*self.mean] * x.shape[1], [*self.std] * x.shape[1])
        return torch.stack([plane * std + mean if undo else (plane - mean) / std for plane, mean, std in planes], 1)

    def up(self, _network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (self.standardized(args[0]) * self.white, *args[1:]), kwargs
        first = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, {**kwargs, first: self.standardized(kwargs[first]) * self.white}

    def down(self, _network: nn.Module, _args: object, output: Any) -> Any:
        return map_tensors(output, lambda x: self.standardized(x / self.white, undo=True) if x.ndim >= 4 else x)


def take_input_scale(network: nn.Module, options: Mapping[str, Any]) -> None:
    """From now on it scales its first input by these `SCALE_OPTIONS`, and its images back. Its keys stay."""
    if options:
        scale = _Scale.of(options)
        network.register_forward_pre_hook(scale.up, with_kwargs=True)
        network.register_forward_hook(scale.down)
        vars(network)["_input_scale"] = options


def input_scale_of(network: nn.Module) -> Mapping[str, Any]:
    """What it was given by `take_input_scale`. Its `spec` may have arguments of its own under the same names."""
    return vars(network).get("_input_scale", {})


def standardized_for(network: nn.Module, images: Tensor) -> Tensor:
    """N x C x h x w, as that network's losses are to see them."""
    return _Scale.of(options).standardized(images) if (options := input_scale_of(network)) else images
