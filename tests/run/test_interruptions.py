"""Signals, full disks, dead workers and spoilt steps, with real processes."""

import os
import signal
import sys
import time

import psutil
import pytest
import torch

from kairkit.run.report.html import read_data
from tests.support.harness import USER, assert_identical

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

ENDLESS = {"train.total_iter": None, "train.checkpoint_save": 0, "train.checkpoint_test": 0}
WORKERS = {"datasets.train.dataloader_num_workers": 2}
TROUBLED = {"model": USER + "Troubled"}


def spoilt(*steps, **more):
    return {"netG.act_mode": "BR", "datasets.train": {"dataset_type": USER + "Spoilt", "bad_steps": steps, **more}}


def assert_all_end(processes):
    deadline = time.monotonic() + 3
    while alive := list(filter(_is_alive, processes)):
        assert time.monotonic() < deadline, alive
        time.sleep(0.01)


def _is_alive(process):
    """`psutil.wait_procs` would wait for a zombie, which a container's first process may never reap."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 143), ("SIGHUP", 143)])
def test_a_signal_to_the_whole_group_saves_and_exits(project, name, status):
    running = project.start({**ENDLESS, **WORKERS}).wait_for("iter:       3")
    workers = psutil.Process(running.pid).children(recursive=True)
    assert workers
    os.killpg(running.pid, getattr(signal, name))
    outcome = running.finish()
    assert (outcome.status, "Traceback" in outcome.text) == (status, False), outcome.text
    assert "runs until stopped" in outcome.text
    assert_all_end(workers)

    (step,) = project.saved_steps()
    assert step == project.metrics()[-1]["step"]
    assert read_data(project.run() / "report.html")["state"] == "Stopped"
    for task in ("run", "whole"):
        project.train({**ENDLESS, "task": task, "train.total_iter": step + 2}).ok()
    project.assert_same_run(step + 2)


def test_a_second_ctrl_c_exits_at_once(project):
    running = project.start({**TROUBLED, **WORKERS}, env={"TROUBLE": "hang 3"}).wait_for("hanging")
    workers = psutil.Process(running.pid).children(recursive=True)
    os.killpg(running.pid, signal.SIGINT)
    running.wait_for("Ctrl-C again")
    os.killpg(running.pid, signal.SIGINT)
    assert running.finish().status == 130
    assert_all_end(workers)


def test_a_second_run_is_refused_and_the_lock_dies_with_its_process(project):
    running = project.start({**TROUBLED, **WORKERS}, env={"TROUBLE": "hang 3"}).wait_for("hanging")
    workers = psutil.Process(running.pid).children(recursive=True)
    log = (project.run() / "train.log").read_bytes()
    project.train(TROUBLED).refused("in use by another run")
    assert (project.run() / "train.log").read_bytes() == log
    os.kill(running.pid, signal.SIGKILL)
    running.finish()
    assert_all_end(workers)
    assert "Resuming from step 2" in project.train(TROUBLED).ok().text


def test_a_failed_save_leaves_earlier_checkpoints_whole(project):
    project.start(TROUBLED, env={"TROUBLE": "disk-full 6"}).finish().refused("Cannot write", "6_E.pth", status=1)
    assert project.saved_steps() == [2, 4]
    assert not list(project.models().glob(".*"))
    assert "Resuming from step 4" in project.train(TROUBLED).ok().text


def test_out_of_memory_names_the_options(project):
    outcome = project.start(TROUBLED, env={"TROUBLE": "memory 2"}).finish()
    outcome.refused("Out of memory", "accumulation_steps", "dataloader_batch_size", status=1)


@pytest.mark.parametrize(("fault", "words"), [("die", "worker died"), ("bus", "shared memory")])
def test_a_dead_worker_names_the_option(project, fault, words):
    outcome = project.start({**spoilt(5, fault=fault), **WORKERS}).finish()
    assert outcome.status == 1
    assert words in outcome.text and "dataloader_num_workers" in outcome.text


@pytest.mark.skipif(sys.platform != "linux", reason="only there are tensors handed over through a connection")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_worker_that_dies_while_handing_over_a_batch_is_no_lost_rank(project, start_method):
    changes = {**spoilt(5, fault="bus-in-handover"), **WORKERS, "datasets.train.dataloader_start_method": start_method}
    outcome = project.start(changes).finish()
    outcome.refused("ran out of shared memory", "dataloader_num_workers", status=1)


def test_a_fault_in_validation_shows_before_the_first_step(project):
    project.train({"datasets.test.dataset_type": "fdncnn"}).refused("netG takes 1 channels")
    assert project.metrics() == []


@pytest.mark.parametrize("model", ["plain", USER + "KairStyle"])
def test_a_spoilt_step_changes_nothing_and_is_counted(project, model):
    text = project.train({**spoilt(4), "model": model, "train.checkpoint_save": 1}).ok().text
    assert "Step 4 was skipped" in text
    for path in project.models().glob("3_[GEo]*.pth"):
        assert_identical(*(project.load(f"{step}{path.name[1:]}") for step in (3, 4)))
    assert all(tensor.isfinite().all() for tensor in project.load("8_G.pth").values())
    assert project.metrics("train")[-1]["skipped"] == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_several_spoilt_steps_in_a_row_stop_the_run(project, precision):
    changes = {**spoilt(5, 6, 7), "train.max_skipped_steps": 3, "train.precision": precision}
    project.train(changes).refused("G_loss was not finite in 3 steps in a row", status=1)
    assert project.saved_steps() == [2, 4, 6]
    assert_identical(project.load("4_G.pth"), project.load("6_G.pth"))


def test_weights_that_overflow_are_never_saved(project):
    changes = {
        "train": {"G_optimizer_type": "sgd", "G_optimizer_lr": 1e38, "G_lossfn_weight": 1e6, "checkpoint_save": 1}
    }
    project.train(changes).refused("not finite", status=1)
    assert not list(project.models().glob("*.pth"))


def test_a_mask_of_infinities_is_no_fault():
    from kairkit.engine.guard import Guard

    layer, guard = torch.nn.BatchNorm1d(2), Guard(limit=1)
    layer.register_buffer("mask", torch.tensor([0, -torch.inf]))
    guard.begin([layer])
    assert guard.passes([])
    layer.running_var[0] = torch.inf
    assert not guard.passes([])
