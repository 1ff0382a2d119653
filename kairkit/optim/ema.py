"""E, the moving average of G's weights."""

from collections import defaultdict
from typing import Any, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from kairkit.config.schema import Options


class AverageOptions(Options):
    decay: float = Field(0, ge=0, lt=1)
    """Decay of E, the moving average of G's weights. 0: there is no E."""
    warmup: bool = False
    """Let E forget its start quickly: the decay at step n is at most (1 + n) / (10 + n)."""

    def decay_at(self, step: int) -> float:
        return min(self.decay, (1 + step) / (10 + step)) if self.warmup else self.decay


class Gate(Protocol):
    """Makes these changes unless the step is spoilt."""

    def lerp_(self, targets: list[Tensor], sources: list[Tensor], weight: float) -> None: ...
    def copy_(self, targets: list[Tensor], sources: list[Tensor]) -> None: ...


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, gate: Gate | None = None) -> None:
    """Move the parameters towards the network's, matched by name, and copy its buffers. A decay of 0 copies all."""
    groups: dict[tuple[bool, torch.dtype], tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in _matching_tensors(average, network):
        # A GPU takes a list in one call only if it is all of one type.
        targets, sources = groups[decay > 0 and isinstance(source, nn.Parameter), source.dtype]
        targets.append(target)
        sources.append(source)
    for (moves, _), (targets, sources) in groups.items():
        if moves:
            (gate.lerp_ if gate else torch._foreach_lerp_)(targets, sources, 1 - decay)
        else:
            (gate.copy_ if gate else torch._foreach_copy_)(targets, sources)


def _matching_tensors(average: nn.Module, network: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each once, even if shared. `named_parameters` spells out every name, which is too slow for every step."""
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    layers: list[tuple[Any, nn.Module]] = [(average, network)]
    seen = {id(network)}
    for ours, theirs in layers:
        for name, source in theirs._parameters.items():
            if source is not None:
                pairs[id(source)] = ours._parameters[name], source
        for name, buffer in theirs._buffers.items():
            if buffer is not None:
                pairs[id(buffer)] = ours._buffers[name], buffer
        for name, child in theirs._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                layers.append((ours._modules[name], child))
    return list(pairs.values())
