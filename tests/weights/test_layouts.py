"""The same network under other published keys: loading it, fine-tuning it, and writing it as it came."""

import itertools
import json
import re

import pytest
import torch

from kairkit.core.errors import InputError
from kairkit.weights.files import load_weights, read_weights, save_weights
from models.infer_network import infer_network
from models.select_network import build_network
from tests.support.exporting import run_export
from tests.support.harness import assert_identical
from tests.support.tiny_networks import tiny_network, tiny_section

RRDBS = {"rrdb": {"act_mode": "L"}, "rrdbnet": {"gc": 32}, "BasicSR_RRDBNet": {"num_grow_ch": 32}}
SAME = [*itertools.product((*RRDBS, "spandrel"), repeat=2), *itertools.permutations(("msrresnet1", "MSRResNet"))]
IMAGE = torch.rand(1, 3, 9, 11, generator=torch.Generator().manual_seed(0))


def section(name, **changes):
    if name == "spandrel":  # in ESRGAN's first keys
        return {"net_type": name, "architecture": "ESRGAN", "arguments": {"num_filters": 8, "num_blocks": 1}}
    return tiny_section(name, scale=4, **RRDBS.get(name, {})) | changes


def network(name, **changes):
    return build_network(section(name, **changes)).eval()


def enlarger(project, netG, scale=4):
    datasets = {name: block | {"dataset_type": "sr"} for name, block in project.options["datasets"].items()}
    project.replace(scale=scale, n_channels=3, datasets=datasets, netG=netG)


@pytest.mark.parametrize(("theirs", "ours"), SAME)
def test_a_file_in_other_keys_gives_the_same_output(tmp_path, theirs, ours):
    source, loaded = network(theirs), network(ours)
    torch.save({"state_dict": dict(sorted(source.state_dict(prefix="generator.").items()))}, tmp_path / "a.pth")
    load_weights(loaded, tmp_path / "a.pth")
    torch.testing.assert_close(loaded(IMAGE), source(IMAGE))


def test_edsr_in_its_authors_keys(tmp_path):
    source, mean = network("EDSR"), 255 * torch.tensor([0.4488, 0.4371, 0.4040])
    text = json.dumps(list(source.state_dict()))
    names = {"conv_first": "head.0", "conv1": "body.0", "conv2": "body.2", "conv_after_body": "body.2"}
    for ours, theirs in (names | {"upsample": "tail.0", "conv_last": "tail.1"}).items():
        text = text.replace(ours, theirs)
    tensors = dict(zip(json.loads(text), source.state_dict().values()))
    for name, sign in (("sub_mean", -1), ("add_mean", 1)):
        tensors |= {f"{name}.weight": torch.eye(3).view(3, 3, 1, 1), f"{name}.bias": sign * mean}
    torch.save(tensors, tmp_path / "a.pt")
    load_weights(loaded := build_network(infer_network(tensors)), tmp_path / "a.pt")
    assert torch.equal(loaded(IMAGE), source(IMAGE))
    with pytest.raises(InputError, match="rgb_mean"):
        load_weights(network("EDSR", rgb_mean=[0.5]), tmp_path / "a.pt")


def test_x4_weights_in_other_keys_start_another_scale(tmp_path):
    source, loaded = network("rrdbnet"), network("BasicSR_RRDBNet", scale=2)
    save_weights(tmp_path / "a.pth", source)
    load_weights(loaded, tmp_path / "a.pth", strict=False)
    assert torch.equal(loaded.conv_hr.weight, source.HRconv.weight)


@pytest.mark.parametrize(
    ("theirs", "scale", "ours"),
    [
        ("BasicSR_RRDBNet", 2, section("rrdbnet", scale=2)),
        ("BasicSR_RRDBNet", 4, section("rrdb", act_mode="R")),
        ("SRVGGNetCompact", 4, section("compact")),
        ("EDSR", 4, section("MSRResNet")),
        ("imdn", 4, section("EDSR")),
    ],
)
def test_for_another_network_the_message_gives_the_section_that_fits(project, theirs, scale, ours):
    torch.save({"params": network(theirs, scale=scale).state_dict()}, project.folder / "a.pth")
    enlarger(project, ours, scale)
    text = project.train({"path.pretrained_netG": "a.pth"}, "--check").refused(f'"net_type": "{theirs}"').text
    named, at = re.search(r'holds (\{.*\}) at "scale": (\d)', text).groups()
    enlarger(project, json.loads(named), int(at))
    project.train({"path.pretrained_netG": "a.pth"}, "--check").ok()


def test_for_another_discriminator_too(project):
    torch.save({"params": tiny_network("UNetDiscriminatorSN").state_dict()}, project.folder / "d.pth")
    gan = {"model": "gan", "netD.in_nc": 1, "train.gan_type": "gan", "train.D_lossfn_weight": 1}
    gan |= {"train.D_optimizer_lr": 1e-3, "path.pretrained_netD": "d.pth"}
    project.train(gan, "--check").refused('{"net_type": "UNetDiscriminatorSN", "num_in_ch": 3, "num_feat": 8}')


def test_a_file_of_ours_is_tested_as_the_same_network_in_other_keys_only(project):
    for name, changes in (("same", {}), ("other", {"act_mode": "R"})):
        source = network("rrdb", **changes)
        save_weights(project.folder / f"{name}.pth", source, {"options": {"netG": source.spec}})
    enlarger(project, section("BasicSR_RRDBNet"))
    assert "was trained with" not in project.test({}, "--model_path", "same.pth").ok().text
    project.test({}, "--model_path", "other.pth").refused("net_type")


@pytest.mark.parametrize(
    ("theirs", "scale", "wrapper", "prefix", "ours"),
    [
        ("BasicSR_RRDBNet", 2, "params_ema", "", section("BasicSR_RRDBNet", scale=2)),
        ("BasicSR_RRDBNet", 4, "params_ema", "", section("rrdbnet")),
        ("BasicSR_RRDBNet", 2, "params_ema", "", {"net_type": "spandrel", "checkpoint": "a.pth"}),
        ("spandrel", 4, None, "module.", section("BasicSR_RRDBNet")),
        ("SRVGGNetCompact", 4, "params", "", section("SRVGGNetCompact")),
    ],
)
def test_a_tuned_network_is_written_as_it_came_and_spandrel_opens_it(project, theirs, scale, wrapper, prefix, ours):
    spandrel = pytest.importorskip("spandrel")
    state = network(theirs, scale=scale).state_dict(prefix=prefix)
    torch.save({wrapper: state} if wrapper else state, project.folder / "a.pth")
    enlarger(project, ours, scale)
    for steps in (2, 4):  # the resumed run no longer reads the file
        project.train(
            {"path.pretrained_netG": "a.pth" if "checkpoint" not in ours else None, "train.total_iter": steps}
        ).ok()
    for label, output in (("G", "tuned.pth"), ("E", "tuned.safetensors"), ("E", "average.pth")):
        weights = project.models() / f"4_{label}.pth"
        run_export(project, "published", "--model_path", weights, "--output", output).ok()
        load_weights(tuned := build_network(read_weights(weights).description["options"]["netG"]).eval(), weights)
        opened = spandrel.ModelLoader().load_from_file(project.folder / output)
        image = torch.rand(1, 3, 8, 12)
        assert opened.scale == scale
        torch.testing.assert_close(opened.model.eval()(image), tuned(image))
    for output in ("tuned.pth", "average.pth"):
        written = torch.load(project.folder / output, weights_only=True)
        assert not wrapper or list(written) == [wrapper]
        written = written[wrapper] if wrapper else written
        assert list(written) == list(state) and not any(torch.equal(written[key], state[key]) for key in state)


def test_a_network_trained_from_scratch_gets_the_wrapper_that_its_tools_expect(project):
    enlarger(project, section("SRVGGNetCompact"))
    project.train({"train.total_iter": 2, "train.E_decay": 0}).ok()
    run_export(project, "published", "--opt", "opt.json").ok()
    assert_identical(project.load("2_G_published.pth"), {"params": project.load("2_G.pth")})
    run_export(project, "published", "--opt", "opt.json", changes={"export.layout": "esrgan"}).refused("no layout")


def test_other_keys_and_another_wrapper_can_be_asked_for(project):
    torch.save((source := network("rrdbnet")).state_dict(), project.folder / "a.pth")
    changes = {"export.layout": "basicsr", "export.wrapper": "params_ema"}
    run_export(project, "published", "--model_path", "a.pth", changes=changes).ok()
    (theirs := network("BasicSR_RRDBNet")).load_state_dict(torch.load(project.folder / "a_published.pth")["params_ema"])
    assert torch.equal(theirs(IMAGE), source(IMAGE))


@pytest.mark.parametrize(
    ("netG", "changes", "words"),
    [
        (section("rrdb"), {}, "gives the same output"),
        (section("rrdb"), {"export.layout": "kair"}, 'cannot run this file. Set export.layout to "esrgan"'),
        (section("SRVGGNetCompact", input_range=255), {"export.layout": "basicsr"}, "gives another output"),
        (section("EDSR"), {"export.wrapper": "param_ema"}, 'Did you mean "params_ema"'),
    ],
)
def test_the_export_says_what_other_tools_would_make_of_the_file(project, netG, changes, words):
    pytest.importorskip("spandrel")
    enlarger(project, netG)
    project.train({"train.total_iter": 1}).ok()
    assert words in run_export(project, "published", "--opt", "opt.json", changes=changes).ok().text


def test_the_published_file_is_not_overwritten_and_a_wrong_activation_is_named(project):
    torch.save(network("spandrel").state_dict(), project.folder / "a.pth")
    enlarger(project, section("rrdb", act_mode="R"))
    assert 'need netG.act_mode "L"' in project.train({"path.pretrained_netG": "a.pth", "train.total_iter": 1}).ok().text
    run_export(project, "published", "--opt", "opt.json", "--output", "a.pth").refused("It is kept")
    for _ in range(2):
        run_export(project, "published", "--opt", "opt.json", "--output", "b.pth").ok()
