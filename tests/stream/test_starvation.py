"""The notice of a run that waits for a set beyond the cache. The clock is a pretended one."""

import time

import pytest

from data import dataset_base
from kairkit.stream import starvation
from kairkit.stream.workers import Result
from models.model_base import ModelBase
from tests.support.harness import draw_photos


@pytest.fixture
def wait(monkeypatch):
    """Lets time pass, as nothing else then does."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


@pytest.fixture
def large(project, monkeypatch, wait):
    """Twelve photos of 25 kB. A decode takes a second, and a step `step_seconds`."""
    draw_photos(project.folder / "large", 12, (160, 160))
    monkeypatch.setenv("KAIRKIT_CACHE", str(project.folder / "cache"))
    read, step = dataset_base.read_image, ModelBase.train_step
    monkeypatch.setattr(dataset_base, "read_image", lambda *arguments: wait(1) or read(*arguments))

    def train(budget, step_seconds=0.1, changes=()):
        monkeypatch.setenv("KAIRKIT_CACHE_GB", budget)
        monkeypatch.setattr(ModelBase, "train_step", lambda *arguments: wait(step_seconds) or step(*arguments))
        project.train({"datasets.train.dataroot_H": "large", "train.checkpoint_test": 0, **dict(changes)}).ok()
        return [line for line in (project.run() / "train.log").read_text().splitlines() if "waits for data" in line]

    return train


@pytest.mark.parametrize("budget", ["0.0001", "0"])
def test_it_is_said_once_with_the_key_and_the_budget(large, budget):
    [line] = large(budget)
    assert "Set datasets.train.dataloader_reuse" in line and f"KAIRKIT_CACHE_GB is {budget})" in line


def test_with_reuse_it_says_to_raise_it(large):
    [line] = large("0", changes={"datasets.train.dataloader_reuse": 2})
    assert "dataloader_reuse (now 2)" in line


def test_it_advises_no_more_reuse_than_lets_the_run_meet_every_image(large):
    [line] = large("0")  # 48 samples of 12 photos
    assert "dataloader_reuse to 4," in line


def test_a_run_too_short_for_reuse_is_told_its_price(large):
    [line] = large("0", changes={"datasets.train.dataloader_batch_size": 2})
    assert "dataloader_reuse helps too, but this run would then miss images" in line


def test_reuse_that_is_enough_is_not_judged_by_its_first_decodes(large):
    assert not large("0", step_seconds=2, changes={"datasets.train.dataloader_reuse": 16, "train.total_iter": 36})


def test_the_first_pass_over_a_set_that_fits_is_no_cause(large):
    assert not large("1")


def test_nor_is_a_run_whose_steps_take_longer(large):
    assert not large("0.0001", step_seconds=60)


@pytest.mark.parametrize(("waiting", "decoding", "lines"), [(1, 4, 1), (0, 4, 0), (1, 0.1, 0)])
def test_with_workers_both_the_wait_and_its_cause_count(wait, caplog, waiting, decoding, lines):
    results = (wait(waiting) or Result(step, decoding, {}) for step in range(20))
    assert [wait(1) or step for step in starvation.watch_for_starvation(results, 4, 8, "")] == list(range(20))
    assert caplog.text.count("waits for data") == lines
