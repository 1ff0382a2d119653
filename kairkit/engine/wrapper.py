"""What `model_to_device` returns: a network with its devices, its precision and its gradient exchange."""

import inspect
from collections.abc import Callable, Iterable, Set
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kairkit.core.ranks import get_world_size
from kairkit.nn.limits import limits_of


class Wrapper(nn.DataParallel):
    """The bare network is `module`. A `DataParallel` by type, since code written for KAIR unwraps by that test.

    Only a pass that trains involves the other ranks, so one rank alone can test and save. Autocast covers the
    network alone: around a whole step it would reuse its half-precision copies of weights that were since updated.
    """

    not_saved = ("exchange_gradients", "exchanged", "_compiled", "_ddp")
    exchange_gradients = True  # false for all but the last micro-batch of a step
    exchanged: Set[int] = frozenset()  # ids of the parameters whose gradients DDP has averaged in this step
    _compiled: Callable[..., Any] | None = None
    _ddp: tuple[DistributedDataParallel, set[int]] | None = None  # a tuple, so as not to be a child module

    def __init__(
        self,
        module: nn.Module,
        devices: list[torch.device],
        precision: torch.dtype,
        compile: bool | str,
        **ddp_options: bool,
    ) -> None:
        if len(devices) > 1:
            super().__init__(module.to(devices[0]), devices)
        else:
            nn.Module.__init__(self)
            self.module, self.device_ids = module.to(devices[0]), []
        self.device = devices[0]
        self.precision = precision
        if precision != torch.float32 and self.device.type == "cpu":
            _widen_single_columns(module)
        self._compile = compile
        self._ddp_options = ddp_options

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.precision == torch.float32 or not self.module.training:
            return self._run(*args, **kwargs)
        with torch.autocast(self.device.type, self.precision):
            return map_tensors(self._run(*args, **kwargs), lambda t: t.float() if t.dtype == self.precision else t)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and self.connect():
            assert self._ddp is not None
            ddp, parameters = self._ddp
            if self.exchange_gradients:
                self.exchanged = parameters
            with nullcontext() if self.exchange_gradients else ddp.no_sync():
                return self._call(ddp, *args, **kwargs)
        return super().forward(*args, **kwargs) if self.device_ids else self._call(self.module, *args, **kwargs)

    def _call(self, network: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._compile and self.module.training):  # test images vary in size, and each would compile anew
            return network(*args, **kwargs)
        if self._compiled is None:
            self._compiled = torch.compile(_call, mode=self._compile if isinstance(self._compile, str) else None)
        return self._compiled(network, *args, **kwargs)

    def connect(self) -> bool:
        """Whether this network trains on several ranks. DDP is built late, once loading and freezing are done."""
        if get_world_size() == 1 or not any(parameter.requires_grad for parameter in self.parameters()):
            return False
        if self._ddp is None:
            options: dict[str, Any] = dict(self._ddp_options)
            fixed_order = options.pop("fixed_order", False)
            # The stepper shares buffers after each step. DDP would do it between two passes, under autograd's feet.
            renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
            ddp = DistributedDataParallel(self.module, [self.device] if self.device.type == "cuda" else None, **options)
            if fixed_order and get_world_size() > 2:
                ddp.register_comm_hook(None, _average_in_rank_order)
            self._ddp = ddp, {id(parameter) for parameter in self.parameters() if parameter.requires_grad}
        return True

    def disconnect(self) -> None:
        """Call after the network's layers have changed."""
        self._ddp = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ddp": None, "_compiled": None}


def bare(network: nn.Module) -> nn.Module:
    while isinstance(network, nn.DataParallel | DistributedDataParallel):
        network = network.module
    return network


def gains_from_channels_last(network: nn.Module, device: torch.device) -> bool:
    """With AVX2 alone, the weight gradients of a wide image-to-image network lose more than the rest gains."""
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX2" or not limits_of(network).in_channels:
        return True
    return next((layer.out_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), 0) < 64


def to_channels_last(network: nn.Module) -> None:
    """Convolutions then give their outputs in this layout too. `Module.to` would fail on 3-D convolutions."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
    # In this layout, oneDNN's backward pass of a strided 1x1 convolution overruns its buffer if the input has fewer
    # channels than a vector register has floats (torch 2.14).
    if any(layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels < 16 for layer in layers):
        return
    for layer in layers:
        if isinstance(layer.weight, nn.Parameter):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


def _widen_single_columns(network: nn.Module) -> None:
    """In bf16, oneDNN's weight gradient of a strided convolution holds uninitialised memory if the input is one pixel
    wide (torch 2.11 to 2.14). A second column of zeros avoids that, and gives the same output."""
    for layer in network.modules():
        if not isinstance(layer, nn.Conv2d) or layer.padding_mode != "zeros":
            continue
        if layer.stride[1] > 1 and layer.padding[1] == (layer.kernel_size[1] - 1) / 2:
            layer.register_forward_pre_hook(_widened)


def _widened(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return nn.functional.pad(inputs[0], (0, 1)) if layer.training and inputs and inputs[0].shape[-1] == 1 else None


def _call(network: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return network(*args, **kwargs)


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


def _average_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """An all-reduce whose sums do not depend on where a gradient lies in its bucket.

    DDP lays its buckets out anew after its first step, so the first step after a resume has another layout than
    that step of an unbroken run. From three ranks on, a ring would then add in another order.
    """
    flat, ranks = bucket.buffer(), get_world_size()
    padded = nn.functional.pad(flat / ranks, (0, -len(flat) % ranks))
    received = torch.empty_like(padded)
    dist.all_to_all_single(received, padded)
    total, *others = received.chunk(ranks)  # this rank's slice, from each rank
    for other in others:
        total += other
    dist.all_gather(list(padded.chunk(ranks)), total)
    result: torch.futures.Future[Tensor] = torch.futures.Future(devices=[flat.device] if flat.is_cuda else None)
    result.set_result(flat.copy_(padded[: len(flat)]))
    return result
