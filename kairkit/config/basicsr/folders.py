"""`path`: where a run lies, and the weights that it starts from."""

import logging
import os
import re
from pathlib import Path

from kairkit.config.basicsr.sections import Section
from kairkit.core.errors import InputError
from kairkit.core.files import files_in, user_path

_THEIR_WEIGHTS = re.compile(r"net_([gd])_([0-9]+|latest)\.pth")

logger = logging.getLogger("train")


def translate(top: Section, trains: bool) -> None:
    paths = top.section("path")
    root = "experiments" if trains else "results"
    paths.copy(f"{root}_root", "path.root", str, root)
    paths.ignore("experiments_root", "results_root", "ignore_resume_networks")
    if state := paths.get("resume_state", str):
        models = Path(state).parent.parent / "models"
        if _is_ours(models):
            advice = "That run is kairkit's: leave this key out, and the run of this `name` resumes by itself."
        else:
            advice = _how_to_start(models / f"net_g_{Path(state).stem}.pth")
        paths.fault("resume_state", f"is not supported. {advice}")
    for label in "GD" if paths.out.values["model"] == "gan" else "G":
        _weights(paths, label)
    paths.ignore("pretrain_network_d", "strict_load_d", "param_key_d")


def _weights(paths: Section, label: str) -> None:
    letter = label.lower()
    source = f"pretrain_network_{letter}"
    file = paths.get(source, str)
    wrapper = "param_key" if "param_key" in paths and f"param_key_{letter}" not in paths else f"param_key_{letter}"
    paths.ignore("param_key")
    key = paths.copy(wrapper, f"train.{label}_param_key", str)
    has_E = label == "G" and paths.out.values.get("train", {}).get("E_decay")
    for network in label + "E" * bool(has_E):
        ours = file and ours_in_place_of(file, averaged=network == "E" or key == "params_ema")
        paths.put(f"path.pretrained_net{network}", ours or None, source)
        paths.copy(f"strict_load_{letter}", f"train.{network}_param_strict", bool)
        if ours and network == label:
            paths.out.wording.files[ours] = ("path", f"pretrained_net{label}")
            if ours != file:
                logger.info(paths.describe(source, f"taking {ours}, as kairkit names that run's file."))
            elif _is_ours(user_path(file).parent) and not os.path.exists(user_path(file)):
                paths.warn(source, f"that run has no such step. net_{letter}_latest.pth names its newest.")


def ours_in_place_of(file: str, averaged: bool = False) -> str:
    """Their files name the weights of earlier runs, and such a run may since have been made here."""
    path = user_path(file)
    if os.path.exists(path) or not (match := _THEIR_WEIGHTS.fullmatch(path.name)):
        return file
    label = match[1].upper()
    steps = [
        int(found[1]) for name in _names_in(path.parent) if (found := re.fullmatch(rf"([0-9]+)_{label}\.pth", name))
    ]
    step = max(steps, default=0) if match[2] == "latest" else match[2]
    candidates = (path.with_name(f"{step}_{each}.pth") for each in ("EG" if averaged and label == "G" else label))
    return next((str(candidate) for candidate in candidates if candidate.is_file()), file)


def refuse_its_run(folder: str) -> None:
    """Before anything is written there."""
    models = Path(folder, "models")
    steps = [match[2] for name in _names_in(models) if (match := _THEIR_WEIGHTS.fullmatch(name)) and match[1] == "g"]
    if _is_ours(models) or not (steps or os.path.isdir(Path(folder, "training_states"))):
        return
    newest = max(steps, key=lambda step: float("inf" if step == "latest" else step), default=None)
    advice = _how_to_start(models / f"net_g_{newest}.pth") if newest else "Add --force_yml name=NEW for another folder."
    raise InputError(f"{folder} holds a run of BasicSR's, which is left as it is and cannot be resumed. {advice}")


def _how_to_start(weights: Path) -> str:
    changes = f"name=NEW path:resume_state=none path:pretrain_network_g={weights}"
    if os.path.isfile(adversary := weights.with_name(weights.name.replace("net_g_", "net_d_"))):
        changes += f" path:pretrain_network_d={adversary}"
    return f"To start a new run from its weights, at step 0 of the schedule, add: --force_yml {changes}"


def _is_ours(models: Path) -> bool:
    return os.path.isfile(models / "run.json")


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in files_in(folder)]
