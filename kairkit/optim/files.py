"""An optimiser's state, in and out of files."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath, atomic_write
from kairkit.core.nested import map_tensors
from kairkit.optim.fused import align_state
from kairkit.weights.tensorfile import load_tensors

logger = logging.getLogger("train")


def write_optimizer(path: StrPath, optimizer: Optimizer) -> None:
    state = map_tensors(optimizer.state_dict(), lambda tensor: tensor.cpu())
    for group in state["param_groups"]:  # plain floats and default flags, so that any torch on any device reads it
        group.update({key: float(group[key]) for key in ("lr", "initial_lr") if key in group})
        group.update({key: None for key in ("fused", "foreach") if key in group})
    with atomic_write(path) as file:
        torch.save(state, file)


def read_optimizer(path: StrPath, optimizer: Optimizer) -> None:
    """Take the moments from a file of any age or device. The options decide the rate, the betas and the decay."""
    saved = load_tensors(path)
    set_optimizer_state(optimizer, saved, str(path), keep_settings=True)
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups):
        for key in ("initial_lr", "betas", "weight_decay"):
            now = ours.get(key, ours["lr"] if key == "initial_lr" else None)
            if key in theirs and now is not None and not torch.tensor(theirs[key]).eq(torch.tensor(now)).all():
                logger.warning(f"{path} was trained with {key} {theirs[key]}; the options say {now}, which is used.")


def set_optimizer_state(optimizer: Optimizer, saved: Any, source: str, *, keep_settings: bool) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= set(saved):
        raise InputError(f"{source} is not the state of an optimiser.")
    if [len(group["params"]) for group in saved["param_groups"]] != [len(g["params"]) for g in optimizer.param_groups]:
        raise InputError(f"{source} belongs to another network: its optimiser has another number of parameters.")
    groups = []
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups):
        if any((key in theirs) != (key in ours) for key in ("betas", "momentum", "trust")):
            raise InputError(f"{source} is the state of another kind of optimiser than {type(optimizer).__name__}.")
        for key, parameter in zip(theirs["params"], ours["params"]):
            moments = [saved["state"].get(key, {}).get(name) for name in ("exp_avg", "momentum_buffer")]
            if any(moment is not None and moment.shape != parameter.shape for moment in moments):
                raise InputError(f"{source} belongs to another network: the shapes of its parameters differ.")
        settings = {} if keep_settings else {k: v for k, v in theirs.items() if k not in ("fused", "foreach")}
        groups.append({**ours, **settings, "params": theirs["params"]})
    held = optimizer.param_groups
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    for group, loaded in zip(held, optimizer.param_groups):  # torch makes new ones, and a task may hold the old
        group.update(loaded)
    optimizer.param_groups = held
    align_state(optimizer)
