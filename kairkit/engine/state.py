"""All that training changes in a task, found by looking, so that a resume is exact with no code in the task."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from kairkit.core import ranks
from kairkit.core.errors import InputError, RunError, is_out_of_memory, some
from kairkit.core.files import patiently
from kairkit.engine import format_1
from kairkit.engine.discovery import find, networks, optimizers
from kairkit.engine.packing import pack, unpack
from kairkit.engine.stepper import Stepper
from kairkit.engine.tracking.changes import Start
from kairkit.engine.tracking.fingerprints import fingerprint
from kairkit.engine.tracking.graph import Graph, spelled
from kairkit.engine.tracking.rollback import Rollback
from kairkit.engine.wrapper import Wrapper, bare
from kairkit.optim.files import read_optimizer, set_optimizer_state
from kairkit.optim.held import Gradients, optimizers_put_back, read_gradients, write_gradients
from kairkit.weights.files import load_weights
from kairkit.weights.tensorfile import load_tensors

_ROOM_FOR_CONSTANTS = 1 << 19  # bytes; more would be a frozen network, in every checkpoint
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
        self.resuming = False  # then a checkpoint overwrites whatever `init_train` starts from
        self._files: dict[int, Path] = {}  # id of a network or optimiser -> its last file
        self._start: Start | None = None
        self._layouts: dict[str, Any] = {}
        self._modules: list[nn.Module] | None = None
        self._prepared: dict[str, Any] = {}
        self._folded_at_start = True
        self._told: set[str] = set()

    def note_file(self, part: nn.Module | Optimizer, path: str) -> None:
        self._files[id(part)] = Path(path)

    def has_loaded(self, part: nn.Module | Optimizer) -> bool:
        return id(part) in self._files

    def file_of(self, part: nn.Module | Optimizer) -> Path | None:
        return self._files.get(id(part))

    def as_it_stands(self) -> Start:
        self.task.stepper.guard.tally.read()
        return Start(Graph(self.task), self._filed)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Around `init_train`, for a task whose results may depend on what that makes: a test does not call it."""
        built = self.as_it_stands()
        self._prepared = {"marks": built.tensor_marks(), "constants": built.tensors(_ROOM_FOR_CONSTANTS)}
        yield
        only_for_training = {*self.parts(), "schedulers", *self.task.stepper.renewed.NAMES}
        changes, lost = built.changes(only_for_training, _ROOM_FOR_CONSTANTS)
        self._prepared |= {"by_init_train": changes, "too_large": list(lost)}

    def mark_start(self) -> None:
        self._start, self._layouts = self.as_it_stands(), self._current_layouts()
        self._folded_at_start = self._is_folded()

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """For a change of layers that a resume makes again before it loads."""
        with self._start.rebuilding() if self._start else nullcontext():
            yield
        self._layouts = self._current_layouts()

    @contextmanager
    def undone_afterwards(self) -> Iterator[Rollback]:
        self.task.stepper.guard.tally.read()  # or else the log's new figures would count as a change, and be undone
        self._modules = None
        with (
            optimizers_put_back(find(self.task, Optimizer), self._pending_gradients()),
            Rollback(Graph(self.task)) as undo,
        ):
            yield undo

    def modules(self) -> list[nn.Module]:
        """Those among the attributes, and those at any depth as of the last validation, since looking takes time."""
        if self._modules is None:
            known = {id(part) for part in (*networks(self.task).values(), *self.parts().values())}
            nodes = Graph(self.task).walk(skipped=known).values()
            held = [node.target for node in nodes if isinstance(node.target, nn.Module)]
            inner = {id(child) for module in held for child in module.children()}
            self._modules = [module for module in held if id(module) not in inner]
        return list({id(m): m for m in (*find(self.task, nn.Module).values(), *self._modules)}.values())

    def fingerprint_of_G(self) -> list[str | None] | None:
        if not isinstance(network := self.parts().get("netG"), nn.Module):
            return None
        return [fingerprint(tensor) for tensor in network.parameters() if not nn.parameter.is_lazy(tensor)]

    def architecture(self) -> dict[str, Any]:
        """What may not change in mid-run."""
        specs = {f"net{label}": getattr(bare(net), "spec", None) for label, net in networks(self.task).items()}
        return {name: spec for name, spec in specs.items() if spec and name != "netE"}

    def save(self, step: int) -> dict[str, Any]:
        """Run the task's `save` on rank 0, and return there what it left out. Every rank calls this."""
        self.task.stepper.settle()
        shared: dict[str, Any] = {}
        ranks.on_main(lambda: shared.update(self._save_shared(step)))
        renewed = self.task.stepper.renewed
        own, lost = self._started().changes(left_out=renewed.unread())
        own |= {"gradients": self._pending_gradients(), "carried": sorted(renewed.carried)}
        gathered = ranks.all_gather((own, lost))
        self._warn_of({spelled(path): kind for _, lost in gathered for path, kind in lost.items()})
        return {**shared, "ranks": [own for own, _ in gathered]}

    def for_testing(self) -> dict[str, Any] | None:
        """What a test takes from a state file, to lie beside weights that have none. Only after `preparing`."""
        if not self._prepared:
            return None
        nets = {n: p for n, p in self.parts().items() if isinstance(p, nn.Module) and n not in ("netG", "netE")}
        own, _ = self._started().changes(left_out=self.task.stepper.renewed.NAMES)
        parts = {name: pack(network.state_dict()) for name, network in nets.items()}
        return {"step": self.step, "part_files": {}, "parts": parts, "ranks": [own], "prepared": self._prepared}

    def _save_shared(self, step: int) -> dict[str, Any]:
        task, guard = self.task, self.task.stepper.guard
        for label, network in networks(task).items():
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise RunError(f"net{label} has weights that are not finite at step {step:,}, so it is not saved.")
        self._files.clear()
        try:
            patiently(lambda _: task.save(step), task.save_dir)  # a task may open files itself
        except OSError as error:
            raise RunError(f"Cannot save step {step:,}: {error}. Earlier checkpoints are untouched.") from error
        files, parts = {}, {}
        for name, part in self.parts().items():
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
            "folded_since_start": self._is_folded() and not self._folded_at_start,
            "scaler": task.stepper.scaler.state_dict(),
            "skipped": list(guard.tally.counts()),
            "prepared": self._prepared,
            "losses": sorted(task.stepper.loss_names),
        }

    def _warn_of(self, lost: Mapping[str, str]) -> None:
        texts = {
            name: f"{name} cannot be saved, as it is or holds an object of the type {kind}. If training depends on it, "
            "a resume will not be exact, and validation may change it: keep that state in plain attributes, or in a "
            "class with state_dict() and load_state_dict(). If not, list the attribute in its class's `not_saved`."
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
            with fitting("The task"):
                format_1.restore(task, state, self.parts(), keep_settings)
        else:
            own, spared = ranks.own_share(state["ranks"]), {id(s) for s in task.schedulers if keep_settings}
            with fitting("The task"):  # first, as it may have made a network or an optimiser in mid-run
                missing = self._started().apply(own, task.device, spared)
            self.move_copies()
            if missing:
                logger.warning(f"The checkpoint's {some(missing)} cannot be put back, as the task has changed.")
            self._restore_parts(state, keep_settings)
            write_gradients(find(task, Optimizer), own["gradients"])
            task.stepper.renewed.carried |= set(own["carried"])
            task.stepper.loss_names |= set(state["losses"])
        if state["scaler"]:
            task.stepper.scaler.load_state_dict(state["scaler"])
        task.stepper.guard.tally.set_counts(*state["skipped"])

    def move_copies(self) -> None:
        """A copy of a wrapped network, such as a teacher, comes back from a file with the devices that it had then."""
        self._modules = None
        for layer in (layer for module in self.modules() for layer in module.modules()):
            if isinstance(layer, Wrapper) and layer.devices != self.task.stepper.devices:
                layer.move_to(self.task.stepper.devices)

    def other_constants(self, state: Mapping[str, Any]) -> list[str]:
        """The numbers that no checkpoint holds, as training leaves them alone, and that this start made otherwise."""
        return self._started().other_constants(ranks.own_share(state["ranks"])) if "ranks" in state else []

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
        for name, part in self.parts().items():
            if (saved := self.saved_part(state, name, self.task.save_dir)) is None:
                logger.warning(f"The checkpoint has no {name}, which starts afresh.")
            elif isinstance(part, Optimizer):
                set_optimizer_state(part, saved, f"{name} of the checkpoint", keep_settings=keep_settings)
            else:
                with fitting(name):
                    part.load_state_dict(saved)

    def saved_part(self, state: Mapping[str, Any], name: str, folder: str | Path) -> Any:
        if name in state["part_files"]:
            return load_tensors(os.path.join(folder, state["part_files"][name]))
        return unpack(state["parts"][name], self.task.device) if name in state["parts"] else None

    def _pending_gradients(self) -> Gradients:
        """Of a task that steps its optimiser only now and then, and lets gradients add up in between."""
        held = find(self.task, Optimizer)
        return read_gradients({name: o for name, o in held.items() if o not in self.task.stepper.stepped})

    def _started(self) -> Start:
        if self._start is None:  # a program with a loop of its own has not marked it
            self._start = self.as_it_stands()
            self._start.forget_values()
        return self._start

    def parts(self) -> dict[str, nn.Module | Optimizer]:
        nets = {f"net{label}": bare(network) for label, network in networks(self.task).items()}
        return {**nets, **find(self.task, Optimizer)}

    def _filed(self) -> set[int]:
        """The ids of what the networks' and optimisers' own states hold."""
        parts = self.parts().values()
        held = (p.param_groups if isinstance(p, Optimizer) else p.state_dict(keep_vars=True).values() for p in parts)
        return {id(member) for members in held for member in members}

    def _current_layouts(self) -> dict[str, Any]:
        nets = {name: part for name, part in self.parts().items() if isinstance(part, nn.Module)}
        sized = {name: net for name, net in nets.items() if not any(map(nn.parameter.is_lazy, net.parameters()))}
        return {name: {key: p.shape for key, p in net.named_parameters()} for name, net in sized.items()}

    def _is_folded(self) -> bool:
        return bool(getattr(self.parts().get("netG"), "batchnorm_folded", False))


@contextmanager
def fitting(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        if isinstance(error, InputError | RunError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"{name} no longer fits this run's checkpoint. For a new run, change `task`. {error}"
        ) from error
