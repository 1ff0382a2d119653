"""What only a GPU can show. `make gpu-check` runs these, without network and without reference data."""

import copy
import warnings

import pytest
import torch

from kairkit.engine.transfers import copied_ahead
from kairkit.engine.wrapper import Wrapper, to_channels_last
from kairkit.media.imageio import read_image
from tests.run.test_resume import BATCHNORM, SETUPS
from tests.run.test_training import BATCH, tiny_model
from tests.support.device_cases import LOSSES, NETWORKS, moved, total

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
ON_GPU = {"gpu_ids": [0]}
FAST = {**ON_GPU, "train.fast": True}


@pytest.fixture(autouse=True)
def plain_float32():
    """Without TF32, and each test without the global settings that a run before it chose."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        yield
    torch.set_float32_matmul_precision("highest")
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_agree_with_the_cpu(name):
    network, inputs = NETWORKS[name]()
    found = copy.deepcopy(network).eval().to(GPU)(*moved(inputs, GPU))
    torch.testing.assert_close(moved(found, "cpu"), network.eval()(*inputs), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_train_in_half_precision(name, precision):
    network, inputs = NETWORKS[name]()
    to_channels_last(network)
    total(Wrapper(network, [GPU], precision, compile=False)(*moved(inputs, GPU))).backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert gradients and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", LOSSES)
def test_losses_have_gradients(name):
    x = torch.rand(2, 3, 4, 4, device=GPU, requires_grad=True)
    assert torch.autograd.grad(LOSSES[name](x), x)[0].isfinite().all()


@pytest.mark.parametrize("setup", ["plain", "fast", "fp16", "bf16", "accumulation", "merge_at", "kair_style"])
def test_a_deterministic_run_resumes_exactly(project, setup):
    changes = {**SETUPS[setup], **ON_GPU, "train.deterministic": True}
    project.train({**changes, "task": "whole"}).ok()
    project.train({**changes, "train.total_iter": 5}).ok()
    project.train(changes).ok()
    project.assert_same_run(8)


@pytest.mark.parametrize("setup", ["gan", "gan_fp16_accumulation", "plain2", "plain4", "kair_style"])
def test_each_task_trains_fast_and_goes_on_without_a_gpu(project, setup):
    changes = {**SETUPS[setup], "datasets.train.dataloader_num_workers": 2}
    project.train({**changes, **FAST, "train.total_iter": 5}).ok()
    assert "Resuming from step 5" in project.train(changes).ok().text
    assert all(tensor.isfinite().all() for tensor in project.load("8_G.pth").values())


@pytest.mark.parametrize(
    "changes", [{}, {"train.precision": "fp16"}, {"train.compile": True}, {"train.compile": "reduce-overhead"}]
)
def test_fast_scores_as_float32_does(project, changes):
    length = {"train.total_iter": 100, "train.G_scheduler_type": "cosine", "train.checkpoint_save": 50}
    project.train({**length, **ON_GPU, "task": "whole"}).ok()
    project.train({**length, **FAST, **changes}).ok()
    exact, fast = (project.metrics("test", task)[-1]["psnr"] for task in ("whole", "run"))
    assert fast == pytest.approx(exact, abs=0.05)


def test_photos_are_restored_as_on_the_cpu(project):
    project.train(BATCHNORM).ok()
    for name, device in (("cpu", {}), ("gpu", ON_GPU)):
        project.test({**BATCHNORM, **device}, "--input", "test", "--output", name, "--tile", 16).ok()
    on_cpu, on_gpu = (read_image(project.folder / name / "0.png").astype(int) for name in ("cpu", "gpu"))
    assert abs(on_cpu - on_gpu).max() <= 1


def test_a_step_waits_for_the_gpu_once():
    task = tiny_model({"fast": True, "precision": "bf16", "E_decay": 0.9, "G_optimizer_clipgrad": 1}, **ON_GPU)
    batch = moved(BATCH, GPU)
    task.train_step(batch, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            task.train_step(batch, 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_batches_copied_ahead_arrive_whole_while_the_gpu_is_busy():
    batches = ({"L": torch.full((8, 3, 512, 512), n).pin_memory(), "label": torch.tensor([n])} for n in range(20))
    work, ranges = torch.rand(4096, 4096, device=GPU), []
    for batch in copied_ahead(batches, GPU):
        assert batch["L"].is_cuda and batch["label"].is_cpu
        early = batch["L"].aminmax()  # too early if the copy is not waited for
        work @ work
        ranges.append(torch.stack([*early, *batch["L"].aminmax()]))  # too late if the memory is given away
    assert torch.stack(ranges).tolist() == [[n] * 4 for n in range(20)]
