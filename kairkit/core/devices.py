"""Which devices a process uses."""

import functools
import logging
import os
from collections.abc import Sequence

import torch

from kairkit.core.errors import InputError
from kairkit.core.ranks import get_local_rank, get_world_size

logger = logging.getLogger("train")


def usable_gpus(gpu_ids: Sequence[int] | None) -> list[int]:
    """Those of `gpu_ids` that exist. They count among the visible GPUs, so a scheduler's choice stands."""
    return list(_usable_gpus(tuple(dict.fromkeys(gpu_ids or ())), torch.cuda.device_count()))


@functools.cache  # says each notice once
def _usable_gpus(wanted: tuple[int, ...], count: int) -> tuple[int, ...]:
    present = tuple(index for index in wanted if index < count)
    if present == wanted:
        return wanted
    if count == 0:
        logger.info(f"gpu_ids is {list(wanted)}, but there is no GPU here: using the CPU.")
        return ()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        present = tuple(range(min(count, len(wanted))))
    if not present:
        raise InputError(f"gpu_ids: is {list(wanted)}, but the GPUs here are {list(range(count))}.")
    logger.warning(f"gpu_ids is {list(wanted)}, but {count} GPUs are visible: using {list(present)}.")
    return present


def device_of_rank(gpu_ids: Sequence[int] | None) -> torch.device:
    """The GPU of this process, by its rank on this machine."""
    gpus = usable_gpus(gpu_ids)
    if not gpus:
        return torch.device("cpu")
    local_world = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
    if local_world > len(gpus):  # the launcher started more processes than the file lists GPUs
        gpus = list(range(torch.cuda.device_count()))
    return torch.device("cuda", gpus[get_local_rank() % len(gpus)])


def devices_of_process(gpu_ids: Sequence[int] | None) -> list[torch.device]:
    """One device for each process of a group; a process alone spreads its batches over all of `gpu_ids`."""
    if get_world_size() > 1:
        return [device_of_rank(gpu_ids)]
    return [torch.device("cuda", index) for index in usable_gpus(gpu_ids)] or [torch.device("cpu")]


def prepare_gpu(device: torch.device, *, fast: bool, deterministic: bool) -> None:
    torch.cuda.set_device(device)
    if fast:
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)


def fastest_precision(device: torch.device) -> str:
    """Half precision only where the hardware has it: emulated, it is slower than float32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
