"""From the option `model` to a task."""

from typing import Any

from models.model_base import ModelBase
from utils.utils_errors import InputError
from utils.utils_onnx import OnnxNetwork, is_onnx
from utils.utils_registry import Registry
from utils.utils_schema import Choice, Declaration
from utils.utils_weights import read_weights


def _declarations(task: Any) -> tuple[Declaration, ...]:
    if not (isinstance(task, type) and issubclass(task, ModelBase)):
        raise InputError(f"{getattr(task, '__name__', task)} is not a subclass of models.model_base.ModelBase.")
    return Choice(("netG",), "net_type", task.generators), *task.declarations


MODELS = Registry(
    "model",
    {
        "plain": "models.model_plain:ModelPlain",
        "plain2": "models.model_plain2:ModelPlain2",
        "plain4": "models.model_plain4:ModelPlain4",
        "gan": "models.model_gan:ModelGAN",
        "classify": "models.model_classify:ModelClassify",
        "moco": "models.model_moco:ModelMoCo",
        "simclr": "models.model_simclr:ModelSimCLR",
        "burst": "models.model_burst:ModelBurst",
        "clips": "models.model_clips:ModelClips",
        "grounding": "models.model_grounding:ModelGrounding",
    },
    _declarations,
)
MODEL_CHOICE = Choice((), "model", MODELS, default="plain")

_TASK_OF_NETWORK = {"ffdnet": "plain2", "usrnet": "plain4"}


def define_Model(opt: dict[str, Any]) -> ModelBase:
    """The task, built but not yet through `init_train`."""
    return MODELS.resolve(opt["model"])(opt)


def load_Model(opt: dict[str, Any]) -> ModelBase:
    """The task with the weights of `path.pretrained_netG`, ready for testing."""
    model, path = define_Model(opt), opt["path"]["pretrained_netG"]
    if is_onnx(path):
        model.netG = OnnxNetwork(path, like=model.get_bare_model(model.netG))
        model.state.note_file(model.netG, path)
    model.load()
    if not model.state.has_loaded(model.get_bare_model(model.netG)):  # a `load` of the user's that only trains
        model.load_network(path, model.netG)
    return model


def infer_options(path: str, param_key: str = "params") -> dict[str, Any]:
    """Options that run foreign restoration weights, as far as their keys and shapes tell."""
    from models.infer_network import infer_network

    try:
        block = infer_network(read_weights(path, param_key).tensors)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if block["net_type"] == "spandrel":
        block["checkpoint"] = path
    scale = block.pop("scale", None) or block.get("upscale") or 1
    return {"model": _TASK_OF_NETWORK.get(block["net_type"], "plain"), "scale": scale, "netG": block}
