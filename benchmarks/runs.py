"""kairkit's side of the benchmarks: a recipe's options, its task, and a timed run of `main_train.py`."""

import io
import json
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from measure import ROOT, Timing

import main_train
from kairkit.run.progress import Progress
from utils import utils_option


class Recipe(NamedTuple):
    """A file under `options/`, and what `--set` changes in it."""

    name: str
    changes: Mapping[str, Any] = {}

    def but(self, changes: Mapping[str, Any]) -> "Recipe":
        return Recipe(self.name, {**self.changes, **changes})

    def on(self, photos: Path, batch: int, workers: int = 0) -> "Recipe":
        """For restoration on the CPU, without a test set."""
        block = {"dataroot_H": str(photos), "dataloader_batch_size": batch, "dataloader_num_workers": workers}
        return self.but({"gpu_ids": [], "datasets.train": block, "datasets.test": None, "train.manual_seed": 0})

    @property
    def path(self) -> str:
        return str(ROOT / "options" / f"{self.name}.json")

    @property
    def flags(self) -> list[str]:
        return ["--opt", self.path, "--set", *self.assignments]

    @property
    def assignments(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in self.changes.items()]

    def options(self) -> dict[str, Any]:
        layers = utils_option.read_layers(self.path, self.assignments)
        return utils_option.dict_to_nonedict(utils_option.resolve(layers, self.path, is_train=True))


class Outcome(NamedTuple):
    step: Timing
    waiting: float
    """The share of the time that went to waiting for data."""
    psnr: float | None = None


def now() -> Timing:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return Timing.now()


def run_command(script: ModuleType, *arguments: object) -> None:
    """Run a script in this process, silently unless it fails."""
    with redirect_stderr(io.StringIO()) as log, redirect_stdout(log):
        if script.main(list(map(str, arguments))):
            raise RuntimeError(log.getvalue())


def train(recipe: Recipe, warm_up: int, steps: int, after_step: Callable[[int], Any] = bool) -> Outcome:
    """A whole run, of which the `steps` after the warm-up are timed."""
    marks, advance = [], Progress.advance

    def note(progress: Progress, *arguments: Any) -> None:
        advance(progress, *arguments)
        if progress._step in (warm_up, warm_up + steps):
            marks.append((now(), progress._idle.seconds()))
        after_step(progress._step)

    with tempfile.TemporaryDirectory() as root, patch.object(Progress, "advance", note):
        recipe = recipe.but({"path.root": root, "task": "run", "train.total_iter": warm_up + steps})
        run_command(main_train, *recipe.flags)
        last = json.loads(Path(root, "run", "metrics.jsonl").read_text().splitlines()[-1])
    (start, waited), (end, waiting) = marks
    return Outcome(end.since(start, steps), (waiting - waited) / (end.wall - start.wall), last.get("psnr"))
