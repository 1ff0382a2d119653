"""The top level of their file: the model, the devices and the log."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt

from kairkit.config.basicsr import datasets, folders, networks, scoring, training
from kairkit.config.basicsr.kinds import KINDS
from kairkit.config.basicsr.sections import Section, Translation
from kairkit.config.schema import KeyPath
from kairkit.config.wording import Wording

_OUT_OF_SCOPE = "Models of video, of faces, of Restormer and of your own are not translated."
_MOST_GPUS = 4096


def recognises(values: Mapping[str, Any]) -> bool:
    keys = values.keys()
    return keys.isdisjoint(("netG", "extends")) and (
        "network_g" in keys or ("model_type" in keys and "model" not in keys)
    )


def translate(
    values: Mapping[str, Any], place_of: Callable[[KeyPath], str], processes: int = 0
) -> tuple[dict[str, Any], Wording]:
    """Our options, and what theirs call them. Raises InputError with all that cannot be honoured.

    Args:
        place_of: The file and line of one of their keys.
        processes: How many a launcher has started, if one has.
    """
    out = Translation(place_of)
    top = Section(values, (), out)
    if "model_type" not in top:
        top.fault("model_type", "is required. The files of traiNNer-redux, which have none, are not translated.")
    if name := top.choose("model_type", KINDS, _OUT_OF_SCOPE):
        kind, sets = KINDS[name], top.section("datasets")
        trains = "train" in (sets or top)
        top.put("task", _name(top), "name")
        top.put("model", "gan" if kind.is_gan and trains else "plain", "model_type")
        networks.translate(top, kind, trains)
        top.copy("find_unused_parameters", "find_unused_parameters", bool)
        gpus = _devices(top)
        datasets.translate(top, sets, kind, gpus, processes)
        if trains:
            training.translate(top, kind)
        top.copy("manual_seed", "train.manual_seed", NonNegativeInt)
        folders.translate(top, trains)
        scoring.translate(top, kind, trains)
        _log(top.section("logger"))
        top.ignore("dist_params", "auto_resume", "train")
    out.finish()
    return out.values, out.wording


def _name(top: Section) -> str:
    name = top.need("name", str | int, "")
    if not re.sub(r"[./\\\s]", "", str(name)):
        top.fault("name", "should be a name for the run's folder.")
    return str(name)


def _devices(top: Section) -> tuple[int, int]:
    """How many GPUs the file asks for, and how many of them there are."""
    wanted = top.get("num_gpu", NonNegativeInt | Literal["auto"], "auto")
    present = 0
    if wanted:
        import torch

        present = torch.cuda.device_count()
    wanted = min(max(present, 1) if wanted == "auto" else wanted, _MOST_GPUS)
    top.put("gpu_ids", list(range(wanted)), "num_gpu")
    return wanted, min(wanted, present)


def _log(block: Section) -> None:
    block.copy("print_freq", "train.checkpoint_print", NonNegativeInt)
    block.copy("save_checkpoint_freq", "train.checkpoint_save", NonNegativeInt)
    block.ignore("use_tb_logger")
    wandb = block.section("wandb")
    if wandb.rest().get("project"):
        wandb.warn("project", "nothing is sent to Weights & Biases. The run folder has TensorBoard's files.")
