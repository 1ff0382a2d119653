"""From a float ONNX file to int8, and how much faster that is."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from kairkit.core.errors import InputError
from kairkit.exporting.calls import Call
from kairkit.exporting.onnx import first_cause, quietly
from kairkit.nn.onnx import OnnxNetwork
from kairkit.weights.onnx import open_session

# x86 without VNNI adds two products in 16 bits. 2 x 255 x 64 fits there, and 2 x 255 x 127 would saturate in silence.
_WEIGHT_PEAK = 64
# Sums stay in floating point where a network adds a small correction to an image.
_INT8_FOR_PICTURES = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Relu")
_ROUND_SECONDS = 0.05  # Windows counts CPU time in steps of 16 ms

Feed = Mapping[str, np.ndarray]


def write_int8(path: Path, source: Path, calls: Sequence[Call], pictures: bool) -> None:
    """Quantise the ONNX file `source`: weights by channel, and activations by their range over `calls`."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    names = [port.name for port in model.graph.input]
    feeds = [dict(zip(names, (tensor.numpy() for tensor in call.tensors))) for call in calls]
    remaining = iter(feeds)
    try:
        with quietly():
            _correct_biases(model, feeds, path)
            onnx.save(model, path)
            quantization.quantize_static(
                path,
                path,
                SimpleNamespace(get_next=lambda: next(remaining, None)),
                op_types_to_quantize=list(_INT8_FOR_PICTURES) if pictures else None,
                per_channel=True,
                reduce_range=True,  # to _WEIGHT_PEAK
                activation_type=quantization.QuantType.QUInt8,
            )
    except Exception as error:  # onnxruntime's errors have no common base
        raise InputError(f"onnxruntime cannot quantise it ({first_cause(error)})") from error


def _correct_biases(model: Any, feeds: Sequence[Feed], scratch: Path) -> None:
    """Rounded weights shift the mean of each output channel, as inputs after a ReLU are positive. Undo that ahead."""
    from onnx import numpy_helper

    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "Conv" and {*node.input[1:]} <= {*stored, ""}]
    means = _channel_means(model, [node.input[0] for node in layers], feeds, scratch)
    for node in layers:
        source, weight_name, bias_name = [*node.input, ""][:3]
        weight, mean = stored[weight_name], means[source]
        weight = weight.reshape(len(mean) // weight.shape[1], -1, weight.shape[1], weight[0, 0].size)
        step = np.abs(weight).max((2, 3), keepdims=True).clip(min=1e-30) / _WEIGHT_PEAK
        lost = weight - np.round(weight / step) * step  # groups x outputs x inputs x taps
        bias = stored.get(bias_name, 0) + np.einsum("goit,gi->go", lost, mean.reshape(len(lost), -1)).ravel()
        name = f"{node.output[0]}_corrected_bias"  # the old one may be shared
        model.graph.initializer.append(numpy_helper.from_array(bias.astype(weight.dtype), name))
        node.input[2:] = [name]
    replaced = {*stored} - _names_read(model.graph)
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in replaced:
            del model.graph.initializer[index]


def _names_read(graph: Any) -> set[str]:
    inner = (_names_read(attribute.g) for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return {port.name for port in graph.output}.union(*(node.input for node in graph.node), *inner)


def _channel_means(model: Any, names: Sequence[str], feeds: Sequence[Feed], scratch: Path) -> dict[str, np.ndarray]:
    """For each named value of the graph, the mean of each channel over `feeds`."""
    import onnx

    if not names:
        return {}
    probe, pooled = onnx.ModelProto(), {name: f"{name}_channel_mean" for name in names}
    probe.CopyFrom(model)
    probe.graph.node.extend(onnx.helper.make_node("GlobalAveragePool", [old], [new]) for old, new in pooled.items())
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in pooled.values())
    onnx.save(probe, scratch)
    session = open_session(scratch)
    columns = zip(*(session.run(list(pooled.values()), feed) for feed in feeds))
    return {name: np.concatenate(column).mean(0).ravel() for name, column in zip(pooled, columns)}


def cpu_seconds(paths: Sequence[Path], call: Call, rounds: int) -> np.ndarray:
    """The CPU time of a pass on one thread, files x rounds. The files take turns, so other load weighs on all alike."""
    networks = [OnnxNetwork(path, threads=1) for path in paths]
    for network in networks:
        call.on(network)
    return np.array([[_one_round(network, call) for network in networks] for _ in range(rounds)]).T


def _one_round(network: OnnxNetwork, call: Call) -> float:
    start, passes = time.thread_time(), 0
    while (spent := time.thread_time() - start) < _ROUND_SECONDS:
        call.on(network)
        passes += 1
    return spent / passes
