"""The multiply-adds of a pass by torch's own counter, with formulas for the fused kernels that it takes for free."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from kairkit.core.settings import kept

Shape = Sequence[int]

# Of torch's operators, those that do more than a few operations for each value. Any other library's may.
_HEAVY = re.compile(
    r"conv(?!ert)|mm($|_)|matmul|(^|_)(tri)?linear($|_)|attention|transformer|rnn|lstm|gru|fft|grid_sampler|dot$|dist"
    r"|linalg_(?!vector_norm)|solve|cholesky"
)
_OWN_LIBRARIES = ("aten", "prim", "prims", "profiler")


def _attention(queries: Shape, keys: Shape, values: Shape, *_: Any, **__: Any) -> int:
    return math.prod(queries[:-1]) * keys[-2] * (queries[-1] + values[-1])


def _recurrent(steps: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    """Each matrix, of every layer and direction, meets each step once."""
    return math.prod(steps[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


def _deformable(x: Shape, weight: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return math.prod(out_shape) * math.prod(weight[1:])


_FORMULAS: dict[str, Callable[..., int]] = {
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten._scaled_dot_product_attention_math_for_mps": _attention,
    "aten.mkldnn_rnn_layer": lambda steps, of_input, of_state, *_, **__: _recurrent(steps, [of_input, of_state]),
    "aten._cudnn_rnn": _recurrent,
    "aten.mv": lambda matrix, *_, **__: math.prod(matrix),
    "aten.addmv": lambda bias, matrix, *_, **__: math.prod(matrix),
    "aten.dot": lambda vector, *_, **__: math.prod(vector),
    "torchvision.deform_conv2d": _deformable,
}


@dataclass
class Operations:
    """Operators go by torch's names, such as `aten.convolution`."""

    multiply_adds: dict[str, int] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    """Those of them for which torch has no formula, and we have."""
    not_counted: list[str] = field(default_factory=list)
    """Heavy operators that ran and have no formula at all."""


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


@contextmanager
def counting_operations() -> Iterator[Operations]:
    """What runs inside the block. The result is filled in as it ends."""
    ours = {
        operator: _as_flops(formula)
        for name, formula in _FORMULAS.items()
        if (operator := _operator(name)) and operator not in flop_registry
    }
    found, counter, mha = Operations(), FlopCounterMode(display=False, custom_mapping=ours), torch.backends.mha
    # The watch lies below the counter, and so sees the parts into which that breaks an operator.
    with kept([(mha.get_fastpath_enabled, mha.set_fastpath_enabled)]), _Watch() as watch, counter:
        mha.set_fastpath_enabled(False)  # it makes a whole layer of a transformer one operator
        yield found
    flops = counter.get_flop_counts().get("Global", {})
    found.multiply_adds = {str(operator): count // 2 for operator, count in flops.items()}
    found.added = sorted(str(operator) for operator in flops if operator in ours)
    found.not_counted = sorted(filter(_is_heavy, map(str, watch.operators - flops.keys())))


def _operator(name: str) -> Any:
    """None for one of a library that the network has not imported."""
    library, _, member = name.partition(".")
    return getattr(getattr(torch.ops, library), member, None)


def _as_flops(formula: Callable[..., int]) -> Callable[..., int]:
    return lambda *args, **kwargs: 2 * formula(*args, **kwargs)


def _is_heavy(name: str) -> bool:
    library, _, member = name.partition(".")
    return library not in _OWN_LIBRARIES or bool(_HEAVY.search(member))
