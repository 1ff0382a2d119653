"""All that training changes in a task, found by looking, so that a resume is exact with no code in the task."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kairkit.core import ranks
from kairkit.core.errors import InputError, RunError, is_out_of_memory, some
from kairkit.engine import format_1
from kairkit.engine.discovery import find, networks, optimizers
from kairkit.engine.packing import pack, unpack
from kairkit.engine.stepper import Stepper
from kairkit.engine.tracking.changes import Start
from kairkit.engine.tracking.fingerprints import fingerprint
from kairkit.engine.tracking.graph import Graph
from kairkit.engine.tracking.rollback import Rollback
from kairkit.engine.wrapper import bare
from kairkit.optim.files import read_optimizer, set_optimizer_state
from kairkit.weights.files import load_weights
from kairkit.weights.tensorfile import load_tensors

_MOST_WARNINGS = 20  # at one save: a list may hold thousands of one kind

logger = logging.getLogger("train")


class SavedTask(Protocol):
    """What saving and resuming need of a task, besides whatever its other attributes hold."""

    device: torch.device
    save_dir: str
    schedulers: list[Any]
    stepper: Stepper
    state: TaskState
    netG: nn.Module

    def save(self, iter_label: int | str) -> None: ...
    def merge_bnorm_train(self) -> None: ...


class TaskState:
    """Networks and optimisers are always kept; anything else that the task holds once it differs from its start."""

    def __init__(self, task: SavedTask) -> None:
        self.task = task
        self.step = 0
        self._files: dict[int, Path] = {}  # id of a network or optimiser -> its last file
        self._start: Start | None = None
        self._layouts: dict[str, Any] = {}
        self._modules: list[nn.Module] | None = None
        self._told: set[str] = set()

    def note_file(self, part: nn.Module | Optimizer, path: str) -> None:
        self._files[id(part)] = Path(path)

    def has_loaded(self, part: nn.Module | Optimizer) -> bool:
        return id(part) in self._files

    def file_of(self, part: nn.Module | Optimizer) -> Path | None:
        return self._files.get(id(part))

    def mark_start(self) -> None:
        self._start, self._layouts = Start(Graph(self.task), self._filed), self._current_layouts()

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """For a change of layers that a resume makes again before it loads."""
        with self._start.rebuilding() if self._start else nullcontext():
            yield
        self._layouts = self._current_layouts()

    def undone_afterwards(self) -> AbstractContextManager[Rollback]:
        self._modules = None
        return Rollback(Graph(self.task))

    def modules(self) -> list[nn.Module]:
        """Those among the attributes, and those at any depth as of the last validation, since looking takes time."""
        if self._modules is None:
            held = [node.target for node in Graph(self.task).walk().values() if isinstance(node.target, nn.Module)]
            inner = {id(child) for module in held for child in module.children()}
            self._modules = [module for module in held if id(module) not in inner]
        return list({id(m): m for m in (*find(self.task, nn.Module).values(), *self._modules)}.values())

    def fingerprint_of_G(self) -> list[str | None] | None:
        if not isinstance(network := self._parts().get("netG"), nn.Module):
            return None
        return [fingerprint(tensor) for tensor in network.parameters() if not nn.parameter.is_lazy(tensor)]

    def architecture(self) -> dict[str, Any]:
        """What may not change in mid-run."""
        specs = {f"net{label}": getattr(bare(net), "spec", None) for label, net in networks(self.task).items()}
        return {name: spec for name, spec in specs.items() if spec and name != "netE"}

    def save(self, step: int) -> dict[str, Any]:
        """Run the task's `save` on rank 0, and return there what it left out. Every rank calls this."""
        shared: dict[str, Any] = {}
        ranks.on_main(lambda: shared.update(self._save_shared(step)))
        stepper = self.task.stepper
        own, lost = self._started().changes(left_out=stepper.renewed.unread())
        own |= {"gradients": self._pending_gradients(), "carried": sorted(stepper.renewed.carried)}
        gathered = ranks.all_gather((own, lost))
        self._warn_of({name: kind for _, lost in gathered for name, kind in lost.items()})
        return {**shared, "ranks": [own for own, _ in gathered]}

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
        return {
            "architecture": self.architecture(),
            "part_files": files,
            "parts": parts,
            "folded": self._is_folded(),
            "scaler": task.stepper.scaler.state_dict(),
            "skipped": [guard.skipped, guard.in_a_row],
            "losses": sorted(task.stepper.loss_names),
        }

    def _warn_of(self, lost: Mapping[str, str]) -> None:
        texts = {
            name: f"{name} cannot be saved, as it is or holds an object of the type {kind}. If training depends on it, "
            "a resume will not be exact: keep that state in plain attributes, or in a class with state_dict() and "
            "load_state_dict(). If not, list the attribute in its class's `not_saved`."
            for name, kind in lost.items()
        }
        texts |= {
            name: f"self.{name} has other parameters than at the start, so a resume cannot load it. Build all its "
            "layers at the start."
            for name, layout in self._current_layouts().items()
            if self._layouts.get(name, layout) != layout
        }
        for name in [name for name in texts if name not in self._told][:_MOST_WARNINGS]:
            logger.warning(texts[name])
        self._told |= texts.keys()

    def restore(self, state: Mapping[str, Any], *, keep_settings: bool) -> None:
        """Take up a saved state. With `keep_settings`, rates and the like follow the options, which have changed."""
        task = self.task
        if state["folded"] and not self._is_folded():
            with self.rebuilding():
                task.merge_bnorm_train()
        if "ranks" not in state:
            self._restore_parts(state, keep_settings)
            with _fitting("The task"):
                format_1.restore(task, state, self._parts(), keep_settings)
        else:
            own, spared = ranks.own_share(state["ranks"]), {id(s) for s in task.schedulers if keep_settings}
            with _fitting("The task"):  # first, as it may have made a network or an optimiser in mid-run
                missing = self._started().apply(own, task.device, spared)
            if missing:
                logger.warning(f"The checkpoint's {some(missing)} cannot be put back, as the task has changed.")
            self._restore_parts(state, keep_settings)
            self._restore_gradients(own["gradients"])
            task.stepper.renewed.carried |= set(own["carried"])
            task.stepper.loss_names |= set(state["losses"])
        if state["scaler"]:
            task.stepper.scaler.load_state_dict(state["scaler"])
        task.stepper.guard.skipped, task.stepper.guard.in_a_row = state["skipped"]

    def other_constants(self, state: Mapping[str, Any]) -> list[str]:
        """The numbers that no checkpoint holds, as training leaves them alone, and that this start made otherwise."""
        return self._started().other_constants(ranks.own_share(state["ranks"])) if "ranks" in state else []

    def restore_for_testing(self, state: Mapping[str, Any] | None, folder: Path) -> list[str]:
        """Take up all but G, as far as it was built: a result may depend on other networks, or on a learnt factor.

        Returns the attributes with trainable parameters that stay as they were built.
        """
        held: dict[str, Any] = find(self.task, nn.Module) | find(self.task, nn.Parameter)
        if state and "ranks" in state:
            with _fitting("The task"):
                Start(Graph(self.task), self._filed).apply(state["ranks"][0], self.task.device)
            held = {name: part for name, part in self._parts().items() if isinstance(part, nn.Module)}
        untrained = []
        for name, part in held.items():
            if name in ("netG", "netE") or self.has_loaded(bare(part)):
                continue
            if state and (name in state["parts"] or (folder / state["part_files"].get(name, "")).is_file()):
                with _fitting(name):
                    bare(part).load_state_dict(self._saved_part(state, name, folder))
            elif isinstance(part, nn.Parameter) or any(parameter.requires_grad for parameter in part.parameters()):
                untrained.append(f"self.{name}")
        return untrained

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

    def _restore_parts(self, state: Mapping[str, Any], keep_settings: bool) -> None:
        for name, part in self._parts().items():
            if (saved := self._saved_part(state, name, self.task.save_dir)) is None:
                logger.warning(f"The checkpoint has no {name}, which starts afresh.")
            elif isinstance(part, Optimizer):
                set_optimizer_state(part, saved, f"{name} of the checkpoint", keep_settings=keep_settings)
            else:
                with _fitting(name):
                    part.load_state_dict(saved)

    def _saved_part(self, state: Mapping[str, Any], name: str, folder: str | Path) -> Any:
        if name in state["part_files"]:
            return load_tensors(os.path.join(folder, state["part_files"][name]))
        return unpack(state["parts"][name], self.task.device) if name in state["parts"] else None

    def _pending_gradients(self) -> dict[str, list[Tensor | None]]:
        """Of a task that steps its optimiser only now and then, and lets gradients add up in between."""
        waiting = {name: o for name, o in find(self.task, Optimizer).items() if o not in self.task.stepper.stepped}
        gradients = {name: [parameter.grad for parameter in _parameters(o)] for name, o in waiting.items()}
        return {
            name: [None if gradient is None else gradient.detach().cpu() for gradient in own]
            for name, own in gradients.items()
            if any(gradient is not None for gradient in own)
        }

    def _restore_gradients(self, saved: Mapping[str, list[Tensor | None]]) -> None:
        for name, optimizer in find(self.task, Optimizer).items():
            for parameter, gradient in zip(_parameters(optimizer), saved.get(name, ())):
                parameter.grad = None if gradient is None else gradient.to(parameter.device)

    def _started(self) -> Start:
        if self._start is None:  # a program with a loop of its own has not marked it
            self._start = Start(Graph(self.task), self._filed)
            self._start.forget_values()
        return self._start

    def _parts(self) -> dict[str, nn.Module | Optimizer]:
        nets = {f"net{label}": bare(network) for label, network in networks(self.task).items()}
        return {**nets, **find(self.task, Optimizer)}

    def _filed(self) -> set[int]:
        """The ids of what the networks' and optimisers' own states hold."""
        parts = self._parts().values()
        held = (p.param_groups if isinstance(p, Optimizer) else p.state_dict(keep_vars=True).values() for p in parts)
        return {id(member) for members in held for member in members}

    def _current_layouts(self) -> dict[str, Any]:
        nets = {name: part for name, part in self._parts().items() if isinstance(part, nn.Module)}
        sized = {name: net for name, net in nets.items() if not any(map(nn.parameter.is_lazy, net.parameters()))}
        return {name: {key: p.shape for key, p in net.named_parameters()} for name, net in sized.items()}

    def _is_folded(self) -> bool:
        return bool(getattr(self._parts().get("netG"), "batchnorm_folded", False))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def _fitting(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        if isinstance(error, InputError | RunError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"{name} no longer fits this run's checkpoint. For a new run, change `task`. {error}"
        ) from error
