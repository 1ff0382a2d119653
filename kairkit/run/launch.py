"""Starting the processes of a run, or joining those that another launcher started."""

import gc
import importlib
import json
import logging
import multiprocessing
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from kairkit.config.options import differences
from kairkit.config.user_code import code_in_memory, require_importable
from kairkit.core.devices import device_of_rank, require_shareable, usable_cores, usable_gpus
from kairkit.core.errors import InputError, RunError
from kairkit.core.ranks import all_gather, init_dist
from kairkit.core.signals import StopRequest, ended_by_ctrl_c, exit_with_parent
from kairkit.core.slurm import export_slurm_variables, tasks_of_job, tasks_of_step

_GRACE_SECONDS = 5.0
_OF_ONE_MACHINE = re.compile(
    r"^(gpu_ids|num_gpu|device|nproc|dist|kairkit_project)$|^path\.|dataroot|_(path|workers|start_method|seed)$"
)

logger = logging.getLogger("train")


def planned_processes(opt: Mapping[str, Any]) -> int:
    """How many processes the options ask for on this machine."""
    gpus = usable_gpus(opt["gpu_ids"], opt.get("device"))
    count = (opt["nproc"] or len(gpus) or 1) if opt["dist"] else 1
    if count > 1:
        require_shareable(opt.get("device"))
    if gpus and count > torch.cuda.device_count():
        raise InputError(f'nproc: {count} processes need as many GPUs. To run them on the CPU, set "gpu_ids": [].')
    return count


def launch(opt: Mapping[str, Any], launcher: str, work: Callable[[], int], restart: Callable[[], int]) -> int:
    """Do `work` as one rank of the run, or else start the ranks, each of which calls `restart`."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return work_as_rank("pytorch", opt, work)
    tasks = tasks_of_step()
    if (launcher == "slurm" and tasks != 1) or (opt["dist"] and tasks > 1):
        return work_as_rank("slurm", opt, work)
    count = planned_processes(opt)
    if tasks > 1:  # not refused: each may have options of its own, as in a sweep
        logger.warning(f"Each of srun's {tasks} tasks trains by itself. To make them one run, add --launcher slurm.")
    elif opt["dist"] and not tasks and tasks_of_job() > count:
        logger.warning(
            f"This job has {tasks_of_job()} tasks, but the run takes {count}, on this machine alone. To use them all, "
            "put srun before the command."
        )
    if count == 1:
        return work()
    for code in code_in_memory(opt):
        require_importable(code, "the processes of a distributed run", "train in one process")
    return _start_ranks(count, restart)


def work_as_rank(launcher: str, opt: Mapping[str, Any], work: Callable[[], int]) -> int:
    if launcher == "slurm":
        export_slurm_variables()
    if os.environ["WORLD_SIZE"] == "1":
        return work()
    logger.disabled = os.environ["RANK"] != "0"
    logger.info(f"Waiting for the {os.environ['WORLD_SIZE']} processes of this run.")
    device = device_of_rank(opt["gpu_ids"], opt.get("device"))
    # An optimiser imports this anyway. After `init_dist`, its default arguments would keep the group alive for good.
    importlib.import_module("torch._dynamo")
    with ended_by_ctrl_c():
        init_dist("pytorch", "nccl" if device.type == "cuda" else "gloo", device=device)
    _require_same_options(opt)
    status = work()
    gc.collect()  # the task holds the group, whose threads abort the process if they still run at Python's exit
    dist.destroy_process_group()
    return status


def _require_same_options(opt: Mapping[str, Any]) -> None:
    """A stale file on one machine would let the ranks' weights drift apart. Paths may differ, as disks do."""
    first, *others = all_gather(json.loads(json.dumps(opt, default=lambda value: type(value).__name__)))
    for rank, theirs in enumerate(others, 1):
        for key, ours, other in differences(first, theirs):
            if not _OF_ONE_MACHINE.search(key) and not re.search(r"[/\\]", f"{ours}{other}"):
                raise InputError(
                    f"{key}: is {json.dumps(ours)} on rank 0, but {json.dumps(other)} on rank {rank}. Start every "
                    "process with the same options."
                )


def _start_ranks(count: int, restart: Callable[[], int]) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = torch.multiprocessing.start_processes(_rank_main, (count, port, restart), nprocs=count, join=False)
    assert ranks is not None

    def pass_on() -> None:
        # SIGTERM whatever came: a terminal sends Ctrl-C to the ranks too, and a second one would end them unsaved.
        for process in ranks.processes if os.name == "posix" else []:
            with suppress(OSError):
                process.terminate()

    with _silenced(logging.getLogger("torch.multiprocessing.spawn")), StopRequest(pass_on) as stop:
        try:
            while not ranks.join(grace_period=_GRACE_SECONDS):
                pass
        except torch.multiprocessing.ProcessExitedException as ended:
            codes = [process.exitcode for process in ranks.processes]
            if stop.status and ended.exit_code in (130, 143, -1, -2, -15):
                return stop.status
            if ended.exit_code < 0:
                raise RunError(f"Rank {ended.error_index} was killed by {ended.signal_name}.") from None
            return 2 if 2 in codes else ended.exit_code
    return 0


@contextmanager
def _silenced(chatty: logging.Logger) -> Iterator[None]:
    level = chatty.level
    chatty.setLevel(logging.ERROR)
    try:
        yield
    finally:
        chatty.setLevel(level)


def _rank_main(rank: int, count: int, port: int, restart: Callable[[], int]) -> None:
    exit_with_parent()
    multiprocessing.set_start_method(None, force=True)  # data workers start as is usual here, not as this rank did
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() // count))
    sys.exit(restart())
