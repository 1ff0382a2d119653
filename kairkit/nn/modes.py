"""Running networks without training them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluation_mode(*networks: nn.Module) -> Iterator[None]:
    """Also without gradients. Afterwards each layer has the mode that it had, which `train()` would not give it."""
    modes = {layer: layer.training for network in networks for layer in network.modules()}
    try:
        for network in networks:
            network.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training
