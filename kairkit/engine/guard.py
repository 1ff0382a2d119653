"""The guard against steps that are not finite."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kairkit.core import ranks
from kairkit.engine.gate import Gate
from kairkit.engine.snapshot import Snapshot
from kairkit.engine.tally import Tally
from kairkit.engine.transfers import read_numbers

_OPEN = Gate()


class Guard:
    """Judges each step, and undoes what a spoilt one did to buffers such as BatchNorm's statistics.

    A step is judged either on the host, by `judge`, which sets `spoilt`, or by `judge_on_device`, which sets `gate`.
    """

    def __init__(self, limit: int, log: Callable[[], dict[str, Any]] = dict) -> None:
        self.tally = Tally(limit, log)
        self.spoilt = False
        self.gate = _OPEN
        self._modules: list[nn.Module] = []
        self._buffers: list[Tensor] = []
        self._before: Snapshot | None = None  # if there are any
        self._statistics = 0  # of the last norms

    @property
    def limit(self) -> int:
        return self.tally.limit

    @limit.setter
    def limit(self, limit: int) -> None:
        self.tally.limit = limit

    @property
    def skipped(self) -> int:
        return self.tally.counts()[0]

    @skipped.setter
    def skipped(self, count: int) -> None:
        self.tally.set_counts(count, self.in_a_row)

    @property
    def in_a_row(self) -> int:
        return self.tally.counts()[1]

    @in_a_row.setter
    def in_a_row(self, count: int) -> None:
        self.tally.set_counts(self.skipped, count)

    def begin(self, modules: Iterable[nn.Module]) -> None:
        self.forget_verdict()
        self._modules = list(modules)
        self._buffers = changing_buffers(self._modules)
        self._before = Snapshot(self._buffers) if self._buffers else None

    def forget_verdict(self) -> None:
        self.spoilt, self.gate = False, _OPEN

    def passes(self, gradients: list[Tensor], losses: Iterable[Tensor] = ()) -> bool:
        return self.judge(read_numbers(self.norms(gradients, losses)))

    def norms(self, gradients: list[Tensor], losses: Iterable[Tensor] = ()) -> Sequence[Tensor]:
        """What `judge` goes by, still on the device."""
        statistics = self._before.floats(self._buffers) if self._before else []
        self._statistics = len(statistics)
        return _norms([*gradients, *losses, *statistics])

    def judge(self, norms: Sequence[float]) -> bool:
        """Whether all is finite on every rank. One infinite input can spoil the statistics and nothing else."""
        if self.gate.spoilt is not None:  # an earlier update of this step
            self.spoilt, self.gate = bool(self.gate.spoilt), _OPEN
        finite = math.isfinite(sum(norms))
        if not finite and self._before and math.isfinite(sum(norms[: len(norms) - self._statistics])):
            finite = not any(self._before.newly_spoilt(self._buffers))
        self.spoilt |= bool(ranks.largest(not finite))
        return not self.spoilt

    def judge_on_device(self, gradients: list[Tensor], losses: Iterable[Tensor]) -> None:
        """The verdict of `passes`, without a wait. The tensors lie on one device."""
        norms = list(_norms([*gradients, *losses]))
        spoilt = ~(torch.stack(norms).amax() < math.inf)  # so NaN counts
        if self._before and (statistics := self._before.newly_spoilt(self._buffers)):
            spoilt = torch.stack([spoilt, *(flag.to(spoilt.device) for flag in statistics)]).any()
        self.gate = Gate(ranks.on_any(spoilt))

    def end(self, step: int, log: Mapping[str, Any], overflow_is_usual: bool) -> None:
        """Count a step that the host has judged. `overflow_is_usual` while fp16's loss scale can still fall."""
        if self.spoilt and self._before:
            self._before.restore(changing_buffers(self._modules))
        self.tally.add(step, self.spoilt, log, overflow_is_usual)
        self.tally.settle()

    def end_on_device(self, step: int, log: Mapping[str, Tensor], scaler: torch.amp.GradScaler) -> None:
        """The same after `judge_on_device`. The step is counted once the tally is read."""
        assert self.gate.found_inf is not None
        if self._before:
            self._before.restore(changing_buffers(self._modules), self.gate.spoilt)
        verdict = self.gate.found_inf
        if scaler.is_enabled():  # the scale may have fallen to 0
            verdict = torch.maximum(verdict, scaler.scale(verdict))
        self.tally.add_unread(step, verdict, log)
        if self.tally.is_due():
            self.tally.settle()


def changing_buffers(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The buffers that a step may change: all but those that a layer lists in `constant_buffers`."""
    buffers: dict[int, Tensor] = {}
    seen: set[int] = set()
    waiting: list[nn.Module | None] = [*reversed(list(modules))]
    while waiting:  # `Module.modules` spells out each layer's name, which is too slow for every step
        if (layer := waiting.pop()) is None or id(layer) in seen:
            continue
        seen.add(id(layer))
        if layer._modules:
            waiting += reversed(layer._modules.values())
        if layer._buffers:
            constant = getattr(layer, "constant_buffers", ())
            for name, buffer in layer._buffers.items():
                if buffer is not None and name not in constant:
                    buffers[id(buffer)] = buffer
    return list(buffers.values())


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """A norm overflows from about 1e19 on: as good as infinite."""
    return torch._foreach_norm([t._values() if t.is_sparse else t for t in tensors]) if tensors else []
