"""Every registered task and network on a pretend GPU, and that pretence itself."""

import copy

import pytest
import torch

from kairkit.core.nested import map_tensors
from kairkit.engine.wrapper import Wrapper
from models.select_model import MODELS
from tests.support.device_cases import LOSSES, NETWORKS, moved, total
from tests.support.exporting import run_export
from tests.support.pretend_gpu import DeviceFault, pretend_gpu
from tests.support.setups import SETUPS
from tests.support.tasks import tiny_task

HARDWARE = {  # the kind and number of GPUs, and the options that choose them
    "cuda": ("cuda", 1, {"gpu_ids": [0], "train.fast": True}),
    "DataParallel": ("cuda", 2, {"gpu_ids": [0, 1]}),
    "mps": ("mps", 1, {"device": "mps", "train.fast": True}),
}
FAST = HARDWARE["cuda"][2]


@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize("name", MODELS.entries)
def test_a_task_trains_resumes_scores_predicts_and_exports(tmp_path, name, hardware):
    project, changes, own_files = tiny_task(name, tmp_path)
    kind, count, chosen = HARDWARE[hardware]
    with pretend_gpu(kind, count) as gpu:
        project.train(changes | chosen | {"train.total_iter": 2}).ok()
        assert "Resuming from step 2" in project.train(changes | chosen).ok().text
        if hardware == "cuda" or name in ("gan", "moco"):  # elsewhere, the tasks that keep the most state
            project.train(changes | chosen | {"task": "whole", "train.checkpoint_test": 0}).ok()
            project.assert_same_run(4)
        scores = project.scores(changes | chosen)["mean"]
        project.test(changes | chosen, *own_files).ok()
        run_export(project, "fused", "--opt", "opt.json", changes=changes | chosen).ok()
    assert gpu.convolutions and {convolution.device.type for convolution in gpu.convolutions} == {kind}
    assert any((tmp_path / "out").iterdir())
    assert project.scores(changes)["mean"] == pytest.approx(scores, abs=1e-3)


OTHER_SETUPS = {
    **{name: SETUPS[name] for name in ("accumulation", "merge_at", "kair_style", "stateful", "gan_fp16_accumulation")},
    **{name: {"train.G_optimizer_type": name} for name in ("sgd", "lars", "muon")},
    "regularizers": {"train.G_regularizer_orthstep": 3, "train.G_regularizer_clipstep": 3},
    "ssim, tiles and x8": {"train.G_lossfn_type": "ssim", "test": {"tile": 24, "tile_overlap": 4, "x8": True}},
}


@pytest.mark.parametrize("setup", OTHER_SETUPS)
def test_a_run_moves_from_the_cpu_to_the_strictest_gpu_and_back(project, setup):
    changes = OTHER_SETUPS[setup] | {"train.fast": True}
    project.train(changes | {"train.total_iter": 2}).ok()
    with pretend_gpu("mps"):
        project.train(changes | {"device": "mps", "train.total_iter": 6}).ok()
    assert "Resuming from step 6" in project.train(changes).ok().text


@pytest.mark.parametrize("setup", ["kair_style", "stateful", "merge_at", "fp16"])
def test_a_run_on_a_gpu_resumes_exactly(project, setup):
    with pretend_gpu():
        for length in ({"task": "whole"}, {"train.total_iter": 5}, {}):
            project.train(SETUPS[setup] | FAST | length).ok()
    project.assert_same_run(8)


@pytest.mark.parametrize("hardware", ["DataParallel", "mps"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_the_cpus_result_and_trains(name, hardware):
    (network, inputs), (kind, count, _) = NETWORKS[name](), HARDWARE[hardware]
    inputs = map_tensors(inputs, lambda x: torch.cat([x, x.flip(-1)]) if len(x) > 1 else x)  # two for each BatchNorm
    with torch.no_grad():
        network(*inputs)  # spectral norms begin far off
    expected = copy.deepcopy(network).eval()(*inputs)
    with pretend_gpu(kind, count):
        devices = [torch.device(kind, index) for index in range(count)]
        wrapped = Wrapper(network, devices, torch.bfloat16, compile=False)
        found = moved(wrapped.eval()(*moved(inputs, devices[0])), "cpu")
        if "vgg" not in name:  # too slow in half precision
            total(wrapped.train()(*moved(inputs, devices[0]))).backward()
    if name == "zsgnet":  # each GPU returns the anchors
        found = (*found[:2], found[2][:1])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_moco_leaves_each_gpus_batchnorm_two_keys(tmp_path):
    project, changes, _ = tiny_task("moco", tmp_path)
    changes |= {"gpu_ids": [0, 1], "netG.projector_style": "batchnorm", "train.key_batches": 8, "train.total_iter": 1}
    with pretend_gpu(count=2):
        project.train(changes).ok()


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_stays_on_the_device(name):
    with pretend_gpu("mps"):
        x = torch.rand(2, 3, 4, 4, device="mps", requires_grad=True)
        assert torch.autograd.grad(LOSSES[name](x), x)[0].is_mps


PLANTED = """
import torch
from models.model_plain import ModelPlain

class Planted(ModelPlain):
    def {}:
        {}
"""


@pytest.mark.parametrize(
    ("hardware", "method", "body", "fault"),
    [
        ("cuda", "netG_forward(self)", "self.E = self.netG(self.L) * torch.ones(1)", "on cuda:0 and cpu"),
        ("cuda", "current_scores(self)", "return {'psnr': self.E.numpy().mean()}", "numpy"),
        ("cuda", "save(self, step)", "torch.save(self.netG.state_dict(), 'G.pth')", "saved on its GPU"),
        ("DataParallel", "netG_forward(self)", "self.E = self.netG(self.L).to(1) + self.L", "cuda:1 and cuda:0"),
        ("mps", "netG_forward(self)", "self.E = self.netG(self.L).double().float()", "no float64"),
    ],
)
def test_a_planted_fault_is_caught_that_a_cpu_lets_pass(project, hardware, method, body, fault):
    project.write("planted.py", PLANTED.format(method, body))
    kind, count, chosen = HARDWARE[hardware]
    if hardware != "DataParallel":
        project.train({"model": "planted.py:Planted", "task": "cpu"}).ok()
    with pretend_gpu(kind, count), pytest.raises(DeviceFault, match=fault):
        project.train({"model": "planted.py:Planted", **chosen})


@pytest.mark.parametrize(
    ("action", "reads", "copies"),
    [
        (lambda x: float(x.sum()), 1, 0),
        (lambda x: x.cpu(), 1, 0),
        (lambda x: x[x > 0], 1, 0),
        (lambda x: x[[0, 2]], 0, 1),
        (lambda x: x[None][:, (0, 2)], 0, 1),
        (lambda x: x[: x.argmax()], 1, 0),
        (lambda x: x.__setitem__(x.argsort(), 1.0), 0, 1),
        (lambda x: x.__setitem__(0, 1.0), 0, 1),
        (lambda x: x.__setitem__(x > 0, 1.0), 0, 0),
        (lambda x: x.add(x, alpha=x[0]), 1, 0),
        (lambda x: torch.arange(x.argmax(), device=x.device), 1, 0),
        (lambda x: x.repeat_interleave(x.argsort()), 1, 0),
        (lambda x: x.repeat_interleave(2), 0, 0),
        (lambda x: torch.linalg.svd(x[None]), 1, 0),
        (lambda x: x + torch.tensor([1.0], device=x.device), 0, 1),
        (lambda x: x.copy_(torch.ones(3)), 0, 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True) * x[1:].sum() * torch.tensor(2), 0, 0),
    ],
)
def test_stalls_are_counted(action, reads, copies):
    with pretend_gpu() as gpu:
        action(torch.rand(3, device="cuda"))
    assert (len(gpu.waits), len(gpu.blocking_copies)) == (reads, copies)
