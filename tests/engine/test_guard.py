"""Steps that are not finite: skipping them on the device does what skipping them on the host does."""

import copy
import math
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kairkit.core.backends import Cuda, CudaStopwatch
from kairkit.core.errors import RunError
from kairkit.core.nested import map_tensors
from kairkit.engine.gate import Gate
from kairkit.engine.guard import Guard
from kairkit.engine.snapshot import Snapshot
from kairkit.engine.stepper import Stepper
from models.select_model import MODELS
from tests.support.harness import USER, assert_identical
from tests.support.pretend_gpu import pretend_gpu
from tests.support.setups import BATCH, BATCHNORM, GAN, tiny_model
from tests.support.stalls import QUIET, on_two_gpus
from tests.support.tasks import tiny_task

LONGER = QUIET | {"train.total_iter": 8}
BAD_BATCH = BATCH | {"L": BATCH["L"] + math.inf}


def spoilt(*steps):
    return {**BATCHNORM, "datasets.train": {"dataset_type": USER + "Spoilt", "bad_steps": steps}}


def reports(outcome):
    return re.findall(r"Step \d+ was skipped.*", outcome.text)


def both_ways(project, monkeypatch, changes):
    """The run `run` skips on the device, and the run `whole` on the host. Returns the reports of both."""
    with pretend_gpu():
        ahead = reports(project.train(changes).ok())
        monkeypatch.setattr(Cuda, "runs_ahead", False)
        assert reports(project.train(changes | {"task": "whole"}).ok()) == ahead
    project.assert_same_run(changes["train.total_iter"])
    return ahead


@pytest.mark.parametrize("name", MODELS.entries)
def test_every_task_ends_as_if_it_had_waited(tmp_path, monkeypatch, name):
    project, changes, _ = tiny_task(name, tmp_path)
    run, backward = Stepper.run, Stepper.backward

    def with_bad_images(stepper, batch, step):
        stepper.flaw = flaw = math.nan if step in (1, 3, 5) else 0
        run(stepper, map_tensors(batch, lambda x: x + flaw if x.ndim > 3 and x.is_floating_point() else x), step)

    def with_bad_losses(stepper, losses, **options):
        backward(stepper, {name: loss + stepper.flaw for name, loss in losses.items()}, **options)

    monkeypatch.setattr(Stepper, "run", with_bad_images)
    monkeypatch.setattr(Stepper, "backward", with_bad_losses)
    found = both_ways(project, monkeypatch, changes | QUIET | {"train.total_iter": 6})
    assert [line.split()[1] for line in found] == ["1", "3", "5"]


@pytest.mark.parametrize(
    "changes",
    [
        *({"train.G_optimizer_type": name} for name in ("adamw", "sgd", "lars", "muon")),
        {"train.precision": "fp16", "train.G_lossfn_weight": 100, "train.G_optimizer_clipgrad": 1},
        {"train.fast": True, "train.accumulation_steps": 2, "train.E_decay": 0.999, "train.E_warmup": True},
        {"train.G_regularizer_orthstep": 2, "train.G_regularizer_clipstep": 1, "netG.init_gain": 30},
        {**GAN, "train.precision": "fp16"},
    ],
)
def test_every_option_ends_as_if_it_had_waited(project, monkeypatch, changes):
    assert len(both_ways(project, monkeypatch, LONGER | spoilt(1, 4, 5) | changes)) >= 3


def test_the_last_lines_count_the_skipped_steps_of_all_starts(project):
    assert "left out" not in project.train(spoilt(3, 7) | {"train.total_iter": 2}).ok().text
    project.train(spoilt(3, 7) | {"train.total_iter": 4}).ok()
    assert "left out: 2 of the run's 8 steps" in project.train(spoilt(3, 7)).ok().text


def test_a_skipped_step_changes_nothing_and_the_run_resumes_exactly(project):
    changes = LONGER | spoilt(4, 5) | {"train.max_skipped_steps": 3}
    with pretend_gpu():
        text = project.train(changes | {"task": "whole"}).ok().text
        for last in (3, 4, 8):
            project.train(changes | {"train.total_iter": last}).ok()
    assert "Step 5 was skipped, as G_loss is not finite (2 skipped so far)" in text
    for label in ("G", "E", "optimizerG"):
        assert_identical(project.load(f"3_{label}.pth"), project.load(f"4_{label}.pth"))
    project.assert_same_run(8)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("due", ["print", "save", "test"])
def test_a_row_of_bad_steps_stops_the_run_before_what_follows(project, precision, due):
    changes = {"train.max_skipped_steps": 3, "train.precision": precision, f"train.checkpoint_{due}": 6}
    with pretend_gpu():
        outcome = project.train(LONGER | spoilt(2, 3, 4) | changes)
    outcome.refused("G_loss was not finite in 3 steps in a row, up to step 4", status=1)
    assert project.saved_steps() == [] and project.metrics() == []


READS_ON_ONE_RANK = """
from kairkit.core.ranks import get_rank
from models.model_plain import ModelPlain

class Reads(ModelPlain):
    def train_step(self, batch, step):
        super().train_step(batch, step)
        if get_rank() == 0:
            print("Read:", step, self.stepper.guard.skipped, self.current_log()["G_loss"] > 0, flush=True)
"""


def test_a_step_spoilt_on_one_rank_is_skipped_on_all_whoever_reads(project):
    project.write("reads.py", READS_ON_ONE_RANK)
    changes = LONGER | spoilt(4) | {"model": "reads.py:Reads", "train.checkpoint_save": 3}
    (first, second), _ = on_two_gpus(project, changes | {"train.total_iter": 4})
    assert second.ok() and "Read: 3 0 True\n" in first.ok().text and "Read: 4 1 True\n" in first.text
    assert reports(first) == ["Step 4 was skipped, as G_loss is not finite (1 skipped so far)."]
    for label in ("G", "E", "optimizerG"):
        assert_identical(project.load(f"3_{label}.pth"), project.load(f"4_{label}.pth"))


def test_whoever_reads_gets_the_present_figures():
    with pretend_gpu() as gpu:
        task = tiny_model({"max_skipped_steps": 2}, gpu_ids=[0])
        task.train_step(BATCH, 1)
        assert task.stepper.last_log() == {} and not gpu.waits
        assert type(task.log_dict["G_loss"]) is float and len(gpu.waits) == 1
        task.train_step(BAD_BATCH, 2)
        assert (task.stepper.guard.skipped, task.stepper.guard.in_a_row) == (1, 1)
        task.train_step(BATCH, 3)
        with task.state.undone_afterwards():
            task.current_log()
        assert math.isfinite(task.current_log()["G_loss"]) and task.stepper.guard.in_a_row == 0
        for step in (4, 5):
            task.train_step(BAD_BATCH, step)
        assert math.isnan(task.current_log()["G_loss"])
        with pytest.raises(RunError, match="up to step 5"):
            task.train_step(BATCH, 6)


def test_a_second_update_in_a_step_heeds_the_verdict_of_the_first():
    with pretend_gpu():
        task = tiny_model(gpu_ids=[0])
        before, losses = copy.deepcopy(task.netG.state_dict()), task.compute_losses

        def with_an_update_of_its_own():
            with task.stepper.updating(1):
                task.stepper.backward({"first": losses()["G_loss"].add(1).square().mul(math.inf)})
            task.stepper._objectives.clear()
            task.G_optimizer.zero_grad()
            return losses()

        task.compute_losses = with_an_update_of_its_own
        task.train_step(BATCH, 1)
        assert_identical(task.netG.state_dict(), before)
        assert task.stepper.guard.skipped == 1


@pytest.mark.parametrize(("variance", "is_spoilt"), [(1e30, False), (math.inf, True), (math.nan, True)])
def test_both_verdicts_allow_a_mask_of_infinities_and_no_new_one(variance, is_spoilt):
    layer, guard = nn.BatchNorm1d(2), Guard(limit=1)
    layer.register_buffer("mask", torch.tensor([0, -math.inf]))
    guard.begin([layer])
    layer.running_var[0] = variance
    guard.judge_on_device([], [torch.ones(())])
    assert guard.gate.spoilt == is_spoilt
    guard.forget_verdict()
    assert guard.passes([]) != is_spoilt


@pytest.mark.parametrize("where", [None, True, False])
@pytest.mark.parametrize("resized", [False, True])
def test_a_snapshot_puts_back_tensors_of_every_kind(where, resized):
    shapes = [(), (), (3,), (0,), (5,), (2, 3), (2, 3), (1, 2, 2)]
    tensors = [torch.rand(shape).to(dtype) for shape in shapes for dtype in (torch.float32, torch.half, torch.int64)]
    tensors += [torch.rand(3, 2).T, torch.eye(2, dtype=torch.int64).to_sparse()]
    fixed = [torch.rand(3).expand(2, 3), torch.tensor([True, False])]
    before, snapshot = [tensor.clone() for tensor in tensors], Snapshot([*tensors, *fixed, torch.ones(2)])
    now, last = [tensor * 2 + tensor for tensor in tensors], torch.ones(4 if resized else 2)
    expected = [tensor.clone() for tensor in now] if where is False else before
    snapshot.restore([*now, *fixed, last], None if where is None else torch.tensor(where))
    assert_identical([tensor.to_dense() for tensor in now], [tensor.to_dense() for tensor in expected])


@pytest.mark.parametrize("weight", [1 - 0.999, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_gated_average_has_the_bits_of_a_plain_one(weight, dtype):
    def draw():
        tensors = [torch.randn(shape, dtype=dtype) for shape in ((), (1,), (67,), (8, 5, 3, 3), (8, 5, 3, 3))]
        return [*tensors[:-1], tensors[-1].contiguous(memory_format=torch.channels_last)]

    start, sources = draw(), draw()
    plain, passed, stopped = (copy.deepcopy(start) for _ in range(3))
    for targets, verdict in ((plain, None), (passed, torch.tensor(False)), (stopped, torch.tensor(True))):
        Gate(verdict).lerp_(targets, sources, weight)
    assert_identical([passed, stopped], [plain, start])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


def test_a_gated_average_meets_the_terms_of_the_single_kernel():
    targets = [torch.rand(4, 3, 2, 2).contiguous(memory_format=torch.channels_last), torch.rand(7), torch.rand(())]
    sources, gate = copy.deepcopy(targets), Gate(torch.tensor(False))
    with Operations() as counted:
        gate.lerp_(targets, sources, 0.1)
    function, lists = counted.calls[-1]
    assert function is torch.ops.aten._foreach_lerp_.List
    assert len({tuple((t.shape, t.stride(), t.dtype) for t in tensors) for tensors in lists}) == 1


@pytest.mark.parametrize("on_device", [False, True])
def test_the_guard_takes_few_operations_for_resnet50(on_device):
    from torchvision.models import resnet50

    with pretend_gpu():
        network = resnet50().to("cuda" if on_device else "cpu")
        gradients, loss = [parameter.detach() for parameter in network.parameters()], network.fc.bias.detach().sum()
        guard, scaler = Guard(limit=1), torch.amp.GradScaler(enabled=on_device)
        scaler.scale(loss)
        with Operations() as counted:
            guard.begin([network])
            if on_device:
                guard.judge_on_device(gradients, [loss])
                guard.end_on_device(1, {}, scaler)
            else:
                assert guard.passes(gradients, [loss])
                guard.end(1, {}, False)
    assert len(counted.calls) <= 31


def test_waiting_for_data_is_timed_by_the_gpu_and_never_waited_for(monkeypatch):
    class Event:
        reached, times = 0, iter([10, 10, 20, 50])  # ms: busy through the first span, and idle in the second

        def __init__(self, enable_timing):
            self.time = next(self.times)

        def record(self):
            pass

        def query(self):
            return self.time <= self.reached

        def elapsed_time(self, later):
            assert later.query()
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    stopwatch = CudaStopwatch()
    for _ in range(2):
        stopwatch.start()
        stopwatch.stop()
    for Event.reached, seconds in ((0, 0), (20, 0), (50, 0.03)):
        assert stopwatch.seconds() == seconds
