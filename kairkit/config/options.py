"""From an option file to `opt`, the dict that tasks and datasets receive."""

import copy
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from kairkit.config.check import Checker
from kairkit.config.layers import Layers
from kairkit.config.project_nearby import warn_of_project
from kairkit.config.registry import Declaration
from kairkit.config.run_options import KAIR_NETD_DEFAULTS, KAIR_TRAIN_DEFAULTS, RUN_DECLARATIONS
from kairkit.core.errors import InputError, nearest
from kairkit.core.files import StrPath, atomic_write, file_name, user_path
from kairkit.core.project import KEY as PROJECT_KEY

Declare = Callable[[Mapping[str, Any]], Iterable[Declaration]]

logger = logging.getLogger("train")


class NoneDict(dict[str, Any]):
    """A dict that gives None for a missing key."""

    def __missing__(self, key: str) -> None:
        return None


def read_layers(
    opt_path: StrPath | None,
    assignments: Iterable[str] = (),
    project: Path | None = None,
    forced: Sequence[str] = (),
    processes: int = 0,
) -> Layers:
    layers = Layers(project=project, processes=processes)
    if opt_path is not None:
        layers.add_file(user_path(opt_path), forced=forced)
    elif forced:
        raise InputError("--force_yml changes an option file, so it needs --opt. Without one, use --set.")
    for assignment in assignments:
        layers.add_assignment(assignment)
    return layers


def resolve(layers: Layers, opt_path: StrPath, is_train: bool, declare: Declare | None = None) -> dict[str, Any]:
    """Check the merged options and derive the rest. `declare` gives the options of the parts that they choose."""
    opt = layers.values
    if PROJECT_KEY in opt:
        raise InputError(
            f"{layers.origin((PROJECT_KEY,))}: these are the options of a run of the project {opt[PROJECT_KEY]}, and "
            "code is never run on a file's word. Name its folder with --project."
        )
    checker = Checker(layers)
    if re.fullmatch(r"\d+(, ?\d+)*", gpus := str(opt.get("gpu_ids"))):  # 0, or "0,1" as CUDA_VISIBLE_DEVICES has them
        opt["gpu_ids"] = gpus.split(",")
    checker.check(RUN_DECLARATIONS)
    read_device(opt, layers)
    for name in ("path", "datasets", "train"):
        if not isinstance(opt.get(name), dict):
            if opt.get(name) is not None:
                checker.fault((name,), "should be a section, in { }")
            opt[name] = {}
    _fill_defaults(opt, os.fspath(opt_path))
    _broadcast(opt, checker)
    if declare is not None:
        if layers.files:
            warn_of_project(layers.files[-1], opt)
        checker.check(declare(opt))
        checker.check_unknown_keys()
    checker.raise_faults()
    opt.update(opt_path=os.fspath(opt_path), is_train=is_train, num_gpu=len(opt["gpu_ids"] or []))
    paths = opt["path"]
    paths.update({key: _expand_home(value) for key, value in paths.items()})
    if paths.get("root") is None:
        paths["root"] = "runs"
    derive_paths(opt, os.path.join(paths["root"], opt["task"]))
    return opt


def read_device(opt: dict[str, Any], layers: Layers) -> None:
    """Other values only warn, since forks of KAIR have a key of this name too."""
    kind, origin = str(opt.get("device") or "").lower(), layers.origin(("device",))
    if kind in ("cpu", "cpu:0", "mps", "mps:0"):
        opt["device"] = kind[:3]
    elif kind and (kind != "cuda" or not opt.get("gpu_ids", [0])):
        gpus = opt.get("gpu_ids", [0])
        logger.warning(f'{origin}: device: "{opt["device"]}" chooses no GPU. gpu_ids does, and is {json.dumps(gpus)}.')


def _fill_defaults(opt: dict[str, Any], opt_path: str) -> None:
    for key, value in {
        "task": Path(opt_path).stem,
        "model": "plain",
        "scale": 1,
        "n_channels": 1 if opt.get("is_color") is False else 3,
        "dist": opt.get("nproc") not in (None, 1),
    }.items():
        if opt.get(key) is None:
            opt[key] = value
    if "merge_bn" not in opt:
        opt.update(merge_bn=False, merge_bn_startpoint=-1)
    _set_absent(opt, {"gpu_ids": [0], "find_unused_parameters": False, "use_static_graph": False})
    _set_absent(opt["train"], KAIR_TRAIN_DEFAULTS)
    if isinstance(opt.get("netD"), dict):
        _set_absent(opt["netD"], KAIR_NETD_DEFAULTS)
        _set_absent(opt["train"], {"D_optimizer_reuse": False, "D_param_strict": True})


def _set_absent(section: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    section.update({key: copy.copy(value) for key, value in defaults.items() if key not in section})


def _broadcast(opt: dict[str, Any], checker: Checker) -> None:
    """Copy the top-level `scale`, `n_channels` and any `data_range` into the sections that read them."""

    def copy_into(section: dict[str, Any], path: tuple[str, ...], key: str) -> None:
        origin = checker.layers.origins.pop((*path, key), None)
        if origin and section.get(key) not in (None, opt[key]):
            logger.warning(f"{origin}: {'.'.join(path)}.{key}: the top-level {key}, {opt[key]}, replaces this value.")
        section[key] = opt[key]

    if isinstance(opt.get("netG"), dict):
        copy_into(opt["netG"], ("netG",), "scale")
    name_phases(opt, checker)
    for name, dataset in opt["datasets"].items():
        for key in ("scale", "n_channels"):
            copy_into(dataset, ("datasets", name), key)
        if opt.get("data_range") is not None:
            copy_into(dataset, ("datasets", name), "data_range")
        dataset.update({key: _expand_home(value) for key, value in dataset.items() if key.startswith("dataroot")})


def name_phases(opt: dict[str, Any], checker: Checker) -> None:
    """Give each dataset its `phase`, and drop those that are null, or `optional` and without a folder."""
    for name, dataset in list(opt["datasets"].items()):
        if not isinstance(dataset, dict):
            if dataset is not None:
                checker.fault(("datasets", name), "should be a section, in { }")
            del opt["datasets"][name]
            continue
        roots = [value for key, value in dataset.items() if key.startswith("dataroot")]
        if dataset.get("optional") is True and name != "train" and not any(roots):
            del opt["datasets"][name]
            continue
        dataset["phase"] = name.split("_")[0]
        if name != "train" and (dataset["phase"] == "train" or nearest(name, ["train"], 0.75)):
            checker.fault(("datasets", name), 'the one training set is "train". Its dataroot may list several folders.')


def derive_paths(opt: dict[str, Any], run: str) -> None:
    paths = opt["path"]
    paths.update(task=run, log=run, options=os.path.join(run, "options"))
    paths["images"] = os.path.join(run, "images" if opt["is_train"] else "test_images")
    if opt["is_train"]:
        paths["models"] = os.path.join(run, "models")


def _expand_home(value: Any) -> Any:
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) else value


def dict_to_nonedict(opt: Any) -> Any:
    """A copy in which every dict, inside lists too, is a `NoneDict`."""
    if isinstance(opt, dict):
        return NoneDict({key: dict_to_nonedict(value) for key, value in opt.items()})
    return [dict_to_nonedict(item) for item in opt] if isinstance(opt, list) else opt


def save(opt: Mapping[str, Any]) -> None:
    """Write the merged options into the run folder, as an option file that inherits nothing."""
    name = file_name(Path(opt["opt_path"]).stem, f"{get_timestamp()}.json")
    with atomic_write(Path(opt["path"]["options"], name), durable=False) as file:
        file.write(json.dumps({**opt, "recursive": False}, indent=2, default=str).encode())


def dict2str(opt: Mapping[str, Any], indent_l: int = 1) -> str:
    margin = "  " * indent_l
    return "".join(
        f"{margin}{key}:[\n{dict2str(value, indent_l + 1)}{margin}]\n"
        if isinstance(value, dict)
        else f"{margin}{key}: {value}\n"
        for key, value in opt.items()
    )


def differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """`(dotted key, old value, new value)` for each key that differs. A missing key counts as null."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}" if name else key)
    elif old != new:
        yield name, old, new


def get_timestamp() -> str:
    return datetime.now().strftime("_%y%m%d_%H%M%S")
