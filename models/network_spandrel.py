"""Any image-to-image architecture that spandrel knows, as a network that can be trained."""

import copy
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import InputError, did_you_mean, import_extra, raise_if_out_of_memory
from kairkit.core.files import user_path
from kairkit.nn.limits import Limits
from kairkit.weights.files import read_weights

from .select_network import plain_json

_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class SpandrelNetwork(nn.Module):
    """The network in a checkpoint, as spandrel recognises it. Its weights keep spandrel's keys.

    Args:
        checkpoint: The file that gives the architecture and the first weights.
        architecture: Without a checkpoint, the name of spandrel's class, such as HAT.
        arguments: The keyword arguments of that class.
    """

    def __init__(
        self, checkpoint: str | None = None, architecture: str | None = None, arguments: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        if checkpoint:
            # spandrel's own reader would run TorchScript files.
            tensors = read_weights(user_path(checkpoint), "params_ema").tensors
        elif architecture:
            tensors = _construct(architecture, arguments or {}).state_dict()
        else:
            raise ValueError("checkpoint is required: the weights file whose architecture spandrel should recognise")
        descriptor = recognise(tensors)
        if descriptor is None:
            raise ValueError(f"spandrel knows no image-to-image architecture that fits {checkpoint or architecture}")

        # Sharing the tables, where a child module would add its name, keeps every key as spandrel has it.
        for table in _TABLES:
            vars(self)[table] = vars(descriptor.model)[table]
        self.descriptor = descriptor
        self.pretrained = bool(checkpoint)
        self.resolved_options = options_of(descriptor)
        sizes = descriptor.size_requirements
        self.limits = Limits(
            descriptor.input_channels,
            descriptor.output_channels,
            descriptor.scale,
            multiple=sizes.multiple_of,
            minimum=max(sizes.minimum, 1),
            grid=sizes.multiple_of,
        )
        self.train()

    def train(self, mode: bool = True) -> "SpandrelNetwork":
        self.descriptor.model.training = mode
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        columns, rows = self.descriptor.size_requirements.get_padding(width, height)
        x = F.pad(x, (0, columns, 0, rows), "reflect" if rows < height and columns < width else "replicate")
        # Calling the descriptor itself would clamp the output and turn gradients off.
        output = self.descriptor._call_fn(self._model(), x)
        return output[..., : height * self.descriptor.scale, : width * self.descriptor.scale]

    def _model(self) -> nn.Module:
        """DataParallel gives a replica tables of its own, with its parameters beside them, but the same descriptor."""
        if not getattr(self, "_is_replica", False):
            return self.descriptor.model
        model = copy.copy(self.descriptor.model)
        vars(model).update({table: vars(self)[table] for table in _TABLES}, **vars(self)["_former_parameters"])
        return model

    def adapt_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A file's tensors under this network's keys: spandrel renames those of Real-ESRGAN and a few others."""
        descriptor = None if tensors.keys() == self.state_dict().keys() else recognise(tensors)
        return tensors if descriptor is None else descriptor.model.state_dict()


def recognise(tensors: Mapping[str, Tensor]) -> Any:
    """spandrel's descriptor of the image-to-image network with these weights, or None."""
    spandrel = _spandrel()
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(dict(tensors))
    except (spandrel.UnsupportedModelError, RuntimeError, LookupError, ValueError, AssertionError) as error:
        raise_if_out_of_memory(error)
        return None  # the built-in errors come when a few keys match an architecture, and the rest do not
    return descriptor if isinstance(descriptor, spandrel.ImageModelDescriptor) else None


def options_of(descriptor: Any) -> dict[str, Any]:
    """The options that build the descriptor's network again without its file."""
    model = descriptor.model
    name = next(name for name, kind in _architectures().items() if kind is type(model))
    return {"architecture": name, "arguments": _without_paths(plain_json(model.hyperparameters))}


def _construct(name: str, arguments: dict[str, Any]) -> nn.Module:
    known = _architectures()
    if name not in known:
        raise InputError(f'spandrel has no architecture "{name}".{did_you_mean(name, known)}')
    try:
        return known[name](**_without_paths(arguments))
    except (TypeError, AssertionError) as error:
        raise InputError(f"the arguments do not suit spandrel's {name}: {error}") from error


def _without_paths(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments may come from a weights file, which must not make a constructor open other files."""
    return {key: value for key, value in arguments.items() if not key.endswith("_path")}


def _architectures() -> dict[str, type[nn.Module]]:
    packages = (sys.modules[type(entry.architecture).__module__] for entry in _spandrel().MAIN_REGISTRY)
    return {
        name: value
        for package in packages
        for name, value in vars(package).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }


def _spandrel() -> ModuleType:
    return import_extra("spandrel", "spandrel", '"net_type": "spandrel"')
