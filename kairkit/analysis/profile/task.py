"""The task whose G is profiled: with trained weights, or from options alone and far from its data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kairkit import bridge
from kairkit.config.layers import Layers
from kairkit.config.options import dict_to_nonedict
from kairkit.config.project_options import resolve_with_project
from kairkit.config.registry import Declaration
from kairkit.config.user_code import names_own_task
from kairkit.core.errors import InputError
from kairkit.core.project import project_of
from kairkit.run.trained import trained_options
from kairkit.weights.onnx import is_onnx

_AS_GIVEN = {"pad_seq": False, "flip_seq": False}
# With these, a test hands G its input whole and once.
_WHOLE: dict[str, Mapping[str, object]] = {
    "test": {"tile": 0, "x8": False},
    "val": {"num_frame_testing": 0, "size_patch_testing": 0, **_AS_GIVEN},
    "train": _AS_GIVEN,
}


def checked_options(
    layers: Layers, opt_path: str | None, model_path: str | None, assignments: Sequence[str]
) -> dict[str, Any]:
    """Without `model_path` they name no weights at all, so a run's state has no bearing on the figures."""
    if is_onnx(model_path):
        raise InputError(
            f"{model_path} is an ONNX graph, which torch can neither count nor time. Give the weights that it was "
            "exported from, or their option file."
        )
    if model_path or opt_path is None:
        given = layers, opt_path, model_path, assignments
        opt = trained_options(*given, _declarations, bridge.infer_options, bridge.training_meta)
    else:
        for assignment in assignments:
            layers.add_assignment(assignment)
        opt = dict_to_nonedict(resolve_with_project(layers, opt_path, False, _declarations))
        opt["path"].update({key: None for key in opt["path"] if key.startswith("pretrained_net") or "init_from" in key})
        opt["architecture_only"] = True
    for section, values in _WHOLE.items():
        opt[section] = dict_to_nonedict({**(opt[section] or {}), **values})
    return opt


def _declarations(opt: Mapping[str, Any]) -> Iterator[Declaration]:
    yield from bridge.task_declarations(opt)
    yield from bridge.dataset_declarations(())


def build_task(opt: dict[str, Any]) -> tuple[bridge.ModelBase, list[str]]:
    """The task, and a sentence for each thing that had to be assumed."""
    if not opt["architecture_only"]:
        return bridge.load_Model(opt), []
    remarks = _find_meta(opt)
    return bridge.define_Model(opt), remarks


def _find_meta(opt: dict[str, Any]) -> list[str]:
    """From the options. Only for what they leave open is the training set asked, if it is here."""
    opt["meta"] = dict_to_nonedict(bridge.training_meta(opt))
    if project_of(opt):
        return []
    task: Any = bridge.MODEL_CHOICE.registry.resolve(opt["model"])
    stated, guessed = task.meta_without_data(opt) if hasattr(task, "meta_without_data") else ({}, {})
    if "train" in opt["datasets"] and (guessed.keys() - opt["meta"].keys() or names_own_task(opt)):
        with suppress(InputError):
            bridge.complete_meta(opt, bridge.build_dataset(opt, "train"))
    remarks = [
        f"The training set is not at hand, so the length of its `{key}` is assumed to be {len(value):,}."
        for key, value in guessed.items()
        if key not in opt["meta"]
    ]
    opt["meta"] = dict_to_nonedict({**stated, **guessed, **opt["meta"]})
    return remarks
