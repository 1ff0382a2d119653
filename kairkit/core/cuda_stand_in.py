"""For code that asks for CUDA by name, in a run on another device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TAKE_A_DEVICE_BY_POSITION = (Tensor.to, torch._C._nn._parse_to)  # the second serves `Module.to`


def standing_in_for_cuda(device: torch.device) -> AbstractContextManager[object]:
    """`.cuda()`, `.to("cuda")` and `device="cuda"` mean `device`. On CUDA itself this does nothing, at no cost."""
    return nullcontext() if device.type == "cuda" else _Redirect(device)


class _Redirect(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0].to(self.device)
        if func in _TAKE_A_DEVICE_BY_POSITION:
            args = [self._in_place_of(value) for value in args]
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": self._in_place_of(kwargs["device"])}
        return func(*args, **(kwargs or {}))

    def _in_place_of(self, value: Any) -> Any:
        return self.device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
