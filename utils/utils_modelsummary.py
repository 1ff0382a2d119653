"""KAIR's `utils_modelsummary`: a network's operations and activations, as the efficiency challenges count them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kairkit.core.lending import lent_names
from kairkit.nn.cost import CONVOLUTIONS, LayerCall, describe_calls, layer_calls

__getattr__ = lent_names(__name__)

InputConstructor = Callable[[Sequence[int]], Mapping[str, Any]]


def get_model_flops(
    model: nn.Module,
    input_res: Sequence[int],
    print_per_layer_stat: bool = True,
    input_constructor: InputConstructor | None = None,
) -> int:
    """The multiply-adds for one input of C x h x w, or for the keywords that `input_constructor` makes of that."""
    calls = _calls(model, input_res, input_constructor)
    if print_per_layer_stat:
        print(describe_calls(calls))
    return sum(call.multiply_adds for call in calls)


def get_model_activation(
    model: nn.Module, input_res: Sequence[int], input_constructor: InputConstructor | None = None
) -> tuple[int, int]:
    """How many values the convolutions give, and how many convolutions run."""
    calls = _calls(model, input_res, input_constructor)
    outputs = [call.outputs for call in calls if isinstance(call.layer, CONVOLUTIONS)]
    return sum(outputs), len(outputs)


def _calls(model: nn.Module, shape: Sequence[int], input_constructor: InputConstructor | None) -> list[LayerCall]:
    if input_constructor:
        return layer_calls(model, lambda: model(**input_constructor(shape)))
    like = next(model.parameters(), torch.empty(0))
    return layer_calls(model, lambda: model(like.new_zeros(1, *shape)))
