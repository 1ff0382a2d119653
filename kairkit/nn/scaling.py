"""Networks whose weights were trained on another scale than [0, 1]."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kairkit.core.nested import map_tensors


@dataclass(frozen=True)
class _Scale:
    white: float

    def up(self, _network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (args[0] * self.white, *args[1:]), kwargs
        first = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, {**kwargs, first: kwargs[first] * self.white}

    def down(self, _network: nn.Module, _args: object, output: Any) -> Any:
        return map_tensors(output, lambda tensor: tensor / self.white if tensor.ndim >= 4 else tensor)


def take_input_range(network: nn.Module, white: float) -> None:
    """From now on it multiplies its first input by `white`, and divides the images that it gives. Its keys stay."""
    if white != 1:
        network.register_forward_pre_hook(_Scale(white).up, with_kwargs=True)
        network.register_forward_hook(_Scale(white).down)
