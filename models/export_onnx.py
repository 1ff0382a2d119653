"""From a network to an ONNX file, and from that to int8."""

import dataclasses
import inspect
import io
import json
import logging
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from models.basicblock import pad_to_multiple
from models.export_calls import Call
from utils.utils_errors import InputError, import_extra
from utils.utils_limits import limits_of
from utils.utils_onnx import OnnxNetwork, constants_of, tensors_of
from utils.utils_tensorfile import DESCRIPTION_KEY

_OPSET = 18
# Sums stay in floating point where a network adds a small correction to an image.
_INT8_FOR_PICTURES = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Relu")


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


def require_onnx() -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Export to ONNX")


def write_onnx(path: Path, network: nn.Module, call: Call, free_size: bool, description: Mapping[str, Any]) -> None:
    """Trace `call`, whose batch must exceed 1. A trace may hold for that shape alone, so check the result."""
    if reason := getattr(network, "onnx_obstacle", None):
        raise InputError(reason)
    graph, interface = _Graph(network, call).eval(), _interface(network, call)
    count = interface["outputs"] or 1
    names = count if isinstance(count, list) else ["output", *(f"output_{index}" for index in range(1, count))]
    axes = [_free_axes(call, tensor, free_size) for tensor in call.tensors]
    try:
        with _quietly(), torch.no_grad():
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
        raise InputError(f"torch cannot trace it with free sizes ({_first_cause(error)})") from error
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # stack traces, with this computer's paths
    model.metadata_props.add(key=DESCRIPTION_KEY, value=json.dumps({**description, "interface": interface}))
    path.write_bytes(model.SerializeToString())


def write_int8(path: Path, source: Path, calls: Sequence[Call], pictures: bool) -> None:
    """Quantise the ONNX file `source`: weights by channel, and activations by their range over `calls`."""
    from onnxruntime import quantization

    names = [port.name for port in OnnxNetwork(source).session.get_inputs()]
    feeds = (dict(zip(names, (tensor.numpy() for tensor in call.tensors))) for call in calls)
    try:
        with _quietly():
            quantization.quantize_static(
                source,
                path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=list(_INT8_FOR_PICTURES) if pictures else None,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
    except Exception as error:  # onnxruntime's errors have no common base
        raise InputError(f"onnxruntime cannot quantise it ({_first_cause(error)})") from error


def cpu_seconds(path: Path, call: Call) -> float:
    """The CPU time of one pass on one thread: the least of three rounds, after a pass to warm up."""
    network, rounds = OnnxNetwork(path, threads=1), []
    call.on(network)
    for _ in range(3):
        start, passes = time.thread_time(), 0
        while (spent := time.thread_time() - start) < 0.05:  # Windows counts in steps of 16 ms
            call.on(network)
            passes += 1
        rounds.append(spent / passes)
    return min(rounds)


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
    sides = {tensor.ndim - 2: "height", tensor.ndim - 1: "width"} if free_size and call.is_spatial(tensor) else {}
    return {0: "batch", **sides}


def _input_names(network: nn.Module, call: Call) -> list[str]:
    """`input`, then the names that `forward` gives its further tensors."""
    parameters = inspect.signature(network.forward).parameters.values()
    known = dict(enumerate(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD))
    names = [*(known.get(index, f"input_{index}") for index in range(len(call.args))), *sorted(call.kwargs)]
    return ["input", *[name for name, value in zip(names, call.values) if isinstance(value, Tensor)][1:]]


def _first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"


@contextmanager
def _quietly() -> Iterator[None]:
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
