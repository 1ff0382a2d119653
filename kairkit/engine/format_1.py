"""Reading what a state file of format 1 keeps of a task, besides its networks and optimisers."""

from collections.abc import Container, Mapping
from typing import Any

from torch import nn

from kairkit.core import ranks
from kairkit.engine.discovery import find
from kairkit.engine.packing import unpack
from kairkit.engine.wrapper import bare


def restore(task: Any, state: Mapping[str, Any], parts: Container[str], keep_settings: bool) -> None:
    for scheduler, saved in zip(task.schedulers, [] if keep_settings else state["schedulers"]):
        if saved:
            scheduler.load_state_dict(scheduler.state_dict() | {k: unpack(v, task.device) for k, v in saved.items()})
    _restore_flags(task, state)
    holders = {name: value for name, value in find(task, object).items() if name not in parts}
    for name, packed in ranks.own_share(state["attributes"]).items():
        target: Any = holders.get(name)
        if not isinstance(packed, dict):
            setattr(task, name, unpack(packed, task.device, getattr(task, name, None)))
        elif hasattr(target, "load_state_dict"):
            target = bare(target)
            target.load_state_dict({**target.state_dict(), **{k: unpack(v, task.device) for k, v in packed.items()}})
        elif target is not None:
            for key, item in packed.items():
                setattr(target, key, unpack(item, task.device, getattr(target, key, None)))


def _restore_flags(task: Any, state: Mapping[str, Any]) -> None:
    for name, module in find(task, nn.Module).items():
        parameters, layers = list(module.parameters()), list(bare(module).modules())
        if len(state["frozen"].get(name, ())) == len(parameters):
            for parameter, frozen in zip(parameters, state["frozen"].get(name, ())):
                parameter.requires_grad_(not frozen)
        if len(state["in_eval"].get(name, ())) == len(layers):
            for layer, in_eval in zip(layers, state["in_eval"][name]):
                layer.training = not in_eval
