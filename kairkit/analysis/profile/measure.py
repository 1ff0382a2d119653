"""Counting, weighing and timing one pass of a task's G."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from kairkit.analysis.profile.inputs import Example, Size, examples
from kairkit.analysis.profile.request import Request
from kairkit.analysis.profile.result import Profile
from kairkit.analysis.profile.task import build_task, checked_options
from kairkit.config.layers import Layers
from kairkit.config.user_code import names_own_task
from kairkit.core.backends import backend_of, processor_name
from kairkit.core.errors import InputError, is_out_of_memory, raise_if_out_of_memory
from kairkit.engine.wrapper import bare
from kairkit.exporting.calls import Call, tested_part
from kairkit.nn.cost import CONVOLUTIONS, LayerCall, layer_calls
from kairkit.nn.limits import limits_of
from kairkit.nn.live_tensors import LiveTensors, bytes_of
from kairkit.nn.operations import Operations, counting_operations
from kairkit.run.project import with_project

_MOST_PASSES = 20
_UNCHECKED_PIXELS = 4 * 256**2  # up to here, a forecast of the memory would take much of the pass's own time
_TRIAL_SIDES = (64, 128)
_USABLE_MEMORY = 0.8  # kernels need scratch besides, and the system its share
_REFUSALS = (RuntimeError, ValueError, AssertionError, LookupError, TypeError)  # of an input, by a task or a network
_SMALLER = "Give a smaller size, or fewer frames."
_OTHER_INPUTS = "A task that takes more than pictures needs an example_input(), or a test set that is at hand."


class _UnfitRequestError(InputError):
    """No other example would help."""


@dataclass(frozen=True)
class _Counted:
    network: nn.Module
    size: Size | None
    call: Call
    operations: Operations
    layers: list[LayerCall]
    peak: int


def profile_of(
    name: str, layers: Layers, opt_path: str | None, weights: str | None, assignments: Sequence[str], request: Request
) -> Profile:
    opt = checked_options(layers, opt_path, weights, assignments)
    with with_project(opt):
        task, remarks = build_task(opt)
        if not isinstance(getattr(task, "netG", None), nn.Module):
            raise InputError(f"{name}: {type(task).__name__} has no network netG, which is the one that is profiled.")
        task.netG.requires_grad_(False)  # torch's counter fails on a view of a parameter that is made without gradients
        try:
            return _measure(name, task, request, remarks)
        except _UnfitRequestError as error:
            raise InputError(f"{name}: {error}") from error.__cause__
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(f"{name}: the pass does not fit into the memory of {task.device}. {_SMALLER}") from error


def _measure(name: str, task: Any, request: Request, remarks: list[str]) -> Profile:
    counted, G, backend = _count_first_example(task, request), bare(task.netG), backend_of(task.device)
    run = partial(counted.call.on, counted.network)
    with task.evaluating():
        times = _times(run, partial(backend.synchronize, task.device), request.seconds)
        allocated = backend.peak_allocated(task.device, run)
    if allocated is None:
        peak, method = counted.peak, "the most tensors alive at once, without the kernels' scratch"
    else:
        peak, method = allocated, "max_memory_allocated of the pass, without the CUDA context and the allocator's cache"
    if part := tested_part(task):
        remarks.append(f"As in a test, only G's {part} runs. It has {_parameters(counted.network):,} parameters.")
    outputs = [call.outputs for call in counted.layers if isinstance(call.layer, CONVOLUTIONS)]
    return Profile(
        name=name,
        network=type(G).__name__,
        size=counted.size,
        inputs=[tuple(tensor.shape) for tensor in counted.call.tensors],
        parameters=_parameters(G),
        multiply_adds=sum(counted.operations.multiply_adds.values()),
        multiply_adds_by_operator=counted.operations.multiply_adds,
        added_operators=counted.operations.added,
        not_counted=counted.operations.not_counted,
        kair_multiply_adds=sum(call.multiply_adds for call in counted.layers),
        activations=sum(outputs),
        convolutions=len(outputs),
        seconds=statistics.median(times) if times else None,
        passes=len(times),
        peak_memory=peak + bytes_of([*G.parameters(), *G.buffers(), *counted.call.tensors]),
        memory_method=f"the weights, the input and {method}",
        device=backend.name(task.device),
        processor=processor_name(),
        threads=torch.get_num_threads(),
        precision=str(next(G.parameters(), torch.empty(0)).dtype).removeprefix("torch."),
        torch_version=str(torch.__version__),
        remarks=remarks,
    )


def _count_first_example(task: Any, request: Request) -> _Counted:
    """Of the first example that the task and its network take."""
    refusals: list[Exception] = []
    for make in examples(task):
        for accepted in (False, True):
            try:
                return _count(make(), request, accepted)
            except _UnfitRequestError:
                raise
            except _REFUSALS as error:
                raise_if_out_of_memory(error)
                refusals.append(error.with_traceback(None))  # its frames hold tensors
    at = f" of {_shown(request.size, request.frames)}" if request.size or request.frames else ""
    cause = refusals[0]
    text = f"it asks for {cause}" if isinstance(cause, KeyError) else str(cause).strip() or type(cause).__name__
    advice = ["Try another size."] * (not isinstance(cause, KeyError)) + [_OTHER_INPUTS] * names_own_task(task.opt)
    raise _UnfitRequestError(" ".join([f"netG cannot be run on an input{at}: {text.rstrip('.')}.", *advice])) from cause


def _count(example: Example, request: Request, accepted: bool) -> _Counted:
    shape = list(example.main.shape)
    if request.frames and len(shape) != 5 and not request.is_for_several:
        example.call(None)  # if the task refuses this example, the next may be a clip
        raise _UnfitRequestError("frames: the network takes no clip or burst. Leave that out.")
    if request.size and len(shape) < 4 and not request.is_for_several:
        raise _UnfitRequestError("size: the network takes no picture. Leave that out.")
    size = request.size if request.size and len(shape) >= 4 else example.usual_size()
    frames = request.frames if len(shape) == 5 else None
    if frames and (count := getattr(limits_of(example.network), "interpolates_from", None)) not in (None, frames):
        raise _UnfitRequestError(f"frames: the network interpolates from exactly {count}. Leave that out.")
    if size:
        _require_memory(example, size, frames)
    call, network = example.call(size, frames, accepted), example.network
    # The tensors are watched from above the counter, which breaks some operators into parts that no plain pass has.
    with example.task.evaluating(), counting_operations() as operations, LiveTensors() as live:
        layers = layer_calls(network, partial(call.on, network))
    return _Counted(network, size, call, operations, layers, live.peak)


def _require_memory(example: Example, size: Size, frames: int | None) -> None:
    """By two small passes. A system may grant more memory than it has, and end the process once that is used."""
    own_frames = example.main.shape[1] if example.main.ndim == 5 else 1
    pixels = math.prod(size) * (frames or own_frames)
    if pixels <= _UNCHECKED_PIXELS:
        return
    per_pixel = float(example.main.shape[-3] * example.main.element_size())
    with suppress(*_REFUSALS):  # a network may take only one size
        small, large = (_peak_at(example, side) for side in _TRIAL_SIDES)
        per_pixel += (large - small) / ((_TRIAL_SIDES[1] ** 2 - _TRIAL_SIDES[0] ** 2) * own_frames)
    device = example.task.device
    if (needed := per_pixel * pixels) > _USABLE_MEMORY * (memory := backend_of(device).memory(device)):
        raise _UnfitRequestError(
            f"one untiled pass at {_shown(size, frames)} would need about {needed / 1e9:,.1f} GB of memory for its "
            f"tensors alone, and {device} has {memory / 1e9:,.1f} GB in all. {_SMALLER}"
        )


def _peak_at(example: Example, side: int) -> int:
    call = example.call((side, side))
    with example.task.evaluating(), LiveTensors() as live:
        call.on(example.network)
    return live.peak


def _times(run: Callable[[], object], synchronize: Callable[[], None], seconds: float) -> list[float]:
    """The first pass warms up. If it takes all the time it counts, and the counted pass was its warm-up."""
    times: list[float] = []
    while sum(times) < seconds and len(times) <= _MOST_PASSES:
        synchronize()
        start = time.perf_counter()
        run()
        synchronize()
        times.append(time.perf_counter() - start)
    return times[1:] or times


def _parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _shown(size: Size | None, frames: int | None) -> str:
    parts = [f"{frames:,} frame{'s' * (frames != 1)}" if frames else "", f"{size[0]}x{size[1]}" if size else ""]
    return " of ".join(filter(None, parts))
