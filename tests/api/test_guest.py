"""A call leaves its process as it found it."""

import logging
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kairkit
from tests.support.harness import USER

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
SIGNALLING = """
import os, signal, kairkit
from models.model_plain import ModelPlain

class Signalling(ModelPlain):
    signals = []
    def after_update(self, step):
        super().after_update(step)
        for name in self.signals if step == 3 else ():
            signal.raise_signal(getattr(signal, name))

def train(*signals, **changes):
    Signalling.signals = signals
    return kairkit.train("opt.json", {"model": Signalling, **changes})
"""


def test_the_first_calls_of_a_process_leave_no_trace(project):
    program = """
        import logging, os, signal, sys, kairkit
        from PIL import Image

        def state():
            loggers = [logging.getLogger(name) for name in (None, "train", "torch.multiprocessing.spawn")]
            handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
            logs = [(log.level, log.handlers[:], log.propagate, log.disabled) for log in loggers]
            logs += [logging.root.manager.disable, Image.MAX_IMAGE_PIXELS]
            return handlers, logs, dict(os.environ), os.getcwd(), sys.path[:], sys.stdout

        signal.signal(signal.SIGTERM, print)
        before = state()
        assert all(map(callable, (kairkit.train, kairkit.load))) and "torch" not in sys.modules
        result = kairkit.train("opt.json", {"datasets.train.dataloader_num_workers": 1})
        kairkit.load(kairkit.export(result.weights, "onnx"))("test/0.png")
        kairkit.test("opt.json")
        try:
            kairkit.train("opt.json", {"netG.nc": 7})
        except kairkit.InputError:
            print("changed:", [(old, new) for old, new in zip(before, state()) if old != new])
    """
    text = project.python(program, fresh=True).ok().text
    assert "changed: []" in text and text.count("iter:       8, lr") == 1, text


def test_the_programs_draws_and_modes_go_on_and_do_not_reach_the_run(project):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.is_grad_enabled()

    project.train({"task": "whole"}).ok()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert draws(lambda: kairkit.load(kairkit.train("opt.json").weights)) == draws(lambda: None)
    project.assert_same_run(8)


def test_the_programs_default_type_and_autocast_do_not_reach_a_model(project):
    weights, photo = kairkit.train("opt.json").weights, np.random.rand(9, 9)
    expected = kairkit.load(weights)(photo)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            assert np.array_equal(kairkit.load(weights)(photo), expected) and torch.is_autocast_enabled("cpu")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_calls_in_other_threads_take_turns_and_give_the_same_run(project):
    changes = {"model": USER + "Stateful", "datasets.train.dataloader_num_workers": 1}
    project.train({**changes, "task": "whole"}).ok()
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda task: kairkit.train("opt.json", {**changes, "task": task}), "ab"):
            project.assert_same_run(8, result.folder.name)


@pytest.mark.parametrize("level", [logging.WARNING, logging.INFO])
def test_the_programs_logging_decides_what_is_shown_and_not_what_is_kept(project, caplog, capsys, level):
    with caplog.at_level(level):
        kairkit.train("opt.json", {"surprise": 1})
    assert caplog.text.count("unknown key") == 1 and "Params number" not in caplog.text
    assert ("Finished at step 8" in caplog.text) == (level == logging.INFO) and capsys.readouterr().err == ""
    log = (project.run() / "train.log").read_text(encoding="utf-8")
    assert all(words in log for words in ("unknown key", "Params number", "Finished at step 8"))


@posix
def test_a_signal_saves_and_then_reaches_the_program(project):
    program = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
for task, signals in (("run", ["SIGINT"]), ("twice", ["SIGINT", "SIGINT"])):
    try:
        train(*signals, task=task)
    except KeyboardInterrupt:
        print("interrupted", task)
signal.signal(signal.SIGUSR1, lambda *_: print("my handler"))
result = train("SIGUSR1", task="handled")
print("returned", result.step, result.finished, flush=True)
train(), train(task="whole"), train("SIGTERM", task="ended")
"""
    outcome = project.python(SIGNALLING + program)
    assert "interrupted run\ninterrupted twice\nmy handler\nreturned 3 False" in outcome.text
    assert outcome.status == -15 and project.saved_steps("ended") == [2, 3] and project.saved_steps("twice") == [2]
    assert project.saved_steps() == [2, 3, 4, 6, 8]
    project.assert_same_run(8)
