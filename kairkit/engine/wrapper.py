"""What `model_to_device` returns: a network with its devices, its precision and its gradient exchange."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel, scatter

from kairkit.core.backends import backend_of, to_device
from kairkit.core.nested import map_tensors
from kairkit.core.ranks import get_world_size
from kairkit.engine.precision import prepare_for_half_precision
from kairkit.nn.limits import limits_of

_CALLERS = itertools.count()
_WRAPPERS = (nn.DataParallel, DistributedDataParallel)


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
        nn.Module.__init__(self)
        self.module = module
        self.move_to(devices)
        self.precision = precision
        if precision != torch.float32:
            prepare_for_half_precision(module, self.device)
        self._compile = compile
        self._ddp_options = ddp_options

    @property
    def devices(self) -> list[torch.device]:
        return [torch.device(self.src_device_obj.type, index) for index in self.device_ids] or [self.device]

    def move_to(self, devices: list[torch.device]) -> None:
        """With the attributes that `DataParallel.forward` reads."""
        self.device = self.src_device_obj = devices[0]
        self.device_ids = [device.index for device in devices] if len(devices) > 1 else []
        self.output_device, self.dim = devices[0].index, 0
        self.module.to(devices[0])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # KAIR's DataParallel moves the inputs even for one GPU. Integers stay, as a packed sequence's lengths must.
        args = tuple(map(self._placed_if_float, args))
        kwargs = {key: self._placed_if_float(value) for key, value in kwargs.items()}
        return self._in_precision(self._run, *args, **kwargs)

    def _placed_if_float(self, value: Any) -> Any:
        return self._placed(value) if isinstance(value, Tensor) and value.is_floating_point() else value

    def _placed(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device) if tensor.is_cpu else tensor

    def _in_precision(self, network: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.precision == torch.float32 or not self.module.training:
            return network(*args, **kwargs)
        with torch.autocast(self.device.type, self.precision):
            return map_tensors(network(*args, **kwargs), lambda t: t.float() if t.dtype == self.precision else t)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and self.connect():
            assert self._ddp is not None
            ddp, parameters = self._ddp
            if self.exchange_gradients:
                self.exchanged = parameters
            with nullcontext() if self.exchange_gradients else ddp.no_sync():
                return self._call(ddp, *args, **kwargs)
        if not self.device_ids:
            return self._call(self.module, *args, **kwargs)
        if _has_several_samples((args, kwargs)):
            return super().forward(*args, **kwargs)
        args, kwargs = map_tensors((args, kwargs), self._placed)
        return self.module(*args, **kwargs)

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Any) -> Any:
        """Both as one. torch would give keywords, and no inputs, to the GPUs that a small batch leaves idle."""
        return tuple(zip(*scatter((inputs, kwargs or {}), device_ids)))

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        """torch tells each replica's thread that autocast is on, but not its type, which would then be fp16."""
        return super().parallel_apply([partial(self._in_precision, replica) for replica in replicas], inputs, kwargs)

    def _call(self, network: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._compile and self.module.training):  # test images vary in size, and each would compile anew
            return network(*args, **kwargs)
        if self._compiled is None:
            mode = self._compile if isinstance(self._compile, str) else None
            self._compiled = torch.compile(_own_caller(), mode=mode)
        return self._compiled(network, *args, **kwargs)

    def begin_step(self) -> None:
        self.connect()
        if self.exchanged:  # a module's `__setattr__` is slow
            self.exchanged = frozenset()

    def begin_part(self, is_last: bool) -> None:
        if self.exchange_gradients != is_last:
            self.exchange_gradients = is_last

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's, for a task that adds up gradients by itself."""
        before, self.exchange_gradients = self.exchange_gradients, False
        try:
            yield
        finally:
            self.exchange_gradients = before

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
            ddp = DistributedDataParallel(
                self.module, [self.device] if backend_of(self.device).is_gpu else None, **options
            )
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
    while isinstance(network, _WRAPPERS):
        network = cast(nn.Module, network._modules["module"])  # a module's `__getattr__` is slow
    return network


def gains_from_channels_last(network: nn.Module, device: torch.device) -> bool:
    """With AVX2 alone, the weight gradients of a wide image-to-image network lose more than the rest gains."""
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX2" or not limits_of(network).in_channels:
        return backend_of(device).takes_channels_last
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


def _own_caller() -> Callable[..., Any]:
    """torch counts compilations, up to 8, and learns which sizes vary, for each code object and name. So networks
    that shared one would use up each other's."""

    def call(network: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return network(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_CALLERS)}")
    return call


def _has_several_samples(inputs: Any) -> bool:
    """DataParallel cuts every tensor along its first axis, and drops the parts for which one of them has none."""
    lengths: list[int] = []
    map_tensors(inputs, lambda tensor: lengths.append(len(tensor) if tensor.ndim else 1))
    return min(lengths, default=1) > 1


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
