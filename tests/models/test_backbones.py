"""Backbones by name, freezing, the ResNet's variants and simulated 8-bit arithmetic."""

import copy
import io
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from kairkit.core.errors import InputError
from kairkit.nn.frozen import freeze
from kairkit.weights.files import load_backbone, load_weights, save_weights
from kairkit.weights.folding import fold_batchnorm
from models.backbones import build_backbone
from models.backbones.quantization import Rounder, Rounding, is_calibrated, quantize
from models.backbones.resnet import VARIANTS, SamePadding
from models.network_classifier import load_classifier
from models.select_network import CLASSIFIERS, build_network, define_G
from tests.support.harness import assert_identical

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
SLIM = {"name": "resnet50", "width": 4}


def classifier(backbone, **options):
    return define_G({"is_train": True, "netG": {"net_type": "classifier", "backbone": backbone, **options}})


def images(size=64, count=2):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(size))


def as_if_trained(network):
    """A fresh BatchNorm is nearly the identity, and would hide mistakes."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor, low in ((layer.weight, 0.4), (layer.running_var, 0.7), (layer.bias, -0.2)):
                tensor.data.uniform_(low, low + 0.5)
            layer.running_mean.uniform_(-0.2, 0.2)
    return network.eval()


def pickled(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def needs_library(name):
    if name.startswith("timm/"):
        pytest.importorskip("timm")


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, pickled])
def test_a_frozen_part_stays_as_it_is(duplicate):
    network = duplicate(nn.Sequential(freeze(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))), nn.Linear(3, 1)))
    before = copy.deepcopy(network[0].state_dict())
    network.train()(torch.randn(8, 3)).sum().backward()
    assert_identical(network[0].state_dict(), before)
    assert network[1].training and network[1].weight.grad is not None and network[0][0].weight.grad is None
    assert network[0].train() is network[0]


@pytest.mark.parametrize(
    ("spec", "strides"),
    [
        (SLIM, [2, 4, 8, 16, 32]),
        ({"name": "ResNet18", "width": 4, "stem": "cifar"}, [1, 2, 4, 8]),
        ({"name": "convnet"}, [2, 4, 8]),
        ({"name": "convnet", "widths": [4, 5, 6], "strides": [1, 2, 1], "downsample": "maxpool"}, [1, 2]),
        ({"name": "torchvision/mobilenet_v3_small"}, [2, 4, 8, 16, 32]),
        ({"name": "timm/convnext_atto"}, [4, 8, 16, 32]),
    ],
)
def test_a_backbone_is_as_it_says(spec, strides):
    needs_library(spec["name"])
    backbone = pickled(copy.deepcopy(build_backbone(spec)))
    before = copy.deepcopy(backbone.state_dict())
    assert backbone.stage_strides == strides and backbone.training and not backbone.pretrained
    assert_identical(backbone.state_dict(), before)
    assert backbone(images()).shape == (2, backbone.num_features)
    expected = [(2, channels, 64 // stride, 64 // stride) for channels, stride in zip(backbone.stage_channels, strides)]
    assert [stage.shape for stage in backbone.stages(images())] == expected
    backbone.load_state_dict(before)


def test_a_transformer_has_no_stages_and_one_image_size():
    pytest.importorskip("timm")
    backbone = build_backbone({"name": "timm/vit_tiny_patch16_224", "arguments": {"img_size": 32, "depth": 1}})
    assert backbone(images(32)).shape == (2, backbone.num_features)
    assert backbone.normalize.mean.flatten().tolist() == [0.5] * 3
    with pytest.raises(InputError, match="no feature maps"):
        backbone.stages(images(32))
    with pytest.raises(InputError, match="image size"):
        backbone(images(48))


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("resnet5O", 'Did you mean "resnet50"'),
        ("vgg16", "torchvision/NAME"),
        ("torchvision/resnet5", 'Did you mean "torchvision/resnet50"'),
        ({"name": "resnet18", "widht": 8}, 'Did you mean "width"'),
        ({"name": "resnet18", "variant": "fuzed"}, 'Did you mean "fused"'),
        ({"name": "resnet18", "pretrained": True}, "backbone_init_from"),
        ({"name": "torchvision/resnet18", "stem": "cifar"}, "not an option of torchvision/resnet18"),
        ({"name": "torchvision/resnet18", "arguments": {"depth": 1}}, "does not take"),
        ({"name": "timm/resnet18", "arguments": {"checkpoint_path": "x.pth"}}, "cannot hold checkpoint_path"),
        ({"name": "convnet", "strides": [2]}, "one entry for each"),
        ({"frozen": True}, '"name" is required'),
        (18, "should be a name"),
    ],
)
def test_a_wrong_backbone_is_explained(spec, words):
    with pytest.raises(InputError, match=words):
        build_backbone(spec)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "torchvision/mobilenet_v3_small", "torchvision/squeezenet1_1"]
)
def test_a_torchvision_file_fills_a_backbone(name, tmp_path):
    theirs = as_if_trained(torchvision.models.get_model(name.removeprefix("torchvision/")))
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    backbone = build_backbone(name)
    load_backbone(backbone, tmp_path / "theirs.pth")
    state = theirs.state_dict()
    assert_identical(dict(backbone.state_dict()), {key: state[key] for key in list(state)[:-2]})


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "torchvision/mobilenet_v3_small"])
def test_a_classifier_is_torchvisions_by_keys_and_logits(name):
    theirs = as_if_trained(torchvision.models.get_model(name.removeprefix("torchvision/")))
    ours = classifier(name).eval()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours(images()), theirs((images() - MEAN) / STD))


@pytest.mark.parametrize("name", ["resnet34", "resnet101"])
def test_the_other_depths_have_torchvisions_tensors(name):
    with torch.device("meta"):
        states = classifier(name).state_dict(), torchvision.models.get_model(name).state_dict()
    ours, theirs = ([(key, tensor.shape) for key, tensor in state.items()] for state in states)
    assert ours == theirs


def test_a_moco_file_gives_its_query_encoder(tmp_path):
    query, key = (classifier(SLIM, num_classes=8).state_dict() for _ in range(2))
    sides = {"q": query, "k": key}
    state = {f"module.encoder_{side}.{name}": tensor for side, of in sides.items() for name, tensor in of.items()}
    torch.save({"state_dict": state, "epoch": 200}, tmp_path / "moco.pth.tar")
    backbone = build_backbone(SLIM)
    load_backbone(backbone, tmp_path / "moco.pth.tar")
    assert torch.equal(backbone.conv1.weight, query["conv1.weight"])


def test_only_a_fresh_run_downloads_and_its_weights_are_not_redrawn(monkeypatch):
    asked, build = [], torchvision.models.get_model

    def marked(name, weights):
        asked.append(weights is not None)
        model = build(name)
        nn.init.ones_(model.conv1[0].weight)
        return model

    monkeypatch.setattr(torchvision.models, "get_model", marked)
    backbone = {"name": "torchvision/shufflenet_v2_x0_5", "pretrained": True}
    opt = {"is_train": True, "netG": {"net_type": "classifier", "backbone": backbone, "init_type": "normal"}}
    network = define_G(opt)
    assert network.state_dict()["conv1.0.weight"].eq(1).all() and network.head.weight.std() > 0.05
    assert build_network(network.spec, CLASSIFIERS).spec == network.spec
    for key in ("pretrained_netG", "init_from", "backbone_init_from"):
        assert define_G({**opt, "path": {key: "some.pth"}}).spec == network.spec
    assert asked == [True, False, False, False, False]


@pytest.mark.parametrize("backbone", [SLIM, "torchvision/resnet18"])
def test_last_gamma_zero_makes_a_block_the_identity(backbone):
    network = classifier(backbone, last_gamma=0)
    block = getattr(network.backbone, "model", network.backbone).layer1[1]
    x = torch.rand(2, block.conv1.in_channels, 4, 4)
    assert torch.equal(block(x), x)
    assert network.state_dict()["layer2.0.downsample.1.weight"].eq(1).all()


@pytest.mark.parametrize(("plain", "fused"), [("default", "fused"), ("tf", "tf_fused")])
def test_folded_and_fused_networks_take_each_others_files(plain, fused, tmp_path):
    def build(variant):
        return classifier({**SLIM, "variant": variant, "padding": "all"}, num_classes=5, standardize=True).eval()

    source = as_if_trained(build(plain))
    expected = source(images())
    save_weights(tmp_path / "plain.pth", source)
    assert fold_batchnorm(source) == 53
    save_weights(tmp_path / "folded.pth", source)
    assert list(build(fused).state_dict()) == list(source.state_dict())
    for variant, file in [(fused, "plain.pth"), (fused, "folded.pth"), (plain, "folded.pth")]:
        network = build(variant)
        load_classifier(network, tmp_path / file, strict=True, param_key="params")
        torch.testing.assert_close(network(images()), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns_and_takes_odd_sizes(variant):
    network = classifier({**SLIM, "variant": variant}, num_classes=3)
    network(torch.rand(2, 3, 37, 50)).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()) != VARIANTS[variant].folded


@pytest.mark.parametrize(("kernel", "size"), [(3, 8), (3, 9), (7, 8), (7, 11)])
def test_same_padding_follows_tensorflows_formula(kernel, size):
    total = max((math.ceil(size / 2) - 1) * 2 + kernel - size, 0)
    x = images(size)
    assert torch.equal(SamePadding(kernel, 2)(x), F.pad(x, (total // 2, total - total // 2) * 2))


def test_the_tf_variant_subtracts_its_means_and_drops_the_background():
    network = classifier({**SLIM, "variant": "tf", "stride_on": "1x1"}, num_classes=3, background_class=True).eval()
    centred = 255 * images() - torch.tensor([123.68, 116.78, 103.94]).view(3, 1, 1)
    torch.testing.assert_close(network.backbone.normalize(images()), centred, rtol=0, atol=1e-4)
    assert network.head.out_features == 4
    assert torch.equal(network(images()), network.head(network.backbone(images()))[:, 1:])
    block = network.backbone.layer2[0]
    assert (block.conv1.stride, block.conv2.stride) == ((2, 2), (1, 1))
    negative = -1 - images(4)
    assert network.backbone.maxpool(negative)[0, 0, 1, 1] == negative[0, 0, 2:, 2:].max()


@pytest.mark.parametrize("per_channel", [False, True])
def test_rounding_gives_8_bit_integers_and_passes_gradients(per_channel):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 4, 3)
    layer.weight.data[0] = 0
    quantize(layer, Rounding(per_channel, calibration_batches=2))
    assert torch.equal(layer.eval()(images(8)), F.conv2d(images(8), layer.weight, layer.bias))
    assert not is_calibrated(layer)
    for factor in (3, 1, 100):  # the third comes too late to count
        layer.train()(images(8) * factor)
    rounder = layer.rounder
    assert rounder.input_scale == pytest.approx(3 * images(8).max() / 127 if per_channel else 2**-5)
    assert rounder.weight_scale.numel() == (4 if per_channel else 1)
    assert per_channel or rounder.weight_scale.log2().frac() == 0

    x = (images(8) * 20 - 10).requires_grad_()
    rounded, weight = rounder(x, layer.weight)
    for levels in (rounded / rounder.input_scale, weight / rounder.weight_scale):
        torch.testing.assert_close(levels, levels.round().clamp(-128, 127), rtol=0, atol=1e-4)
    assert (rounded / rounder.input_scale).round().aminmax() == (-128, 127)
    (rounded.sum() + weight.sum()).backward()
    assert x.grad.eq(1).all() and layer.weight.grad.eq(1).all()


def test_a_power_of_two_scale_may_clip_an_outlier_to_fit_the_rest():
    weight = torch.cat([torch.linspace(-0.5, 0.5, 9999), torch.tensor([1.01])])[None]
    rounder = Rounder(weight, Rounding(per_channel=False, calibration_batches=1))
    rounder(torch.ones(1), weight)
    assert rounder.weight_scale == 2**-7


@pytest.mark.download
def test_the_pretrained_resnet50_is_timms_folded_or_not(tmp_path):
    timm = pytest.importorskip("timm")
    theirs = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    torch.save(theirs.state_dict(), tmp_path / "timm.pth")
    ours = classifier("resnet50").eval()
    load_weights(ours, tmp_path / "timm.pth")
    x = F.interpolate(images(14), size=224, mode="bilinear")
    with torch.no_grad():
        expected = theirs((x - MEAN) / STD)
        assert torch.equal(ours(x), expected)
        downloaded = build_backbone("timm/resnet50.a1_in1k").eval()
        assert downloaded.pretrained
        torch.testing.assert_close(downloaded(x), ours.backbone(x))
        assert fold_batchnorm(ours) == 53
        assert sum(parameter.numel() for parameter in ours.parameters()) == 25_530_472
        assert (ours(x) - expected).abs().max() < 1e-3
