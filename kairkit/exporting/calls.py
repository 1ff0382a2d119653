"""What a task asks of its network G, and calls like it on which a wrong export would show."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kairkit.core.errors import InputError
from kairkit.engine.state import TaskState
from kairkit.engine.wrapper import bare
from kairkit.inference.agreement import ComparedTask, has_own_hook, hook_replaced, probe_pair
from kairkit.inference.pictures import image_channels
from kairkit.inference.tiling import run_padded
from kairkit.nn.limits import limits_of
from kairkit.nn.onnx import OnnxNetwork, tensors_of
from kairkit.run.task import ScoredTask

# Batch, a burst's frames, height, width. Odd sizes need padding, and round ones show padding where none is due.
_SHAPES = ((2, 4, 37, 45), (1, 2, 64, 96), (3, 1, 51, 33), (2, 5, 96, 64))
_PROBE_SIDE = 64

logger = logging.getLogger("train")


class ExportedTask(ScoredTask, ComparedTask, Protocol):
    """What an export needs of a task. It may also have `tested_part`, `example_input` or `photo_batches`."""

    opt_train: dict[str, Any]
    state: TaskState

    def __init__(self, opt: dict[str, Any]) -> None: ...
    def load_for_testing(self) -> None: ...
    def describe_weights(self, network: nn.Module, label: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Call:
    """The arguments of one pass. The first tensor is the main input, and its first axis the batch."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def values(self) -> list[Any]:
        return [*self.args, *(self.kwargs[name] for name in sorted(self.kwargs))]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.values if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        supply = iter(tensors)
        values = [next(supply) if isinstance(value, Tensor) else value for value in self.values]
        return Call(tuple(values[: len(self.args)]), dict(zip(sorted(self.kwargs), values[len(self.args) :])))

    def is_batched(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == self.tensors[0].shape[:1]

    def is_spatial(self, tensor: Tensor) -> bool:
        return tensor.ndim >= 4 and tensor.shape[-2:] == self.tensors[0].shape[-2:]

    def on(self, network: Callable[..., Any]) -> Any:
        return network(*self.args, **self.kwargs)

    @torch.no_grad()
    def outputs(self, network: nn.Module) -> list[Tensor]:
        """What a bare network gives, padded as in testing. A graph has to pad for itself."""
        main, *others = (tensor.clone() for tensor in self.tensors)  # a network may work in place
        limits = limits_of(network)

        def forward(image: Tensor) -> Any:
            return self.with_tensors([image, *others]).on(network)

        padded = main.ndim == 4 and limits.scale and not isinstance(network, OnnxNetwork)
        output = run_padded(forward, main, limits) if padded else forward(main)
        return [member for member in tensors_of(output) if isinstance(member, Tensor)]


class HookAsNetwork(nn.Module):
    """A task's `input_to_result`, with all the networks that it may call. `call` shows what it does to sizes."""

    def __init__(self, task: ExportedTask, call: "Call | None") -> None:
        super().__init__()
        self.parts, self.hook = nn.ModuleList(task.state.modules()), task.input_to_result
        self.onnx_obstacle = getattr(bare(task.netG), "onnx_obstacle", None)
        self.eval()
        limits, scale, channels = limits_of(bare(task.netG)), None, None
        if call is not None and (L := call.tensors[0]).ndim == 4:
            with torch.no_grad():
                E, channels = run_padded(self, L, limits) if limits.scale else None, L.shape[1]
            scale = E.shape[-1] // L.shape[-1] if isinstance(E, Tensor) and E.ndim == 4 else None
        self.limits = replace(limits, in_channels=channels, out_channels=None, scale=scale or None)

    def forward(self, L: Tensor) -> Any:
        return self.hook(L)


class _Caught(BaseException):
    """Ends a test at G's door. No `except Exception` of a task's stops it."""


def tested_part(task: ExportedTask) -> str:
    """The name of the module in G that testing runs, on G's own input. Empty for the whole of G."""
    return getattr(task, "tested_part", "")


def recorded_calls(
    task: ExportedTask, batches: Iterable[Mapping[str, Any]], of_hook: bool = False, accepted: bool = False
) -> Iterator[Call]:
    """For each batch, the arguments of the first pass through G, or the task's hook, when it is tested. Neither runs.

    A batch that does not reach G ends the calls. With `accepted` G does run, and its first pass to succeed counts.
    """

    def catch(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *__: Any) -> None:
        raise _Caught(Call(args, kwargs))

    tested = bare(task.netG).get_submodule(tested_part(task))
    register = tested.register_forward_hook if accepted else tested.register_forward_pre_hook
    for batch in batches:
        try:
            with (
                hook_replaced(task, lambda L: catch(tested, (L,), {}))
                if of_hook
                else register(catch, prepend=True, with_kwargs=True),
                task.evaluating(),
            ):
                task.feed_data(batch)
                task.test()
        except _Caught as caught:
            call = caught.args[0]
        else:
            return
        if not call.tensors:
            return
        yield call


def made_up_call(task: ExportedTask, of_hook: bool = False) -> Call | None:
    """A call without data: from the task's `example_input`, which is G's argument or a batch, or from a photo."""
    if hasattr(task, "example_input"):
        example = task.example_input()
        if not isinstance(example, Mapping):
            return Call(tuple(tensors_of(example)), {})
    elif hasattr(task, "photo_batches") or has_own_hook(task):
        example = made_up_batch(task)
    else:
        return None
    try:
        return next(recorded_calls(task, [example], of_hook), None)
    except KeyError:  # its dataset gives more than pictures
        return None


def made_up_batch(task: ExportedTask) -> dict[str, Any]:
    if not hasattr(task, "photo_batches"):
        return probe_pair(task.opt)
    test = task.opt["test"] = dict(task.opt.get("test") or {})
    test["sigma"] = test.get("sigma") or 25  # any level serves, since it stays an input
    pair = probe_pair({**task.opt, "n_channels": image_channels(task)})
    return pair | task.photo_batches()(pair["L"])


def gives_pictures(network: nn.Module, call: Call) -> bool:
    """Whether the network maps images to images, so that height and width are free."""
    if limits_of(network).scale:
        return True
    if call.tensors[0].ndim < 4:
        return False
    for probe in (varied(call, 1, (_PROBE_SIDE, _PROBE_SIDE)), call):
        if outputs := _outputs_or_none(network, probe):
            return outputs[0].ndim >= 4 and outputs[0].shape[-1] >= probe.tensors[0].shape[-1]
    return False


def trials(network: nn.Module, call: Call, free_size: bool) -> list[tuple[Call, list[Tensor]]]:
    """Calls of several shapes, each with the network's outputs. The first has more than one sample."""
    minimum, done = limits_of(network).minimum, []
    for batch, frames, *sides in _SHAPES:
        size = [side + math.ceil(max(minimum - side, 0) / 32) * 32 for side in sides]
        trial = varied(call, batch, size, frames) if free_size else varied(call, batch)
        if outputs := _outputs_or_none(network, trial):
            done.append((trial, outputs))
        else:
            logger.warning(f"The network itself does not take {shape_of(trial)}, so that is not checked.")
    if len(done) < 2:
        raise InputError("it gives no tensors for inputs of other shapes, so an export cannot be checked")
    return sorted(done, key=lambda pair: len(pair[0].tensors[0]) == 1)


def varied(call: Call, batch: int, size: Sequence[int] | None = None, frames: int | None = None) -> Call:
    """`call` at another shape. Samples and pixels all differ, so that none can be mistaken for another."""
    random = torch.Generator().manual_seed(batch)

    def vary(tensor: Tensor) -> Tensor:
        if not call.is_batched(tensor):
            return tensor
        spatial = call.is_spatial(tensor)
        tensor = (middle(tensor, size) if size and spatial else tensor)[torch.arange(batch) % len(tensor)]
        if frames and spatial and tensor.ndim == 5:
            tensor = tensor[:, torch.arange(frames) % tensor.shape[1]]
        if not tensor.is_floating_point():
            return tensor
        gains = 1 - 0.3 * torch.rand(batch, *[1] * (tensor.ndim - 1), generator=random)
        noise = 0.05 * torch.randn(tensor.shape, generator=random) if spatial else 0
        return (tensor.cpu() * gains + noise).to(tensor).contiguous()

    return call.with_tensors(map(vary, call.tensors))


def fitted(call: Call, like: Call, free_size: bool) -> Call:
    """A call on training data in the form of one in testing: an image's views as samples, at the size of the test."""
    main, *others = call.tensors
    wanted = like.tensors[0]
    if main.ndim == wanted.ndim + 1 and not others:
        main = main.flatten(0, 1)
    if main.ndim == 4 and not free_size and main.shape[-2:] != wanted.shape[-2:]:
        main = F.interpolate(main, wanted.shape[-2:], mode="bilinear")
    return call.with_tensors([main, *others])


def split(call: Call, longest: int | None) -> list[Call]:
    """One call for each sample, cut to a side of `longest`."""
    size = [min(side, longest or side) for side in call.tensors[0].shape[-2:]]
    tensors = [middle(tensor, size) if call.is_spatial(tensor) else tensor for tensor in call.tensors]
    return [
        call.with_tensors(t[index : index + 1] if call.is_batched(t) else t for t in tensors)
        for index in range(len(tensors[0]))
    ]


def shape_of(call: Call) -> str:
    return " x ".join(map(str, call.tensors[0].shape))


def middle(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """The middle of the last two axes. What is too small repeats."""
    for axis, length in zip((-2, -1), size):
        start = max(tensor.shape[axis] - length, 0) // 2
        tensor = tensor.index_select(axis, (start + torch.arange(length, device=tensor.device)) % tensor.shape[axis])
    return tensor


def _outputs_or_none(network: nn.Module, call: Call) -> list[Tensor] | None:
    try:
        return call.outputs(network)
    except (RuntimeError, ValueError, AssertionError):  # the ways in which networks refuse a size
        return None
