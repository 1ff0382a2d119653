"""Finding a task's parts by looking at its attributes, at the time of use, since subclasses replace any hook."""

import re
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

T = TypeVar("T")

_CONTAINERS = frozenset({list, tuple, dict})


def find(task: object, kind: type[T]) -> dict[str, T]:
    """The attributes of this kind by name, and such members of lists and dicts as `name[key]`. Each counts once."""
    found: dict[int, tuple[str, T]] = {}
    members = []
    for name, value in vars(task).items():
        if isinstance(value, kind):
            found.setdefault(id(value), (name, value))
        elif type(value) in _CONTAINERS and 0 < len(value) <= 64:  # longer ones hold data
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if isinstance(item, kind):
                    members.append((f"{name}[{key}]", item))
    for name, item in members:
        found.setdefault(id(item), (name, item))
    return dict(found.values())


def networks(task: object) -> dict[str, nn.Module]:
    """The attributes `net<Label>`, by label."""
    return {name[3:]: net for name, net in find(task, nn.Module).items() if re.fullmatch(r"net[A-Z0-9]\w*", name)}


def optimizers(task: object) -> dict[str, Optimizer]:
    """The attributes `<Label>_optimizer` by label, and any other optimiser by its name."""
    return {name.removesuffix("_optimizer"): optimizer for name, optimizer in find(task, Optimizer).items()}
