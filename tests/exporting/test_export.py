"""Each format gives the source's results through `main_test.py`, or is refused and leaves no file."""

import json

import pytest
import torch
from torch import nn

from kairkit.exporting import formats, int8
from kairkit.exporting.calls import Call
from kairkit.inference.tiling import run_padded
from kairkit.media.imageio import read_image, write_image
from kairkit.nn.onnx import OnnxNetwork
from kairkit.weights.files import read_description, read_weights, save_weights
from kairkit.weights.onnx import open_session
from models.parts.loading import describe
from tests.support.exporting import fold_wrongly, run_export
from tests.support.tiny_networks import GENERATORS, inputs_for, tiny_network

pytest.importorskip("onnxscript")

TASKS = {"ffdnet": "plain2", "usrnet": "plain4"}
SHALLOW = {"dncnn": 3, "fdncnn": 2, "imdn": 1, "dpsr": 1, "msrresnet0": 1, "msrresnet1": 1}
WITH_BATCHNORM = {"netG.act_mode": "BR", "netG.nb": 4}
USERS_NETWORKS = """
import torch
from torch import nn


class Branching(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 3, padding=1)

    def forward(self, x):
        return super().forward(x) * (2 if x.shape[-1] % 2 else 1)


class Peeking(Branching):
    def forward(self, x):
        return x if x.mean() > 0 else -x
"""


def save_tiny(project, name, **changes):
    """Weights that describe themselves, moved off their start so that no layer is near the identity."""
    torch.manual_seed(0)
    network = tiny_network(name, **changes).eval()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    opt = {"model": TASKS.get(name, "plain"), "scale": network.limits.scale, "n_channels": network.limits.out_channels}
    save_weights(project.folder / "net.pth", network, describe(opt, network, "G", 0))
    return network


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("name", [name for name in GENERATORS if name != "usrnet"])
def test_every_network_exports_with_free_sizes(project, name):
    network = save_tiny(project, name, **({"nb": SHALLOW[name]} if name in SHALLOW else {}))
    run_export(project, "onnx", "--model_path", "net.pth").ok()
    assert sorted(path.name for path in project.folder.glob("net*")) == ["net.onnx", "net.pth"]
    exported = OnnxNetwork(project.folder / "net.onnx")
    assert exported.session.get_inputs()[0].shape == ["batch", network.limits.in_channels, "height", "width"]
    for shape in [(8, 8, 1), (19, 30, 4), (40, 23, 1)]:
        image, *others = inputs_for(network, *shape)
        expected = run_padded(lambda x, others=others: network(x, *others), image, network.limits)
        torch.testing.assert_close(exported(image, *others), expected, atol=1e-4, rtol=1e-4)


def test_usrnet_is_refused_as_onnx_only(project):
    save_tiny(project, "usrnet")
    run_export(project, "onnx", "--model_path", "net.pth").refused('"usrnet"', "FFT")
    assert not list(project.folder.glob("*.onnx"))
    run_export(project, "safetensors", "--model_path", "net.pth").ok()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("fused", "8_G_fused.pth"), ("safetensors", "8_G.safetensors"), ("onnx", "8_G.onnx"), ("int8", "8_G_int8.onnx")],
)
def test_an_export_scores_and_restores_like_its_source_and_the_run_goes_on(project, kind, name):
    options = WITH_BATCHNORM | {"train.E_decay": 0}
    project.train(options).ok()
    text = run_export(project, kind, "--opt", "opt.json", changes=options).ok().text
    assert "Difference from the source" in text
    assert all(word in text for word in ("Size", "Speed", "Cost in psnr")) == (kind == "int8")
    path = project.models() / name
    assert read_description(path)["step"] == 8
    assert read_description(path)["folded"] == (kind == "fused")

    source, exported = (project.scores(options, *flags)["mean"]["psnr"] for flags in ((), ("--model_path", path)))
    assert exported == pytest.approx(source, abs=0.2 if kind == "int8" else 1e-3)
    # Like the training data, as int8 clips what lies beyond the range of its calibration.
    write_image(project.folder / "photos" / "a.png", read_image(project.folder / "train" / "0.png", 1)[:21, :33])
    for weights, folder in ((project.models() / "8_G.pth", "a"), (path, "b")):
        project.command("main_test", "--model_path", weights, "--input", "photos", "--output", folder).ok()
    first, second = (read_image(next((project.folder / folder).glob("*.png"))).astype(int) for folder in "ab")
    assert abs(first - second).max() <= (8 if kind == "int8" else 1)

    project.train(options | {"train.total_iter": 10}).ok()
    project.train(options | {"train.total_iter": 10, "task": "whole"}).ok()
    project.assert_same_run(10)
    assert path.exists() and not (project.models() / "damaged").exists()


def test_fused_keeps_the_classifiers_wrapper(project):
    project.train(WITH_BATCHNORM).ok()
    torch.save({"model_state_dict": dict(project.load("8_G.pth")), "top1": 3.0}, project.folder / "net.pth")
    run_export(project, "fused", "--opt", "opt.json", "--model_path", "net.pth", changes=WITH_BATCHNORM).ok()
    fused = read_weights(project.folder / "net_fused.pth")
    assert fused.wrapper == "model_state_dict"
    assert not any("running" in key for key in fused.tensors)


def test_int8_cannot_saturate_and_keeps_each_channels_mean(tmp_path):
    import onnx
    from onnx import helper, numpy_helper

    torch.manual_seed(0)
    weight = torch.full((4, 32, 1, 1), 60.4 / 64)  # all round down, and in 8 bits their products would saturate
    weight[:, 0] = 1
    x = torch.rand(1, 64, 8, 8) * torch.tensor([1.0, 0.5]).repeat_interleave(32).view(-1, 1, 1)
    ports = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, n, 8, 8])] for name, n in [("x", 64), ("y", 4)]
    )
    layer = helper.make_node("Conv", ["x", "w"], ["y"], group=2)
    graph = helper.make_graph([layer], "one layer", *ports, [numpy_helper.from_array(weight.numpy(), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), tmp_path / "a.onnx")
    int8.write_int8(path := tmp_path / "b.onnx", tmp_path / "a.onnx", [Call((x,), {})], pictures=True)

    stored = [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    (integers,) = (array for array in stored if array.shape == weight.shape)
    assert integers.dtype == "int8" and 2 * 255 * int(abs(integers).max()) < 2**15
    expected = nn.functional.conv2d(x, weight, groups=2)
    for integer_kernels in (True, False):
        (found,) = open_session(path, optimize=integer_kernels).run(None, {"x": x.numpy()})
        error = torch.from_numpy(found) - expected
        assert error.mean((0, 2, 3)).abs().max() < 0.015  # uncorrected, 0.1 and 0.05


@pytest.mark.parametrize(("name", "cause", "status"), [("Branching", "differs", 1), ("Peeking", "cannot trace", 2)])
def test_a_graph_that_holds_for_one_input_only_is_refused(project, name, cause, status):
    project.write("nets.py", USERS_NETWORKS)
    project.replace(netG={"net_type": f"nets.py:{name}"})
    torch.save(nn.Conv2d(1, 1, 3).state_dict(), project.folder / "net.pth")
    project.write("net.onnx", "an earlier export")
    before = files_in(project.folder)
    run_export(project, "onnx", "--opt", "opt.json", "--model_path", "net.pth").refused(name, cause, status=status)
    assert files_in(project.folder) == before


def test_a_wrong_fold_and_a_coarse_int8_leave_no_file(project, monkeypatch):
    project.train(WITH_BATCHNORM).ok()
    before = files_in(project.folder)
    monkeypatch.setattr(formats, "fold_batchnorm", fold_wrongly)
    run_export(project, "fused", "--opt", "opt.json", changes=WITH_BATCHNORM).refused("differs", status=1)
    strict = WITH_BATCHNORM | {"export.tolerance": 1e-4}
    run_export(project, "int8", "--opt", "opt.json", changes=strict).refused("RMS", "export.tolerance", status=1)
    assert files_in(project.folder) == before


def test_names_that_would_do_harm_are_refused(project):
    project.train().ok()
    run_export(project, "safetensors", "--opt", "opt.json", "--output", "a.safetensors").ok()
    before = files_in(project.folder)
    for kind, flags, words in [
        ("safetensors", ["--model_path", "a.safetensors"], "source itself"),
        ("fused", ["--output", project.models() / "9_G.pth"], "for a checkpoint"),
        ("fused", ["--output", project.models() / "4_E.pth"], "for a checkpoint"),
        ("fused", ["--output", project.models() / "best" / "best_G.pth"], "for a checkpoint"),
        ("onnx", ["--output", "a.pth"], "end in .onnx"),
        ("fused", ["--output", "a.onnx"], "end in .pth"),
    ]:
        run_export(project, kind, "--opt", "opt.json", *flags).refused(words)
    assert files_in(project.folder) == before


def test_without_data_only_int8_is_refused(project):
    project.train().ok()
    gone = {"datasets.train.dataroot_H": "gone", "datasets.test.dataroot_H": "gone"}
    run_export(project, "fused", "--opt", "opt.json", changes=gone).ok()
    run_export(project, "int8", "--opt", "opt.json", changes=gone).refused("datasets.train")
    run_export(project, "int8", "--model_path", project.models() / "8_G.pth").refused("datasets.train")


def test_files_that_are_not_our_onnx_get_a_message(project):
    import onnx

    save_tiny(project, "dncnn")
    run_export(project, "onnx", "--model_path", "net.pth").ok()
    content = (project.folder / "net.onnx").read_bytes()
    assert b"network_dncnn.py" not in content
    run_export(project, "fused", "--model_path", "net.onnx").refused("an export already")
    project.train({"path.pretrained_netG": "net.onnx"}).refused("ONNX graph")

    (project.folder / "cut.onnx").write_bytes(content[:-500])
    project.test(None, "--model_path", "cut.onnx").refused("Cannot read cut.onnx")
    model = onnx.load_from_string(content)
    del model.metadata_props[:]
    onnx.save(model, project.folder / "foreign.onnx")
    project.command("main_test", "--model_path", "foreign.onnx", "--input", "test").refused("Give --opt")
    ours, foreign = (project.scores(None, "--model_path", name)["mean"] for name in ("net.onnx", "foreign.onnx"))
    assert ours == foreign


def test_safetensors_carries_the_description_in_its_metadata(project):
    from safetensors import safe_open

    network = save_tiny(project, "imdn")
    run_export(project, "safetensors", "--model_path", "net.pth").ok()
    with safe_open(project.folder / "net.safetensors", "pt") as file:
        assert json.loads(file.metadata()["kairkit"])["options"]["netG"] == network.spec


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dncnn", {"act_mode": "R", "nb": 17}),
        ("drunet", {"in_nc": 4, "nb": 2}),
        ("rrdbnet", {"gc": 32, "scale": 4}),
        ("swinir", {"embed_dim": 12}),
    ],
)
def test_spandrel_loads_our_files(project, name, changes):
    spandrel = pytest.importorskip("spandrel")
    network = save_tiny(project, name, **changes)
    run_export(project, "safetensors", "--model_path", "net.pth").ok()
    (image,) = inputs_for(network)
    for file in ("net.pth", "net.safetensors"):
        theirs = spandrel.ModelLoader().load_from_file(project.folder / file).model.eval()
        torch.testing.assert_close(theirs(image), network(image), atol=1e-4, rtol=1e-4)


def test_a_network_of_spandrels_exports(project):
    pytest.importorskip("spandrel")
    save_tiny(project, "spandrel", architecture="Compact", arguments={"num_feat": 8, "num_conv": 2})
    run_export(project, "onnx", "--model_path", "net.pth").ok()


def test_one_of_several_sets_is_chosen_without_an_option_file(project):
    torch.save({key: tiny_network("imdn").state_dict() for key in ("a", "b")}, project.folder / "sets.pth")
    run_export(project, "safetensors", "--model_path", "sets.pth").refused("train.G_param_key")
    run_export(project, "safetensors", "--model_path", "sets.pth", changes={"train.G_param_key": "b"}).ok()
    chosen, written = read_weights(project.folder / "sets.pth", "b"), read_weights(project.folder / "sets.safetensors")
    torch.testing.assert_close(dict(written.tensors), chosen.tensors)
