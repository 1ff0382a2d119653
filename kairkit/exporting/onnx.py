"""From a network to an ONNX file."""

import dataclasses
import inspect
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kairkit.core.errors import InputError, import_extra, raise_if_out_of_memory
from kairkit.exporting.calls import Call, HookAsNetwork
from kairkit.nn.limits import ClipLimits, limits_of
from kairkit.nn.onnx import constants_of, tensors_of
from kairkit.nn.padding import pad_to_multiple
from kairkit.weights.tensorfile import DESCRIPTION_KEY

_OPSET = 18


class _Graph(nn.Module):
    """The network as a function of tensors alone, with the padding that it needs."""

    def __init__(self, network: nn.Module, call: Call) -> None:
        super().__init__()
        self.network, self.call, self.limits = network, call, limits_of(network)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        main, scale = tensors[0], self.limits.scale
        if not (scale and self.limits.multiple > 1 and main.ndim == 4):
            return tuple(tensors_of(self.call.with_tensors(tensors).on(self.network)))
        padded = self.call.with_tensors([pad_to_multiple(main, self.limits.multiple), *tensors[1:]])
        return (padded.on(self.network)[..., : main.shape[-2] * scale, : main.shape[-1] * scale],)


def require_exportable(network: nn.Module) -> None:
    if reason := getattr(network, "onnx_obstacle", None):
        raise InputError(reason)
    if isinstance(limits_of(network), ClipLimits):
        raise InputError("it loops over a clip's frames, so that a graph would take clips of one length alone")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Export to ONNX")


def write_onnx(
    path: Path, network: nn.Module, call: Call, free_size: bool, description: Mapping[str, Any], part: str = ""
) -> None:
    """Trace `call`, whose batch must exceed 1. A trace may hold for that shape alone, so check the result.

    `part` is the name of `network` within the described one, if it is not the whole.
    """
    graph = _Graph(network, call).eval()
    interface: dict[str, Any] = {**_interface(network, call), "part": part}
    interface |= {"whole": True} if isinstance(network, HookAsNetwork) else {}
    count = interface["outputs"] or 1
    names = count if isinstance(count, list) else ["output", *(f"output_{index}" for index in range(1, count))]
    axes = [_free_axes(call, tensor, free_size) for tensor in call.tensors]
    try:
        with quietly(), torch.no_grad():
            shapes = tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes)
            traced = torch.export.export(graph, tuple(call.tensors), dynamic_shapes=(shapes,), strict=False)
            program = torch.onnx.export(
                traced,
                input_names=_input_names(network, call),
                output_names=names,
                dynamic_shapes=(tuple(axes),),  # here they only name the axes
                opset_version=_OPSET,
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
    except Exception as error:  # tracing runs arbitrary code on stand-ins for tensors, and any error may come of it
        raise_if_out_of_memory(error)
        raise InputError(f"torch cannot trace it with free sizes ({first_cause(error)})") from error
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # stack traces, with this computer's paths
    model.metadata_props.add(key=DESCRIPTION_KEY, value=json.dumps({**description, "interface": interface}))
    path.write_bytes(model.SerializeToString())


def _interface(network: nn.Module, call: Call) -> dict[str, Any]:
    """What `OnnxNetwork` needs in order to be called like the network."""
    with torch.no_grad():
        output = None if limits_of(network).scale else call.on(network)
    others = [value for value in call.values if not isinstance(value, Tensor | bool | int | float | str | None)]
    others += [member for member in tensors_of(output) if not isinstance(member, Tensor) and output is not None]
    if others:
        raise InputError(f"it takes or gives a {type(others[0]).__name__}, and a graph has only tensors")
    keys = list(output) if isinstance(output, Mapping) else len(output) if isinstance(output, list | tuple) else None
    return {"outputs": keys, "constants": constants_of(call.values), "limits": dataclasses.asdict(limits_of(network))}


def _free_axes(call: Call, tensor: Tensor, free_size: bool) -> dict[int, str]:
    if not call.is_batched(tensor):
        return {}
    if not (free_size and call.is_spatial(tensor)):
        return {0: "batch"}
    frames = {1: "frames"} if tensor.ndim == 5 else {}
    return {0: "batch", **frames, tensor.ndim - 2: "height", tensor.ndim - 1: "width"}


def _input_names(network: nn.Module, call: Call) -> list[str]:
    """`input`, then the names that `forward` gives its further tensors."""
    parameters = inspect.signature(network.forward).parameters.values()
    known = dict(enumerate(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD))
    names = [*(known.get(index, f"input_{index}") for index in range(len(call.args))), *sorted(call.kwargs)]
    return ["input", *[name for name, value in zip(names, call.values) if isinstance(value, Tensor)][1:]]


def first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"


@contextmanager
def quietly() -> Iterator[None]:
    """Both libraries print pages of advice. onnxruntime would also give the root logger a handler if it had none."""
    root, placeholder, unread = logging.getLogger(), logging.NullHandler(), io.StringIO()
    before = root.manager.disable
    root.addHandler(placeholder)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(unread), redirect_stderr(unread):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        root.removeHandler(placeholder)
