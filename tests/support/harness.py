"""A tiny project on disk, and the commands run on it: in this process, or in real ones."""

import contextlib
import copy
import functools
import importlib
import io
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
import time
import types
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

ROOT = Path(__file__).parents[2]
USER = f"{Path(__file__).with_name('user_tasks.py')}:"  # before the name of a class in that file
STARTUP = Path(__file__).with_name("startup")  # belongs on every PYTHONPATH, for speed
PATIENCE = 240  # seconds after which a process counts as hung

# Processes fork from a server that has torch and the trainer imported, which saves seconds for each.
_FORKS = "forkserver" in multiprocessing.get_all_start_methods()
if _FORKS:
    _CONTEXT = multiprocessing.get_context("forkserver")
    _CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
else:
    _CONTEXT = multiprocessing.get_context("spawn")

TINY = {
    "task": "run",
    "model": "plain",
    "gpu_ids": [],
    "n_channels": 1,
    "path": {"root": "runs"},
    "datasets": {
        "train": {"dataset_type": "dncnn", "dataroot_H": "train", "H_size": 16, "dataloader_batch_size": 6},
        "test": {"dataset_type": "dncnn", "dataroot_H": "test"},
    },
    "netG": {"net_type": "dncnn", "nc": 6, "nb": 3, "act_mode": "R"},
    "train": {
        "G_optimizer_lr": 2e-3,
        "G_optimizer_reuse": True,
        "E_decay": 0.5,
        "manual_seed": 1,
        "total_iter": 8,
        "checkpoint_print": 1,
        "checkpoint_save": 2,
        "checkpoint_test": 4,
    },
}


def draw_photos(folder, count, size=(40, 48), seed=0):
    """Smooth synthetic colour pictures, named 0.png and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        coarse = rng.integers(0, 256, (5, 5, 3), dtype=np.uint8)
        picture = cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)
        (folder / f"{index}.png").write_bytes(cv2.imencode(".png", picture)[1].tobytes())
    return folder


def assignments(changes):
    """`{"train.total_iter": 3}` as `--set` flags."""
    return [word for key, value in (changes or {}).items() for word in ("--set", f"{key}={json.dumps(value)}")]


@dataclass
class Outcome:
    status: int
    text: str

    def ok(self):
        assert self.status == 0, self.text
        return self

    def refused(self, *words, status=2):
        assert self.status == status, self.text
        assert "Traceback" not in self.text, self.text
        message = self.text[self.text.index("Error") :]
        for word in words:
            assert word in message, self.text
        return self


class Process:
    """A command in a process, and a process group, of its own. `script` is a module with a `main`, or a function."""

    def __init__(self, script, argv, folder, env=None):
        self.log = folder / f"output_{time.time_ns()}.txt"
        environment = {**os.environ, **(env or {})}
        self.process = _CONTEXT.Process(target=_run, args=(script, argv, folder, environment, self.log))
        with _inside(ROOT):  # the first start is also the server's, which imports from the working folder
            self.process.start()
        self.pid = self.process.pid

    @property
    def text(self):
        return self.log.read_text(encoding="utf-8") if self.log.exists() else ""

    def wait_for(self, condition):
        """Wait until the output holds a text, or a function returns true."""
        deadline = time.monotonic() + PATIENCE
        while not (condition() if callable(condition) else condition in self.text):
            assert self.process.is_alive(), self.text
            assert time.monotonic() < deadline, self.text
            time.sleep(0.005)
        return self

    def finish(self):
        self.process.join(PATIENCE)
        hung = self.process.is_alive()
        self.process.kill()
        assert not hung, self.text
        return Outcome(self.process.exitcode, self.text)


def _run(script, argv, folder, environment, log):
    if hasattr(os, "setsid"):
        os.setsid()
    os.chdir(folder)
    os.environ.clear()  # the server has kept the variables of the test that started it
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.exit((script if callable(script) else importlib.import_module(script).main)(argv))


def _interpret(printed, words):
    """Do as `python *words > printed` does, in a process that keeps the libraries and forgets all that is ours."""
    os.dup2(os.open(printed, os.O_WRONLY | os.O_APPEND), 1)
    ours = ("kairkit", "models", "data", "utils", "tests")
    for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[name]
    sys.meta_path[:] = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("kairkit.")]

    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    if words[0] == "-c":
        first, code = "", compile(words[1], "<string>", "exec")
    else:
        main.__file__ = words[0]
        first, code = os.path.dirname(words[0]), compile(Path(words[0]).read_bytes(), words[0], "exec")
    libraries = [entry for entry in sys.path if Path(entry) != ROOT and not Path(entry).is_relative_to(ROOT / "tests")]
    sys.path[:] = [first, *os.environ["PYTHONPATH"].split(os.pathsep), *libraries, str(ROOT)]  # as `pip -e` leaves it
    sys.argv[:] = words[:1]
    exec(code, vars(main))


@contextlib.contextmanager
def _inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Project:
    """A working folder with photos and `opt.json`. `changes` are `--set` assignments, as a dict."""

    def __init__(self, folder, options=TINY):
        self.folder = folder
        self.options = copy.deepcopy(options)
        self.started = []
        self.write("opt.json", json.dumps(self.options, indent=1))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def command(self, script, *argv):
        """Run a script's `main` in this process."""
        output, environment = io.StringIO(), dict(os.environ)
        try:
            with _inside(self.folder), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                status = importlib.import_module(script).main([str(word) for word in argv])
        finally:
            os.environ.clear()
            os.environ.update(environment)
        return Outcome(status, output.getvalue())

    def python(self, code, *, as_script=False, path=(ROOT,), fresh=False):
        """Run a program of the user's in another process: from a file, or as a notebook's cell has none.

        Nothing of ours is imported there. torch and other libraries may be, unless the interpreter is to be `fresh`.
        """
        code = textwrap.dedent(code)
        words = [str(self.write("program.py", code))] if as_script else ["-c", code]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, STARTUP]))}
        if _FORKS and not fresh:
            printed = self.write(f"printed_{time.time_ns()}.txt", "")
            done = Process(functools.partial(_interpret, printed), words, self.folder, environment).finish()
            return Outcome(done.status, printed.read_text(encoding="utf-8") + done.text)
        done = subprocess.run(
            [sys.executable, *words], cwd=self.folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
        )
        return Outcome(done.returncode, done.stdout + done.stderr)

    def train(self, changes=None, *flags, opt="opt.json"):
        return self.command("main_train", "--opt", opt, *assignments(changes), *flags)

    def test(self, changes=None, *flags, opt="opt.json"):
        return self.command("main_test", "--opt", opt, *assignments(changes), *flags)

    def scores(self, changes=None, *flags, opt="opt.json"):
        self.test(changes, "--json", "scores.json", *flags, opt=opt).ok()
        return json.loads((self.folder / "scores.json").read_text())

    def start(self, changes=None, *flags, env=None, opt="opt.json"):
        """Start training in a real process."""
        self.started.append(Process("main_train", ["--opt", str(opt), *assignments(changes), *flags], self.folder, env))
        return self.started[-1]

    def start_ranks(self, count, changes=None, opt="opt.json"):
        """Start training in several real processes, with the variables that a launcher sets."""
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return [self.start(changes, env={**shared, "RANK": str(rank)}, opt=opt) for rank in range(count)]

    def train_on_ranks(self, count, changes=None, opt="opt.json"):
        return [rank.finish().ok() for rank in self.start_ranks(count, changes, opt)]

    def close(self):
        for started in self.started:
            started.process.kill()

    def replace(self, **sections):
        """Replace whole sections of the option file, where `--set` would merge."""
        self.options.update(sections)
        self.write("opt.json", json.dumps(self.options, indent=1))

    def run(self, task="run"):
        return self.folder / "runs" / task

    def models(self, task="run"):
        return self.run(task) / "models"

    def saved_steps(self, task="run"):
        return sorted(int(path.name.split("_")[0]) for path in self.models(task).glob("*_state.pth"))

    def load(self, name, task="run"):
        return torch.load(self.models(task) / name, weights_only=True)

    def metrics(self, phase=None, task="run"):
        records = map(json.loads, (self.run(task) / "metrics.jsonl").read_text().splitlines())
        return [record for record in records if phase in (None, record["phase"])]

    def assert_same_run(self, step, task="run", other="whole"):
        """Both runs wrote the same tensors at `step`, bit for bit, and the same figures."""
        names = sorted(path.name for path in self.models(other).glob(f"{step}_*.pth"))
        assert len(names) > 1
        for name in names:
            ours, theirs = self.load(name, task), self.load(name, other)
            if name.endswith("_state.pth"):
                ours, theirs = ({key: state[key] for key in ("parts", "scaler", "skipped")} for state in (ours, theirs))
            assert_identical(ours, theirs, name)
        assert self.metrics("train", task)[-1] == self.metrics("train", other)[-1]


def assert_identical(ours, theirs, where=""):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_identical(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list | tuple):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_identical(one, other, f"{where}/{index}")
    else:
        assert torch.equal(ours, theirs) if isinstance(theirs, torch.Tensor) else ours == theirs, where
