"""What only a GPU can show. `make gpu-check` runs these, with no package but the core's and pytest."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import kairkit
from kairkit.core import settings
from kairkit.core.backends import Cuda, backend_of
from kairkit.engine.transfers import copied_ahead
from kairkit.engine.wrapper import Wrapper, to_channels_last
from kairkit.media.imageio import read_image
from kairkit.optim.optimizers import OPTIMIZERS
from models.select_model import MODELS
from tests.support.device_cases import LOSSES, NETWORKS, moved, total
from tests.support.harness import USER
from tests.support.pretend_gpu import pretend_gpu
from tests.support.setups import BATCHNORM, SETUPS, tiny_model
from tests.support.stalls import QUIET, between_log_lines, real_stalls, stalls_by_step
from tests.support.tasks import tiny_task
from tests.support.tiny_networks import tiny_network

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
ON_GPU = {"gpu_ids": [0]}
FAST = {**ON_GPU, "train.fast": True}
OWN_HOOK = """
from models.model_plain import ModelPlain

class Own(ModelPlain):
    def after_update(self, step):
        super().after_update(step)
"""


@pytest.fixture(autouse=True)
def gpu(request):
    """Each test begins with torch's own settings, whatever a run before it chose. Gives the pretend GPU, or None."""
    torch.manual_seed(0)
    rehearses = request.config.getoption("--rehearse")
    with pretend_gpu(count=2) if rehearses else settings.kept(settings.ARITHMETIC) as pretended:
        yield pretended if rehearses else None
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def real(request):
    if request.config.getoption("--rehearse"):
        pytest.skip("needs a real GPU")


@pytest.fixture
def two(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize("name", MODELS.entries)
def test_a_task_trains_fast_and_scores_as_on_the_cpu(tmp_path, name):
    project, changes, own_files = tiny_task(name, tmp_path)
    project.train({**changes, **FAST, "train.total_iter": 2}).ok()
    assert "Resuming from step 2" in project.train(changes | FAST).ok().text
    project.test(changes | FAST, *own_files).ok()
    assert project.scores(changes | FAST)["mean"] == pytest.approx(project.scores(changes)["mean"], abs=1e-2)


@pytest.mark.parametrize("name", MODELS.entries)
def test_a_profile_counts_as_on_the_cpu(tmp_path, monkeypatch, name):
    _, changes, _ = tiny_task(name, tmp_path)
    monkeypatch.chdir(tmp_path)
    on_cpu, on_gpu = (kairkit.profile("opt.json", changes | more, seconds=0.1) for more in ({}, ON_GPU))
    assert on_gpu.device != on_cpu.device and on_gpu.passes and on_gpu.not_counted == on_cpu.not_counted
    assert on_gpu.multiply_adds == on_cpu.multiply_adds and "max_memory_allocated" in on_gpu.memory_method


def test_scoring_is_in_true_float32():
    """TF32 keeps 10 bits, and would be off by about 1e-3."""
    task = tiny_model({"fast": True}, **ON_GPU)
    x, weight = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3) / 24
    with task.evaluating():
        found = torch.conv2d(x.to(GPU), weight.to(GPU)).cpu()
    assert (found - torch.conv2d(x.double(), weight.double())).abs().max() < 1e-4


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_agree_with_the_cpu(name):
    network, inputs = NETWORKS[name]()
    with backend_of(GPU).scoring():
        found = copy.deepcopy(network).eval().to(GPU)(*moved(inputs, GPU))
    torch.testing.assert_close(moved(found, "cpu"), network.eval()(*inputs), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [30, 10])
def test_swinir_attends_with_the_fused_kernel_at_any_size(real, width):
    network = tiny_network("swinir", embed_dim=6 * width, num_heads=[6], window_size=8, img_size=16)
    wrapped = Wrapper(network, [GPU], torch.float16, compile=False)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        total(wrapped(torch.rand(2, 3, 16, 16))).backward()
        with torch.no_grad():  # more windows than one call takes
            assert wrapped.eval()(torch.rand(1, 3, 1024, 1024)).isfinite().all()


def test_data_parallel_trains_as_one_gpu_does(project, two):
    project.train({**ON_GPU, "task": "whole"}).ok()
    project.train({"gpu_ids": [0, 1], "train.precision": "bf16"}).ok()
    one, both = (project.metrics("test", task)[-1]["psnr"] for task in ("whole", "run"))
    assert both == pytest.approx(one, abs=0.05)


def test_two_ranks_with_sync_batchnorm_train_as_one_gpu_does(project, real, two):
    project.train({**BATCHNORM, **ON_GPU, "task": "whole"}).ok()
    project.start({**BATCHNORM, "gpu_ids": [0, 1], "dist": True, "sync_batchnorm": True}).finish().ok()
    one, both = (project.metrics("train", task)[-1]["G_loss"] for task in ("whole", "run"))
    assert both == pytest.approx(one, rel=1e-2)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_train_in_half_precision(request, name, precision):
    if "vgg" in name:  # a CPU would take minutes
        request.getfixturevalue("real")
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


@pytest.mark.parametrize("setup", ["gan_fp16_accumulation", "kair_style"])
def test_a_fast_run_with_workers_goes_on_without_a_gpu(project, setup):
    changes = {**SETUPS[setup], "datasets.train.dataloader_num_workers": 2}
    project.train({**changes, **FAST, "train.total_iter": 5}).ok()
    assert "Resuming from step 5" in project.train(changes).ok().text
    assert all(tensor.isfinite().all() for tensor in project.load("8_G.pth").values())


def test_photos_are_restored_as_on_the_cpu(project):
    project.train(BATCHNORM).ok()
    for name, device in (("cpu", {}), ("gpu", ON_GPU)):
        project.test({**BATCHNORM, **device}, "--input", "test", "--output", name, "--tile", 16).ok()
    on_cpu, on_gpu = (read_image(project.folder / name / "0.png").astype(int) for name in ("cpu", "gpu"))
    assert abs(on_cpu - on_gpu).max() <= 1


def stalls_of(project, changes, pretended):
    """In each iteration of the loop between two log lines."""
    with real_stalls() if pretended is None else nullcontext(pretended) as gpu, stalls_by_step(gpu) as steps:
        project.train(changes | QUIET | {"train.G_optimizer_clipgrad": 1}).ok()
    return between_log_lines(steps)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", MODELS.entries)
def test_no_task_waits_between_log_lines(tmp_path, gpu, name, fast):
    project, changes, _ = tiny_task(name, tmp_path)
    assert stalls_of(project, changes | {"train.fast": fast}, gpu) == [[]] * 3


@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS.entries if name != "soap"])
def test_no_optimizer_waits_between_log_lines(project, gpu, optimizer):
    changes = {"train.G_optimizer_type": optimizer, "train.precision": "fp16", "train.accumulation_steps": 2}
    assert stalls_of(project, BATCHNORM | changes, gpu) == [[]] * 3


def test_a_task_with_its_own_after_update_waits_once(project, gpu):
    project.write("own.py", OWN_HOOK)
    assert [len(step) for step in stalls_of(project, BATCHNORM | {"model": "own.py:Own"}, gpu)] == [1] * 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.entries)
def test_skipping_on_the_gpu_gives_the_weights_of_waiting(project, monkeypatch, optimizer, precision):
    changes = QUIET | BATCHNORM | {"datasets.train": {"dataset_type": USER + "Spoilt", "bad_steps": [1, 3]}}
    changes |= {"train": {"G_optimizer_type": optimizer, "precision": precision, "E_decay": 0.9, "deterministic": True}}
    assert "Step 3 was skipped, as G_loss" in project.train(changes).ok().text
    monkeypatch.setattr(Cuda, "runs_ahead", False)
    project.train(changes | {"task": "whole"}).ok()
    project.assert_same_run(5)


def test_the_stopwatch_does_not_wait_for_a_busy_gpu(real):
    work, stopwatch = torch.rand(8192, 8192, device=GPU), backend_of(GPU).stopwatch()
    for _ in range(20):
        work @ work
    stopwatch.start()
    (marker := torch.cuda.Event()).record()
    assert not marker.query()
    stopwatch.stop()
    assert stopwatch.seconds() == 0  # and it has not waited
    torch.cuda.synchronize()
    assert stopwatch.seconds() >= 0 and not stopwatch._spans


def test_batches_copied_ahead_arrive_whole_while_the_gpu_is_busy(real):
    batches = ({"L": torch.full((8, 3, 512, 512), n).pin_memory(), "label": torch.tensor([n])} for n in range(20))
    work, ranges = torch.rand(4096, 4096, device=GPU), []
    for batch in copied_ahead(batches, GPU):
        assert batch["L"].is_cuda and batch["label"].is_cpu
        early = batch["L"].aminmax()  # too early if the copy is not waited for
        work @ work
        ranges.append(torch.stack([*early, *batch["L"].aminmax()]))  # too late if the memory is given away
    assert torch.stack(ranges).tolist() == [[n] * 4 for n in range(20)]


# Last, as compiling takes the longest.
@pytest.mark.parametrize(
    "changes", [{}, {"train.precision": "fp16"}, {"train.compile": True}, {"train.compile": "reduce-overhead"}]
)
def test_fast_scores_as_float32_does(request, project, changes):
    if "train.compile" in changes:
        request.getfixturevalue("real")
    length = {"train.total_iter": 100, "train.G_scheduler_type": "cosine", "train.checkpoint_save": 50}
    project.train({**length, **ON_GPU, "task": "whole"}).ok()
    project.train({**length, **FAST, **changes}).ok()
    exact, fast = (project.metrics("test", task)[-1]["psnr"] for task in ("whole", "run"))
    assert fast == pytest.approx(exact, abs=0.05)
