"""One run in a folder, also where locks are missing or hold on one node only. Such disks are mocked."""

import errno
import os
import signal
import threading

import pytest

from kairkit.core.errors import InputError
from kairkit.run import claim
from kairkit.run.claim import Claim
from tests.core.test_disks import mount
from tests.run.test_folder import ENDLESS
from tests.support.harness import PATIENCE

fcntl = pytest.importorskip("fcntl")


def without_locks(monkeypatch, number=errno.ENOLCK):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.parametrize("name", ["ENOLCK", "EOPNOTSUPP", "ENOSYS"])
def test_without_locks_a_run_warns_and_goes_on(project, monkeypatch, name):
    without_locks(monkeypatch, getattr(errno, name))
    for steps in (1, 2):
        assert project.train({"train.total_iter": steps}).ok().text.count("file system without locks") == 1
    assert (project.run() / "train.log").read_text().count("file system without locks") == 2
    assert not (project.run() / ".owner").exists()


def test_without_locks_a_living_job_is_respected_and_a_dead_one_is_not(project, monkeypatch):
    project.write("mine.py", "from kairkit.run import claim\nfrom models.model_plain import ModelPlain\n"
                             "claim.has_locks = lambda path: False")  # fmt: skip
    monkeypatch.setattr(claim, "has_locks", lambda path: False)
    changes = {"model": "mine.py:ModelPlain"}
    running = project.start({**ENDLESS, **changes}).wait_for("iter:       3")
    monkeypatch.setattr(claim, "_SILENCE_SECONDS", PATIENCE)
    project.train(changes).refused("in use by another run")
    os.kill(running.pid, signal.SIGKILL)
    running.finish()
    monkeypatch.setattr(claim, "_SILENCE_SECONDS", 0.1)
    project.train(changes).ok()


@pytest.mark.parametrize("kind", ["nfs", "lustre"])
def test_a_lock_that_every_node_gets_keeps_nobody_out_but_signs_of_life_do(tmp_path, monkeypatch, kind):
    mount(monkeypatch, {tmp_path: kind})
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(claim, "_SILENCE_SECONDS", PATIENCE)
    with Claim(tmp_path) as first:
        with pytest.raises(InputError, match="in use by another run"), Claim(tmp_path):
            pass
        assert first.holds()
    with Claim(tmp_path) as second:
        assert second.holds()


def test_signs_of_life_go_on_after_one_has_failed(tmp_path, monkeypatch):
    without_locks(monkeypatch)
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.01)
    tries, enough = [], threading.Event()

    def fail(_):
        tries.append(1)
        if len(tries) == 3:
            enough.set()
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with Claim(tmp_path):
        assert enough.wait(PATIENCE)
