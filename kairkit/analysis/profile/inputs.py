"""One pass of G at a chosen size: an example is brought to that size, and the task makes G's arguments of it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kairkit import bridge
from kairkit.config.user_code import names_own_task
from kairkit.core.backends import to_device
from kairkit.core.errors import InputError
from kairkit.core.nested import map_tensors
from kairkit.engine.wrapper import bare
from kairkit.exporting.calls import Call, gives_pictures, made_up_batch, middle, recorded_calls, tested_part
from kairkit.inference.agreement import probe_pair
from kairkit.inference.spans import round_up
from kairkit.nn.limits import limits_of
from kairkit.nn.onnx import tensors_of

Size = tuple[int, int]

_RESTORERS_SIZE = (256, 256)
_CHANNEL_KEYS = ("in_nc", "in_chans", "num_in_ch", "in_channels")

logger = logging.getLogger("train")


@dataclass(frozen=True)
class Example:
    task: Any
    values: Mapping[str, Any] | tuple[Any, ...]
    """A batch, or the network's own arguments."""
    has_own_size: bool = True
    """False where the size is an arbitrary one."""

    @property
    def network(self) -> nn.Module:
        return profiled_network(self.task)

    @property
    def main(self) -> Tensor:
        """The first picture or clip, or else the first tensor."""
        values = [self.values.get("L"), *self.values.values()] if isinstance(self.values, Mapping) else self.values
        tensors = [value for value in values if isinstance(value, Tensor)]
        return next((tensor for tensor in tensors if tensor.ndim >= 4), tensors[0] if tensors else torch.empty(0))

    def usual_size(self) -> Size | None:
        if self.main.ndim < 4:
            return None
        own = self.main.shape[-2], self.main.shape[-1]
        with self.task.evaluating():
            return own if self.has_own_size and not gives_pictures(self.network, self.call(own)) else _RESTORERS_SIZE

    def call(self, size: Size | None, frames: int | None = None, accepted: bool = False) -> Call:
        """For one sample. With `accepted` G runs meanwhile, since a task may pad only once G has refused a size."""
        values = _resized(self.values, self.main, size, frames)
        if not isinstance(values, Mapping):
            call = Call(map_tensors(values, self._placed), {})
        elif (recorded := next(recorded_calls(self.task, [values], accepted=accepted), None)) is not None:
            call = recorded
        else:
            raise InputError("the task's test() hands netG no tensor")
        if (main := call.tensors[0]).ndim < 4:
            return call
        limits = limits_of(self.network)
        height, width = (round_up(max(side, limits.minimum), limits.multiple) for side in main.shape[-2:])
        if main.shape[-2:] == (height, width):
            return call
        return call.with_tensors(middle(t, (height, width)) if call.is_spatial(t) else t for t in call.tensors)

    def _placed(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.task.device) if tensor.is_floating_point() else tensor


def profiled_network(task: Any) -> nn.Module:
    """G, or the part of it that a test runs, unless the task runs G's parts one by one and gives them as one."""
    if hasattr(task, "whole_network"):
        return task.whole_network()[0]
    return bare(task.netG).get_submodule(tested_part(task))


def examples(task: Any) -> Iterator[Callable[[], Example]]:
    """Ways to an example, the best first. Each may fail, or give what the network refuses."""
    if hasattr(task, "whole_network"):
        yield lambda: Example(task, task.whole_network()[1])
    elif hasattr(task, "example_input"):
        yield lambda: Example(task, _as_values(task.example_input()))
    else:
        yield lambda: Example(task, _photo(task), has_own_size=False)
        yield lambda: Example(task, _as_kairs_datasets_give(task), has_own_size=False)
        if names_own_task(task.opt):
            yield lambda: Example(task, _first_test_batch(task))


def _first_test_batch(task: Any) -> Mapping[str, Any]:
    try:
        loader = next(iter(bridge.testing_sets(task.opt).values()))
        return next(filter(None, loader.rounds(limit=1)))
    except (StopIteration, OSError) as error:  # a project's dataset fails in its own way
        raise InputError("there is no test set at hand") from error


def _as_values(example: Any) -> Mapping[str, Any] | tuple[Any, ...]:
    return example if isinstance(example, Mapping) else tuple(tensors_of(example))


def _photo(task: Any) -> dict[str, Any]:
    with _unlogged():  # which noise level and kernel are taken has no bearing on the cost
        return made_up_batch(task)


def _as_kairs_datasets_give(task: Any) -> dict[str, Any]:
    """For a task that says nothing of photos, as a project's: all planes that G names, a noise level and a kernel."""
    section = task.opt["netG"] or {}
    named = [limits_of(bare(task.netG)).in_channels, *(section.get(key) for key in _CHANNEL_KEYS)]
    planes = probe_pair({"n_channels": next((count for count in named if type(count) is int), task.opt["n_channels"])})
    level, kernel = torch.full((1, 1, 1, 1), 0.1), torch.full((1, 1, 25, 25), 25**-2)
    known = {"L": planes["L"], "C": level, "sigma": level, "k": kernel, "sf": torch.tensor([task.opt["scale"] or 1])}
    return probe_pair(task.opt) | known


def _resized(values: Any, main: Tensor, size: Size | None, frames: int | None) -> Any:
    """The first sample. Whatever lies on the grid of `main`, or on a finer one as a target does, follows it."""

    def resize(tensor: Tensor) -> Tensor:
        if tensor.ndim and tensor.shape[:1] == main.shape[:1]:
            tensor = tensor[:1]
        if size is None or tensor.ndim < 4:
            return tensor
        scale = tensor.shape[-1] // main.shape[-1]
        if tensor.shape[-2:] != (scale * main.shape[-2], scale * main.shape[-1]):
            return tensor
        if frames and tensor.ndim == 5 and tensor.shape[1] == main.shape[1]:
            tensor = tensor[:, torch.arange(frames, device=tensor.device) % tensor.shape[1]]
        return middle(tensor, [scale * side for side in size])

    return map_tensors(values, resize)


@contextmanager
def _unlogged() -> Iterator[None]:
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
