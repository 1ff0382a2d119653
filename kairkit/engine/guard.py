"""The guard against steps that are not finite."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kairkit.core.errors import RunError
from kairkit.core.ranks import all_gather, largest
from kairkit.engine.transfers import read_numbers

logger = logging.getLogger("train")


class Guard:
    """Judges each step, and undoes what a spoilt one did to buffers such as BatchNorm's statistics."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.skipped = 0
        self.in_a_row = 0
        self.spoilt = False
        self._buffers: list[Tensor] = []
        self._statistics: list[Tensor] = []
        self._before: list[Tensor] = []
        self._modules: list[nn.Module] = []

    def begin(self, modules: Iterable[nn.Module]) -> None:
        self.spoilt = False
        self._modules = list(modules)
        self._buffers = changing_buffers(self._modules)
        self._statistics = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        self._before = [buffer.clone() for buffer in self._buffers]

    def passes(self, gradients: list[Tensor], losses: Iterable[Tensor] = ()) -> bool:
        return self.judge(read_numbers(self.norms(gradients, losses)))

    @torch.no_grad()
    def norms(self, gradients: list[Tensor], losses: Iterable[Tensor] = ()) -> Sequence[Tensor]:
        """What `judge` goes by, still on the device. A norm overflows from about 1e19 on: as good as infinite."""
        tensors = [*(gradient._values() if gradient.is_sparse else gradient for gradient in gradients), *losses]
        tensors += self._statistics
        return torch._foreach_norm(tensors) if tensors else []

    def judge(self, norms: Sequence[float]) -> bool:
        """Whether all is finite on every rank. One infinite input can spoil the statistics and nothing else."""
        finite = math.isfinite(sum(norms))
        if not finite and math.isfinite(sum(norms[: len(norms) - len(self._statistics)])):
            # A mask may hold infinity from the start.
            finite = not any((~now.isfinite() & old.isfinite()).any() for now, old in zip(self._buffers, self._before))
        self.spoilt |= bool(largest(not finite))
        return not self.spoilt

    @torch.no_grad()
    def end(self, step: int, log: Mapping[str, Any], overflow_is_usual: bool) -> None:
        """Count the step. `overflow_is_usual` while fp16's loss scale can still fall."""
        if not self.spoilt:
            self.in_a_row = 0
            return
        for buffer, before in zip(changing_buffers(self._modules), self._before):
            if buffer.shape == before.shape:
                buffer.copy_(before)
        self.skipped += 1
        bad = [name for name, value in log.items() if isinstance(value, float | Tensor) and not _is_finite(value)]
        bad = list(dict.fromkeys(name for names in all_gather(bad) for name in names))
        if overflow_is_usual and not bad:
            return
        self.in_a_row += 1
        cause = " and ".join(bad) or f"a gradient or statistic behind {', '.join(log) or 'the loss'}"
        logger.warning(f"Step {step:,} was skipped, as {cause} is not finite ({self.skipped:,} skipped so far).")
        if self.in_a_row >= self.limit:
            raise RunError(
                f"{cause} was not finite in {self.in_a_row} steps in a row, up to step {step:,}. No checkpoint holds "
                "such a step. Look for bad data, lower the learning rate, or set train.G_optimizer_clipgrad."
            )


def changing_buffers(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The buffers that a step may change: all but those that a layer lists in `constant_buffers`."""
    buffers: dict[int, Tensor] = {}
    seen: set[int] = set()
    waiting: list[nn.Module | None] = [*reversed(list(modules))]
    while waiting:  # `Module.modules` spells out each layer's name, which is too slow for every step
        if (layer := waiting.pop()) is None or id(layer) in seen:
            continue
        seen.add(id(layer))
        waiting += reversed(layer._modules.values())
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in getattr(layer, "constant_buffers", ()):
                buffers[id(buffer)] = buffer
    return list(buffers.values())


def _is_finite(value: float | Tensor) -> bool:
    return bool(torch.as_tensor(value).isfinite().all())
