"""Running an ONNX file in a network's place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kairkit.core.errors import InputError
from kairkit.core.files import StrPath
from kairkit.nn.limits import Limits, limits_of
from kairkit.weights.onnx import open_session, session_description

_FLOATS = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}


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
        self.interface = (session_description(self.session) or {}).get("interface") or {}
        self.limits = Limits(**self.interface["limits"]) if self.interface else limits_of(like)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        tensors = [value for value in values if isinstance(value, Tensor)]
        self._check(tensors, constants_of(values))
        ports = zip(self.session.get_inputs(), tensors)
        feed = {port.name: self._as_wanted(port, tensor).numpy() for port, tensor in ports}
        outputs = [torch.from_numpy(array).to(tensors[0].device) for array in self.session.run(None, feed)]
        if not self.interface:
            outputs = [output.float() if output.is_floating_point() else output for output in outputs]
        keys = self.interface.get("outputs")
        if isinstance(keys, list):
            return dict(zip(keys, outputs))
        return tuple(outputs) if keys or len(outputs) > 1 else outputs[0]

    def get_submodule(self, target: str) -> nn.Module:
        """A file that holds only the part of a network that its task tests stands in for that part too."""
        return self if target == self.interface.get("part", target) else super().get_submodule(target)

    def _as_wanted(self, port: Any, tensor: Tensor) -> Tensor:
        """Other programs export in half precision, too."""
        if not tensor.is_floating_point():
            return tensor.detach().cpu()
        if port.type not in _FLOATS:
            raise InputError(f"{self.path} takes a {port.type}. Export it for inputs in float32 or float16.")
        return tensor.detach().to("cpu", _FLOATS[port.type])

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


class InsideGraph(InputError):
    """A task has called G, which is only to be had as a part of its exported `input_to_result`."""


class WholeGraph(nn.Module):
    """Stands in for G, where `graph` is all of the task's `input_to_result`."""

    def __init__(self, graph: OnnxNetwork) -> None:
        super().__init__()
        self.graph, self.limits = graph, graph.limits

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        raise InsideGraph(f"{self.graph.path} holds all of input_to_result(), but the task calls netG outside of that.")


def constants_of(arguments: Sequence[Any]) -> list[str]:
    """The arguments that are no tensors, which an export builds in."""
    return [repr(value) for value in arguments if not isinstance(value, Tensor)]


def tensors_of(output: Any) -> list[Any]:
    """The members of a network's output, in the order of a file's outputs."""
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, list | tuple) else [output]


def _shapes(shapes: Sequence[Sequence[Any]]) -> str:
    return " and ".join(" x ".join(map(str, shape)) for shape in shapes)
