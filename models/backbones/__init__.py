"""The one way of naming a backbone, for every task.

A network that holds one takes the argument `backbone: BackboneSpec` and keeps `build_backbone(backbone)` as
`self.backbone`. Built by `define_G`, it then downloads only where no file is about to replace the weights.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from kairkit.config.schema import Options
from kairkit.config.user_code import is_reference
from kairkit.core.errors import InputError, did_you_mean
from kairkit.nn.frozen import freeze
from kairkit.weights.description import require_same_network

from . import foreign
from .base import Backbone
from .convnet import ConvNet, default_strides
from .resnet import ResNet

_OWN: dict[str, Callable[..., Backbone]] = {
    **{f"resnet{depth}": functools.partial(ResNet, depth) for depth in (18, 34, 50, 101)},
    "convnet": ConvNet,
}
_LIBRARIES = {"torchvision": foreign.from_torchvision, "timm": foreign.from_timm}
_COMMON_KEYS = {"name", "pretrained", "frozen"}
# A weights file describes its backbone, and must not make a library read or fetch another file.
_FILE_ARGUMENTS = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir", "weights"}


class BackboneOptions(Options):
    name: str
    """`resnet18`, `resnet34`, `resnet50`, `resnet101`, `convnet`, `torchvision/NAME`, `timm/NAME` or `file.py:Name`."""
    pretrained: bool | None = None
    """torchvision and timm: start from downloaded weights. By default only for a name with timm's tag of weights, such
    as `timm/resnet18.a1_in1k`."""
    frozen: bool = False
    """Leave it as it is in training, BatchNorm's statistics included."""
    arguments: dict[str, Any] = {}
    """torchvision, timm and `file.py:Name`: keyword arguments for the model."""

    width: PositiveInt = 64
    """ResNet: channels of the stem. Each stage doubles them."""
    stem: Literal["imagenet", "cifar"] = "imagenet"
    """ResNet: a 7x7 stride-2 convolution and a max-pool, or for small images a 3x3 convolution alone."""
    variant: Literal["default", "fused", "quant", "tf", "tf_fused"] = "default"
    """ResNet: `fused` has BatchNorm folded away, `quant` also simulates 8 bits, `tf` suits weights from TensorFlow."""
    stride_on: Literal["3x3", "1x1"] = "3x3"
    """ResNet-50 and 101: the convolution that strides. torchvision and timm use the 3x3, and the paper the 1x1."""
    bn_eps: PositiveFloat = 1e-5
    """ResNet: BatchNorm's epsilon."""
    padding: Literal["pool only", "all"] = "pool only"
    """`tf` variants: where TensorFlow's "SAME" padding applies."""
    scales: Literal["tensor", "channel"] = "channel"
    """`quant`: one power-of-two scale for each tensor, or a free one for each output channel."""
    calibration_batches: PositiveInt = 16
    """`quant`: the scales are measured on this many training batches, and then stay."""

    widths: list[PositiveInt] = pydantic.Field([32, 64, 128, 128], min_length=1)
    """`convnet`: channels of each layer."""
    strides: list[PositiveInt] | None = None
    """`convnet`: stride of each layer. By default 2 for the first three, then 1."""
    downsample: Literal["stride", "maxpool"] = "stride"
    """`convnet`: whether a layer's convolution strides, or a max-pool after it does."""

    @classmethod
    def of(cls, spec: str | Mapping[str, Any]) -> "BackboneOptions":
        """The options of a name, or of a section with one. Unknown keys are faults."""
        if not isinstance(spec, str | Mapping):
            raise InputError('should be a name such as "resnet50", or a section with the key "name"')
        section = {"name": spec} if isinstance(spec, str) else spec
        for key in section:
            if key not in cls.model_fields and not key.startswith(("_", "$")):
                hint = did_you_mean(key, cls.model_fields, f"There are: {', '.join(cls.model_fields)}.")
                raise InputError(f'has the unknown key "{key}".{hint}')
        try:
            return cls.model_validate(section)
        except pydantic.ValidationError as error:
            raise InputError("; ".join(f'its "{key}" {text}' for key, text in cls.explain(error))) from None

    @property
    def library(self) -> str | None:
        return next((library for library in _LIBRARIES if self.name.startswith(f"{library}/")), None)

    @property
    def downloads(self) -> bool:
        return self.library == "timm" and "." in self.name if self.pretrained is None else self.pretrained

    def architecture(self) -> dict[str, Any]:
        """The keys that this kind of backbone reads, besides the common ones, with their values."""
        keys = inspect.signature(_OWN[self.name]).parameters if self.name in _OWN else ["arguments"]
        values = {key: getattr(self, key) for key in keys}
        return values | ({"strides": self.strides or default_strides(len(self.widths))} if "strides" in values else {})

    @pydantic.field_validator("name")
    @classmethod
    def _in_one_spelling(cls, name: str) -> str:
        return name.lower() if name.lower() in _OWN else name

    @pydantic.model_validator(mode="after")
    def _keys_suit_the_name(self) -> "BackboneOptions":
        if not (self.name in _OWN or self.library or is_reference(self.name)):
            hint = did_you_mean(self.name, _OWN, f"Choose from {type(self).model_fields['name'].description}", 0.85)
            raise ValueError(f'name: "{self.name}" is no backbone.{hint}')
        if self.pretrained and not self.library:
            raise ValueError(
                f"pretrained: needs a torchvision or timm model, such as timm/resnet50.a1_in1k. For {self.name}, "
                "name a file of weights in path.backbone_init_from"
            )
        if keys := sorted(self.model_fields_set - _COMMON_KEYS - self.architecture().keys()):
            raise ValueError(f"{keys[0]}: is not an option of {self.name}. Remove it, or set it to null")
        if self.library and (keys := sorted(_FILE_ARGUMENTS & self.arguments.keys())):
            raise ValueError(f"arguments: cannot hold {keys[0]}. Name a file of weights in path.backbone_init_from")
        if self.strides and len(self.strides) != len(self.widths):
            raise ValueError(f"strides: needs one entry for each of the {len(self.widths)} widths")
        return self


def _checked(spec: Any) -> Any:
    options = BackboneOptions.of(spec)
    return options.name if isinstance(spec, str) else options.model_dump(mode="json", exclude_unset=True)


_CHECK = pydantic.BeforeValidator(_checked)
BackboneSpec = Annotated[str | dict[str, Any], _CHECK]
"""The type of an option that names a backbone: a name, or a section of `BackboneOptions`."""


def build_backbone(spec: str | Mapping[str, Any]) -> Backbone:
    try:
        options = BackboneOptions.of(spec)
    except InputError as error:
        raise InputError(f"backbone: {error}") from None
    if options.library:
        backbone = _LIBRARIES[options.library](options.name.partition("/")[2], options.downloads, options.arguments)
        backbone.pretrained = options.downloads
    elif options.name in _OWN:
        backbone = _OWN[options.name](**options.architecture())
    else:
        backbone = foreign.from_reference(options.name, options.arguments)
    return freeze(backbone) if options.frozen else backbone


def without_download(spec: str | Mapping[str, Any]) -> dict[str, Any]:
    """A section that builds the same architecture, with fresh weights."""
    options = BackboneOptions.of(spec)
    return {"name": options.name, "pretrained": False, "frozen": options.frozen, **options.architecture()}


def names_backbone(field: FieldInfo) -> bool:
    """Whether an option is a `BackboneSpec`."""
    return _CHECK in field.metadata


require_same_backbone = require_same_network
