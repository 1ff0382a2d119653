"""Counting a GPU's waits over whole iterations of the loop. As a script, it is one rank on a pretend GPU."""

import json
import os
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import main_train
from kairkit.run.folder import Run
from tests.support.harness import Process, assignments, free_port
from tests.support.pretend_gpu import pretend_gpu

QUIET = {
    "gpu_ids": [0],
    "train.total_iter": 5,
    **{f"train.checkpoint_{key}": 0 for key in ("print", "save", "test")},
}
"""A run whose first and last steps alone have a log line."""


@contextmanager
def stalls_by_step(gpu):
    """For each iteration, the functions that read from the device or copied to it and waited. 0 is the setting up."""
    steps, stop_status = [], Run.stop_status

    def at_the_top_of_the_loop(run):
        steps.append(gpu.waits + gpu.blocking_copies)
        gpu.waits.clear()
        gpu.blocking_copies.clear()
        return stop_status(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "stop_status", at_the_top_of_the_loop)
        yield steps


@contextmanager
def real_stalls():
    """What `stalls_by_step` needs, from the warnings of a real GPU. They do not tell reads from copies."""
    gpu = SimpleNamespace(waits=[], blocking_copies=[])

    def note(message, category, filename, lineno, *_):
        if "called a synchronizing" in str(message):
            gpu.waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield gpu
        finally:
            torch.cuda.set_sync_debug_mode("default")


def between_log_lines(steps):
    """Of a `QUIET` run."""
    assert len(steps) == 6 and steps[1] and steps[5]
    return steps[2:5]


def on_two_gpus(project, changes):
    """Train on two ranks, and return the outcome and the `stalls_by_step` of each."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    argv = ["--opt", "opt.json", *assignments(changes | {"gpu_ids": [0, 1]})]
    project.started += [Process(__name__, argv, project.folder, shared | {"RANK": rank}) for rank in "01"]
    try:
        outcomes = [rank.finish() for rank in project.started[-2:]]
    finally:
        project.close()
    files = [project.folder / f"stalls_{rank}.json" for rank in "01"]
    return outcomes, [json.loads(file.read_text()) for file in files if file.exists()]


def main(argv):
    with pretend_gpu(count=2) as gpu, stalls_by_step(gpu) as steps:
        status = main_train.main(argv)
    Path(f"stalls_{os.environ['RANK']}.json").write_text(json.dumps(steps))
    return status
