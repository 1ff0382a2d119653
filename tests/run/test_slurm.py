"""SLURM's variables, as its manual gives them and as version 22.05 sets them."""

import os

import pytest
import torch

from kairkit.core import devices
from kairkit.core.errors import InputError
from kairkit.core.slurm import export_slurm_variables, first_host, tasks_of_step
from kairkit.run import launch
from tests.support.harness import free_port

JOB = {"JOB_ID": 71, "NTASKS": 4, "NODELIST": "gpu[03-05,9],cpu1", "TASKS_PER_NODE": 4}
BATCH_SCRIPT = {**JOB, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "GTIDS": 0}


def task(tasks, per_node, rank=0, node=0, local=0, **more):
    """The variables of one task of srun."""
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": per_node, "STEP_NODELIST": "gpu[04-05]"}
    return {**JOB, **step, "NTASKS": tasks, "PROCID": rank, "NODEID": node, "LOCALID": local, **more}


def spelt(variables):
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


@pytest.fixture
def enter(monkeypatch):
    """Replace the environment by SLURM's variables."""
    return lambda variables, **more: monkeypatch.setattr(os, "environ", {**spelt(variables), **more})


@pytest.mark.parametrize(
    ("variables", "exported"),
    [
        pytest.param(task(4, "4", 3, 0, 3), (3, 4, 3, 4), id="one node"),
        pytest.param(task(11, "4(x2),3", 5, 1, 1), (5, 11, 1, 4), id="repeated count"),
        pytest.param(task(11, "4(x2),3", 10, 2, 2), (10, 11, 2, 3), id="uneven last node"),
        pytest.param(task(34, "10,2(x12)", 33, 12, 1), (33, 34, 1, 2), id="two digits"),
        pytest.param(task(2, "2", 1, 0, 1, NTASKS=8, NTASKS_PER_NODE=4), (1, 2, 1, 2), id="part of a job"),
        pytest.param(task(3, "2,1", 2, 1, 1, GTIDS="1,2"), (2, 3, 1, 2), id="heterogeneous"),
        pytest.param({**BATCH_SCRIPT, "NTASKS": 1}, (0, 1, 0, 1), id="batch script of one task"),
        pytest.param({"PROCID": 1, "NTASKS": 2, "NODELIST": "gpu04"}, (1, 2, 1, 2), id="set by hand"),
    ],
)
def test_a_task_learns_its_place(enter, variables, exported):
    enter(variables)
    export_slurm_variables()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert tuple(int(os.environ[name]) for name in names) == exported
    assert os.environ["MASTER_ADDR"] == ("gpu04" if exported[1] > 1 else "gpu03")


def test_the_first_host_of_a_list():
    assert [first_host(nodes) for nodes in ("a,b", "gpu[03-05,9],cpu1", "r[1-2]n[07,9]")] == ["a", "gpu03", "r1n07"]


@pytest.mark.parametrize(("visible", "used"), [(4, [0, 1, 2, 3]), pytest.param(1, [0] * 4, id="gpus-per-task=1")])
def test_the_tasks_of_a_node_take_a_gpu_each(enter, monkeypatch, visible, used):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for local, index in enumerate(used):
        enter(task(8, "4(x2)", 4 + local, 1, local))
        export_slurm_variables()
        assert devices.device_of_rank([0]) == torch.device("cuda", index)


def test_steps_that_share_a_node_get_a_port_each(enter):
    def port_of(variables, port=None, **more):
        enter(variables, **more)
        export_slurm_variables(port)
        return int(os.environ["MASTER_PORT"])

    ports = {
        port_of(task(2, "2", JOB_ID=job, STEP_ID=step)) for job in range(60_000_000, 60_000_050) for step in (0, 1)
    }
    assert len(ports) == 100 and all(1024 <= port < 32768 for port in ports)
    assert port_of(task(2, "2", 0)) == port_of(task(2, "2", 1, local=1))
    assert (port_of(task(2, "2"), MASTER_PORT="1234"), port_of(task(2, "2"), 4321)) == (1234, 4321)


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="no job"),
        pytest.param(JOB, id="salloc"),
        pytest.param(BATCH_SCRIPT, id="batch script"),
        pytest.param({**task(4, "4"), **BATCH_SCRIPT}, id="batch script submitted from a step"),
    ],
)
def test_the_slurm_launcher_needs_srun(enter, variables):
    enter(variables)
    assert tasks_of_step() == 0
    with pytest.raises(InputError, match="Put srun before it"):
        export_slurm_variables()


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize(
    ("terminal", "is_the_task", "tasks"),
    [
        pytest.param(True, False, 0, id="typed into srun --pty bash"),
        pytest.param(True, True, 4, id="srun --pty python"),
        pytest.param(False, False, 4, id="srun typed into that shell"),
    ],
)
def test_a_shell_of_srun_has_no_peers(enter, monkeypatch, terminal, is_the_task, tasks):
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    enter(task(4, "4", GTIDS="0,1,2,3", PTY_PORT=40000, TASK_PID=os.getpgrp() + (not is_the_task)))
    assert tasks_of_step() == tasks


@pytest.mark.parametrize(
    ("variables", "flags", "warned"),
    [
        pytest.param(BATCH_SCRIPT, [], True, id="batch script"),
        pytest.param(task(1, "1", NTASKS=4, STEP_ID=4294967290), [], False, id="salloc's interactive step"),
        pytest.param(task(1, "1"), ["--launcher", "slurm"], False, id="srun -n1"),
    ],
)
def test_without_other_tasks_dist_starts_the_ranks(project, monkeypatch, variables, flags, warned):
    started = []
    monkeypatch.setattr(launch, "_start_ranks", lambda count, restart: started.append(count) or 0)
    monkeypatch.setattr(launch, "init_dist", lambda *_, **__: pytest.fail("waits for tasks that nobody starts"))
    for name, value in spelt(variables).items():
        monkeypatch.setenv(name, value)
    text = project.train({"dist": True, "nproc": 2}, *flags).ok().text
    assert (started, "put srun before" in text) == ([2], warned)


@pytest.mark.parametrize("flags", [["--dist"], ["--launcher", "slurm"]], ids=lambda flags: flags[0])
def test_the_tasks_of_srun_are_one_run(project, flags):
    project.train_on_ranks(2, {"task": "whole"})
    port = {"MASTER_PORT": str(free_port())}
    variables = [task(2, "1(x2)", rank, rank, GTIDS=rank, STEP_NODELIST="127.0.0.[1-2]") for rank in range(2)]
    tasks = [project.start({}, *flags, env=spelt(own) | port) for own in variables]
    assert [bool(running.finish().ok().text) for running in tasks] == [True, False]
    project.assert_same_run(8)


def test_tasks_without_dist_train_apart_and_say_so(project, monkeypatch):
    for name, value in spelt(task(4, "4", 1, 0, 1)).items():
        monkeypatch.setenv(name, value)
    assert "add --launcher slurm" in project.train({"train.total_iter": 1}).ok().text


def test_under_srun_torchruns_variables_win(project):
    step, flags = spelt(task(4, "1(x4)", 3, 3)), ("--launcher", "slurm")
    project.start({"train.total_iter": 1}, *flags, env=step | {"RANK": "0", "WORLD_SIZE": "1"}).finish().ok()
