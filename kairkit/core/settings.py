"""torch's settings that hold for the whole process, and putting them back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from kairkit.core.overlap import WhileAnyInside

Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read it, and how to write it."""


def _attribute(owner: object, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_cudnn: Any = torch.backends.cudnn
# torch has older and newer switches for TF32. An older one also sets the newer, and raises if they disagree with it.
_NEWER_SWITCHES = [_attribute(o, "fp32_precision") for o in (_cudnn.conv, _cudnn.rnn, torch.backends.cuda.matmul)]
ARITHMETIC: list[Setting] = [
    _attribute(_cudnn, "benchmark"),
    *_NEWER_SWITCHES,
    _attribute(_cudnn, "allow_tf32"),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
]


def kept(settings: Iterable[Setting]) -> ExitStack:
    """On leaving it, the settings are as they are now. The last is put back first."""
    stack = ExitStack()
    for read, write in settings:
        with suppress(RuntimeError):
            stack.callback(_put_back, read, write, read())
    return stack


def _put_back(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
    with suppress(RuntimeError):
        if read() == value:
            return
    write(value)


@contextmanager
def _exact_float32() -> Iterator[None]:
    """No TF32 and no autotuning."""
    with kept(ARITHMETIC):
        _cudnn.benchmark = _cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        for _, write in _NEWER_SWITCHES:  # or else they would follow `torch.backends.fp32_precision`
            write("ieee")
        yield


EXACT_FLOAT32 = WhileAnyInside(_exact_float32)
