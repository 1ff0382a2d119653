"""What a run is made from besides its options: weights, data, code and ranks. It says so, and says when they change."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from kairkit.config.user_code import references_in, source_files
from kairkit.core import ranks
from kairkit.core.project import digest_of, imported_code, project_of
from kairkit.engine.discovery import networks
from kairkit.engine.wrapper import bare
from kairkit.run.task import Task
from kairkit.stream.identity import files_of
from kairkit.stream.loaders import TrainLoader
from kairkit.stream.sampler import Position

logger = logging.getLogger("train")


def describe_origins(opt: Mapping[str, Any], loader: TrainLoader | None) -> dict[str, Any]:
    """On rank 0."""
    code = {path.name: digest for path in source_files(opt) if (digest := digest_of(path))}
    files = loader and files_of(loader.dataset, opt["datasets"]["train"])
    project = {"project": imported_code(folder)} if (folder := project_of(opt)) else {}
    return {"code": code, "files": files, "ranks": ranks.get_world_size(), **project}


def changed_code(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name, digest in then.get("code", {}).items() if now["code"].get(name, digest) != digest]


def announce_changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """`then` is empty for a checkpoint of format 1."""
    for name in changed_code(then, now):
        logger.info(f"Changed since the checkpoint: the code in {name}.")
    if then.get("ranks", now["ranks"]) != now["ranks"]:
        logger.info(
            f"Changed since the checkpoint: the number of processes was {then['ranks']} and is now {now['ranks']}."
        )
    if (old := then.get("files")) and (new := now["files"]) and old != new:
        counts = f"{old['count']:,} samples then, {new['count']:,} now" if old["count"] != new["count"] else "as many"
        logger.warning(
            f"The training files have changed since the checkpoint ({counts}), so from here on the run differs from an "
            "unbroken one."
        )


def position_of(state: Mapping[str, Any], options: Mapping[str, Any]) -> Position:
    """Where a checkpoint stands in the stream of samples. Format 1 knew only one batch size."""
    if state.get("position"):
        return Position(state["step"], **state["position"])
    batch_size = (options["datasets"].get("train") or {}).get("dataloader_batch_size") or 16
    return Position(state["step"], state["step"] * batch_size, None, batch_size)


def weights_at_start(task: Task, paths: Mapping[str, Any], changed_by_load: bool) -> str:
    """For the line that begins a fresh run."""
    texts = {}
    for label, network in networks(task).items():
        file = task.state.file_of(bare(network))
        keys = (key for key, path in paths.items() if isinstance(path, str) and file == Path(path))
        if file:
            texts[label] = f"{key} ({paths[key]})" if (key := next(keys, None)) else str(file)
        elif label == "G":
            texts[label] = _built_weights(bare(network), paths.get("backbone_init_from"), changed_by_load)
    first = texts.pop("G", "new weights")
    return ", ".join([first, *(f"{label} from {text}" for label, text in texts.items())])


def _built_weights(network: nn.Module, backbone_file: str | None, changed_by_load: bool) -> str:
    if changed_by_load:
        return f"backbone_init_from ({backbone_file})" if backbone_file else "the weights that the task has set itself"
    spec = getattr(network, "spec", None) or {}
    for name, part in network.named_modules():
        if getattr(part, "pretrained", False) is True:
            section = spec.get(name)
            title = section.get("name") if isinstance(section, Mapping) else None
            return (
                f"the pretrained {name} {title or type(part).__name__}" if name else "the network's pretrained weights"
            )
    is_ours = spec and not any(references_in(spec))  # a constructor of the user's may load anything
    return "new weights" if is_ours else "the weights that its network is built with"
