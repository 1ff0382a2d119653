"""Tensors and arrays that share their memory with another, such as `parameter.data` or a slice of a table."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Owners:
    """For each block of memory the first of `held` that covers all of it."""

    def __init__(self, held: Iterable[Any]) -> None:
        self._owners: dict[Any, Any] = {}
        for target in held:
            if (block := _block(target)) and block[2] == target.nbytes and _is_dense(target):
                self._owners.setdefault(block, target)

    def view(self, value: Any) -> tuple[Any, list[int], list[int], int] | None:
        """The owner of its memory, if that is another, and its shape, strides and offset there."""
        owner = self._owners.get(_block(value))
        if owner is None or owner is value or owner.dtype != value.dtype:
            return None
        if isinstance(value, Tensor):
            return owner, [*value.shape], [*value.stride()], int(value.storage_offset())
        return owner, [*value.shape], [*value.strides], value.ctypes.data - owner.ctypes.data


def make_view(owner: Any, shape: list[int], strides: list[int], offset: int) -> Any:
    if isinstance(owner, Tensor):
        return owner.data.as_strided(shape, strides, offset)
    return np.ndarray(shape, owner.dtype, owner, offset, strides)


def _block(value: Any) -> tuple[str, int, int] | None:
    """The device, the address and the size."""
    if type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        storage = value.untyped_storage()
        return (str(value.device), storage.data_ptr(), storage.nbytes()) if storage.nbytes() else None
    if type(value) is np.ndarray and value.size and not value.dtype.hasobject:
        base = value.base if type(value.base) is np.ndarray else value
        return "numpy", base.ctypes.data, base.nbytes
    return None


def _is_dense(target: Any) -> bool:
    return 0 not in target.stride() if isinstance(target, Tensor) else target.flags.c_contiguous
