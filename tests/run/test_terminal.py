"""Runs and tests whose output nobody reads."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.harness import PATIENCE, ROOT, assignments

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals, and uses a shell")

TALKS = """
from models.model_plain import ModelPlain

class Talks(ModelPlain):
    def compute_losses(self):
        print("step", flush=True)
        return super().compute_losses()
"""
ENDLESS = {"model": "mine.py:Talks", "train": {"total_iter": None, "checkpoint_save": 0, "checkpoint_test": 0}}


def steps_done(project):
    path = project.run() / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def go_on(project, process, steps):
    wanted, deadline = steps_done(project) + steps, time.monotonic() + PATIENCE
    while steps_done(project) < wanted:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("nohup", [False, True])
def test_a_run_outlives_its_reader_and_a_stop_saves(project, nohup):
    project.write("mine.py", TALKS)
    command = [*["nohup"] * nohup, sys.executable, ROOT / "main_train.py", "--opt", "opt.json", *assignments(ENDLESS)]
    reader, writer = os.pipe()
    process = subprocess.Popen(
        command,
        cwd=project.folder,
        stdin=subprocess.DEVNULL,
        stdout=writer,
        stderr=writer,
    )
    try:
        os.close(writer)
        go_on(project, process, 2)
        os.close(reader)
        if nohup:
            process.send_signal(signal.SIGHUP)
        go_on(project, process, 5)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    finally:
        process.kill()
    assert project.saved_steps() == [steps_done(project)]


@pytest.mark.parametrize("redirection", ["", ">&- 2>&-"])
def test_results_are_written_for_no_reader(project, redirection):
    project.train().ok()
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, ROOT / "main_test.py", "--opt", "opt.json", "--json", "scores.json", "--output", "out"]
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *words]
    done = subprocess.run(command, cwd=project.folder, stdout=writer, stderr=writer, timeout=PATIENCE)
    os.close(writer)
    assert done.returncode == 0
    assert len(json.loads((project.folder / "scores.json").read_text())["items"]) == 2
    assert len(list((project.folder / "out" / "test").iterdir())) == 2
