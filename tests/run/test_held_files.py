"""Runs beside programs that hold their files, for a moment or for long. The refusals are injected."""

import builtins
import io
import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from kairkit.core import files
from kairkit.run.report import records
from kairkit.run.report.html import read_data
from tests.run.test_best import PLATEAU, best_step, journal, rates
from tests.run.test_resume import events
from tests.support.harness import Process, assert_identical, assignments, draw_photos

WAITING = "waiting_to_replace"
CHANGING = ((os, "replace"), (os, "rename"), (os, "unlink"), (Path, "unlink"), (Path, "rename"))
OPENING = ((builtins, "open"), (io, "open"), (Path, "open"))


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(files, "_PAUSES", (0, 0))
    monkeypatch.setattr(files, "_refused", {})


@contextmanager
def held(*patterns, calls=CHANGING):
    """As a viewer on Windows holds files: they can be read, but neither replaced nor deleted."""

    def guarded(call):
        def refusing(*args, **kwargs):
            for path in (Path(os.path.abspath(a)) for a in args[:2] if isinstance(a, str | Path)):
                if any(map(path.match, patterns)) and path.exists():
                    raise PermissionError(13, "Permission denied", str(path))
            return call(*args, **kwargs)

        return refusing

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in calls:
            patch.setattr(owner, name, guarded(getattr(owner, name)))
        yield


def names(folder):
    found = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return sorted(name for name in found if not name.startswith(("events", "options")))


def test_one_refusal_of_every_file_operation_changes_nothing(project):
    draw_photos(project.folder / "train", 3, (160, 160))  # large enough for the cache
    changes = {"train.keep_last": 2, "train.checkpoint_test": 2}
    starts = [{"train.total_iter": 6}, {"train.total_iter": 8}, {"train.total_iter": 10, "train.best_metric": "ssim"}]
    texts = {"whole": "", "run": ""}
    for number, more in enumerate(starts):
        for task in texts:
            options = {**changes, **more, "task": task}
            if number == 1:  # the remains of a kill
                (project.models(task) / "6_G.pth").write_text("cut off")
                for folder in (project.run(task), project.models(task)):
                    (folder / f".{'0' * 32}.partial").touch()
            if task == "whole":
                texts[task] += project.train(options).ok().text
            else:
                argv, env = ["--opt", "opt.json", *assignments(options)], {"KAIRKIT_CACHE": "cache"}
                texts[task] += Process("tests.support.scanner", argv, project.folder, env).finish().ok().text

    project.assert_same_run(10)
    warnings = {task: [line for line in text.splitlines() if "Warning" in line] for task, text in texts.items()}
    assert len(warnings["run"]) == len(warnings["whole"]) == 2, warnings
    assert names(project.run()) == names(project.run("whole"))
    assert project.metrics() == project.metrics(task="whole") and events(project.run()) == events(project.run("whole"))
    assert journal(project) == json.loads((project.models("whole") / "run.json").read_text())
    assert_identical(project.load("best/best_G.pth"), project.load("best/best_G.pth", "whole"))
    assert read_data(project.run() / "report.html")["state"] == "Finished"
    for operation in ("open train/0.png", "open runs/run/models/run.json", "os.remove runs/run/models/2_G.pth",
                      "os.rename runs/run/models/6_G.pth", "os.rename cache/arrays/..partial"):  # fmt: skip
        assert f"Refused {operation}\n" in texts["run"]


def test_a_held_journal_costs_no_validation(project):
    project.train({**PLATEAU, "task": "whole"}).ok()
    project.train({**PLATEAU, "train.total_iter": 2}).ok()
    with held("models/run.json"):
        assert "run.json is out of date" in project.train({**PLATEAU, "train.total_iter": 6}).ok().text
        assert journal(project)["saved_step"] == 2
        project.train(PLATEAU).ok()
    project.assert_same_run(8)
    assert project.metrics() == project.metrics(task="whole") and len(set(rates(project))) > 2
    assert "already finished" in project.train(PLATEAU).ok().text
    assert journal(project) == json.loads((project.models("whole") / "run.json").read_text())
    assert not (project.models() / WAITING).exists()


def test_better_weights_wait_until_the_old_ones_are_free(project):
    project.train({"train.total_iter": 4}).ok()
    with held("best/best_G.pth"):
        assert "best_G.pth is out of date" in project.train().ok().text
    assert (best_step(project), best_step(project, f"best/{WAITING}")) == (4, 8)
    project.train().ok()
    assert best_step(project) == 8 and not (project.models() / "best" / WAITING).exists()


def test_weights_that_wait_are_the_ones_that_are_set_aside(project):
    project.train({"train.total_iter": 4}).ok()
    with held("best/best_G.pth"):
        project.train().ok()
        project.train({"train.total_iter": 9, "train.best_metric": "ssim"}).ok()
    assert best_step(project, "best/psnr_until_8") == 8


def test_weights_that_wait_are_put_in_place_at_the_next_save(project, monkeypatch):
    def replace_after_step_5(source, target, replace=os.replace):
        if Path(target).match("best/best_G.pth") and Path(target).exists() and max(project.saved_steps()) < 6:
            raise PermissionError(13, "Permission denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_after_step_5)
    project.train({"train.checkpoint_test": 2, "train.total_iter": 4}).ok()
    monkeypatch.setattr("kairkit.run.validation.Validation.finish", lambda *_: None)  # as if killed before its end
    project.train({"train.checkpoint_test": 0}).ok()
    assert best_step(project) == 4


def test_a_held_checkpoint_stays_until_the_next_pruning(project):
    with held("2_G.pth"):
        assert "Step 2 stays until the next pruning" in project.train({"train.keep_last": 1}).ok().text
    assert project.saved_steps() == [2, 8]
    project.train({"train.keep_last": 1, "train.total_iter": 9}).ok()
    assert {path.name[0] for path in project.models().glob("*.pth")} == {"9"}


def test_held_views_cost_only_warnings(project, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    project.train().ok()
    (project.models() / "8_state.pth").unlink()
    monkeypatch.setattr(records.EventsWriter, "flush", refuse)
    with held("report.html", "*_8.png"):
        text = project.train().ok().text
    for warning in ("The report is not up to date", "This validation's pictures", "TensorBoard gets no more"):
        assert text.count(f"Warning: {warning}") == 1
    assert project.saved_steps()[-1] == project.metrics("test")[-1]["step"] == 8


@pytest.mark.parametrize("name", ["run.json", "4_G.pth", "4_state.pth", "metrics.jsonl", "0.png"])
def test_a_file_that_stays_unreadable_is_named_and_not_called_damaged(project, name):
    project.train({"train.total_iter": 4}).ok()
    before = names(project.models())
    with held(name, calls=OPENING):
        outcome = project.train()
    outcome.refused(name, "Permission denied", status=outcome.status or 1)
    assert "damaged" not in outcome.text and names(project.models()) == before


def test_a_held_checkpoint_of_kairs_is_not_moved_aside(project):
    project.train({"train.total_iter": 4}).ok()
    for path in [*project.models().glob("*_state.pth"), project.models() / "run.json"]:
        path.unlink()
    with held("4_G.pth", calls=OPENING):
        project.train().refused("4_G.pth", "Permission denied")
    assert not (project.models() / "damaged").exists()


def test_a_folder_that_turns_read_only_ends_the_run(project, monkeypatch):
    def refuse_in_models(path, *args, open=open, **kwargs):
        if str(path).endswith(".partial") and "models" in Path(path).parts:
            raise PermissionError(13, "Permission denied", str(path))
        return open(path, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", refuse_in_models)
    project.train().refused("Cannot write", "run.json", "Permission denied", status=1)


def test_a_lasting_refusal_is_waited_for_only_a_few_times(project, monkeypatch):
    draw_photos(project.folder / "train", 20)
    pauses = []
    monkeypatch.setattr(files, "time", type("Clock", (), {"sleep": staticmethod(pauses.append)}))
    with held("train/1?.png", calls=OPENING):
        project.train({"datasets.train.skip_unreadable": True}).ok()
    assert len(pauses) == 3 * len(files._PAUSES)


def test_a_file_that_was_refused_for_long_is_waited_for_again_once_it_has_worked():
    answers = iter([False] * 4 + [True, False, True])

    def use(_):
        if not next(answers):
            raise PermissionError

    for _ in range(2):  # three tries, then one
        with pytest.raises(PermissionError):
            files.patiently(use, "run.json")
    for _ in range(2):
        files.patiently(use, "run.json")
    assert next(answers, None) is None


def test_a_refused_write_to_an_open_file_loses_and_repeats_nothing(tmp_path):
    class Locked(io.FileIO):
        refuses = False

        def write(self, data):
            self.refuses = not self.refuses
            if self.refuses:
                raise PermissionError(13, "Permission denied")
            return super().write(data)

    lines = ["short\n", "long" * 10_000 + "\n", "short again\n"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_PatientFile", type("File", (files._PatientFile, Locked), {}))
        with files.open_to_append(tmp_path / "log") as file:
            for line in lines:
                file.write(line)
                file.flush()
    assert (tmp_path / "log").read_text() == "".join(lines)


OWN_SAVE = """
import os
from models.model_plain import ModelPlain

class Own(ModelPlain):
    def save(self, step):
        super().save(step)
        if not os.path.exists("refused"):
            open("refused", "x").close()
            raise PermissionError(13, "Permission denied")
"""


def test_a_tasks_own_save_is_tried_again(project):
    project.write("own.py", OWN_SAVE)
    project.train({"model": "own.py:Own"}).ok()
    assert (project.folder / "refused").exists() and project.saved_steps() == [2, 4, 6, 8]


def test_a_test_of_weights_that_wait_to_be_replaced_says_so(project):
    project.train().ok()
    best = project.models() / "best" / "best_G.pth"
    assert "out of date" not in project.test(None, "--model_path", best).ok().text
    project.write("runs/run/models/best/waiting_to_replace/best_G.pth", "newer")
    assert "out of date" in project.test(None, "--model_path", best).ok().text
