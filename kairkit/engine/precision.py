"""Layers that torch gets wrong in half precision, and hooks that put them right."""

from typing import Any

import torch
from torch import Tensor, nn

from kairkit.core.nested import map_tensors


def prepare_for_half_precision(network: nn.Module, device: torch.device) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase) and _leave_autocast not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_leave_autocast, with_kwargs=True)
            layer.register_forward_hook(_return_to_autocast, always_call=True)
        elif device.type == "cpu" and _is_strided_and_padded(layer):
            layer.register_forward_pre_hook(_widened)


def _leave_autocast(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under any autocast, cuDNN runs a recurrent layer in fp16. With bf16, nothing scales its small gradients."""
    autocast = vars(layer)["_autocast"] = torch.autocast(layer.weight_ih_l0.device.type, enabled=False)
    autocast.__enter__()
    return map_tensors((args, kwargs), lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)


def _return_to_autocast(layer: nn.Module, *_: object) -> None:
    if autocast := vars(layer).pop("_autocast", None):
        autocast.__exit__(None, None, None)


def _is_strided_and_padded(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d) or layer.padding_mode != "zeros":
        return False
    return layer.stride[1] > 1 and layer.padding[1] == (layer.kernel_size[1] - 1) / 2


def _widened(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """In bf16, oneDNN's weight gradient of a strided convolution holds uninitialised memory if the input is one pixel
    wide (torch 2.11 to 2.14). A second column of zeros avoids that, and gives the same output."""
    return nn.functional.pad(inputs[0], (0, 1)) if layer.training and inputs and inputs[0].shape[-1] == 1 else None
