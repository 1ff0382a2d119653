"""The values of many tensors, kept and put back in a few operations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pack(NamedTuple):
    """Tensors that fit into one: vectors end to end, or others of one shape along a new axis."""

    tensors: list[Tensor]
    before: Tensor

    def now(self) -> Tensor:
        return self.tensors[0] if len(self.tensors) == 1 else _packed(self.tensors)

    def write(self, values: Tensor) -> None:
        first, parts = self.tensors[0], [values]
        if len(self.tensors) > 1:
            parts = list(values.split([t.numel() for t in self.tensors]) if first.ndim == 1 else values.unbind())
        if first.layout == torch.strided and all(map(Tensor.is_contiguous, self.tensors)):
            torch._foreach_copy_(self.tensors, parts)
            return
        for tensor, part in zip(self.tensors, parts):
            if not _is_expanded(tensor):  # nobody can write into such a one
                tensor.copy_(part)


class Snapshot:
    """Each method takes the tensors as they are by then, by position. One that has changed its shape is left out."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layout = _layout(tensors)
        places: dict[Any, list[int]] = defaultdict(list)
        for place, (device, dtype, shape, is_sparse) in enumerate(self._layout):
            places[place if is_sparse else (device, dtype, None if len(shape) == 1 else shape)].append(place)
        self._places = list(places.values())
        self._before = [_packed([tensors[place] for place in together]) for together in self._places]

    @torch.no_grad()
    def floats(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The present values of those with a floating point, in a few tensors."""
        return [pack.now() for pack in self._packs(tensors) if pack.before.is_floating_point()]

    @torch.no_grad()
    def newly_spoilt(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Scalars, of which one is true if a number was finite and no longer is. A mask may hold infinity all along."""
        packs = (pack for pack in self._packs(tensors) if pack.before.is_floating_point())
        return [((pack.before.abs() < inf) > (pack.now().abs() < inf)).any() for pack in packs]

    @torch.no_grad()
    def restore(self, tensors: Sequence[Tensor], where: Tensor | None = None) -> None:
        """If `where`, a boolean scalar, is false, they keep their present values. On its device that needs no wait."""
        for pack in self._packs(tensors):
            if where is not None and pack.before.layout == torch.strided:
                pack.write(torch.where(where.to(pack.before.device), pack.before, pack.now()))
            elif where is None or where:
                pack.write(pack.before)

    def _packs(self, tensors: Sequence[Tensor]) -> Iterator[Pack]:
        is_unchanged = _layout(tensors) == self._layout
        for places, before in zip(self._places, self._before):
            if is_unchanged:
                yield Pack([tensors[place] for place in places], before)
                continue
            shapes = [self._layout[place][2] for place in places]
            parts = before.flatten().split([shape.numel() for shape in shapes]) if len(places) > 1 else [before]
            for place, shape, part in zip(places, shapes, parts):
                if place < len(tensors) and tensors[place].shape == shape:
                    yield Pack([tensors[place]], (part if part.shape == shape else part.view(shape)).to(tensors[place]))


def _layout(tensors: Sequence[Tensor]) -> list[tuple[torch.device, torch.dtype, torch.Size, bool]]:
    return [(tensor.device, tensor.dtype, tensor.shape, tensor.layout != torch.strided) for tensor in tensors]


@torch.no_grad()
def _packed(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].clone()
    return torch.cat(tensors) if tensors[0].ndim == 1 else torch.stack(tensors)


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride()))
