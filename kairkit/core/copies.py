"""A copy of a network."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def copy_of(network: Network, *, share_parameters: bool = False) -> Network:
    """`deepcopy` alone refuses a layer that keeps a tensor with a gradient's history, as `weight_norm` does."""
    kept = (value for layer in network.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    copies: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    if share_parameters:
        copies |= {id(parameter): parameter for parameter in network.parameters()}
    return copy.deepcopy(network, copies)
