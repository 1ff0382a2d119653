"""Talking between the processes of one run. In a single process, every function here is trivial."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kairkit.core.errors import InputError, RunError
from kairkit.core.meeting import meet, not_connected
from kairkit.core.slurm import export_slurm_variables as export_slurm_variables
from kairkit.core.slurm import first_host as first_host

T = TypeVar("T")


def init_dist(launcher: str, backend: str = "nccl", **kwargs: Any) -> None:
    """Join the group that `launcher` ("pytorch" or "slurm") describes in the environment. Without a GPU, on gloo."""
    if launcher not in ("pytorch", "slurm"):
        raise InputError(f'The launcher is "pytorch" or "slurm", not "{launcher}".')
    port = kwargs.pop("port", None)
    if launcher == "slurm":
        export_slurm_variables(port)
    if not torch.cuda.is_available() or not dist.is_nccl_available():
        backend = "gloo"
    device = kwargs.pop("device", None)
    if backend == "nccl":
        torch.cuda.set_device(get_local_rank() % torch.cuda.device_count() if device is None else device)
    if not kwargs.keys() & {"init_method", "store"}:
        kwargs |= meet(kwargs.get("rank", -1), kwargs.get("world_size", -1), kwargs.get("timeout"))
    try:
        dist.init_process_group(backend, **kwargs)
        _control_group.cache_clear()
        _control_group()
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise not_connected(error) from error


def get_dist_info() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def get_rank() -> int:
    return get_dist_info()[0]


def get_world_size() -> int:
    return get_dist_info()[1]


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("RANK") or 0)


@functools.cache
def _control_group() -> Any:
    """Small messages go over gloo, so that they never wait for a GPU."""
    return None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def all_gather(data: T) -> list[T]:
    """Every rank's object, in rank order."""
    gathered = [data] * get_world_size()
    if len(gathered) > 1:
        dist.all_gather_object(gathered, data, group=_control_group())
    return gathered


def own_share(per_rank: Sequence[T]) -> T:
    """This rank's part of what `all_gather` gave, perhaps in an earlier run. With other ranks, rank 0's."""
    return per_rank[get_rank() if len(per_rank) == get_world_size() else 0]


def largest(value: int) -> int:
    """The largest of the ranks' values: a cheap way to agree on a flag."""
    if get_world_size() == 1:
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_control_group())
    return int(tensor)


def on_any(flag: Tensor) -> Tensor:
    """Whether a boolean scalar is true on any rank. It stays on its device, so with NCCL nobody waits."""
    return flag if get_world_size() == 1 else reduce_sum(flag.float()) > 0


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. Every rank waits, and gets its result or its error."""
    result, error = None, None
    if get_rank() == 0:
        try:
            result = action()
        except (InputError, RunError) as raised:
            error = raised
    outcome: tuple[Any, Exception | None] = all_gather((result, error))[0] if get_world_size() > 1 else (result, error)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def reduce_sum(tensor: Tensor) -> Tensor:
    """The sum over ranks, without gradient."""
    if get_world_size() > 1:
        tensor = tensor.detach().clone()
        dist.all_reduce(tensor)
    return tensor


def gather_grad(params: Iterable[Tensor]) -> None:
    """Average the gradients over ranks, in place."""
    if get_world_size() > 1:
        gradients = [parameter.grad for parameter in params if parameter.grad is not None]
        _as_one(gradients, lambda flat: dist.all_reduce(flat.div_(get_world_size())))


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Give every rank the values of rank 0, in place."""
    if get_world_size() > 1:
        _as_one(list(tensors), lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _as_one(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Apply an in-place collective to many tensors, in one call for each type."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        group = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.flatten() for tensor in group])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in group])
        torch._foreach_copy_(group, [part if t.ndim == 1 else part.view(t.shape) for t, part in zip(group, parts)])
