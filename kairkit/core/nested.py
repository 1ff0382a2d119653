"""Tensors inside dicts, lists and tuples, as batches and networks' outputs hold them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Apply `function` to the tensors in nested dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return like_sequence(value, (map_tensors(item, function) for item in value))
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    return value


def like_sequence(sequence: Any, items: Iterable[Any]) -> Any:
    """`items` as a list, tuple or named tuple of the same type."""
    return getattr(sequence, "_make", type(sequence))(items)


def describe_batch(batch: Mapping[str, Any]) -> str:
    """Such as `L (8 x 3 x 48 x 48 float32), L_path (list)`."""

    def kind(value: Any) -> str:
        if not isinstance(value, Tensor):
            return type(value).__name__
        return f"{' x '.join(map(str, value.shape))} {str(value.dtype).removeprefix('torch.')}"

    return ", ".join(f"{key} ({kind(value)})" for key, value in batch.items())
