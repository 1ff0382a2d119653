"""A project's option file is its own, and a run is held to the project that made it."""

import json
import shutil

import pytest

from kairkit.config import kair_code
from tests.support.harness import Project

OPTIONS, TASK, NETWORK = "options/train.json", "models/model_speckle.py", "models/network_speckle.py"


def without_the_flag(fork, script, *argv, opt=OPTIONS):
    return fork.command(script, *(["--opt", opt] if opt else []), *argv)


def test_its_code_gets_what_its_parse_gives_and_no_default_of_ours(fork):
    fork.write("options/default.json", '{"train": {"E_decay": 0.9}}')
    fork.edit(OPTIONS, '"manual_seed"', '"G_lossfn_type": "wavelet", "G_optimizer_wdd": [1], "manual_seed"')
    fork.edit(TASK, "self.load()", "self.load(); open('seen.json', 'w').write(__import__('json').dumps(self.opt))")
    text = fork.train({"netG.url": "a://b"}).ok().text
    seen = json.loads((fork.folder / "seen.json").read_text())
    assert seen["netG"] == {"net_type": "dncnn", "width": 5, "url": "a://b", "gain": 0.5}
    assert seen["train"]["G_lossfn_type"] == "wavelet" and seen["train"]["G_optimizer_wdd"] == [1]
    assert not {"E_decay", "G_optimizer_type", "G_optimizer_reuse"} & seen["train"].keys()
    assert "G_optimizer_wdd" not in text and "export CUDA" not in text


@pytest.mark.parametrize(
    "key, value",
    [("train.checkpoint_save", "often"), ("train.total_iter", -1), ("datasets.train.dataloader_batch_size", None)],
)
def test_the_loops_keys_are_checked(fork, key, value):
    fork.train({key: value}).refused(key)


def test_a_change_that_nothing_is_known_to_read_is_a_warning(fork):
    text = fork.train({"netG.widht": 7, "train.keep_last": 2}).ok().text
    assert "netG.widht: is neither" in text and "width" in text and "keep_last" not in text


def test_keys_that_only_its_training_script_reads_are_named(fork):
    fork.write("main_train_x.py", 'raise SystemExit(o["epochs"], o["freeze"], o["sigma"], o["checkpoint_save"])')
    fork.edit(OPTIONS, '"manual_seed"', '"epochs": 3, "freeze": false, "unread": 1, "manual_seed"')
    assert "in place of main_train_x.py, and nothing else reads train.epochs. " in fork.train().ok().text


def test_of_a_repeated_key_the_later_counts_as_in_kair(fork):
    fork.edit(OPTIONS, '"width": 5', '"width": 5, "width": 3')
    assert "netG.width is already set" in fork.train().ok().text
    assert len(fork.load("6_G.pth")["head.weight"]) == 3


def test_a_wrong_folder_is_refused_with_the_right_one(fork):
    fork.command("main_train", "--project", "absent", "--opt", OPTIONS).refused("no such folder")
    fork.command("main_train", "--project", "models", "--opt", OPTIONS).refused(f"Did you mean {fork.folder}?")


def test_without_the_flag_no_code_runs_and_a_warning_points_to_it(fork):
    for name in ("models/select_network.py", "models/select_model.py", "utils/utils_option.py"):
        fork.add(name, "open('ran', 'w').close()")
    text = without_the_flag(fork, "main_train", "--check").text
    assert f"add --project {fork.folder}" in text and "netG.net_type" in text
    assert not (fork.folder / "ran").exists()


def test_only_code_that_kair_never_had_is_warned_of(fork, monkeypatch):
    read = kair_code.reader_of(fork.folder)
    choices = {"model": "plain", "netG": "dncnn", "dataset": "dncnn"}
    known = {kair_code.fingerprint(c) for pair in choices.items() for _, c in kair_code.code_behind(read, *pair)}
    monkeypatch.setattr(kair_code, "_known", lambda: known)
    fork.edit(
        "models/select_network.py", "    else:", '    elif section["net_type"] == "new":\n        pass\n    else:'
    )
    assert "--project" not in without_the_flag(fork, "main_train", "--check").text
    fork.edit("models/select_network.py", 'section["width"]', 'section["breadth"]')
    assert "netG.net_type, in models/select_network.py" in without_the_flag(fork, "main_train", "--check").text


@pytest.mark.parametrize("key", ["width", "upsample_mode"])
def test_a_key_that_a_users_network_does_not_take_points_to_the_flag(fork, tmp_path, key):
    project = Project(tmp_path)
    project.replace(netG={"net_type": f"speckle/{NETWORK}:Net", key: 5})
    text = project.train({f"datasets.{name}.dataroot_H": f"speckle/{name}" for name in ("train", "test")}).ok().text
    assert f"netG.{key}: your network has no argument" in text and "--project" in text


def test_a_run_goes_on_only_with_its_project(fork):
    fork.train({"train.total_iter": 2}).ok()
    without_the_flag(fork, "main_train").refused("holds a run of the project", "--project")
    (saved,) = (fork.run() / "options").glob("*.json")
    without_the_flag(fork, "main_train", opt=saved).refused("never run on a file's word")
    text = fork.train({"train.total_iter": 6}, opt=saved).ok().text
    assert "Finished at step 6" in text and text.count("Changed since") == 1


def test_a_run_without_a_project_is_not_taken_over_by_one(fork):
    without_the_flag(fork, "main_train", "--set", "train.total_iter=2").ok()
    fork.train().refused("trained without --project")


def test_a_project_may_move_but_not_become_another(fork, tmp_path):
    fork.train({"train.total_iter": 2}).ok()
    moved = shutil.copytree(fork.folder, tmp_path / "moved")
    again = ["main_train", "--opt", OPTIONS, "--project", moved, "--set"]
    assert "has changed since" not in fork.command(*again, "train.total_iter=4").ok().text
    other = shutil.copytree(moved, tmp_path / "other")
    (other / NETWORK).write_text((moved / NETWORK).read_text().replace("x + ", "x - "))
    again[4] = other
    fork.command(*again, "train.total_iter=6").refused("other code", NETWORK)


def test_an_edit_is_named_by_a_resume_and_by_a_test(fork):
    fork.train({"train.total_iter": 2}).ok()
    fork.edit(NETWORK, "x + ", "0.9 * x + ")
    text = fork.test({"netG.gain": 2}).ok().text
    assert f"has now, in {NETWORK}" in text and "trained with netG.gain 0.5, but the options say 2" in text
    assert f"changed since the checkpoint, in {NETWORK}" in fork.train().ok().text


@pytest.mark.parametrize(
    "statement, file",
    [
        ("from utils import late", "utils/late.py"),
        ("from .late import y", "models/late.py"),
        ("import late", "late.py"),
    ],
)
def test_so_is_an_edit_of_a_file_that_a_method_imports(fork, statement, file):
    fork.write(file, "y = 1")
    fork.write("models/network_other.py", "x = 1")
    fork.add("models/select_network.py", "        import models.network_other")
    fork.edit(NETWORK, "        return x", f"        {statement}\n        return x")
    fork.train({"train.total_iter": 2}).ok()
    for name in (file, "models/network_other.py"):
        fork.write(name, "y = 22")
    assert f"has now, in {file}." in fork.test().ok().text
    assert f"changed since the checkpoint, in {file}." in fork.train().ok().text


@pytest.mark.parametrize("saves_by_itself", [False, True])
def test_its_weights_are_not_run_by_our_code(fork, saves_by_itself):
    if saves_by_itself:
        own = 'torch.save(self.netG.module.state_dict(), f"{self.save_dir}/{iter_label}_G.pth")'
        fork.edit(TASK, 'self.save_network(self.save_dir, self.netG, "G", iter_label)', own)
    fork.assert_resumes()
    weights = fork.models() / "6_G.pth"
    without_the_flag(fork, "main_test").refused("--project")
    without_the_flag(fork, "main_test", "--model_path", weights, "--input", "test", opt=None).refused("--project")
    without_the_flag(fork, "main_export", "--model_path", weights, "--format", "onnx", opt=None).refused("--project")
    fork.test().ok()
