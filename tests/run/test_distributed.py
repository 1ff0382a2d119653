"""Several real processes over gloo."""

import os
import signal
import sys

import psutil
import pytest
import torch

from kairkit.core import devices
from kairkit.core.errors import InputError
from tests.run.test_interruptions import ENDLESS, TROUBLED, WORKERS, assert_all_end, spoilt
from tests.support.harness import ROOT, USER, Process, assert_identical, assignments, free_port
from tests.support.setups import BATCHNORM, GAN, SETUPS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

SMOOTH = {"train.G_lossfn_type": "l2", "train.G_optimizer_type": "sgd", "train.G_optimizer_lr": 0.05}


def assert_equal_within_rounding(project, task="run", labels="GE"):
    for label in labels:
        ours, theirs = (project.load(f"8_{label}.pth", name) for name in (task, "whole"))
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)
    for ours, theirs in zip(project.metrics(task=task), project.metrics(task="whole"), strict=True):
        assert ours.pop("phase") == theirs.pop("phase")
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("ranks", "setup"),
    [
        (2, {"use_static_graph": True}),
        (3, {}),  # more ranks than test images
        (2, {"train.accumulation_steps": 3, "use_static_graph": True}),
        (2, {"model": USER + "AroundTheWrapper"}),
        (2, {**GAN, "netD.norm_type": "spectral", "train.gan_type": "lsgan", "train.D_optimizer_type": "sgd"}),
    ],
)
def test_ranks_reach_the_weights_scores_and_losses_of_one_process(project, ranks, setup):
    project.train({**SMOOTH, **setup, "task": "whole"}).ok()
    outcomes = project.train_on_ranks(ranks, {**SMOOTH, **setup})
    assert_equal_within_rounding(project)
    assert [outcome.text for outcome in outcomes[1:]] == [""] * (ranks - 1)
    assert (project.run() / "train.log").read_text().count("iter:       8, lr") == 1
    assert len(list(project.run().glob("images/*/*_8.png"))) == 2


@pytest.mark.parametrize(
    ("ranks", "setup"),
    [(3, "merge_after"), (2, "kair_style"), (2, "gan"), (3, "gan_fp16_accumulation"), (2, "plain4")],
)
def test_exact_resume_on_several_ranks(project, ranks, setup):
    project.train_on_ranks(ranks, {**SETUPS[setup], "task": "whole"})
    project.train_on_ranks(ranks, {**SETUPS[setup], "train.total_iter": 3})
    project.train_on_ranks(ranks, SETUPS[setup])
    project.assert_same_run(8)


def test_a_run_resumes_on_another_number_of_ranks(project):
    project.train({**SMOOTH, "task": "whole"}).ok()
    project.train_on_ranks(2, {**SMOOTH, "train.total_iter": 4})
    project.train(SMOOTH).ok()
    assert_equal_within_rounding(project)


def test_accumulation_exchanges_gradients_once_a_step(project):
    project.write("counting.py", """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from models.model_plain import ModelPlain

class Counting(ModelPlain):
    def init_train(self):
        super().init_train()
        self.netG.connect()
        self.netG._ddp[0].register_comm_hook(None, lambda state, bucket: self.count(bucket))

    def count(self, bucket):
        self.log_dict["exchanges"] = self.log_dict.get("exchanges", 0) + 1
        return allreduce_hook(None, bucket)
""")  # fmt: skip
    project.train_on_ranks(2, {"model": "counting.py:Counting", "train.accumulation_steps": 3})
    assert project.metrics("train")[-1]["exchanges"] == 8


def test_unused_parameters_need_their_option(project):
    project.replace(netG={"net_type": USER + "SpareLayerNet"})
    project.start_ranks(2)[0].finish().refused("find_unused_parameters", status=1)
    project.close()
    project.train_on_ranks(2, {"find_unused_parameters": True})


def test_sync_batchnorm_says_that_it_needs_gpus(project):
    assert "sync_batchnorm needs GPUs" in project.train_on_ranks(2, {**BATCHNORM, "sync_batchnorm": True})[0].text


def test_a_batch_that_does_not_divide_is_refused(project):
    for rank in project.start_ranks(2, {"datasets.train.dataloader_batch_size": 5}):
        rank.finish().refused("dataloader_batch_size", "2 processes")


def test_a_step_spoilt_on_one_rank_is_skipped_on_all(project):
    project.train_on_ranks(2, {**spoilt(4), "train.checkpoint_save": 1})
    assert_identical(project.load("3_G.pth"), project.load("4_G.pth"))
    assert project.metrics("train")[-1]["skipped"] == 1


def test_a_signal_to_one_rank_stops_all(project):
    ranks = project.start_ranks(2, ENDLESS)
    ranks[0].wait_for("iter:       3")
    os.kill(ranks[1].pid, signal.SIGUSR1)
    assert [rank.finish().status for rank in ranks] == [143, 143]
    assert project.saved_steps() == [project.metrics()[-1]["step"]]


def test_when_a_rank_dies_the_others_end(project, monkeypatch):
    monkeypatch.setenv("TROUBLE", "kill 5 1")
    first, second = project.start_ranks(2, {**TROUBLED, **WORKERS})
    assert second.finish().status == -signal.SIGKILL
    first.finish().refused("Another process of this run has ended", status=1)
    assert project.saved_steps() == [2, 4]


def test_nproc_starts_the_ranks_and_ctrl_c_saves(project):
    running = project.start({**ENDLESS, **WORKERS, "dist": True, "nproc": 2}).wait_for("iter:       3")
    family = psutil.Process(running.pid).children(recursive=True)
    os.killpg(running.pid, signal.SIGINT)
    outcome = running.finish()
    assert (outcome.status, "Traceback" in outcome.text) == (130, False), outcome.text
    assert "Waiting for the 2 processes" in outcome.text
    assert project.saved_steps() == [project.metrics()[-1]["step"]]
    assert_all_end([process for process in family if process.is_running() and "tracker" not in str(process.cmdline())])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_group_is_left_to_abort_the_exit(project):
    project.write("mine.py", """
import atexit, os, pathlib
from models.model_plain import ModelPlain

@atexit.register
def note_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"threads_{os.environ.get('RANK')}.txt").write_text("".join(names))
""")  # fmt: skip
    project.start({"model": "mine.py:ModelPlain", "nproc": 2}).finish().ok()  # the ranks are new interpreters
    assert not any("gloo" in (project.folder / f"threads_{rank}.txt").read_text() for rank in (0, 1))


def test_dist_false_means_false(project):
    assert "processes" not in project.train({"dist": True, "nproc": 2}, "--dist", "False", "--local-rank=0").ok().text


def test_two_nodes_of_torchrun(project):
    project.train({**SMOOTH, "task": "whole"}).ok()
    rendezvous = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    script = [str(ROOT / "main_train.py"), "--opt", "opt.json", *assignments(SMOOTH)]
    agents = [  # the second is the older launcher, which adds --local-rank
        Process(module, [*rendezvous, f"--node_rank={node}", *script], project.folder)
        for node, module in enumerate(["torch.distributed.run", "torch.distributed.launch"])
    ]
    try:
        for agent in agents:
            agent.finish().ok()
    finally:
        for agent in agents:
            agent.process.terminate()
    assert_equal_within_rounding(project)


@pytest.mark.parametrize(
    ("visible", "count", "gpu_ids", "used"),
    [(None, 4, [2, 3], [2, 3]), (None, 2, [0, 1, 2, 3], [0, 1]), ("5,7", 2, [2, 3], [0, 1]), ("", 0, [0], [])],
)
def test_gpu_ids_count_among_the_visible_gpus(monkeypatch, visible, count, gpu_ids, used):
    devices._usable_gpus.cache_clear()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.usable_gpus(gpu_ids) == used
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
    if visible is None:
        with pytest.raises(InputError, match="gpu_ids"):
            devices.usable_gpus([9])
