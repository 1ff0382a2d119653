"""What a test needs of a task besides G: other networks, learnt attributes, and what `init_train` or chance has made.

A test builds its task anew, and does not call `init_train`.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from kairkit.core.errors import some
from kairkit.engine.discovery import find
from kairkit.engine.state import fitting
from kairkit.engine.tracking.graph import spelled
from kairkit.engine.wrapper import bare

logger = logging.getLogger("train")


def take_up(task: Any, state: Mapping[str, Any] | None, folder: Path, source: object) -> None:
    """`state` is that of the weights' step, with its other files in `folder`. Warns of what stays untrained."""
    held: dict[str, Any] = find(task, nn.Module) | find(task, nn.Parameter)
    if state and "ranks" in state:
        with fitting("The task"):
            if state.get("prepared"):
                _prepare(task, state["prepared"])
            task.state.as_it_stands().apply(state["ranks"][0], task.device)
        task.state.move_copies()
        held = {name: part for name, part in task.state.parts().items() if isinstance(part, nn.Module)}
    untrained = []
    for name, part in held.items():
        if name in ("netG", "netE") or task.state.has_loaded(bare(part)):
            continue
        if state and (name in state["parts"] or (folder / state["part_files"].get(name, "")).is_file()):
            with fitting(name):
                bare(part).load_state_dict(task.state.saved_part(state, name, folder))
        elif isinstance(part, nn.Parameter) or any(parameter.requires_grad for parameter in part.parameters()):
            untrained.append(f"self.{name}")
    if untrained:
        logger.warning(
            f"{source} holds only G, so {some(untrained)} stays as it is built. If the result depends on it, name "
            "weights that lie with the other files of their step, as in the run's folder."
        )


def _prepare(task: Any, prepared: Mapping[str, Any]) -> None:
    built = task.state.as_it_stands()
    now = built.tensor_marks()
    others = [path for path, mark in prepared["marks"].items() if now.get(path, mark) != mark]
    if others:  # by chance, or else by other options or code, which a second task tells apart
        again = type(task)(task.opt).state.as_it_stands().tensor_marks()
        stored = prepared["constants"]["changed"]
        drawn = {path: stored[path] for path in others if path in stored and again.get(path) != now[path]}
        built.apply({**prepared["constants"], "changed": drawn}, task.device)
        others = [path for path in others if path not in drawn]
    others += [path for path in prepared["too_large"] if path in now]
    built.apply(prepared["by_init_train"], task.device)
    if others:
        logger.warning(
            f"{some(map(spelled, others))} is not what it was in training. If the result depends on it, and you have "
            "not changed it on purpose, make it a buffer of netG."
        )
