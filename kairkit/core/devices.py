"""Which devices a process uses."""

import functools
import logging
import os
import sys
from collections.abc import Sequence

import torch

from kairkit.core.backends import backend_of
from kairkit.core.errors import InputError
from kairkit.core.ranks import get_local_rank, get_world_size

logger = logging.getLogger("train")


def usable_gpus(gpu_ids: Sequence[int] | None, kind: str | None = None) -> list[int]:
    """Those of `gpu_ids` that exist. They count among the visible GPUs, so a scheduler's choice stands.

    `kind`, here and below, is the option `device`.
    """
    if kind in ("cpu", "mps"):
        return []
    return list(_usable_gpus(tuple(dict.fromkeys(gpu_ids or ())), torch.cuda.device_count()))


@functools.cache  # says each notice once
def _usable_gpus(wanted: tuple[int, ...], count: int) -> tuple[int, ...]:
    present = tuple(index for index in wanted if index < count)
    if count == 0 and torch.backends.mps.is_available():
        logger.info('Using the CPU. "device": "mps" uses this Mac\'s GPU, on which kairkit is still untested.')
        return ()
    if present == wanted:
        return wanted
    if count == 0:
        logger.info(f"gpu_ids is {list(wanted)}, but {_why_no_gpu()}: using the CPU.")
        return ()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        present = tuple(range(min(count, len(wanted))))
    if not present:
        raise InputError(f"gpu_ids: is {list(wanted)}, but the GPUs here are {list(range(count))}.")
    logger.warning(f"gpu_ids is {list(wanted)}, but {count} GPUs are visible: using {list(present)}.")
    return present


def _why_no_gpu() -> str:
    if torch.backends.cuda.is_built() or sys.platform == "darwin":
        return "there is no GPU here"
    return f"torch {torch.__version__} was built without CUDA and sees no GPU (pytorch.org has a build with it)"


def require_shareable(kind: str | None) -> None:
    if kind == "mps":
        raise InputError('device: "mps" is one GPU, for one process. Do without `nproc` or the launcher.')


def device_of_rank(gpu_ids: Sequence[int] | None, kind: str | None = None) -> torch.device:
    """The GPU of this process, by its rank on this machine."""
    require_shareable(kind)
    gpus = usable_gpus(gpu_ids, kind)
    if not gpus:
        return torch.device("cpu")
    if int(os.environ.get("LOCAL_WORLD_SIZE") or 1) > len(gpus):  # more processes than the file lists GPUs
        gpus = list(range(torch.cuda.device_count()))
    return torch.device("cuda", gpus[get_local_rank() % len(gpus)])


def devices_of_process(gpu_ids: Sequence[int] | None, kind: str | None = None) -> list[torch.device]:
    """One device for each process of a group; a process alone spreads its batches over all of `gpu_ids`."""
    if get_world_size() > 1:
        return [device_of_rank(gpu_ids, kind)]
    if kind != "mps":
        return [torch.device("cuda", index) for index in usable_gpus(gpu_ids, kind)] or [torch.device("cpu")]
    if not torch.backends.mps.is_available():
        raise InputError('device: is "mps", but torch finds no Apple GPU here. Remove the key to go by gpu_ids.')
    return [torch.device("mps", 0)]


def prepare_gpu(device: torch.device, *, fast: bool, deterministic: bool) -> None:
    backend_of(device).prepare(device, fast=fast, deterministic=deterministic)


def fastest_precision(device: torch.device) -> str:
    return backend_of(device).fastest_precision()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
