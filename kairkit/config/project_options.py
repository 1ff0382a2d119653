"""The options of a project built on KAIR: what its own `parse` makes of the file, checked only for the loop's keys."""

import importlib
import io
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from kairkit.config.check import Checker
from kairkit.config.layers import Layers
from kairkit.config.options import Declare, derive_paths, name_phases, read_device, resolve
from kairkit.config.project_keys import warn_of_script_keys, warn_of_slips
from kairkit.config.registry import Declaration
from kairkit.config.run_options import RUN_DECLARATIONS
from kairkit.config.schema import Block
from kairkit.core.environment import environment_kept
from kairkit.core.errors import InputError
from kairkit.core.project import KEY, place_of
from kairkit.core.project_import import project_open


def resolve_with_project(layers: Layers, opt_path: str, is_train: bool, declare: Declare) -> dict[str, Any]:
    """`resolve`, by the project's own `parse` if the layers have a project."""
    if layers.project is None:
        return resolve(layers, opt_path, is_train, declare)
    if layers.values.pop(KEY, None):  # the options that a run has saved, to which kairkit added two keys
        layers.values.pop("recursive", None)
    # A section that is set to null is none of the project's to parse.
    if isinstance(datasets := layers.values.get("datasets"), dict):
        layers.values["datasets"] = {name: block for name, block in datasets.items() if block is not None}
    if layers.values.get("nproc") not in (None, 1):
        layers.values.setdefault("dist", True)
    opt = layers.values = _parse(layers, opt_path, is_train)
    opt[KEY] = os.fspath(layers.project)

    checker = Checker(layers)
    checker.check(RUN_DECLARATIONS)
    read_device(opt, layers)
    for name in ("path", "datasets", "train"):
        opt[name] = opt[name] if isinstance(opt.get(name), dict) else {}
    name_phases(opt, checker)
    checker.check(_blocks(declare(opt)))
    if is_train and "train" in opt["datasets"] and opt["datasets"]["train"].get("dataloader_batch_size") is None:
        checker.fault(
            ("datasets", "train", "dataloader_batch_size"), "is required, as kairkit's loop makes the batches."
        )
    if is_train and "train" not in opt["datasets"]:
        checker.fault(("datasets", "train"), "is required.")
    checker.raise_faults()
    ours = {(*above, key) for above, keys in checker.known.items() for key in keys}
    warn_of_slips(layers, ours)
    if is_train:
        warn_of_script_keys(layers, ours, layers.project)

    opt.update(opt_path=opt_path, is_train=is_train)
    theirs = {key: path for key, path in opt["path"].items() if key != "models"}
    derive_paths(opt, theirs.get("task") or os.path.join(theirs.get("root") or "runs", opt.get("task") or "run"))
    opt["path"].update(theirs)
    return opt


def _blocks(declarations: Iterable[Declaration]) -> Iterable[Declaration]:
    """Without the choices by name, which are the project's to make."""
    return (declaration for declaration in declarations if isinstance(declaration, Block))


def _parse(layers: Layers, opt_path: str, is_train: bool) -> dict[str, Any]:
    """Their `parse` reads a file, so it is given one with the changes in it."""
    assert layers.project is not None
    if not os.path.isfile(layers.project / "utils/utils_option.py"):
        return resolve(layers, opt_path, is_train)
    values = layers.values | {"gpu_ids": _listed(layers.values.get("gpu_ids", [0]))}
    with tempfile.TemporaryDirectory() as folder, project_open(layers.project):
        merged = Path(folder, Path(opt_path).name)
        merged.write_text(json.dumps(values, indent=1).replace("/", r"\u002f"), "ascii")  # it cuts lines at //
        module = importlib.import_module("utils.utils_option")
        if not hasattr(module, "parse"):
            raise InputError(f"{module.__file__} has no parse(), which is to read the option file.")
        with environment_kept(), redirect_stdout(io.StringIO()):  # it sets CUDA_VISIBLE_DEVICES, and says so
            opt = module.parse(os.fspath(merged), is_train)
    if not isinstance(opt, Mapping):
        raise InputError(f"{place_of(module.parse)}: parse() should give a dict, and gives a {type(opt).__name__}.")
    return dict(opt)


def _listed(gpu_ids: Any) -> Any:
    return [] if gpu_ids is None else [gpu_ids] if type(gpu_ids) is int else gpu_ids
