import json
import shutil
from dataclasses import asdict

import pytest
import torch

import kairkit
from kairkit.core.backends import Backend
from models.select_model import MODELS
from models.select_network import build_network
from tests.forks.conftest import Fork
from tests.support import basicsr
from tests.support.harness import ROOT, TINY, Project, assignments
from tests.support.pretend_gpu import pretend_gpu
from tests.support.tasks import tiny_task
from tests.support.tiny_networks import GENERATORS, tiny_network, tiny_section
from tests.support.video_networks import TINY_VIDEO

OWN = """
import torch
from torch import nn
from models.model_base import ModelBase
from models.select_network import define_G

class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.last = (nn.Conv2d(i, o, 1, bias=False) for i, o in ((1, 10), (10, 4), (4, 1)))

    def forward(self, x):
        return self.last(self.narrow(self.wide(x).relu_())) + x

class Valid(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 9)

class Masked(ModelBase):
    def __init__(self, opt):
        super().__init__(opt)
        self.netG = self.model_to_device(define_G(opt))

    def compute_losses(self):
        return {"G_loss": self.netG(self.batch["L"] * self.batch["mask"]).mean()}

class Shown(Masked):
    def example_input(self):
        return {"L": torch.rand(2, 1, 8, 8), "mask": torch.ones(2, 1, 8, 8)}

class Named(Masked):
    def compute_losses(self):
        return {"G_loss": self.netG(self.batch["L"]).mean() * self.batch["H_path"][0].endswith(".png")}

    def feed_data(self, data, need_H=True):
        assert data["H_path"][0]
        super().feed_data(data)
"""


def run(project, *words, changes=None):
    return project.command("kairkit.__main__", "profile", "--seconds", 0, *words, *assignments(changes))


def figures(project, *words, changes=None):
    run(project, *words, "--json", "profile.json", changes=changes).ok()
    return json.loads((project.folder / "profile.json").read_text(encoding="utf-8"))


@pytest.fixture
def bare(tmp_path):
    """Option files without their data."""
    made = Project(tmp_path)
    made.write("own.py", OWN)
    made.write("chain.json", json.dumps(TINY | {"netG": {"net_type": "own.py:Chain"}}))
    return made


def test_the_challenges_baseline_has_its_published_figures(bare, reference):
    text = run(bare, "--model_path", reference / "weights/imdn_baseline.pth").ok().text
    row = next(line for line in text.splitlines() if line.startswith("imdn_baseline.pth"))
    assert row.split()[1:6] == ["1x3x256x256", "893,936", "58.43", "58.53", "154.14"]


def test_every_figure_of_a_users_network_by_hand_and_nothing_else_is_written(bare):
    before = set(bare.folder.rglob("*"))
    found = figures(bare, "--opt", "chain.json", "--size", "20x30", "--seconds", 5)
    pixels = 20 * 30
    assert found["inputs"] == [[1, 1, 20, 30]]
    assert found["parameters"] == 54
    assert found["multiply_adds"] == found["kair_multiply_adds"] == 54 * pixels
    assert found["activations"] == (10 + 4 + 1) * pixels
    assert found["peak_memory"] == 4 * (54 + (1 + 10 + 4) * pixels)  # while `narrow` reads what `wide` gave
    assert found["seconds"] > 0 and found["passes"] >= 1
    assert any("Not counted: biases" in note for note in found["notes"])
    assert any(f"{found['processor']}, {torch.get_num_threads()} thread" in note for note in found["notes"])
    written = {path.name for path in set(bare.folder.rglob("*")) - before if "__pycache__" not in path.parts}
    assert written == {"profile.json"}


@pytest.mark.parametrize("name", MODELS.entries)
def test_each_task_has_the_same_cost_as_options_as_weights_and_without_data(name, tmp_path):
    project, changes, _ = tiny_task(name, tmp_path)
    untrained = figures(project, "opt.json", changes=changes)
    assert untrained["multiply_adds"] > 0
    assert untrained["size"] == [16 if name in ("classify", "moco", "simclr", "clips", "grounding") else 256] * 2
    project.train(changes | {"train.total_iter": 1, "train.checkpoint_test": 0}).ok()
    trained = figures(project, project.models() / "1_G.pth")
    assert trained["multiply_adds"] == untrained["multiply_adds"]
    assert (trained["parameters"], trained["inputs"]) == (untrained["parameters"], untrained["inputs"])

    for folder in [path for path in tmp_path.iterdir() if path.is_dir()]:
        shutil.rmtree(folder)
    far = figures(project, "opt.json", changes=changes)
    assert far["inputs"] == untrained["inputs"]
    assert (far["parameters"] != untrained["parameters"]) == any("assumed" in remark for remark in far["remarks"])


@pytest.mark.parametrize("name", GENERATORS)
def test_each_restorer_gets_its_inputs_whole_at_an_odd_size(name, bare):
    network = tiny_network(name)
    limits = network.limits
    model = {"ffdnet": "plain2", "usrnet": "plain4"}.get(name, "plain")
    channels = limits.out_channels or 3
    bare.replace(model=model, netG=tiny_section(name), scale=2, n_channels=channels, test={"tile": 8, "x8": True})
    found = figures(bare, "opt.json", "--size", "19x21")
    padded = [-(-max(side, limits.minimum) // limits.multiple) * limits.multiple for side in (19, 21)]
    assert found["inputs"][0] == [1, limits.in_channels, *padded]
    assert len(found["inputs"]) == {"plain": 1, "plain2": 2, "plain4": 3}[model]
    assert found["parameters"] == sum(parameter.numel() for parameter in network.parameters())
    assert any("fft" in operator for operator in found["not_counted"]) == (name == "usrnet")


def test_swinirs_attention_is_counted(bare):
    bare.replace(netG=tiny_section("swinir"), scale=2, n_channels=3)
    found = figures(bare, "opt.json", "--size", 16)
    (fused,) = found["added_operators"]
    assert found["multiply_adds_by_operator"][fused] == 2 * (2 * 16 * 16 * 4**2 * 8)  # layers, products, window, width
    assert fused in " ".join(found["notes"])


@pytest.mark.parametrize("name", TINY_VIDEO)
def test_a_video_network_gets_its_clip_whole_whatever_the_protocol(name, bare):
    protocol = {"num_frame_testing": 3, "size_patch_testing": 24, "flip_seq": True}
    bare.replace(model="vrt", netG=TINY_VIDEO[name], scale=4, n_channels=3, datasets={}, val=protocol)
    found = figures(bare, "opt.json", "--size", "32x40", "--frames", 4)
    assert found["inputs"] == [[1, 4, 3, 32, 40]]
    assert found["not_counted"] == ["aten.grid_sampler_2d"]


def test_a_clips_backbone_counts_for_each_frame_and_is_not_downloaded(bare):
    netG = {"net_type": "cnn", "hidden": 2, "backbone": {"name": "torchvision/resnet18", "pretrained": True}}
    bare.replace(model="clips", netG=netG | {"num_classes": 3}, datasets={}, n_channels=3, train={})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: pytest.fail("a download"))
        one, three = (figures(bare, "opt.json", "--size", 32, "--frames", count) for count in (1, 3))
    head = 512 * 2 + 2 * 3
    assert three["multiply_adds"] - head == 3 * (one["multiply_adds"] - head) > 0
    assert not one["remarks"]


def test_several_sources_make_one_table(bare):
    torch.save(build_network({"net_type": "imdn", "nc": 8, "nb": 1}).state_dict(), bare.folder / "foreign.pth")
    basicsr.write_options(bare.folder / "theirs.yml")
    sources = ["opt.json", "foreign.pth", "theirs.yml", "chain.json"]
    rows = figures(
        bare, *sources, "--size", 16, "--frames", 2, "--csv", "t.csv", "--markdown", "t.md", "--latex", "t.tex"
    )
    assert [row["network"] for row in rows] == ["DnCNN", "IMDN", "SRVGGNetCompact", "Chain"]
    lines = (bare.folder / "t.csv").read_text(encoding="utf-8-sig").splitlines()
    assert [line.split(",")[0] for line in lines[1:]] == sources
    assert lines[-1].split(",")[1:4] == ["1x1x16x16", "54", str(54 * 256 / 1e9)]
    assert all("Not counted" in (bare.folder / name).read_text(encoding="utf-8") for name in ("t.md", "t.tex"))


def test_a_projects_network_is_padded_as_in_its_test(tmp_path):
    fork = Fork(tmp_path / "fork")
    (network,) = (fork.folder / "models").glob("network*.py")
    fork.edit(network, "        return x", "        assert x.shape[-1] % 8 == x.shape[-2] % 8 == 0\n        return x")
    for folder in ("train", "test"):
        shutil.rmtree(fork.folder / folder)
    found = figures(fork, "options/train.json", "--project", ".", "--size", "37x42")
    assert found["size"] == [37, 42] and found["inputs"][0][-2:] == [40, 48]
    assert found["multiply_adds"] == 9 * (found["activations"] - 40 * 48) * 2  # 1 -> nc -> 1 channels


def test_a_users_task_shows_its_inputs_by_an_example_or_a_test_set(project):
    project.write("own.py", OWN)
    run(project, "opt.json", changes={"model": "own.py:Masked"}).refused("'mask'", "example_input()")
    for task in ("Shown", "Named"):
        assert figures(project, "opt.json", changes={"model": f"own.py:{task}"})["inputs"] == [[1, 1, 256, 256]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name an option file or weights"),
        (["."], "is a folder"),
        (["missing.pth"], "missing.pth"),
        (["graph_int8.onnx"], "ONNX"),
        (["opt.json", "--size", "0"], "720x1280"),
        (["opt.json", "--size", "3x4x5"], "720x1280"),
        (["opt.json", "--frames", "0"], "frames: should be"),
        (["opt.json", "--frames", "3"], "no clip or burst"),
        (["opt.json", "--seconds", "nan"], "seconds: should be"),
        (["opt.json", "--size", "1000000"], "GB of memory"),
        (["opt.json", "--json", "opt.json"], "is what is profiled"),
        (["opt.json", "--set", "netG.ncc=3"], "ncc"),
        (["chain.json", "--size", "4", "--set", "netG.net_type=own.py:Valid"], "an input of 4x4"),
    ],
)
def test_refusals(bare, words, message):
    run(bare, *words).refused(message)


def test_the_forecast_of_memory_refuses_only_what_does_not_fit(bare, monkeypatch):
    needed = 4 * (1 + 10 + 4) * 600**2
    monkeypatch.setattr(Backend, "memory", lambda *_: needed)
    run(bare, "chain.json", "--size", 600).refused("600x600", "memory")
    monkeypatch.setattr(Backend, "memory", lambda *_: 1.3 * needed)
    assert figures(bare, "chain.json", "--size", 600)["peak_memory"] == needed + 4 * 54


def test_the_call_gives_what_the_command_does(bare, monkeypatch):
    monkeypatch.chdir(bare.folder)
    expected, state = figures(bare, "opt.json", "--size", "8x12", changes={"netG.nb": 4}), torch.get_rng_state()
    found = kairkit.profile("opt.json", {"netG.nb": 4}, size=(8, 12), seconds=0)
    assert isinstance(found, kairkit.Profile) and "Not counted" in str(found)
    assert json.loads(json.dumps(asdict(found))) | {"notes": expected["notes"]} == expected
    assert kairkit.profile(TINY, {"netG.nb": 4}, size=8, seconds=0).parameters == found.parameters
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(kairkit.InputError, match="`weights`"):
        kairkit.profile()
    with pytest.raises(kairkit.InputError, match="size"):
        kairkit.profile(ROOT / "options/sr/small.json", size=1.5)


@pytest.mark.parametrize(
    ("kind", "name"), [("cuda", "plain4"), ("cuda", "clips"), ("cuda", "grounding"), ("mps", "vrt")]
)
def test_a_gpu_is_waited_for_around_each_pass_and_cuda_tells_its_peak(kind, name, tmp_path, monkeypatch):
    project, changes, _ = tiny_task(name, tmp_path)
    on_cpu, waits = figures(project, "opt.json", "--size", 32, changes=changes), []
    with pretend_gpu(kind), monkeypatch.context() as patch:
        patch.setattr(getattr(torch, kind), "synchronize", lambda *_: waits.append(kind))
        patch.setattr(torch.cuda, "memory_allocated", lambda device: 7 * 10**9)
        patch.setattr(torch.cuda, "max_memory_allocated", lambda device: 8 * 10**9)
        on_gpu = changes | {"gpu_ids": [0], "device": kind}
        found = figures(project, "opt.json", "--size", 32, "--seconds", 1e-9, changes=on_gpu)
    assert found["device"].startswith(kind) and found["multiply_adds"] == on_cpu["multiply_adds"]
    assert (found["passes"], len(waits)) == (1, 2)
    assert found["peak_memory"] // 10**9 == (kind == "cuda")
