"""Any image-to-image architecture that spandrel knows, as a network that can be trained."""

import copy
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kairkit.core.errors import InputError, did_you_mean, import_extra, raise_if_out_of_memory
from kairkit.core.files import user_path
from kairkit.nn.limits import Limits
from kairkit.nn.local_means import localize_means
from kairkit.nn.modes import evaluation_mode
from kairkit.weights.addresses import local_file
from kairkit.weights.description import described_network
from kairkit.weights.files import Weights, read_weights
from kairkit.weights.layouts import ORIGIN, Layout, closest_renaming, rrdb_layouts

from .select_network import plain_json

logger = logging.getLogger("train")

_PROBE_SIDE = 64
_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class SpandrelNetwork(nn.Module):
    """The network in a checkpoint, as spandrel recognises it, or a new one of spandrel's. It keeps spandrel's keys.

    Args:
        checkpoint: The file or address that gives the architecture and the first weights.
        architecture: Without a checkpoint, the name of spandrel's class, such as HAT.
        arguments: The keyword arguments of that class.
        train_size: A training patch's height and width. Each mean over a whole map then becomes one over a window
            1.5 times as large as such a patch makes it, as in `NAFNetLocal`.
    """

    not_saved = ("descriptor",)  # its model has this one's tensors

    def __init__(
        self,
        checkpoint: str | None = None,
        architecture: str | None = None,
        arguments: dict[str, Any] | None = None,
        train_size: tuple[PositiveInt, PositiveInt] | None = None,
    ) -> None:
        super().__init__()
        # spandrel's own reader would run TorchScript files.
        weights = read_weights(user_path(local_file(checkpoint)), "params_ema") if checkpoint else None
        if weights:
            descriptor = _descriptor_of_file(weights)
        elif architecture:
            descriptor = _descriptor_around(_construct(architecture, arguments or {}))
        else:
            raise ValueError("checkpoint is required: the weights file whose architecture spandrel should recognise")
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
        if weights and (origin := weights.origin(closest_renaming(weights.tensors, self).name)):
            vars(self)[ORIGIN] = origin
        if size := train_size or (weights and _spec_of(weights).get("train_size")):
            self.resolved_options["train_size"] = size
            localize_means(self, size, lambda: self(torch.zeros(1, descriptor.input_channels, *size)))
        self.train()

    @staticmethod
    def section_as_trained(section: dict[str, Any], path: str) -> dict[str, Any]:
        """For testing or resuming. Weights of format 1 were trained with the arguments that their shapes tell."""
        trained, name = described_network(path)[1], section.get("architecture")
        if section.get("checkpoint") or not name or trained.get("architecture") != name:
            return section
        with torch.random.fork_rng(devices=[]):
            model = _construct(name, section.get("arguments") or {})
            given, then = _arguments_of(model), trained.get("arguments") or {}
            guessed = given != then and recognise(model.state_dict())
        if not guessed or _arguments_of(guessed.model) != then:
            return section
        kept = json.dumps({key: value for key, value in then.items() if value != given.get(key)})
        logger.warning(f"{path} was trained with the arguments {kept}, which are kept in place of netG's.")
        return section | {"arguments": then}

    def train(self, mode: bool = True) -> "SpandrelNetwork":
        self.descriptor.model.training = mode
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        columns, rows = self.descriptor.size_requirements.get_padding(width, height)
        x = F.pad(x, (0, columns, 0, rows), "reflect" if rows < height and columns < width else "replicate")
        # Calling the descriptor itself would clamp the output and turn gradients off.
        with _traceable(self._model()) if torch.compiler.is_exporting() else nullcontext(self._model()) as model:
            output = self.descriptor._call_fn(model, x)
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

    def key_layouts(self) -> list[Layout]:
        arguments = self.resolved_options["arguments"]
        if self.resolved_options["architecture"] != "ESRGAN":
            return []
        return rrdb_layouts(arguments["num_blocks"], arguments["scale"].bit_length() - 1)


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
    return {"architecture": name, "arguments": _arguments_of(model)}


def _arguments_of(model: Any) -> dict[str, Any]:
    return _without_paths(plain_json(model.hyperparameters))


def _spec_of(weights: Weights) -> dict[str, Any]:
    spec = (weights.description or {}).get("options", {}).get("netG") or {}
    return spec if spec.get("net_type") == "spandrel" else {}


def _descriptor_of_file(weights: Weights) -> Any:
    """A file of ours says what its shapes do not."""
    if (spec := _spec_of(weights)).get("architecture"):
        model = _construct(spec["architecture"], spec.get("arguments") or {})
        if model.state_dict().keys() == weights.tensors.keys():
            model.load_state_dict(weights.tensors)
            return _descriptor_around(model)
    return recognise(weights.tensors)


def _descriptor_around(model: nn.Module) -> Any:
    """spandrel tells how to call a network only by recognising its weights, and builds another from their shapes."""
    descriptor = recognise(model.state_dict())
    if descriptor is None or type(descriptor.model) is not type(model):
        return _probed(model)
    descriptor._model = model
    return descriptor


def _probed(model: nn.Module) -> Any:
    """For arguments that spandrel would not recognise, such as Compact's leaky ReLU."""
    channels = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)
    try:
        with evaluation_mode(model):
            _, out_channels, side, _ = model(torch.zeros(1, channels, _PROBE_SIDE, _PROBE_SIDE)).shape
    except (RuntimeError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise_if_out_of_memory(error)
        return None
    sizes = {"scale": side // _PROBE_SIDE, "input_channels": channels, "output_channels": out_channels}
    return _spandrel().ImageModelDescriptor(model, model.state_dict(), None, "SR", [], False, False, **sizes)


@contextmanager
def _traceable(model: nn.Module) -> Iterator[nn.Module]:
    """SPAN folds its branches anew in each pass, which cannot be traced. The passes before a trace have done that."""
    with ExitStack() as stack:
        for module in (module for module in model.modules() if hasattr(module, "update_params")):
            vars(module)["update_params"] = bool
            stack.callback(vars(module).pop, "update_params")
        yield copy.copy(model)  # it would keep the trace's stand-in for its mean


def _construct(name: str, arguments: dict[str, Any]) -> nn.Module:
    known = _architectures()
    if name not in known:
        hint = did_you_mean(name, known, 'A network of your own is named as "file.py:Name".')
        raise InputError(f'spandrel has no architecture "{name}".{hint}')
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
