"""From the option `model` to a task."""

from collections.abc import Mapping
from typing import Any

from kairkit.config.registry import Choice, Declaration, Registry
from kairkit.core.errors import InputError
from kairkit.core.project import project_of
from kairkit.weights.addresses import fetch_starting_weights
from kairkit.weights.files import read_weights

from .infer_network import inferred_section
from .model_base import ModelBase
from .project_base import ProjectBase
from .project_task import define_project_task


def _declarations(task: Any) -> tuple[Declaration, ...]:
    if not (isinstance(task, type) and issubclass(task, ModelBase)):
        raise InputError(f"{getattr(task, '__name__', task)} is not a subclass of models.model_base.ModelBase.")
    return Choice(("netG",), "net_type", task.generators), *task.declarations


MODELS = Registry(
    "model",
    {
        "plain": "kairkit.models.model_plain:ModelPlain",
        "plain2": "kairkit.models.model_plain2:ModelPlain2",
        "plain4": "kairkit.models.model_plain4:ModelPlain4",
        "gan": "kairkit.models.model_gan:ModelGAN",
        "neighbors": "kairkit.models.model_neighbors:ModelNeighbors",
        "vrt": "kairkit.models.model_vrt:ModelVRT",
        "classify": "kairkit.models.model_classify:ModelClassify",
        "moco": "kairkit.models.model_moco:ModelMoCo",
        "simclr": "kairkit.models.model_simclr:ModelSimCLR",
        "burst": "kairkit.models.model_burst:ModelBurst",
        "clips": "kairkit.models.model_clips:ModelClips",
        "grounding": "kairkit.models.model_grounding:ModelGrounding",
    },
    _declarations,
)
MODEL_CHOICE = Choice((), "model", MODELS, default="plain")

_TASK_OF_NETWORK = {"ffdnet": "plain2", "usrnet": "plain4", "vrt": "vrt", "basicvsr": "vrt"}


def task_declarations(opt: Mapping[str, Any]) -> tuple[Declaration, ...]:
    return ProjectBase.declarations if project_of(opt) else (MODEL_CHOICE,)


def define_Model(opt: dict[str, Any]) -> ModelBase:
    """The task, built but not yet through `init_train`."""
    if opt.get("is_train"):
        fetch_starting_weights(opt.get("path") or {})
    if folder := project_of(opt):
        return define_project_task(opt, folder)
    return MODELS.resolve(opt["model"])(opt)


def load_Model(opt: dict[str, Any]) -> ModelBase:
    """The task with the weights of `path.pretrained_netG`, ready for testing."""
    model = define_Model(opt)
    model.load_for_testing()
    return model


def infer_options(path: str, param_key: str = "params") -> dict[str, Any]:
    """Options that run foreign restoration weights, as far as their keys and shapes tell."""
    block = inferred_section(read_weights(path, param_key).tensors, path)
    scale = block.pop("scale", None) or block.get("upscale") or 1
    return {"model": _TASK_OF_NETWORK.get(block["net_type"], "plain"), "scale": scale, "netG": block}
