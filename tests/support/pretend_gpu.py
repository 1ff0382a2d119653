"""A GPU that is not there. Tensors stay on the CPU, but their storage is tagged with the device that they report.

It fails where a GPU would, on tensors of two devices in one operation, and notes what would make the host wait. It
knows nothing of kernels, memory or timing, and does not look into backward passes.
"""

import functools
import inspect
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch._dynamo  # on import it notes many of torch's functions, which must not be the stand-ins below
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

CPU = torch.device("cpu")

_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "__contains__",
          "equal", "allclose", "nonzero", "argwhere", "unique", "masked_select", "bincount", "is_nonzero",
          "unique_consecutive", "svd", "inverse", "linalg_svd", "linalg_inv", "linalg_solve", "linalg_cholesky",
          "linalg_eigh"}  # fmt: skip
_UNCHECKED = {"_parse_to", "_has_compatible_shallow_copy_type", "set data", "backward", "is_same_size"}
# These tell of one tensor, wherever it lies. They are half of all calls, so it pays to let them through first.
_UNCHECKED |= {"dim", "size", "numel", "stride", "element_size", "is_contiguous", "is_floating_point", "is_complex",
               "__len__", "get shape", "get ndim", "get dtype", "get layout", "get requires_grad", "get is_leaf",
               "get is_meta", "get is_sparse", "get is_quantized", "get is_nested", "get _backward_hooks"}  # fmt: skip
_SHAPED_AS = {"view_as", "expand_as", "reshape_as"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class DeviceFault(BaseException):
    """No `except Exception` of the product's hides it."""


class Convolution(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    trains: bool
    tf32: bool
    tuned: bool


def _place(tensor):
    return getattr(tensor.untyped_storage(), "pretend_device", CPU) if _has_storage(tensor) else CPU


def _has_storage(tensor):
    return type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, (list, tuple)) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += _tensors(item)
    return found


def _device(named):
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


@functools.lru_cache(maxsize=4096)
def _name(function):
    """A property's accessors are `get device`, `set data` and so on."""
    name = getattr(function, "__name__", "")
    return f"{name[2:5]} {getattr(function.__self__, '__name__', '')}" if name in ("__get__", "__set__") else name


def _reads_its_arguments(name, args, kwargs):
    """For the size of its result, or for a number that its kernel takes from the host."""
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    if name == "one_hot":
        return kwargs.get("num_classes", args[1] if len(args) > 1 else -1) < 0
    numbers = [kwargs.get("alpha"), kwargs.get("value")] if kwargs else []
    if name in ("arange", "linspace", "full", "masked_fill", "masked_fill_"):
        numbers += args[2:] if "fill" in name else args
    return (name == "where" and len(args) == 1) or any(_place(number) != CPU for number in _tensors(numbers))


def _caller():
    """The innermost function outside torch and this file."""
    names = ((frame.f_globals["__name__"], frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    module, function = next(name for name in names if name[0] != __name__ and not name[0].startswith("torch."))
    return f"{module.rpartition('.')[2]}.{function}"


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        """The functions that read from the device, once for each time."""
        self.blocking_copies = []
        """Likewise those that copied to it and waited."""
        self.convolutions, self.attentions, self.seeds, self.pinned = set(), set(), [], set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = _name(function), dict(kwargs or {})
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as") and _has_storage(args[0]) and not args[0].is_meta:
            return self._move(name, *args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        gpus = [place for tensor in tensors if (place := _place(tensor)) != CPU]
        if kwargs.get("device") is not None and name != "device":
            return self._create(name, function, args, kwargs)
        if not gpus:
            return function(*args, **kwargs)
        device = gpus[0]
        if name in ("get device", "get_device"):
            return device if name == "get device" else device.index
        if name in ("get is_cpu", "get is_cuda", "get is_mps"):
            return name == f"get is_{device.type}"
        if name in ("numpy", "__array__", "pin_memory"):
            raise DeviceFault(f"{name} of a tensor on {device}")
        if name == "copy_":
            self._copy(_place(args[1]), _place(args[0]), args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        if name == "grad":
            gradients = function(*args, **kwargs)
            return tuple(self._tag(g, _place(x)) for g, x in zip(gradients, _tensors(args[1])))
        if name in _SHAPED_AS:
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            self._index(*args)
            if name == "__setitem__" and _place(args[0]) != CPU and not isinstance(args[2], Tensor):
                self._assign_number(*args[:2])
            return self._tag(function(*args), _place(args[0]))
        return self._compute(name, function, args, kwargs, tensors, device)

    def _compute(self, name, function, args, kwargs, tensors, device):
        is_packed = name.endswith("_sequence") and name.startswith("_pa")
        if (is_packed or name in _RECURRENT) and isinstance(args[1], Tensor) and args[1].dtype == torch.int64:
            if _place(args[1]) != CPU:
                raise DeviceFault(f"{name} takes its lengths on the CPU")
            tensors = [tensor for tensor in tensors if tensor is not args[1]]
        writes_first = name.endswith("_") and (not name.startswith("__") or name.startswith("__i"))
        for tensor in tensors:
            if (place := _place(tensor)) != device:
                is_number = tensor.ndim == 0 and name != "stack" and not (writes_first and tensor is args[0])
                if not (is_number and place == CPU):
                    raise DeviceFault(f"{name} got tensors on {device} and {place}")
        if kwargs.get("generator") is not None:
            raise DeviceFault(f"{name} on {device} got a generator of the CPU")
        if name.startswith("_fused_") and device.type == "mps":
            raise DeviceFault(f"{name} on {device}")
        if name in _RECURRENT and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.half:
            raise DeviceFault(f"cuDNN would run this {name} in fp16")
        if name in _READS or _reads_its_arguments(name, args, kwargs):
            self.waits.append(_caller())
        if name == "new_tensor":
            self._copy(CPU, device, non_blocking=False)
        result = function(*args, **kwargs)
        if name == "conv2d":
            tf32, tuned = torch.backends.cudnn.conv.fp32_precision == "tf32", torch.backends.cudnn.benchmark
            self.convolutions.add(Convolution(device, result.dtype, torch.is_grad_enabled(), tf32, tuned))
        if name == "scaled_dot_product_attention":
            self.attentions.add(args[0].shape)
        self._tag(result[0] if is_packed else result, device, spared=tensors)
        return result

    def _tag(self, result, device, spared=()):
        for tensor in filter(_has_storage, _tensors(result)) if device != CPU else ():
            if tensor.dtype in (torch.float64, torch.complex128) and device.type == "mps":
                raise DeviceFault(f"{device} has no float64")
            storage = tensor.untyped_storage()
            if getattr(storage, "pretend_device", None) == device:
                continue
            if not any(_has_storage(other) and other.untyped_storage() is storage for other in spared):
                storage.pretend_device = device
        return result

    def _copy(self, source, target, non_blocking):
        if source == target or CPU not in (source, target):
            return
        if non_blocking and "mps" in (source.type, target.type):
            raise DeviceFault("a copy to or from mps was not waited for")
        if not non_blocking:
            (self.waits if target == CPU else self.blocking_copies).append(_caller())

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args = (name if not args or args[0] is None else _device(args[0]), *args[1:])
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and _place(args[0]) != CPU:
            target = _place(args[0])
        source = _place(tensor)
        target = source if target is None else _device(target)
        self._copy(source, target, non_blocking)
        real = target if target.type == "meta" else CPU
        layout = layout or torch.preserve_format
        return self._tag(tensor.to(real, dtype, copy=copy or source != target, memory_format=layout), target)

    def _create(self, name, function, args, kwargs):
        if (device := _device(kwargs["device"])).type == "meta":
            return function(*args, **kwargs)
        result = function(*args, **kwargs | {"device": CPU})
        if _reads_its_arguments(name, args, kwargs):
            self.waits.append(_caller())
        if name in _FROM_DATA:
            source = _place(args[-1]) if isinstance(args[-1], Tensor) else CPU
            self._copy(source, device, non_blocking=False)
            result = result if source == device else result.clone()
        elif device != CPU and kwargs.get("generator") is not None:
            raise DeviceFault(f"{name} on {device} got a generator of the CPU")
        return self._tag(result, device)

    def _index(self, tensor, index, value=None):
        device, picks = _place(tensor), False
        for part in index if isinstance(index, tuple) else (index,):
            place = _place(part) if isinstance(part, Tensor) else CPU
            if isinstance(part, Tensor) and part.ndim == 0:
                self._copy(place, CPU, non_blocking=False)
            elif isinstance(part, slice):
                for bound in _tensors((part.start, part.stop, part.step)):
                    self._copy(_place(bound), CPU, non_blocking=False)
            elif isinstance(part, Tensor | list | tuple | range | np.ndarray):
                if place not in (CPU, device):
                    raise DeviceFault(f"an index on {place} for a tensor on {device}")
                is_mask = isinstance(part, Tensor) and part.dtype == torch.bool and place != CPU and value is None
                self._copy(place, CPU if is_mask else device, non_blocking=False)
                picks = True
        if isinstance(value, Tensor) and (value.ndim or _place(value) != CPU):
            if picks and _place(value) != device:
                raise DeviceFault(f"values on {_place(value)} for a tensor on {device}")
            self._copy(_place(value), device, non_blocking=False)

    def _assign_number(self, tensor, index):
        """A slice or a mask is filled. For one element, or for picked ones, the number is copied to the device."""
        parts = index if isinstance(index, tuple) else (index,)
        picks = [part for part in parts if isinstance(part, list) or (isinstance(part, Tensor) and part.ndim)]
        is_mask = len(picks) == 1 and getattr(picks[0], "dtype", None) == torch.bool
        if (picks and not is_mask) or tensor[index].ndim == 0:
            self._copy(CPU, _place(tensor), non_blocking=False)


class _Autocast(torch.autocast):
    """The CPU's autocast stands in, with a GPU's default type."""

    def __init__(self, device_type, dtype=None, enabled=True, **options):
        if device_type != "cpu" and dtype is None:
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16
        super().__init__("cpu", dtype, enabled, **options)


class _Event:
    """The pretend GPU is never behind its host."""

    def __init__(self, enable_timing=False):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


@contextmanager
def pretend_gpu(kind="cuda", count=1):
    """Inside the block, this process has `count` GPUs of the kind "cuda", or one of the kind "mps"."""
    from kairkit.core import devices, settings

    gpu, make_loader = PretendGpu(), DataLoader.__init__

    def loader(self, *args, pin_memory=False, **kwargs):
        gpu.pinned.add(pin_memory)
        make_loader(self, *args, **kwargs)

    def location(storage, of_real=torch.serialization.location_tag):
        if hasattr(storage, "pretend_device"):
            raise DeviceFault("a tensor was saved on its GPU, so the file would not open without one")
        return of_real(storage)

    def grouped(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
        return {(_place(found[0][0][0]), dtype): found for (_, dtype), found in group(lists, with_indices).items()}

    with pytest.MonkeyPatch.context() as patch, settings.kept(settings.ARITHMETIC):
        for owner in (torch, torch.amp):
            patch.setattr(owner, "autocast", _Autocast)
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)
        patch.setattr(DataLoader, "__init__", loader)
        patch.setattr(torch.serialization, "location_tag", location)
        patch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
        patch.setattr(torch.cuda, "device_count", lambda: count if kind == "cuda" else 0)
        _pretend_cuda(patch, gpu) if kind == "cuda" else _pretend_mps(patch, gpu)
        devices._usable_gpus.cache_clear()
        try:
            with gpu:
                yield gpu
        finally:
            devices._usable_gpus.cache_clear()
            torch.use_deterministic_algorithms(False)


def _pretend_mps(patch, gpu):
    patch.setattr(torch.mps, "manual_seed", gpu.seeds.append)
    patch.setattr(torch.mps, "recommended_max_memory", lambda: 8 << 30)
    patch.setattr(torch.mps, "get_rng_state", lambda: list(gpu.seeds))
    patch.setattr(torch.mps, "set_rng_state", lambda seeds: gpu.seeds.__setitem__(slice(None), seeds))


def _pretend_cuda(patch, gpu):
    for name, stand_in in {
        "set_device": lambda device: None,
        "manual_seed_all": gpu.seeds.append,
        "is_bf16_supported": lambda including_emulation: True,
        "get_device_name": lambda device: "a pretend GPU",
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8 << 30),
        "Event": _Event,
        **dict.fromkeys(("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"), lambda device=None: 0),
        "synchronize": lambda device=None: gpu.waits.append(_caller()),
        "Stream": torch.cpu.Stream,
        "stream": lambda stream: nullcontext(),
        "current_stream": torch.cpu.current_stream,
    }.items():
        patch.setattr(torch.cuda, name, stand_in)
    patch.setattr(Tensor, "record_stream", lambda tensor, stream: None)
    patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    _pretend_data_parallel(patch, gpu)
    _pretend_ddp(patch)


def _pretend_ddp(patch):
    """DDP itself sees the CPU's tensors that they are, and gloo stands in for NCCL."""
    build = DistributedDataParallel.__init__

    def on_the_cpu(self, module, device_ids=None, **options):
        with torch._C.DisableTorchFunction():
            build(self, module, **options)

    on_the_cpu.__signature__ = inspect.signature(build)
    patch.setattr(DistributedDataParallel, "__init__", on_the_cpu)


def _pretend_data_parallel(patch, gpu):
    """Only the copies between GPUs are replaced. torch's own code cuts the inputs, makes replicas and runs threads."""
    from torch.nn.parallel import _functions, comm

    def scatter(devices, sizes, dim, tensor):
        return tuple(part.to(device) for part, device in zip(tensor.chunk(len(devices), dim), map(_device, devices)))

    def gather(device, dim, *tensors):
        return torch.cat([torch.atleast_1d(tensor.to(_device(device))) for tensor in tensors], dim)

    def copies(tensors, devices):
        return [[tensor.to(device) for tensor in tensors] for device in map(_device, devices)]

    def broadcast(devices, *tensors):
        return [tensor.clone() for row in copies(tensors, devices) for tensor in row]  # no longer parameters

    patch.setattr(_functions.Scatter, "apply", scatter)
    patch.setattr(_functions.Gather, "apply", gather)
    patch.setattr(_functions.Broadcast, "apply", broadcast)
    patch.setattr(comm, "broadcast_coalesced", lambda tensors, devices: copies([t.detach() for t in tensors], devices))
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("cuda"),
        current_stream=lambda device: nullcontext(),
        device_index=lambda index: gpu,  # each replica's thread enters this, and so the mode
    )
    seen = SimpleNamespace(**vars(torch) | {"accelerator": accelerator})
    seen.is_autocast_enabled = lambda: torch.is_autocast_enabled("cpu")
    patch.setattr(sys.modules["torch.nn.parallel.parallel_apply"], "torch", seen)
