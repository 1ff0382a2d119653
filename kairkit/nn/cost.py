"""What one pass through a network costs, counted as in the AIM and NTIRE challenges on efficient super-resolution.

Only layers that are modules count. Biases, additions, the products of attention and all other functions do not.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from kairkit.nn.modes import evaluation_mode

CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
_RECTIFIERS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU)


class LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    outputs: int
    """The number of values that the layer gave."""

    @property
    def multiply_adds(self) -> int:
        layer = self.layer
        if isinstance(layer, CONVOLUTIONS):
            # Too many for a transposed one with a stride, but published figures count it so.
            return self.outputs * math.prod(layer.kernel_size) * layer.in_channels // layer.groups
        if isinstance(layer, nn.Linear):
            return self.outputs * layer.in_features
        return self.outputs * (2 if isinstance(layer, nn.BatchNorm2d) and layer.affine else 1)


def layer_calls(model: nn.Module, run: Callable[[], object]) -> list[LayerCall]:
    """Each use of a counted layer while `run` calls the model in evaluation mode. The model is left as it was."""
    calls = []
    names = {layer: name for name, layer in model.named_modules()}

    def record(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        calls.append(LayerCall(names[layer], layer, output.numel()))

    counted = (*CONVOLUTIONS, *_RECTIFIERS, nn.Linear, nn.BatchNorm2d)
    hooks = [layer.register_forward_hook(record) for layer in names if isinstance(layer, counted)]
    try:
        with evaluation_mode(model):
            run()
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def describe_calls(calls: list[LayerCall]) -> str:
    """A table of each layer's multiply-adds, and its share of them all."""
    counts: dict[str, int] = {}
    for call in calls:
        label = f"{call.name} ({type(call.layer).__name__})".lstrip()
        counts[label] = counts.get(label, 0) + call.multiply_adds
    total = counts["total"] = sum(counts.values())
    return "\n".join(f"{count / 1e9:10.3f} GMac {count / (total or 1):7.1%}  {name}" for name, count in counts.items())
