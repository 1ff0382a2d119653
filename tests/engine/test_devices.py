"""What each kind of device is given, as far as a pretend GPU can tell."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import kairkit
from kairkit.core import devices, ranks, settings
from kairkit.core.backends import BACKENDS
from kairkit.engine.wrapper import Wrapper
from kairkit.nn.synced import sync_batchnorm
from models.network_spandrel import SpandrelNetwork
from tests.support.device_cases import NETWORKS, moved, total
from tests.support.harness import assert_identical
from tests.support.pretend_gpu import pretend_gpu
from tests.support.setups import BATCH, BATCHNORM, tiny_model
from tests.support.tasks import tiny_task
from tests.support.tiny_networks import inputs_for, tiny_network

GPUS = [torch.device("cuda", index) for index in range(3)]
OWN_PREDICT = """
import torch
from models.model_plain import ModelPlain

class Own(ModelPlain):
    def predict(self, request):
        self.netG(torch.rand(1, 1, 8, 8))
        return 0
"""
cudnn = torch.backends.cudnn


def synced(network, monkeypatch):
    """As one of two ranks wraps it."""
    with pretend_gpu():
        task = tiny_model(gpu_ids=[0], sync_batchnorm=True)
        monkeypatch.setattr(ranks, "get_world_size", lambda: 2)
        return task.model_to_device(network).module.cpu()


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050", "regnety_002", "resnet10t"])
def test_sync_batchnorm_keeps_timms_activations(monkeypatch, name):
    network, x = pytest.importorskip("timm").create_model(name), torch.rand(4, 3, 32, 32)
    ours = synced(copy.deepcopy(network), monkeypatch)
    norms = [layer for layer in ours.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    assert norms and all(isinstance(layer, nn.SyncBatchNorm) for layer in norms)
    assert torch.equal(ours.forward_features(x), network.forward_features(x))
    assert_identical(ours.state_dict(), network.state_dict())


def test_sync_batchnorm_keeps_hooks_and_names_a_layer_that_it_cannot_convert(monkeypatch, caplog):
    class Gated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).sigmoid()

    network, x = nn.Sequential(nn.BatchNorm2d(2), Gated(2)), torch.rand(4, 2, 3, 3)
    network[0].register_forward_hook(lambda layer, inputs, output: output.square())
    ours = synced(copy.deepcopy(network), monkeypatch)
    assert [type(layer) for layer in ours] == [nn.SyncBatchNorm, Gated] and torch.equal(ours(x), network(x))
    assert "sync_batchnorm leaves out Gated" in caplog.text


def test_sync_batchnorm_keeps_a_subclasss_methods_and_waits_for_a_lazy_layer():
    class Frozen(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    ours = nn.Sequential(Frozen(2), nn.LazyBatchNorm2d())
    assert sync_batchnorm(ours) == []
    ours.train()(torch.rand(4, 2, 3, 3))
    assert [(type(layer).forward, layer.training) for layer in ours] == [(nn.SyncBatchNorm.forward, t) for t in (0, 1)]


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_data_parallel_keeps_the_precision_in_every_replica(precision):
    with pretend_gpu(count=2) as gpu:
        output = Wrapper(nn.Conv2d(1, 1, 3), GPUS[:2], precision, compile=False)(BATCH["L"])
    assert {(c.device, c.dtype) for c in gpu.convolutions} == {(device, precision) for device in GPUS[:2]}
    assert output.dtype == torch.float32


def test_data_parallel_trains_to_the_weights_of_one_gpu(project):
    project.train({"task": "whole"}).ok()
    with pretend_gpu(count=2):
        project.train({"gpu_ids": [0, 1]}).ok()
    torch.testing.assert_close(project.load("8_G.pth"), project.load("8_G.pth", "whole"))


def test_data_parallel_says_what_it_ignores(project):
    with pretend_gpu(count=2):
        text = project.train({"gpu_ids": [0, 1], "train.compile": "reduce-overhead", "sync_batchnorm": True}).ok().text
    for key in ("train.compile", "sync_batchnorm"):
        assert text.count(f'{key} does nothing under DataParallel. Set "dist": true') == 1


class Scaled(nn.Conv2d):
    def forward(self, x, gain, *, shift):
        return super().forward(x) * gain + shift


@pytest.mark.parametrize(("samples", "gains"), [(1, 1), (2, 2), (4, 4), (4, 1)])
def test_data_parallel_takes_small_batches_keywords_and_shared_inputs(samples, gains):
    network, x, gain = Scaled(1, 1, 1), torch.rand(samples, 1, 2, 2), torch.rand(gains, 1, 1, 1)
    expected = network(x, gain, shift=3)
    with pretend_gpu(count=3):
        found = Wrapper(network, GPUS, torch.float32, compile=False)(x, gain, shift=3).cpu()
    torch.testing.assert_close(found, expected)


def test_one_gpu_gets_inputs_from_the_cpu_as_under_kair():
    with pretend_gpu():
        network = Wrapper(Scaled(1, 1, 1), GPUS[:1], torch.float32, compile=False)
        assert network(torch.rand(2, 1, 2, 2), torch.rand(2), shift=torch.rand(2)).is_cuda


def test_a_check_of_dist_takes_the_step_of_one_rank(project):
    with pretend_gpu(count=2) as gpu:
        text = project.train({"gpu_ids": [0, 1], "dist": True, "sync_batchnorm": True}, "--check").ok().text
    assert "DataParallel" not in text and {convolution.device for convolution in gpu.convolutions} == {GPUS[0]}


TEACHER = """
import copy
import torch
from models.model_plain import ModelPlain

class Own(ModelPlain):
    def init_train(self):
        super().init_train()
        self.gains = torch.ones(1, device=self.device)
        self.early = copy.deepcopy(self.netG).requires_grad_(False)

    def after_update(self, step):
        if step == 1:
            self.late = {"teacher": copy.deepcopy(self.netG).requires_grad_(False)}

    def netG_forward(self):
        teachers = [self.early, *getattr(self, "late", {}).values()]
        self.E = self.netG(self.L) * self.gains + 0.1 * sum(teacher(self.L) for teacher in teachers)
"""


@pytest.mark.parametrize(("first", "second"), [([], [0]), ([0], []), ([0, 1], [1]), ([1], [0, 1]), ([1], [0])], ids=str)
def test_what_a_task_has_made_follows_it_to_other_devices(project, first, second):
    project.write("own.py", TEACHER)
    own = {"model": "own.py:Own", "train.E_decay": 0}
    with pretend_gpu(count=2):
        project.train(own | {"gpu_ids": first, "train.total_iter": 4}).ok()
    with pretend_gpu(count=2) if second else nullcontext() as gpu:
        score = project.scores(own | {"gpu_ids": second})["mean"]["psnr"]
        assert "Warning" not in project.train(own | {"gpu_ids": second}).ok().text
    assert score == pytest.approx(project.metrics("test")[0]["psnr"], abs=1e-3)
    assert not gpu or {convolution.device.index for convolution in gpu.convolutions} == set(second)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("Compact", {"num_feat": 4, "num_conv": 1, "upscale": 2}),
        ("SwinIR", {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 8, "img_size": 16}),
    ],
)
def test_data_parallel_trains_spandrels_networks(architecture, arguments):
    pytest.importorskip("spandrel")
    network, x = SpandrelNetwork(None, architecture, arguments).eval(), torch.rand(2, 3, 16, 16)
    expected = torch.autograd.grad(total(network(x)), list(network.parameters()))
    with pretend_gpu(count=2) as gpu:
        total(Wrapper(network, GPUS[:2], torch.float32, compile=False)(x)).backward()
    assert {convolution.device for convolution in gpu.convolutions} == set(GPUS[:2])
    torch.testing.assert_close(tuple(parameter.grad for parameter in network.parameters()), expected)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", ["plain", "clips"])
def test_only_training_uses_tf32_and_autotuning(tmp_path, name, fast):
    project, changes, own_files = tiny_task(name, tmp_path)
    changes |= {"gpu_ids": [0], "train.fast": fast}
    with pretend_gpu() as gpu:
        project.train(changes).ok()
        project.test(changes).ok()
        project.test(changes, *own_files).ok()
    trained = {(True, True, fast)} if name == "plain" else set()  # the clips' backbone is frozen
    assert {(c.trains, c.tf32, c.tuned) for c in gpu.convolutions} == {(False, False, False), *trained}


def test_a_predict_of_the_users_own_gets_no_tf32_either(project):
    project.write("own.py", OWN_PREDICT)
    project.train(changes := {"model": "own.py:Own"}).ok()
    with pretend_gpu() as gpu:
        project.test(changes | {"gpu_ids": [0]}, "--input", "test").ok()
    assert {convolution.tf32 for convolution in gpu.convolutions} == {False}


def switches():
    return cudnn.benchmark, *(o.fp32_precision for o in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul))


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(cudnn, "benchmark", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_scoring_puts_back_either_kind_of_torchs_switches(choose):
    with settings.kept(settings.ARITHMETIC):
        choose()
        before = switches()
        with BACKENDS["cuda"].scoring():
            assert switches() == (False, "ieee", "ieee", "ieee")
            assert not cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
        assert switches()[:3] == before[:3] and (switches()[3] == "tf32") == (before[3] == "tf32")


def test_scoring_lasts_until_the_last_thread_has_done():
    entered, leave = threading.Event(), threading.Event()

    def score():
        with BACKENDS["cuda"].scoring():
            entered.set()
            leave.wait()

    (first := threading.Thread(target=score)).start()
    entered.wait()
    with BACKENDS["cuda"].scoring():
        leave.set()
        first.join()
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32


class OwnRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.rnn, self.after = nn.Linear(2, 2), nn.GRU(2, 2), nn.Conv2d(1, 1, 1)

    def forward(self, x):
        return self.after(self.rnn(self.before(x), hx=self.before(x[:1]))[0][:, None])


@pytest.mark.parametrize("name", ["recurrent", "zsgnet", "own"])
def test_recurrent_layers_run_in_float32_and_the_rest_does_not(name):
    network, inputs = (OwnRecurrent(), [torch.rand(3, 2, 2)]) if name == "own" else NETWORKS[name]()
    seen = []
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_hook(lambda _, __, output: seen.append(output[0].data.dtype))
    with pretend_gpu() as gpu:
        Wrapper(network, GPUS[:1], torch.bfloat16, compile=False)(*moved(inputs, GPUS[0]))
    assert seen == [torch.float32] and all(c.dtype == torch.bfloat16 for c in gpu.convolutions)


@pytest.mark.parametrize(("width", "padded"), [(30, 32), (10, 16), (8, 8)])
def test_swinirs_heads_fit_the_fused_kernel_and_give_the_same_result(monkeypatch, width, padded):
    network = tiny_network("swinir", embed_dim=2 * width, depths=[2], num_heads=[2], drop_path_rate=0)
    for parameter in network.parameters():  # at its initial weights, attention is nearly uniform
        nn.init.normal_(parameter, std=0.3)
    (x,) = inputs_for(network)
    expected = network(x)
    monkeypatch.setattr(BACKENDS["cuda"], "most_heads", 3)
    with pretend_gpu() as gpu:
        found = network.cuda()(x.cuda()).cpu()
    assert {shape[-1] for shape in gpu.attentions} == {padded} and max(shape[1] for shape in gpu.attentions) == 3
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_each_network_has_its_own_compilations(monkeypatch):
    graphs, compile = [], torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, mode: compile(f, backend=lambda g, _: graphs.append(g) or g))
    for width in range(2, 12):
        Wrapper(nn.Linear(width, 2), [torch.device("cpu")], torch.float32, compile=True)(torch.rand(width, width))
    inputs = [node.meta["example_value"] for graph in graphs for node in graph.graph.find_nodes(op="placeholder")]
    assert len(graphs) == 10 and all(type(size) is int for tensor in inputs for size in tensor.shape)


@pytest.mark.parametrize(("kind", "chosen"), [("cuda", {"gpu_ids": [0]}), ("mps", {"device": "MPS:0", "dist": True})])
def test_each_step_seeds_the_gpu_and_only_cuda_gets_pinned_memory(project, kind, chosen):
    with pretend_gpu(kind) as gpu:
        assert f"Using {kind}:0" in project.train(chosen | {"train.checkpoint_test": 0}).ok().text
    assert len(set(gpu.seeds)) >= 8 and (True in gpu.pinned) == (kind == "cuda")


def test_apples_gpu_takes_a_batchs_python_floats():
    with pretend_gpu("mps"):
        task = tiny_model({"fast": True}, device="mps")
        task.feed_data({**BATCH, "sigma": torch.tensor([0.1], dtype=torch.float64)})
        assert task.batch["sigma"].is_mps and task.stepper.precision == "fp32"


def test_a_call_on_apples_gpu_leaves_its_generator_alone(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    with pretend_gpu("mps") as gpu:
        result = kairkit.train("opt.json", {"device": "mps", **BATCHNORM})
        picture = kairkit.load(result.weights, changes={"device": torch.device("mps")})(
            torch.rand(1, 8, 8, device="mps")
        )
        assert picture.is_mps and not gpu.seeds


@pytest.mark.parametrize("gpu_ids", [[], [0]])
def test_a_mac_uses_its_cpu_and_points_to_its_gpu(project, gpu_ids):
    with pretend_gpu("mps") as gpu:
        assert project.train({"gpu_ids": gpu_ids}).ok().text.count('"device": "mps"') == 1
    assert not gpu.convolutions


def test_apples_gpu_is_refused_where_it_cannot_be_used(project, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    project.train({"device": "mps"}).refused("device", "no Apple GPU")
    project.train({"device": "mps", "nproc": 2}, "--check").refused("device", "one process")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    project.train({"device": "mps"}).refused("device", "one process")


def test_the_cpu_can_be_chosen_whatever_gpu_ids_says(project):
    with pretend_gpu(count=2) as gpu:
        project.train({"gpu_ids": [0, 1], "dist": True, "device": "cpu"}).ok()
    assert not gpu.convolutions


@pytest.mark.parametrize(
    "own", [{"device": "cuda:0"}, {"device": "cuda"}, {"device": 1}, {"devices": [0]}, {"device_id": 0}]
)
def test_a_file_with_such_a_key_of_its_own_still_runs(project, own):
    assert f"{next(iter(own))}: " in project.train(own | {"train.total_iter": 1}).ok().text


@pytest.mark.parametrize(("built", "notice"), [(True, "there is no GPU here"), (False, "built without CUDA")])
def test_the_log_says_when_torch_lacks_cuda(project, monkeypatch, built, notice):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(devices, "sys", type("sys", (), {"platform": "win32"}))
    with pretend_gpu(count=0):
        assert notice in project.train({"gpu_ids": [0], "train.total_iter": 1}).ok().text
