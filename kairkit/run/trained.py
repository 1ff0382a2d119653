"""Finding trained weights, and the options that go with them, for testing and export."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kairkit.config.layers import Layers
from kairkit.config.options import Declare, dict_to_nonedict
from kairkit.config.project_options import resolve_with_project
from kairkit.config.user_code import references_in
from kairkit.core.errors import InputError, some
from kairkit.run.checkpoints import Checkpoints
from kairkit.run.journal import Journal
from kairkit.run.waiting import successor_of
from kairkit.weights.addresses import local_file
from kairkit.weights.description import spec_differences
from kairkit.weights.files import read_description
from kairkit.weights.onnx import is_onnx
from kairkit.weights.tensorfile import load_tensors

logger = logging.getLogger("train")


def trained_options(
    layers: Layers,
    opt_path: str | None,
    model_path: str | None,
    assignments: Sequence[str],
    declare: Declare,
    infer: Callable[[str, str], dict[str, Any]],
    meta_of: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {},
    own_network: bool = False,
) -> dict[str, Any]:
    """Options for testing, whose `path.pretrained_netG` is the chosen file.

    `layers` holds the option file, if there is one. Otherwise the weights describe themselves, or `infer` does.
    Likewise `meta_of` gives the training set's `meta` from the options, for weights that do not hold it.
    With `own_network`, the built-in network that the weights describe takes the place of the options' `netG`.
    """
    model_path = model_path and local_file(model_path, bare_names=True)
    if opt_path is None:
        if layers.project:
            raise InputError("--project needs --opt, with the option file that the project's code is to get.")
        if model_path is None:
            raise InputError("Give --opt with an option file, or --model_path with weights.")
        key = _param_key(assignments)
        layers.add(_own_options(model_path, key) or infer(model_path, key), model_path)
    for assignment in assignments:
        layers.add_assignment(assignment)
    if own_network and model_path:
        _add_own_network(layers, model_path, _param_key(assignments))
    opt = dict_to_nonedict(resolve_with_project(layers, opt_path or str(model_path), False, declare))

    path = model_path or newest_weights(opt)
    if (newer := successor_of(Path(path))).is_file():
        logger.warning(f"{path} is out of date, as a program held it when the run had newer weights. They are {newer}.")
    description = read_description(path, opt["train"]["G_param_key"] or "params")
    if not layers.project:
        _refuse_a_projects(path, description)
    if opt["data_range"] is None and (known := description.get("options", {}).get("data_range")):
        logger.info(f"Taking data_range {known} from the weights.")
        for section in (opt, *opt["datasets"].values()):
            section["data_range"] = section["data_range"] or known
    opt["meta"] = dict_to_nonedict(description.get("meta") or meta_of(opt))
    opt["path"] = type(opt)({key: value for key, value in opt["path"].items() if key != "pretrained_netE"})
    opt["path"]["pretrained_netG"] = path
    opt["train"]["G_param_strict"] = True  # a layer left at random would be scored without a word
    return opt


def saved_weights(layers: Layers, opt_path: str, assignments: Sequence[str], declare: Declare) -> list[str]:
    """G and E of every step that the options' run has saved, the oldest first."""
    for assignment in assignments:
        layers.add_assignment(assignment)
    folder, found = Path(resolve_with_project(layers, opt_path, False, declare)["path"]["task"], "models"), []
    for checkpoint in reversed(Checkpoints(folder).sets()):
        for path in filter(None, map(checkpoint.files.get, "GE")):
            try:
                read_description(path)
                found.append(str(path))
            except InputError as error:
                logger.warning(f"Passing over {path.name}: {error}")
    if not found:
        raise InputError(f"{folder} holds no weights of this run. Train it first.")
    return found


def _add_own_network(layers: Layers, path: str, param_key: str) -> None:
    """Of the same type of network, the keys that the file leaves open stay as the options have them."""
    own, given = read_description(path, param_key).get("options", {}).get("netG"), layers.values.get("netG")
    if not own or layers.project or any(references_in(own)):
        return
    given = given if isinstance(given, Mapping) else {}
    if changes := [f"{key} {json.dumps(old)}" for key, old, _ in spec_differences(own, given)]:
        logger.info(f"{path} is built as it describes itself, with {some(changes)}.")
    if str(given.get("net_type")).lower() != str(own.get("net_type")).lower():
        layers.add({"netG": None}, path)
    layers.add({"netG": {key: value for key, value in own.items() if value is not None}}, path)


def _refuse_a_projects(path: str, description: Mapping[str, Any]) -> None:
    """A project that saves in a way of its own leaves no description, but the state beside it tells."""
    state = Path(path).with_name(f"{Path(path).name.partition('_')[0]}_state.pth")
    record = description or (load_tensors(state).get("origins", {}) if state.is_file() else {})
    if "project" in record:
        raise InputError(
            f"{path} was trained with a project's own code, and kairkit's may give other results. Name the project's "
            "folder with --project, and its option file with --opt."
        )


def _param_key(assignments: Sequence[str]) -> str:
    layers = Layers()
    for assignment in assignments:
        layers.add_assignment(assignment)
    train = layers.values.get("train")
    key = train.get("G_param_key") if isinstance(train, Mapping) else None
    return "params" if key is None else str(key)


def _own_options(path: str, param_key: str) -> dict[str, Any] | None:
    description = read_description(path, param_key)
    _refuse_a_projects(path, description)
    if "options" not in description:
        if is_onnx(path):
            raise InputError(f"{path} was not written by main_export.py, and does not say what it is. Give --opt.")
        return None
    options = description["options"]
    if not options.get("netG"):
        raise InputError(
            f"{path} holds the network {description.get('label')}, which it does not describe. Give --opt."
        )
    if name := next(references_in(options), None):
        raise InputError(f"{path} was trained with {name}, and code is never run on a file's word. Give --opt.")
    return options


def newest_weights(opt: Mapping[str, Any]) -> str:
    """Of the run's newest whole step: E if it scored better at the last validation, else G."""
    folder = Path(opt["path"]["task"], "models")
    journal = Journal.read(folder)
    checkpoint, faults = Checkpoints(folder).newest_whole(journal, networks_only=True)
    for step, fault in faults.items():
        logger.warning(f"Passing over step {step}: {fault}.")
    if checkpoint is None or "G" not in checkpoint.files:
        if not faults and (pretrained := opt["path"]["pretrained_netG"]):
            if "train" in opt["datasets"]:
                logger.info(f"{folder} holds no checkpoint, so pretrained_netG is used.")
            return local_file(pretrained, bare_names=True)
        raise InputError(
            f"{folder} holds no weights of this run. Train it first, or give --model_path or path.pretrained_netG."
        )
    label = journal.better_label() if journal and "E" in checkpoint.files else "G"
    reason = ", as it scored better than G at the last validation" if label == "E" else ""
    logger.info(f"Using {label} of the newest step, {checkpoint.step:,}{reason}.")
    if (start := opt["path"]["pretrained_netG"]) and not opt["is_train"]:
        logger.info(f"That wins over {start}, which only starts a run. --model_path names other weights.")
    return str(checkpoint.files[label])
