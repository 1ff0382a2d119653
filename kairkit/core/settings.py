"""torch's settings that hold for the whole process, and putting them back."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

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


class _ExactFloat32:
    """No TF32 and no autotuning, from the first entry to the last exit: blocks nest, and threads overlap."""

    def __init__(self) -> None:
        self._turn, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._turn:
            if not self._inside:
                self._before = kept(ARITHMETIC)
                _cudnn.benchmark = _cudnn.allow_tf32 = False
                torch.set_float32_matmul_precision("highest")
                for _, write in _NEWER_SWITCHES:  # or else they would follow `torch.backends.fp32_precision`
                    write("ieee")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._turn:
            self._inside -= 1
            if not self._inside:
                self._before.close()


EXACT_FLOAT32 = _ExactFloat32()
