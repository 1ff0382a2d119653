"""spandrel's architectures, trained from scratch."""

import pytest
import torch

import kairkit
from models import network_spandrel
from models.select_network import build_network
from tests.support.exporting import run_export

spandrel = pytest.importorskip("spandrel")

HAT = {"img_size": 16, "embed_dim": 30, "depths": [2], "num_heads": [2], "window_size": 4, "upscale": 2}
HAT |= {"upsampler": "pixelshuffle", "conv_scale": 0.5, "drop_path_rate": 0.4}
SPAN = {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8, "upscale": 2}
LEAKY = {"num_feat": 8, "num_conv": 2, "upscale": 2, "act_type": "leakyrelu"}


def use(project, architecture, arguments):
    datasets = {name: block | {"dataset_type": "sr"} for name, block in project.options["datasets"].items()}
    netG = {"net_type": "spandrel", "architecture": architecture, "arguments": arguments}
    project.replace(scale=2, n_channels=3, datasets=datasets, netG=netG)


@pytest.mark.parametrize(("architecture", "arguments"), [("HAT", HAT), ("Compact", LEAKY)])
def test_the_module_that_was_built_is_the_one_that_trains(project, architecture, arguments):
    use(project, architecture, arguments)
    assert "Warning" not in project.train({"train.total_iter": 2, "train.E_decay": 0}).ok().text
    weights, x = project.models() / "2_G.pth", torch.rand(2, 3, 16, 16)
    theirs = network_spandrel._architectures()[architecture](**arguments)
    theirs.load_state_dict(torch.load(weights))
    ours = build_network({"net_type": "spandrel", "checkpoint": str(weights)})
    assert ours.spec["arguments"].items() >= arguments.items() and ours.limits.scale == 2
    for training in (True, False):
        outputs = [torch.manual_seed(1) and network.train(training)(x) for network in (ours, theirs)]
        assert torch.equal(*outputs)
    torch.testing.assert_close(kairkit.load(weights)(x), outputs[1].clamp(0, 1).detach())


def test_a_run_whose_arguments_were_replaced_goes_on_as_it_began(project, monkeypatch):
    use(project, "HAT", HAT)
    with monkeypatch.context() as patch:  # as format 1 was written
        patch.setattr(
            network_spandrel, "_descriptor_around", lambda model: network_spandrel.recognise(model.state_dict())
        )
        project.train({"task": "whole", "train.total_iter": 4}).ok()
        project.train({"train.total_iter": 2}).ok()
        scores = project.scores({"task": "whole"})["mean"]
    assert '"conv_scale": 0.01' in project.train({"train.total_iter": 4}).ok().text
    project.assert_same_run(4)
    assert project.scores()["mean"] == scores
    project.train({"netG.arguments.embed_dim": 60}).refused("cannot go on")


@pytest.mark.parametrize("norm", [True, False])
def test_span_exports_to_onnx_with_its_trained_branches(project, norm):
    use(project, "SPAN", SPAN | {"norm": norm})
    assert "Warning" not in project.train({"train.total_iter": 2, "train.E_decay": 0}).ok().text
    run_export(project, "onnx", "--opt", "opt.json", "--output", "span.onnx").ok()
    assert project.scores({}, "--model_path", "span.onnx")["mean"] == pytest.approx(project.scores()["mean"], abs=1e-3)


def test_span_resumes_exactly_although_validation_folds_its_branches(project):
    use(project, "SPAN", SPAN)
    project.train({"task": "whole"}).ok()
    for steps in (6, 8):
        project.train({"train.total_iter": steps}).ok()
    project.assert_same_run(8)
