"""spandrel's architectures, trained from scratch."""

import pytest
import torch
import torch.nn.functional as F

import kairkit
from kairkit.nn.local_means import LocalMean
from kairkit.weights.files import load_weights, save_weights
from models import network_spandrel
from models.select_network import build_network
from tests.support.exporting import run_export
from tests.support.tiny_networks import tiny_network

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


def test_rcan_loads_its_authors_keys(tmp_path):
    sizes = {"n_feats": 8, "n_resgroups": 2, "n_resblocks": 2, "reduction": 4, "scale": 2}
    theirs, x = network_spandrel._architectures()["RCAN"](**sizes), torch.rand(1, 3, 9, 11)
    torch.save(theirs.state_dict(), tmp_path / "a.pth")
    load_weights(ours := tiny_network("RCAN"), tmp_path / "a.pth")
    torch.testing.assert_close(ours(x), theirs(x.clone()))


def test_local_means_change_only_images_larger_than_the_patch_and_stay_with_the_weights(tmp_path):
    section = {"net_type": "spandrel", "architecture": "NAFNet", "arguments": {"width": 4}}
    whole, local = build_network(section), build_network(section | {"train_size": [8, 8]})
    for parameter in whole.parameters():
        parameter.data.normal_(std=0.3)
    local.load_state_dict(whole.state_dict())
    patch, large = torch.rand(1, 3, 8, 8), torch.rand(1, 3, 30, 30) * torch.linspace(0, 1, 30)
    torch.testing.assert_close(local(patch), whole(patch))
    assert not torch.allclose(local(large), whole(large), atol=1e-4)
    save_weights(tmp_path / "a.pth", local, {"options": {"netG": local.spec}})
    assert torch.equal(
        build_network({"net_type": "spandrel", "checkpoint": str(tmp_path / "a.pth")})(large), local(large)
    )


@pytest.mark.parametrize("patch", [(2, 3), (4, 40)])
def test_a_local_mean_is_that_of_the_nearest_window_that_fits(patch):
    mean, x = LocalMean(patch), torch.rand(2, 3, 11, 9)
    mean(torch.zeros(1, 1, *patch))
    rows, columns = (min(side * 3 // 2, limit) for side, limit in zip(patch, x.shape[2:]))
    edges = [(columns - 1) // 2, columns // 2, (rows - 1) // 2, rows // 2]
    torch.testing.assert_close(mean(x), F.pad(F.avg_pool2d(x, (rows, columns), 1), edges, "replicate"))
