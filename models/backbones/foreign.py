"""The models of torchvision, of timm and of users, as backbones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from kairkit.config.user_code import load_reference
from kairkit.core.errors import InputError, UnknownName, import_extra, nearest, raise_if_out_of_memory, suggesting
from kairkit.nn.modes import evaluation_mode

from .base import IMAGENET_MEAN, IMAGENET_STD, Backbone, store_as

_LAST_NORMS = {"BasicBlock": "bn2", "Bottleneck": "bn3"}
# torchvision builds these otherwise when it loads weights, and adds classifiers that only its own recipe trains.
_INCEPTIONS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


class ForeignBackbone(Backbone):
    """A model without its classifier, under its own key names. `size` is an image size that it accepts."""

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float], size: int = 224) -> None:
        super().__init__(mean, std)
        self.model, self.size = model, size
        store_as(self, {"model.": ""})
        for block in model.modules():
            if hasattr(block, name := _LAST_NORMS.get(type(block).__name__, "")):
                vars(block).setdefault("last_norm", name)

    def forward(self, x: Tensor) -> Tensor:
        try:
            features = self.model(self.normalize(x))
        except AssertionError as error:  # how transformers refuse a size
            raise InputError(
                f"The backbone {type(self.model).__name__} refuses these images: {error} Change the dataset's "
                "image size, or give the model its own among the backbone's `arguments`."
            ) from error
        return features.mean((2, 3)) if features.ndim == 4 else features

    def stages(self, x: Tensor) -> list[Tensor]:
        outputs = self._outputs(x)
        return [outputs[name] for name, _ in self._stages.values()]

    @property
    def stage_layout(self) -> dict[int, int]:
        return {stride: channels for stride, (_, channels) in self._stages.items()}

    @contextmanager
    def probing(self) -> Iterator[Tensor]:
        """A blank image, whose pass changes nothing."""
        with evaluation_mode(self):
            yield self.normalize.mean.new_zeros(1, 3, self.size, self.size)

    @cached_property
    def _stages(self) -> dict[int, tuple[str, int]]:
        """For each stride, the last part whose output is a map at that resolution, and its channels."""
        with self.probing() as image:
            shapes = {name: output.shape for name, output in self._outputs(image).items()}
        stages = {
            2 ** round(math.log2(self.size / shape[2])): (name, shape[1])
            for name, shape in shapes.items()
            if len(shape) == 4 and 1 < shape[2] == shape[3] <= self.size
        }
        if len(stages) < 2:
            raise InputError(
                f"The backbone {type(self.model).__name__} has no feature maps at several resolutions, which this "
                "task needs. Choose a convolutional one, such as resnet50."
            )
        return dict(sorted(stages.items()))

    def _outputs(self, x: Tensor) -> dict[str, Tensor]:
        """What each of the model's parts gives, in the order in which they run."""
        names: dict[nn.Module, str] = {}
        for name, child in self.model.named_children():
            members = child.named_children() if isinstance(child, nn.Sequential | nn.ModuleList) else ()
            names |= {member: f"{name}.{key}" for key, member in members} or {child: name}
        outputs = {}

        def keep(part: nn.Module, _: Any, output: Any) -> None:
            if part in names and isinstance(output, Tensor):  # DataParallel's replicas share their hooks
                outputs[names[part]] = output

        with ExitStack() as hooks:
            for part in names:
                if not isinstance(part, nn.AdaptiveAvgPool2d):
                    hooks.enter_context(part.register_forward_hook(keep))
            self(x)
        return outputs


def from_torchvision(name: str, pretrained: bool, arguments: Mapping[str, Any]) -> Backbone:
    from torchvision import models

    _require_among(name, models.list_models(models), "torchvision")
    weights = models.get_model_weights(name)["DEFAULT"]
    if name in _INCEPTIONS:
        arguments = {"transform_input": True, "init_weights": not pretrained, **arguments}
    with _downloading(f"torchvision/{name}", pretrained):
        model = models.get_model(name, weights=weights if pretrained else None, **arguments)
    for auxiliary in _INCEPTIONS.get(name, ()):
        setattr(model, auxiliary, None)
        vars(model)["aux_logits"] = False

    preparation = weights.transforms()
    size = arguments.get("image_size", preparation.crop_size[0])
    backbone = ForeignBackbone(model, preparation.mean, preparation.std, size)
    *_, (backbone.head_name, head) = (
        pair for pair in model.named_modules() if isinstance(pair[1], nn.Linear | nn.Conv2d)
    )
    backbone.num_features = head.weight.shape[1]
    model.set_submodule(backbone.head_name, nn.Identity())
    return backbone


def from_timm(name: str, pretrained: bool, arguments: Mapping[str, Any]) -> Backbone:
    timm = import_extra("timm", "timm", f"The backbone timm/{name}")
    _require_among(name, timm.list_pretrained() if "." in name else timm.list_models(), "timm")
    if pretrained and not timm.is_model_pretrained(name.partition(".")[0]):
        raise InputError(f"timm has no pretrained weights for {name}.")
    with _downloading(f"timm/{name}", pretrained):
        model = timm.create_model(name, pretrained=pretrained, **{**arguments, "num_classes": 0})
    config = model.pretrained_cfg
    size = arguments.get("img_size", config["input_size"][-1])
    backbone = ForeignBackbone(model, config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD), size)
    backbone.num_features = getattr(model, "head_hidden_size", model.num_features)
    heads = config.get("classifier") or "head"
    backbone.head_name = heads if isinstance(heads, str) else heads[0]
    return backbone


def from_reference(reference: str, arguments: Mapping[str, Any]) -> Backbone:
    """A `Backbone` of the user's as it is. Any other module gets RGB in [0, 1] and gives a vector or a map."""
    model = load_reference(reference)(**arguments)
    if isinstance(model, Backbone):
        return model
    if not isinstance(model, nn.Module):
        raise InputError(f"{reference} gives a {type(model).__name__}, not a torch.nn.Module.")
    backbone = ForeignBackbone(model, (0, 0, 0), (1, 1, 1))
    backbone.head_name = "linear_head"  # a user's module may well have an `fc` of its own
    backbone.pretrained = bool(getattr(model, "pretrained", False))
    with backbone.probing() as image:
        backbone.num_features = getattr(model, "num_features", None) or backbone(image).shape[1]
    return backbone


def _require_among(name: str, known: Sequence[str], library: str) -> None:
    if name not in known:
        guess = nearest(name, known)
        hint = suggesting(guess and f"{library}/{guess}", "Its list_models() names those that it has.")
        raise UnknownName(f'{library} has no model "{name}".{hint}')


@contextmanager
def _downloading(name: str, pretrained: bool) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise InputError(f"{name} does not take these `arguments`: {error}") from error
    except Exception as error:  # each library's client has errors of its own
        raise_if_out_of_memory(error)
        if not pretrained:
            raise
        raise InputError(
            f"Cannot get the weights of {name}: {error}. Without a network, fetch the file elsewhere "
            "and name it in path.backbone_init_from."
        ) from error
