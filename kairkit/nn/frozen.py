"""Parts of a network that training must leave bit for bit as they are."""

from functools import partial
from typing import TypeVar

from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def freeze(module: ModuleT) -> ModuleT:
    """No gradients, and evaluation mode whatever an outer `train()` says, so BatchNorm's statistics stay too."""
    vars(module)["train"] = partial(_stay_in_eval, module)  # unlike a closure, it follows copies and pickles
    return module.requires_grad_(False).eval()


def _stay_in_eval(module: ModuleT, mode: bool = True) -> ModuleT:
    return type(module).train(module, False)
