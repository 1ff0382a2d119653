"""A project built on KAIR trains with its own code, and gains what our loop gives."""

import os
import sys

import pytest
import torch

import kairkit
from kairkit.config import kair_code
from tests.support.harness import assert_identical

BASE, TASK, NETWORK = "models/model_base.py", "models/model_speckle.py", "models/network_speckle.py"
DATASET = "data/dataset_speckle.py"
LOGGED = 'self.log_dict["G_loss"] = loss.item()'


def test_its_own_network_trains_validates_and_loads_in_its_own_script(fork):
    fork.train().ok()
    assert fork.load("6_G.pth")["head.weight"].shape == (5, 1, 3, 3)
    assert [record["step"] for record in fork.metrics() if "psnr" in record] == [2, 4, 6]
    assert [record["lr"] for record in fork.metrics("train")] == [0.01] * 2 + [0.005] * 4
    assert (fork.run() / "report.html").is_file() and (fork.run() / "images/0/0_6.png").is_file()
    script = """
        import torch
        from models.network_speckle import Net
        Net(5).load_state_dict(torch.load("runs/run/models/6_G.pth"), strict=True)
    """
    fork.python(script, path=()).ok()


def test_a_resume_is_exact_though_the_project_saves_only_its_network(fork):
    fork.assert_resumes()


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_workers_give_the_same_samples(fork, method):
    if method == "fork" and sys.platform != "linux":
        pytest.skip("forking is Linux's way")
    fork.train({"task": "whole"}).ok()
    workers = {"datasets.train.dataloader_num_workers": 2, "datasets.train.dataloader_start_method": method}
    fork.start(workers).finish().ok()
    fork.assert_same_run(6)


def test_a_pool_of_patches_is_drawn_anew_as_by_kairs_script(fork, monkeypatch):
    monkeypatch.setattr("data.patch_pool.STEPS_PER_POOL", 2)
    fork.edit("data/select_dataset.py", '== "dncnn"', 'in ("dncnn", "dnpatch")')
    fork.add(DATASET, "    def update_data(self):\n        self.paths = random.choices(self.paths_of_all, k=5)")
    fork.edit(DATASET, "self.paths = utils", "self.paths = self.paths_of_all = utils")
    fork.train({"task": "fixed", "train.checkpoint_save": 1}).ok()
    fork.assert_resumes({"datasets.train.dataset_type": "dnpatch", "train.checkpoint_save": 1})
    assert_identical(fork.load("1_G.pth"), fork.load("1_G.pth", "fixed"))
    assert not torch.equal(fork.load("2_G.pth")["head.weight"], fork.load("2_G.pth", "fixed")["head.weight"])


def test_a_choice_for_each_batch_by_counting_samples_resumes(fork):
    counting = """
        if self.count % self.opt["dataloader_batch_size"] == 0:
            self.count, self.factor = 1, random.random()
        level = self.factor * np.random"""
    fork.edit(DATASET, "        level = np.random", counting)
    fork.edit(DATASET, "self.opt = opt", 'self.opt, self.count = {"dataloader_batch_size": 9, "sigma": 1, **opt}, 0')
    fork.assert_resumes()
    assert "will not be exact" not in (fork.run() / "train.log").read_text(encoding="utf-8")


@pytest.mark.parametrize("draw", ["np.random.default_rng().random()", "(self.__dict__.update(n=self.n + 1) or self.n)"])
def test_samples_that_cannot_be_repeated_are_warned_of(fork, draw):
    fork.edit(DATASET, "level = np.random", f"level = {draw} * np.random")
    fork.edit(DATASET, "self.opt = opt", "self.opt, self.n = opt, 0")
    assert f"{fork.place(DATASET, 'def __getitem__')}: the same index and seeds" in fork.train().ok().text


def test_samples_may_be_tuples(fork):
    fork.train({"task": "whole"}).ok()
    fork.edit(DATASET, '{"L": L, "H": H, "level": torch.tensor([level]), "H_path": self.paths[index]}', "L, H")
    fork.edit(TASK, 'data["L"].to(self.device), data["H"].to(self.device)', "data")
    fork.train().ok()
    assert_identical(fork.load("6_G.pth"), fork.load("6_G.pth", "whole"))
    assert fork.metrics()[-1]["psnr"] == fork.metrics(task="whole")[-1]["psnr"]


def test_a_warning_in_its_step_is_shown_once(fork):
    fork.edit(TASK, LOGGED, f"{LOGGED}; __import__('warnings').warn('old ' + 'way')")
    text = fork.start({"train.total_iter": 30, "train.checkpoint_save": 0, "train.checkpoint_test": 0}).finish().text
    assert 1 <= text.count("old way") <= 2 and "scheduler.step" not in text  # an import may reset the filters


def test_another_network_under_the_averages_name_is_refused(fork):
    fork.edit(TASK, "define_G(opt))", "define_G(opt))\n        self.netE = torch.nn.Conv2d(1, 4, 3)")
    fork.train().refused(fork.place(TASK, "def __init__"), "moving average")


def test_names_that_numpy_has_dropped_still_work_also_in_workers(fork):
    fork.edit(DATASET, "random.randrange(8)", "np.int(np.float(random.randrange(8)))")
    workers = {"datasets.train.dataloader_num_workers": 1, "datasets.train.dataloader_start_method": "spawn"}
    fork.start(workers).finish().ok()
    assert fork.saved_steps()[-1] == 6


def wrap_in_the_old_way(fork):
    fork.edit(BASE, "def model_to_device", "def unused")
    fork.edit(TASK, "self.model_to_device(define_G(opt))", "torch.nn.DataParallel(define_G(opt).cuda())")


@pytest.mark.parametrize("is_old", [False, True])
def test_two_ranks_learn_what_one_does_and_resume(fork, is_old):
    if is_old:
        wrap_in_the_old_way(fork)
    fork.edit(NETWORK, "Dropout(0.1)", "Identity()")  # each rank draws for itself
    fork.edit(TASK, "(loss / self.usual_loss)", "loss")
    fork.train({"task": "alone"}).ok()
    fork.train_on_ranks(2, {"task": "whole"})
    torch.testing.assert_close(fork.load("6_G.pth", "whole"), fork.load("6_G.pth", "alone"))
    fork.train_on_ranks(2, {"train.total_iter": 3})
    fork.train_on_ranks(2) if is_old else fork.start({"nproc": 2}).finish().ok()  # spawning is slow, and tried once
    fork.assert_same_run(6)


def test_asking_for_cuda_in_any_way_gives_the_runs_device(fork):
    fork.train({"task": "whole"}).ok()
    wrap_in_the_old_way(fork)
    fork.edit(TASK, 'data["L"].to(self.device)', 'data["L"].cuda(non_blocking=True) + torch.zeros(1, device="cuda:0")')
    fork.edit(TASK, 'data["H"].to(self.device)', 'data["H"].to(torch.device("cuda"))')
    fork.train().ok()
    assert_identical(fork.load("6_G.pth"), fork.load("6_G.pth", "whole"))


def test_a_changed_method_that_ours_replaces_is_named_and_kairs_own_is_not(fork, monkeypatch):
    methods = kair_code.methods_of_base(kair_code.reader_of(fork.folder)(BASE))
    known = {kair_code.fingerprint(methods[name]) for name in ("model_to_device", "load_network")}
    monkeypatch.setattr(kair_code, "_known", lambda: known)
    fork.edit(BASE, "strict=True):", 'strict=True):  # a comment\n        """A docstring."""')
    fork.train().ok()
    log = (fork.run() / "train.log").read_text(encoding="utf-8")
    assert f"{fork.place(BASE, 'def save_network')}: the project has changed save_network()" in log
    assert "model_to_device" not in log and "load_network" not in log


def test_a_changed_method_that_bears_on_learning_stays(fork):
    fork.add(BASE, "    def update_learning_rate(self, n):\n        self.G_optimizer.param_groups[0]['lr'] = 0.01 / n")
    assert "changed update_learning_rate(), so its version is used" in fork.train().ok().text
    assert [record["lr"] for record in fork.metrics("train")] == pytest.approx([0.01 / n for n in range(1, 7)])


def test_lists_arrays_and_texts_in_the_log_are_borne(fork):
    extras = """
        self.log_dict.update(pair=[1, 2], grid=torch.tensor([[1.0, 4.0]]).numpy(), each=torch.ones(3), note="warm")
        self.log_dict.setdefault("history", []).append(current_step)
    """
    fork.edit(TASK, LOGGED, LOGGED + extras.rstrip())
    fork.assert_resumes({"train.checkpoint_print": 2})
    last = fork.metrics("train")[-1]
    assert [last.get(name) for name in ("pair", "grid", "each", "note", "history")] == [1.5, 2.5, 1, None, 5.5]


def test_a_key_of_accumulation_is_left_to_a_project_that_adds_up_gradients_itself(fork):
    fork.edit(TASK, "        self.G_optimizer.zero_grad()\n", "")
    own = 'if current_step % self.opt["train"]["accumulation_steps"] == 0:\n            self.G_optimizer.step()\n'
    fork.edit(TASK, "self.G_optimizer.step()\n", f"{own}            self.G_optimizer.zero_grad()\n")
    fork.edit("options/train.json", '"manual_seed"', '"accumulation_steps": 2, "manual_seed"')
    fork.assert_resumes()
    assert "train.accumulation_steps is left to the project" in fork.train().ok().text


def test_a_step_that_is_not_finite_is_skipped(fork):
    fork.edit(TASK, "(loss / self.usual_loss)", "(loss / (current_step != 3))")
    assert "left out: 1 of" in fork.train({"train.checkpoint_save": 1}).ok().text
    assert_identical(fork.load("3_G.pth"), fork.load("2_G.pth"))


@pytest.mark.parametrize(
    "file, old, new, words, status",
    [
        (NETWORK, "self.head(x)", "self.hed(x)", ["AttributeError", "hed"], 1),
        (NETWORK, "from torch import nn", "import absent_package", ["absent_package", "Install"], 2),
        (NETWORK, "self.gain = gain", "self.gain = = gain", ["SyntaxError"], 2),
        (TASK, "def feed_data(self, data)", "def feed_data(self, data, epoch)", ["feed_data()", "1 argument,"], 2),
        (TASK, "(self, current_step)", "(self, current_step, epoch)", ["only the step"], 2),
        (TASK, "self.log_dict, self.usual_loss = {}", "self.state, self.usual_loss = {}", ["`state`"], 1),
        (BASE, "class ModelBase:", "class ModelBase(torch.nn.Module):", ["torch.nn.Module"], 2),
    ],
)
def test_what_cannot_be_borne_is_told_with_its_file_and_line(fork, file, old, new, words, status):
    fork.edit(file, old, new)
    fork.train().refused(fork.place(file, new), *words, status=status)


def test_a_failure_in_a_worker_is_told_with_its_file_and_line(fork):
    fork.edit(DATASET, "randrange(8)", "randrange(0)")
    outcome = fork.start({"datasets.train.dataloader_num_workers": 1}).finish()
    outcome.refused(fork.place(DATASET, "randrange"), status=1)


def test_nothing_of_ours_stands_in_for_a_file_that_the_project_lacks(fork):
    fork.edit("models/select_network.py", "network_speckle import Net", "network_dncnn import DnCNN as Net")
    fork.train().refused("models.network_dncnn")


def test_a_check_takes_a_step_and_writes_nothing(fork):
    before = set(fork.folder.rglob("*"))
    assert "one step ran (G_loss" in fork.train(None, "--check").ok().text
    assert set(fork.folder.rglob("*")) == before


def test_calls_take_a_project_and_leave_the_programs_modules_alone(fork, monkeypatch):
    import models.model_base as ours

    monkeypatch.chdir(fork.folder)
    path, environment = list(sys.path), dict(os.environ)
    result = kairkit.train("options/train.json", project=fork.folder)
    assert kairkit.test("options/train.json", project=".").mean["psnr"] == pytest.approx(result.scores["psnr"])
    restore, photo = kairkit.load(options="options/train.json", project="."), torch.rand(1, 20, 20)
    assert sys.modules["models.model_base"] is ours and (sys.path, dict(os.environ)) == (path, environment)
    with torch.no_grad():
        torch.testing.assert_close(restore(photo), restore.task.netG.eval()(photo[None])[0].clamp(0, 1))
    assert kairkit.export(format="safetensors", options="options/train.json", project=".").is_file()
    with pytest.raises(kairkit.InputError, match="`project`"):
        kairkit.load(result.weights)
