"""What SLURM's variables say about this process."""

import os
import re

from kairkit.core.errors import InputError


def tasks_of_job() -> int:
    """How many tasks were asked for, whether or not anything has started them. 0 if SLURM does not say."""
    return int(os.environ.get("SLURM_NTASKS") or 0)


def tasks_of_step() -> int:
    """How many tasks srun has started with this command. 0 in a batch script or a shell of a larger job."""
    per_node = _tasks_per_node()
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS") or sum(per_node))
    # A batch script that was submitted from within a step has that step's variables, except for SLURM_GTIDS.
    inherited = bool(per_node) and _tasks_here() not in per_node
    if tasks and not inherited and not _typed_into_a_step():
        return tasks
    return int(tasks_of_job() == 1)


def export_slurm_variables(port: int | None = None) -> None:
    """Restate SLURM's variables as those that torch reads."""
    env = os.environ
    set_by_hand = "SLURM_PROCID" in env and "SLURM_JOB_ID" not in env
    tasks = tasks_of_step() or (tasks_of_job() if set_by_hand else 0)
    if not tasks:
        raise InputError(
            "The slurm launcher joins the tasks of srun, which did not start this command. Put srun before it."
        )
    if "MASTER_ADDR" not in env:
        if not (nodes := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST")):
            raise InputError("The slurm launcher needs the variable SLURM_STEP_NODELIST, or MASTER_ADDR.")
        env["MASTER_ADDR"] = first_host(nodes)
    rank = env.get("SLURM_PROCID", "0")
    env.update(RANK=rank, WORLD_SIZE=str(tasks), MASTER_PORT=str(port or env.get("MASTER_PORT") or _port_of_step()))
    env.update(LOCAL_RANK=env.get("SLURM_LOCALID", rank), LOCAL_WORLD_SIZE=str(_tasks_here()))


def first_host(node_list: str) -> str:
    """The first name of a SLURM node list: `gpu[03-05,9],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _tasks_per_node() -> list[int]:
    """`4(x2),3` gives [4, 4, 3]."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _tasks_here() -> int:
    """The list of this node's tasks comes first: a heterogeneous step numbers its nodes in another order."""
    if listed := os.environ.get("SLURM_GTIDS"):
        return len(listed.split(","))
    if per_node := _tasks_per_node():
        return per_node[int(os.environ.get("SLURM_NODEID") or 0)]
    return int(os.environ.get("SLURM_NTASKS_PER_NODE") or tasks_of_job())


def _typed_into_a_step() -> bool:
    """After `srun --pty bash` the tasks are shells. A shell gives each command a process group of its own."""
    env = os.environ
    at_terminal = "SLURM_PTY_PORT" in env and env.get("SLURM_PROCID") == "0" and (os.isatty(0) or os.isatty(2))
    return at_terminal and env.get("SLURM_TASK_PID") != str(os.getpgrp())


def _port_of_step() -> int:
    """Steps that share a node need a port each. These lie below the ones that Linux hands out by itself."""
    if "SLURM_JOB_ID" not in os.environ:
        return 29500
    return 20000 + (int(os.environ["SLURM_JOB_ID"]) * 101 + int(os.environ.get("SLURM_STEP_ID") or 0)) % 12000
