"""The memory that tensors take during a pass, on any device."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """`peak` is the most bytes that the tensors made inside the block held at once. A kernel's scratch is unseen."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages(tree_leaves((args, kwargs)))
        for key, storage in _storages(tree_leaves(result)).items():
            if key not in self._sizes:
                if key in given:  # a view of an older tensor, or that one changed in place
                    continue
                weakref.finalize(storage, self._free, key)
            self._live += storage.nbytes() - self._sizes.get(key, 0)
            self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self._live)
        return result

    def _free(self, key: int) -> None:
        self._live -= self._sizes.pop(key)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """What several share counts once."""
    return sum(storage.nbytes() for storage in _storages(tensors).values())


def _storages(values: Iterable[Any]) -> dict[int, UntypedStorage]:
    """torch keeps one Python object for a storage, as long as any tensor has it."""
    dense = (value for value in values if isinstance(value, Tensor) and value.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}
