"""Running an ONNX file in a network's place."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from utils.utils_errors import InputError, import_extra
from utils.utils_files import StrPath
from utils.utils_folders import suffix_of
from utils.utils_limits import Limits, limits_of
from utils.utils_tensorfile import DESCRIPTION_KEY

logger = logging.getLogger("train")


class OnnxNetwork(nn.Module):
    """An onnxruntime session on the CPU that is called as its network was.

    Args:
        like: The network that it stands in for, whose limits hold if the file states none.
        threads: By default as many as torch uses.
    """

    def __init__(self, path: StrPath, like: nn.Module | None = None, threads: int | None = None) -> None:
        super().__init__()
        self.path = path
        self.session = open_session(path, threads)
        self.interface = (_description(self.session) or {}).get("interface") or {}
        self.limits = Limits(**self.interface["limits"]) if self.interface else limits_of(like)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        tensors = [value for value in values if isinstance(value, Tensor)]
        self._check(tensors, constants_of(values))
        feed = {port.name: tensor.detach().cpu().numpy() for port, tensor in zip(self.session.get_inputs(), tensors)}
        outputs = [torch.from_numpy(array).to(tensors[0].device) for array in self.session.run(None, feed)]
        keys = self.interface.get("outputs")
        if isinstance(keys, list):
            return dict(zip(keys, outputs))
        return tuple(outputs) if keys or len(outputs) > 1 else outputs[0]

    def get_submodule(self, target: str) -> nn.Module:
        """A file that holds only the part of a network that its task tests stands in for that part too."""
        return self if target == self.interface.get("part", target) else super().get_submodule(target)

    def _check(self, tensors: Sequence[Tensor], constants: list[str]) -> None:
        wanted, given = [port.shape for port in self.session.get_inputs()], [list(t.shape) for t in tensors]
        fits = list(map(len, wanted)) == list(map(len, given)) and all(
            size == found for shapes in zip(wanted, given) for size, found in zip(*shapes) if isinstance(size, int)
        )
        if not fits:
            raise InputError(
                f"{self.path} takes {_shapes(wanted)}, but is given {_shapes(given)}. "
                "Use the options that it was exported with, or export it again with these."
            )
        if constants != (fixed := self.interface.get("constants", [])):
            raise InputError(f"{self.path} has the arguments {fixed} built in, but is given {constants}.")


def is_onnx(path: StrPath | None) -> bool:
    return path is not None and suffix_of(path) == ".onnx"


def onnx_description(path: StrPath) -> dict[str, Any] | None:
    """What `main_export.py` said of the network. None for a foreign file."""
    return _description(open_session(path, threads=1, optimize=False))


def constants_of(arguments: Sequence[Any]) -> list[str]:
    """The arguments that are no tensors, which an export builds in."""
    return [repr(value) for value in arguments if not isinstance(value, Tensor)]


def tensors_of(output: Any) -> list[Any]:
    """The members of a network's output, in the order of a file's outputs."""
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, list | tuple) else [output]


def open_session(path: StrPath, threads: int | None = None, optimize: bool = True) -> Any:
    """With onnxruntime's own arithmetic, so that what is scored here is what others will get."""
    runtime = import_extra("onnxruntime", "onnx", "Running an ONNX file")
    if not os.path.isfile(path):
        raise InputError(f"Cannot read {path}: there is no such file.")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
    if not optimize:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return runtime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base
        raise InputError(f"Cannot read {path}: {str(error).strip()} Export or copy it again.") from error


def _description(session: Any) -> dict[str, Any] | None:
    try:
        description = json.loads(session.get_modelmeta().custom_metadata_map.get(DESCRIPTION_KEY, "null"))
    except ValueError:
        logger.warning("The description in the ONNX file is damaged, and is ignored.")
        return None
    return description if isinstance(description, dict) else None


def _shapes(shapes: Sequence[Sequence[Any]]) -> str:
    return " and ".join(" x ".join(map(str, shape)) for shape in shapes)
