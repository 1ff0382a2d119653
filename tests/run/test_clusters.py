"""Several machines, played by processes of this one: torchrun's agents, failed meetings, and the sbatch example."""

import contextlib
import logging
import os
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

from kairkit.core import ranks
from kairkit.core.errors import InputError, RunError
from kairkit.core.meeting import meet
from kairkit.run.failures import failures_explained
from tests.run.test_interruptions import ENDLESS, TROUBLED
from tests.support.harness import PATIENCE, ROOT, Process, assignments, free_port

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


class Program:
    """A launcher, with all that it starts."""

    def __init__(self, words, folder, env):
        self.log = folder / f"output_{time.time_ns()}.txt"
        with self.log.open("wb") as log:
            self.process = psutil.Popen(words, cwd=folder, env={**os.environ, **env}, stdout=log, stderr=log)

    @property
    def text(self):
        return self.log.read_text(encoding="utf-8")

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self.text:
            assert self.process.poll() is None and time.monotonic() < deadline, self.text
            time.sleep(0.01)
        return self

    def status(self):
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.process.wait(PATIENCE)
        pytest.fail(self.text)

    def kill(self):
        kill_with_children(self.process)


def kill_with_children(parent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def start(project):
    with contextlib.ExitStack() as stack:

        def started(*words, **env):
            program = Program(words, project.folder, env)
            stack.callback(program.kill)
            return program

        yield started


def test_a_node_of_torchrun_is_killed_and_restarted(project, request):
    project.train_on_ranks(2, {**TROUBLED, "task": "whole"})
    meeting = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    script = [str(ROOT / "main_train.py"), "--opt", "opt.json", *assignments(TROUBLED)]

    def torchrun(node, **env):
        words = ["--max_restarts=1", *meeting, f"--node_rank={node}", *script]
        agent = Process("torch.distributed.run", words, project.folder, env)
        request.addfinalizer(partial(kill_with_children, psutil.Process(agent.pid)))
        return agent

    survivor = torchrun(0)
    kill_with_children(psutil.Process(torchrun(1, TROUBLE="hang 6").wait_for("hanging").pid))
    restarted = torchrun(1)
    assert (survivor.finish().status, restarted.finish().status) == (0, 0), survivor.text + restarted.text
    assert "Resuming from step 4" in survivor.text
    project.assert_same_run(8)


@pytest.fixture
def agents_store(monkeypatch):
    """The store that torchrun keeps for its workers, and their variables but for the rank."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    for name, value in {**variables, "TORCHELASTIC_USE_AGENT_STORE": "True"}.items():
        monkeypatch.setenv(name, value)
    return store


def test_a_restarted_rank_waits_for_the_living_and_names_those_missing(project, agents_store):
    for rank in [project.start(env={"RANK": str(rank)}) for rank in range(2)]:
        rank.finish().ok()
    with pytest.raises(RunError, match=rf"(?s)meet at 127.0.0.1:{agents_store.port}.*Missing ranks: 1"):
        ranks.init_dist("pytorch", "gloo", rank=0, timeout=timedelta(seconds=2))


def test_the_limit_on_arriving_does_not_bind_the_training(agents_store):
    with ThreadPoolExecutor() as pool:
        meetings = list(pool.map(lambda rank: meet(rank, 2, None), range(2)))
    assert [meeting["store"].timeout for meeting in meetings] == [dist.default_pg_timeout] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_stays_alone_says_what_to_check(project, monkeypatch, rank):
    monkeypatch.setattr("kairkit.core.meeting._ARRIVAL_SECONDS", 1)
    monkeypatch.setattr(logging.getLogger("train"), "disabled", False)
    variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    project.train().refused(f"127.0.0.1:{variables['MASTER_PORT']}", "MASTER_ADDR", status=1)


@pytest.mark.parametrize(
    ("key", "value"),
    [("train.G_optimizer_lr", 0.5), ("train._drop_path_rate", 0.5), ("datasets.train.dataroot_H", "copy")],
)
def test_ranks_may_differ_in_their_paths_but_not_in_what_they_train(project, key, value):
    shutil.copytree(project.folder / "train", project.folder / "copy")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    started = [project.start(own, env={**shared, "RANK": str(rank)}) for rank, own in enumerate([{}, {key: value}])]
    first = "0.002" if key.endswith("_lr") else "null"
    for outcome in (rank.finish() for rank in started):
        outcome.ok() if value == "copy" else outcome.refused(key, f"{first} on rank 0", "0.5 on rank 1")


def test_a_rank_that_falls_silent_is_one_message():
    store, limit = dist.HashStore(), timedelta(seconds=0.1)
    with ThreadPoolExecutor() as pool:
        groups = list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), range(2)))
    options = dist.AllreduceOptions()
    options.timeout = limit
    with pytest.raises(RunError, match="does not answer"), failures_explained():
        groups[0].allreduce([torch.ones(1)], options).wait()


def test_ctrl_c_ends_the_wait_for_other_ranks(project):
    port = free_port()
    alone = project.start(env={"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)})
    alone.wait_for(lambda: any(end.laddr.port == port for end in psutil.Process(alone.pid).net_connections("tcp")))
    os.kill(alone.pid, signal.SIGINT)
    assert alone.finish().status == -signal.SIGINT


def test_a_taken_port_and_a_missing_variable_are_named(project):
    other_job = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    rank = project.start(env={**variables, "MASTER_PORT": str(other_job.port)})
    rank.finish().refused("MASTER_PORT a free port", status=1)
    project.start(env={**variables, "MASTER_PORT": ""}).finish().refused("MASTER_PORT")


def test_a_failure_of_gloo_names_the_variable_for_its_interface(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    for rank in project.start_ranks(2):
        rank.finish().refused("GLOO_SOCKET_IFNAME", "absent0", status=1)


@pytest.mark.parametrize(
    ("machines", "interface", "hidden"),
    [
        ({"a": "192.0.2.1", "b": "127.0.1.1"}, "", "b"),
        ({"a": "::1", "b": None}, "", "a, b"),
        ({"a": "192.0.2.1", "b": "192.0.2.2"}, "", None),
        ({"a": "127.0.1.1", "b": "127.0.1.1"}, "eth0", None),
        ({"a": "127.0.1.1"}, "", None),
    ],
)
def test_all_ranks_refuse_a_machine_whose_name_is_loopback(agents_store, monkeypatch, machines, interface, hidden):
    here = threading.local()

    def resolve(name, *_, **__):
        if machines[name] is None:
            raise socket.gaierror
        return [(None, None, None, "", (machines[name], 0))]

    def arrive(rank):
        here.name = list(machines)[rank % len(machines)]
        return meet(rank, 2, None)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    monkeypatch.setattr(socket, "gethostname", lambda: here.name)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with ThreadPoolExecutor() as pool:
        for meeting in [pool.submit(arrive, rank) for rank in range(2)]:
            refusal = pytest.raises(InputError, match=f"reach {hidden}, whose.*GLOO_SOCKET_IFNAME")
            with refusal if hidden else contextlib.nullcontext():
                meeting.result()


@pytest.fixture
def submit(project, start):
    """Run the example as a batch script, with the given bash as `kairkit-train`. Requeues are noted in a file."""

    def submitted(trainer, *flags, **env):
        programs = {
            "srun": 'while [[ $1 == -* ]]; do shift; done; SLURM_STEP_NUM_TASKS=1 exec "$@"',
            "scontrol": 'echo "$@" >> scontrol.txt',
            "kairkit-train": trainer,
        }
        for name, code in programs.items():
            project.write(f"bin/{name}", f"#!/usr/bin/env bash\n{code}\n").chmod(0o755)
        path = f"{project.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return start("bash", ROOT / "examples/train.sbatch", *flags, PATH=path, SLURM_JOB_ID="71", **env)

    project.write("scontrol.txt", "")
    return submitted


def requeues(project):
    return (project.folder / "scontrol.txt").read_text().splitlines()


def test_the_example_saves_on_the_warning_requeues_and_goes_on(project, submit):
    trainer = f'exec {shlex.join([sys.executable, str(ROOT / "main_train.py")])} "$@"'
    job = submit(trainer, "--opt", "opt.json", *assignments(ENDLESS)).wait_for("iter:       3")
    job.process.send_signal(signal.SIGUSR1)
    assert (job.status(), requeues(project)) == (0, ["requeue 71"]), job.text

    (step,) = project.saved_steps()
    to_the_end = {**ENDLESS, "train.total_iter": step + 2}
    job = submit(trainer, "--opt", "opt.json", *assignments(to_the_end))
    project.train({**to_the_end, "task": "whole"}).ok()
    assert (job.status(), requeues(project)) == (0, ["requeue 71"]), job.text
    assert f"Resuming from step {step:,}" in job.text
    project.assert_same_run(step + 2)


# Stands for a trainer that is slow to save: it ends when told to, and with the status that it is told.
OBEDIENT = """
trap 'echo warned' USR1
echo training
until [[ -s status.txt ]]; do sleep 0.02; done
exit "$(cat status.txt)"
"""
MEMBER = {"SLURM_ARRAY_JOB_ID": "71", "SLURM_ARRAY_TASK_ID": "5"}


@pytest.mark.parametrize(
    ("signals", "status", "env", "requeued"),
    [
        pytest.param(["SIGUSR1"], 143, MEMBER, ["requeue 71_5"], id="member of an array"),
        pytest.param(["SIGUSR1"], 0, {}, [], id="finished after the warning"),
        pytest.param(["SIGUSR1"], 1, {}, [], id="failed after the warning"),
        pytest.param([], 143, {}, [], id="step cancelled"),
        pytest.param(["SIGTERM"], 143, {}, [], id="cancelled"),
        pytest.param(["SIGUSR1", "SIGTERM"], 143, {}, [], id="cancelled after the warning"),
    ],
)
def test_the_example_requeues_only_for_the_time_limit(project, submit, signals, status, env, requeued):
    job = submit(OBEDIENT, **env).wait_for("training")
    for name in signals:
        job.process.send_signal(getattr(signal, name))
        job.wait_for("warned" if name == "SIGUSR1" else "")
    project.write("status.txt", str(status))
    assert (job.status(), requeues(project)) == (0 if requeued else status, requeued), job.text
