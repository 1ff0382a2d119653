"""Finding a task's parts by looking at its attributes, at the time of use, since subclasses replace any hook."""

import re
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

T = TypeVar("T")


def find(task: object, kind: type[T]) -> dict[str, T]:
    """The attributes of this kind by name, and such members of lists and dicts as `name[key]`. Each counts once."""
    found: dict[int, tuple[str, T]] = {}
    members: list[tuple[str, Any]] = list(vars(task).items())
    for name, value in vars(task).items():
        if type(value) in (list, tuple, dict) and len(value) <= 64:  # longer ones hold data
            items = value.items() if isinstance(value, dict) else enumerate(value)
            members += [(f"{name}[{key}]", item) for key, item in items]
    for name, value in members:
        if isinstance(value, kind):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def networks(task: object) -> dict[str, nn.Module]:
    """The attributes `net<Label>`, by label."""
    return {name[3:]: net for name, net in find(task, nn.Module).items() if re.fullmatch(r"net[A-Z0-9]\w*", name)}


def optimizers(task: object) -> dict[str, Optimizer]:
    """The attributes `<Label>_optimizer` by label, and any other optimiser by its name."""
    return {name.removesuffix("_optimizer"): optimizer for name, optimizer in find(task, Optimizer).items()}
