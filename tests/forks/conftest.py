import shutil
from pathlib import Path

import pytest

from tests.support.harness import Project, draw_photos


class Fork(Project):
    """A copy of `speckle/`, a small project in KAIR's layout. The commands run in it, and name it."""

    def __init__(self, folder):
        shutil.copytree(Path(__file__).with_name("speckle"), folder, ignore=shutil.ignore_patterns("__pycache__"))
        draw_photos(folder / "train", 5)
        draw_photos(folder / "test", 2, size=(37, 42), seed=1)
        self.folder, self.started = folder, []

    def edit(self, name, old, new):
        text = (self.folder / name).read_text(encoding="utf-8")
        assert text.count(old) == 1, old
        self.write(name, text.replace(old, new))

    def add(self, name, methods):
        """Append to a file, which ends with its class."""
        self.write(name, f"{(self.folder / name).read_text(encoding='utf-8')}\n{methods}\n")

    def place(self, name, words):
        """`file, line N` as a message has it, for the last line with these words."""
        lines = (self.folder / name).read_text(encoding="utf-8").splitlines()
        return f"{Path(name)}, line {max(number for number, line in enumerate(lines, 1) if words in line)}"

    def train(self, changes=None, *flags, opt="options/train.json"):
        return super().train(changes, "--project", ".", *flags, opt=opt)

    def test(self, changes=None, *flags, opt="options/train.json"):
        return super().test(changes, "--project", ".", *flags, opt=opt)

    def scores(self, changes=None, *flags, opt="options/train.json"):
        return super().scores(changes, *flags, opt=opt)

    def start(self, changes=None, *flags, env=None, opt="options/train.json"):
        return super().start(changes, "--project", ".", *flags, env=env, opt="options/train.json")

    def assert_resumes(self, changes=None):
        changes = changes or {}
        self.train({**changes, "task": "whole"}).ok()
        self.train({**changes, "train.total_iter": 3}).ok()
        self.train(changes).ok()
        self.assert_same_run(6)


@pytest.fixture
def fork(tmp_path):
    made = Fork(tmp_path / "speckle")
    yield made
    made.close()
