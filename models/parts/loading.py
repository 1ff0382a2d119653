"""Which weights a task starts from, and what its own weights files say of themselves."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import pydantic
from torch import nn

from kairkit.config.schema import Block, Options
from kairkit.config.user_code import is_reference, names_own_task
from kairkit.core.errors import InputError
from kairkit.engine.discovery import networks
from kairkit.engine.state import TaskState
from kairkit.engine.trained_state import take_up
from kairkit.engine.wrapper import bare
from kairkit.inference.agreement import HOOK
from kairkit.inference.luma import takes_luma
from kairkit.nn.onnx import OnnxNetwork, WholeGraph
from kairkit.nn.scaling import input_scale_of, take_input_scale
from kairkit.weights.description import require_same_network
from kairkit.weights.files import load_backbone, read_description
from kairkit.weights.layouts import ORIGIN
from kairkit.weights.newest import encoder_file
from kairkit.weights.onnx import is_onnx
from kairkit.weights.tensorfile import load_tensors

DESCRIPTION_FORMAT = 1

logger = logging.getLogger("train")


class StartOptions(Options):
    pretrained_netG: str | None = None
    """Weights that a fresh run starts from: a file, an `https://` address or a Hugging Face name. The run's own
    checkpoint wins over them."""
    pretrained_netE: str | None = None
    """Weights that E starts from. By default a copy of G."""
    pretrained_optimizerG: str | None = None
    """State that G's optimiser starts from, with `G_optimizer_reuse`."""
    init_from: str | None = None
    """Weights for the whole of G, loaded strictly. `pretrained_netG` wins over them."""
    backbone_init_from: str | None = None
    """Weights for G's `backbone` alone, loaded strictly: a file, or a run's folder for its newest G. `init_from` wins
    over them."""


class ParamOptions(Options):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)  # IRCNN's keys are numbers

    strict: bool = True
    """Demand the same tensors in the file as in the network. Otherwise match by name and shape, and report the rest."""
    key: str | None = None
    """The key that wraps the weights in the file. By default `params`, or for E `params_ema`, or any usual one."""


DECLARATIONS = (
    Block(("path",), StartOptions),
    Block(("train",), ParamOptions, "G_param_"),
    Block(("train",), ParamOptions, "E_param_"),
)


class LoadedTask(Protocol):
    opt: dict[str, Any]
    opt_train: dict[str, Any]
    state: TaskState
    netG: nn.Module
    netE: nn.Module

    def load(self) -> None: ...
    def load_network(self, load_path: str, network: nn.Module, strict: bool = ..., param_key: str = ...) -> None: ...
    def merge_bnorm_test(self) -> None: ...
    def update_E(self, decay: float) -> None: ...


def load_networks(task: LoadedTask) -> None:
    paths = task.opt.get("path") or {}
    _compare_ranges(task.opt, paths.get("pretrained_netG") or paths.get("init_from"))
    for label, network in networks(task).items():
        if isinstance(network, OnnxNetwork | WholeGraph):  # it is its own file
            continue
        options = ParamOptions.read(task.opt_train, f"{label}_param_", "train")
        key = options.key or ("params_ema" if label == "E" else "params")
        if path := paths.get(f"pretrained_net{label}"):
            require_same_network(bare(network), path)
            task.load_network(path, network, strict=options.strict, param_key=key)
        elif label == "G" and paths.get("init_from"):
            require_same_network(bare(network), paths["init_from"])
            task.load_network(paths["init_from"], network, param_key=key)
        elif label == "G" and paths.get("backbone_init_from"):
            _start_backbone(bare(network), paths["backbone_init_from"])
        elif label == "G" and not task.state.resuming:
            _warn_of_random_backbone(bare(network), task.opt_train)
    if hasattr(task, "netE"):
        if any(getattr(bare(network), "batchnorm_folded", False) for network in (task.netG, task.netE)):
            task.merge_bnorm_test()
        if not paths.get("pretrained_netE"):
            task.update_E(0)
            if origin := getattr(bare(task.netG), ORIGIN, None):
                vars(bare(task.netE))[ORIGIN] = origin


def _compare_ranges(opt: Mapping[str, Any], path: str | None) -> None:
    with suppress(InputError):  # loading comes next, and says what is wrong
        then = path and read_description(path).get("options", {}).get("data_range")
        if then and then != (now := _data_range(opt)):
            logger.warning(f"{path} was trained with data_range {then}, but the options say {now or 'none'}.")


def load_trained(task: LoadedTask) -> None:
    path = task.opt["path"]["pretrained_netG"]
    require_same_network(bare(task.netG), path, testing=True)
    _compare_tasks(task, path)
    if is_onnx(path):
        scale = input_scale_of(bare(task.netG))
        task.netG = graph = OnnxNetwork(path, like=bare(task.netG))
        if not graph.interface:  # ours have the factor built in
            take_input_scale(graph, scale)
        if graph.interface.get("whole"):
            task.netG, vars(task)[HOOK] = WholeGraph(graph), graph.forward
        task.state.note_file(task.netG, path)
    task.load()
    if not task.state.has_loaded(bare(task.netG)):  # a `load` of the user's that only trains
        task.load_network(path, task.netG)
    if names_own_task(task.opt) and not isinstance(task.netG, WholeGraph):
        _load_the_rest(task, Path(path))


def _compare_tasks(task: LoadedTask, path: str) -> None:
    """A task of the user's may feed G in its own way. A graph of its hook holds that way."""
    with suppress(InputError):  # loading comes next, and says what is wrong
        description = read_description(path)
        then = description.get("options", {}).get("model")
        now = _task_name(task.opt)
        whole = (description.get("interface") or {}).get("whole")
        if then not in (None, now) and (names_own_task(task.opt) or is_reference(str(then))) and not whole:
            logger.warning(f'{path} was trained with model "{then}", but the options say "{now}".')


def _load_the_rest(task: LoadedTask, path: Path) -> None:
    """A result may depend on more than G: on another network, or on a number that training has set."""
    step = re.fullmatch(r"([0-9]+)_[GE]\.pth", path.name)
    beside = path.with_name(f"{step[1]}_state.pth") if step else path.with_suffix(".state")
    state = load_tensors(beside) if beside.is_file() else None
    if state and not step and state["step"] != read_description(path).get("step"):  # a kill fell between the two
        state = None
    take_up(task, state, path.parent, path)


def optimizer_file(opt: Mapping[str, Any], label: str) -> str | None:
    """As in KAIR, an optimiser's file counts only together with its `reuse` option."""
    path = (opt.get("path") or {}).get(f"pretrained_optimizer{label}")
    if path and not opt["train"].get(f"{label}_optimizer_reuse"):
        logger.warning(f"path.pretrained_optimizer{label} is not read, as train.{label}_optimizer_reuse is false.")
        return None
    return path


def describe(opt: Mapping[str, Any], network: nn.Module, label: str, step: int) -> dict[str, Any]:
    """Nothing here depends on the time or the folder, so equal runs write equal files."""
    options = {key: opt.get(key) for key in ("scale", "n_channels")} | {"model": _task_name(opt)}
    options |= {"data_range": data_range} if (data_range := _data_range(opt)) else {}
    options["netG" if label == "E" else f"net{label}"] = getattr(network, "spec", None)
    return {
        "format": DESCRIPTION_FORMAT,
        "label": label,
        "step": step,
        "folded": bool(getattr(network, "batchnorm_folded", False)),
        "options": options,
        "meta": {**(opt.get("meta") or {}), **({"luma": True} if takes_luma(opt) else {})},
        **({ORIGIN: origin} if (origin := getattr(network, ORIGIN, None)) else {}),
    }


def _data_range(opt: Mapping[str, Any]) -> Any:
    """The training set's block may give it alone."""
    return opt.get("data_range") or ((opt.get("datasets") or {}).get("train") or {}).get("data_range")


def _task_name(opt: Mapping[str, Any]) -> str:
    source, colon, name = str(opt.get("model")).rpartition(":")
    return PureWindowsPath(source).name + colon + name  # splits at either kind of slash


def _start_backbone(network: nn.Module, source: str) -> None:
    backbone = getattr(network, "backbone", None)
    if not isinstance(backbone, nn.Module):
        raise InputError(
            f"path.backbone_init_from: {type(network).__name__} has no part named `backbone`. To load the layers "
            "that fit, use path.pretrained_netG with train.G_param_strict false."
        )
    try:
        path = encoder_file(source)
        require_same_network(network, path, within="backbone.")
        load_backbone(backbone, path)
    except InputError as error:
        raise InputError(f"path.backbone_init_from: {error}") from error


def _warn_of_random_backbone(network: nn.Module, opt_train: Mapping[str, Any]) -> None:
    section = getattr(network, "spec", {}).get("backbone")
    if not isinstance(section, Mapping) or is_reference(str(section.get("name"))):  # a user's may load its own weights
        return
    if any(getattr(part, "pretrained", False) for part in network.modules()):
        return
    remedy = "Name trained ones in path.backbone_init_from."
    if section.get("frozen"):
        logger.warning(f"netG.backbone is frozen with random weights, which only a control wants. {remedy}")
    elif opt_train.get("backbone_keep_statistics"):
        logger.warning(
            f"train.backbone_keep_statistics is for a trained backbone, but its weights are random. {remedy}"
        )
