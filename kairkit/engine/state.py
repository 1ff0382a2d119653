"""All that training changes in a task, found by looking, so that a resume is exact with no code in the task."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from kairkit.core import ranks
from kairkit.core.errors import InputError, RunError
from kairkit.engine.discovery import find, networks, optimizers
from kairkit.engine.packing import fingerprint, pack, pack_members, unpack
from kairkit.engine.stepper import Stepper
from kairkit.engine.wrapper import bare
from kairkit.optim.files import read_optimizer, set_optimizer_state
from kairkit.weights.files import load_weights
from kairkit.weights.tensorfile import load_tensors

# Attributes that the options, the loop or the next batch set anew.
_NOT_STATE = frozenset(
    {"opt", "opt_train", "save_dir", "schedulers", "improvements", "_fold_at", "batch", "L", "H", "E"}
)

logger = logging.getLogger("train")


class SavedTask(Protocol):
    """What saving and resuming need of a task, besides whatever its other attributes hold."""

    device: torch.device
    save_dir: str
    schedulers: list[Any]
    stepper: Stepper
    netG: nn.Module

    def save(self, iter_label: int | str) -> None: ...
    def merge_bnorm_train(self) -> None: ...


class TaskState:
    """Networks, optimisers and schedulers are always kept; any other attribute once it differs from its start."""

    def __init__(self, task: SavedTask) -> None:
        self.task = task
        self.step = 0
        self._files: dict[int, Path] = {}  # id of a network or optimiser -> its last file
        self._at_start: dict[str, bytes] = {}

    def note_file(self, part: nn.Module | Optimizer, path: str) -> None:
        self._files[id(part)] = Path(path)

    def has_loaded(self, part: nn.Module | Optimizer) -> bool:
        return id(part) in self._files

    def mark_start(self) -> None:
        self._at_start = {name: fingerprint(packed) for name, packed in self._attributes().items()}

    def architecture(self) -> dict[str, Any]:
        """What may not change in mid-run."""
        specs = {f"net{label}": getattr(bare(net), "spec", None) for label, net in networks(self.task).items()}
        return {name: spec for name, spec in specs.items() if spec and name != "netE"}

    def save(self, step: int) -> dict[str, Any]:
        """Run the task's `save` on rank 0, and return there what it left out. Every rank calls this."""
        changed = {n: p for n, p in self._attributes().items() if fingerprint(p) != self._at_start.get(n)}
        state: dict[str, Any] = {"attributes": ranks.all_gather(changed)}
        ranks.on_main(lambda: state.update(self._save_shared(step)))
        return state

    def _save_shared(self, step: int) -> dict[str, Any]:
        task, guard = self.task, self.task.stepper.guard
        for label, network in networks(task).items():
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise RunError(f"net{label} has weights that are not finite at step {step:,}, so it is not saved.")
        self._files.clear()
        try:
            task.save(step)
        except OSError as error:
            raise RunError(f"Cannot save step {step:,}: {error}. Earlier checkpoints are untouched.") from error
        files, parts = {}, {}
        for name, part in self._parts().items():
            path = self._files.get(id(part))
            if path and path.parent == Path(task.save_dir) and path.name.startswith(f"{step}_"):
                files[name] = path.name
            else:
                parts[name] = pack(part.state_dict())
        modules = {name: bare(module) for name, module in find(task, nn.Module).items()}
        return {
            "architecture": self.architecture(),
            "part_files": files,
            "parts": parts,
            "schedulers": [pack_members(s.state_dict()) if hasattr(s, "state_dict") else {} for s in task.schedulers],
            "folded": bool(getattr(modules.get("netG"), "batchnorm_folded", False)),
            "frozen": {name: [not p.requires_grad for p in module.parameters()] for name, module in modules.items()},
            "in_eval": {name: [not m.training for m in module.modules()] for name, module in modules.items()},
            "scaler": task.stepper.scaler.state_dict(),
            "skipped": [guard.skipped, guard.in_a_row],
        }

    def restore(self, state: Mapping[str, Any], *, keep_settings: bool) -> None:
        """Take up a saved state. With `keep_settings`, rates and the like follow the options, which have changed."""
        task, device = self.task, self.task.device
        if state["folded"] and not getattr(bare(task.netG), "batchnorm_folded", False):
            task.merge_bnorm_train()
        for name, part in self._parts().items():
            if name in state["part_files"]:
                saved = load_tensors(os.path.join(task.save_dir, state["part_files"][name]))
            elif name in state["parts"]:
                saved = unpack(state["parts"][name], device)
            else:
                logger.warning(f"The checkpoint has no {name}, which starts afresh.")
                continue
            if isinstance(part, Optimizer):
                set_optimizer_state(part, saved, f"{name} of the checkpoint", keep_settings=keep_settings)
            else:
                _load_module(name, part, saved)
        for scheduler, saved in zip(task.schedulers, [] if keep_settings else state["schedulers"]):
            if saved:
                scheduler.load_state_dict(
                    {**scheduler.state_dict(), **{k: unpack(v, device) for k, v in saved.items()}}
                )
        self._restore_flags(state)
        per_rank = state["attributes"]
        self._restore_attributes(per_rank[ranks.get_rank() if len(per_rank) == ranks.get_world_size() else 0])
        if state["scaler"]:
            task.stepper.scaler.load_state_dict(state["scaler"])
        task.stepper.guard.skipped, task.stepper.guard.in_a_row = state["skipped"]

    def restore_kair(self, files: Mapping[str, Path]) -> None:
        """Take up as much as KAIR's files hold, where the task's own `load` has not."""
        loaded = set(self._files.values())
        for label, network in networks(self.task).items():
            if label not in files:
                logger.warning(f"KAIR saved no {label}: it starts {'as a copy of G' if label == 'E' else 'afresh'}.")
            elif files[label] not in loaded:
                load_weights(bare(network), files[label])
        for label, optimizer in optimizers(self.task).items():
            if (path := files.get(f"optimizer{label}")) is None:
                logger.warning(f"KAIR saved no optimiser for {label}: it starts afresh, at the scheduled rate.")
            elif path not in loaded:
                read_optimizer(path, optimizer)

    def _parts(self) -> dict[str, nn.Module | Optimizer]:
        nets = {f"net{label}": bare(network) for label, network in networks(self.task).items()}
        return {**nets, **find(self.task, Optimizer)}

    def _stateful(self) -> dict[str, Any]:
        """Other attributes that are objects with a state: modules, and instances of the task's own helper classes."""
        parts = self._parts()
        home = _home(self.task)
        return {
            name: bare(value) if isinstance(value, nn.Module) else value
            for name, value in find(self.task, object).items()
            if name not in parts
            and name.partition("[")[0] not in _NOT_STATE
            and not isinstance(value, type)
            and (hasattr(value, "load_state_dict") or _home(value) == home)
        }

    def _attributes(self) -> dict[str, Any]:
        batch = getattr(self.task, "batch", None) or {}
        values = {
            name: value
            for name, value in vars(self.task).items()
            if name not in _NOT_STATE
            and not (isinstance(value, torch.Tensor) and (name in batch or value.grad_fn is not None))
        }
        packed = pack_members(values)
        for name, value in self._stateful().items():
            members = value.state_dict() if hasattr(value, "load_state_dict") else getattr(value, "__dict__", {})
            packed[name] = pack_members(members)
        return packed

    def _restore_attributes(self, saved: Mapping[str, Any]) -> None:
        task, stateful = self.task, self._stateful()
        for name, packed in saved.items():
            if not isinstance(packed, dict):
                setattr(task, name, unpack(packed, task.device, getattr(task, name, None)))
            elif hasattr(target := stateful.get(name), "load_state_dict"):
                members = {key: unpack(item, task.device) for key, item in packed.items()}
                _load_module(name, stateful[name], {**stateful[name].state_dict(), **members})
            elif target is not None:
                for key, item in packed.items():
                    setattr(target, key, unpack(item, task.device, getattr(target, key, None)))

    def _restore_flags(self, state: Mapping[str, Any]) -> None:
        """A task may freeze or thaw a part at one step, and never say so again."""
        for name, module in find(self.task, nn.Module).items():
            parameters, layers = list(module.parameters()), list(bare(module).modules())
            if len(state["frozen"].get(name, ())) == len(parameters):
                for parameter, frozen in zip(parameters, state["frozen"].get(name, ())):
                    parameter.requires_grad_(not frozen)
            if len(state["in_eval"].get(name, ())) == len(layers):
                for layer, in_eval in zip(layers, state["in_eval"][name]):
                    layer.training = not in_eval


def _home(value: object) -> str:
    """The code that a class belongs to: its package, or within ours its folder, where users put tasks too."""
    module = type(value).__module__
    return module.rpartition(".")[0] if module.startswith("kairkit.") else module.partition(".")[0]


def _load_module(name: str, module: Any, saved: Mapping[str, Any]) -> None:
    try:
        module.load_state_dict(saved)
    except RuntimeError as error:
        raise InputError(
            f"{name} no longer fits this run's checkpoint. For a new run, change `task`. {error}"
        ) from None
