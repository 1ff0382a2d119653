"""KAIR's blocks in `models.basicblock`, and the two names that it shares with our released layers."""

import ast
import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models.basicblock as B
from kairkit.nn.initialization import InitOptions, initialize
from tests.support.harness import ROOT
from tests.support.tiny_networks import tiny_network

_SAME = "kernel_size=3, stride=1, padding=1, bias=True"
_WIDE = f"in_channels=64, out_channels=64, {_SAME}"
_RESAMPLER = "in_channels=64, out_channels={}, kernel_size={}, stride={}, padding={}, bias=True, mode='2R', {}"
_SLOPE = "negative_slope=0.2"
SIGNATURES = {
    "sequential": "*args",
    "conv": f"{_WIDE}, mode='CBR', {_SLOPE}",
    "pixel_unshuffle": "input, upscale_factor",
    "PixelUnShuffle": "upscale_factor",
    "ConditionalBatchNorm2d": "num_features, num_classes",
    "ConcatBlock": "submodule",
    "ShortcutBlock": "submodule",
    "ResBlock": f"{_WIDE}, mode='CRC', {_SLOPE}",
    "IMDBlock": f"{_WIDE}, mode='CL', d_rate=0.25, negative_slope=0.05",
    "ESA": "channel=64, reduction=4, bias=True",
    "CFRB": f"in_channels=50, out_channels=50, {_SAME}, mode='CL', d_rate=0.5, negative_slope=0.05",
    "CALayer": "channel=64, reduction=16",
    "RCABlock": f"{_WIDE}, mode='CRC', reduction=16, {_SLOPE}",
    "RCAGroup": f"{_WIDE}, mode='CRC', reduction=16, nb=12, {_SLOPE}",
    "ResidualDenseBlock_5C": f"nc=64, gc=32, {_SAME}, mode='CR', {_SLOPE}",
    "RRDB": f"nc=64, gc=32, {_SAME}, mode='CR', {_SLOPE}",
    "upsample_pixelshuffle": _RESAMPLER.format(3, 3, 1, 1, _SLOPE),
    "upsample_upconv": _RESAMPLER.format(3, 3, 1, 1, _SLOPE),
    "upsample_convtranspose": _RESAMPLER.format(3, 2, 2, 0, _SLOPE),
    "downsample_strideconv": _RESAMPLER.format(64, 2, 2, 0, _SLOPE),
    "downsample_maxpool": _RESAMPLER.format(64, 3, 1, 0, _SLOPE),
    "downsample_avgpool": _RESAMPLER.format(64, 3, 1, 1, _SLOPE),
    "NonLocalBlock2D": "nc=64, kernel_size=1, stride=1, padding=0, bias=True, act_mode='B', downsample=False, "
    f"downsample_mode='maxpool', {_SLOPE}",
}

# Measured from KAIR's blocks: the layers that hold state, in order, and `probe` of the block that seed 0 draws.
GOLDEN = {
    "conv(8, 4, 5, 2, 2, False, 'CBL', 0.3)": ("0 1", 1.72626),
    "conv(8, 4, 4, 2, 1, mode='TIR')": ("0 1", -41.69912),
    "ResBlock(8, 8, mode='CBRC')": ("res.0 res.1 res.3", -16.43984),
    "ResBlock(8, 8, 5, 1, 2, False, 'LCLC', 0.3)": ("res.1 res.3", 6.60467),
    "IMDBlock(8, 8)": ("conv1.0 conv2.0 conv3.0 conv4 conv1x1", 1.85665),
    "IMDBlock(8, 8, 5, 1, 2, False, 'CBL', 0.4, 0.3)": (
        "conv1.0 conv1.1 conv2.0 conv2.1 conv3.0 conv3.1 conv4 conv1x1",
        -5.21385,
    ),
    "ESA(8, 2, bias=False)": ("conv1 conv21 conv2 conv3 conv4 conv5 conv6", -1.66287),
    "CFRB(8, 8)": (
        "conv1_d conv1_r conv2_d conv2_r conv3_d conv3_r conv4_d conv1x1 "
        "esa.conv1 esa.conv21 esa.conv2 esa.conv3 esa.conv4 esa.conv5 esa.conv6",
        -0.41295,
    ),
    "CALayer(8, 2)": ("conv_fc.0 conv_fc.2", 2.51461),
    "RCABlock(8, 8, mode='RCRC', reduction=2)": ("res.1 res.3 ca.conv_fc.0 ca.conv_fc.2", -5.26391),
    "RCAGroup(8, 8, 1, 1, 0, False, 'CLC', 2, 1, 0.3)": (
        "rg.0.res.0 rg.0.res.2 rg.0.ca.conv_fc.0 rg.0.ca.conv_fc.2 rg.1",
        12.97031,
    ),
    "ResidualDenseBlock_5C(8, 4, mode='CBL')": (
        "conv1.0 conv1.1 conv2.0 conv2.1 conv3.0 conv3.1 conv4.0 conv4.1 conv5.0 conv5.1",
        -16.55805,
    ),
    "RRDB(8, 4, mode='CL', negative_slope=0.3)": (
        " ".join(f"RDB{i}.conv{j}" for i in "123" for j in ("1.0", "2.0", "3.0", "4.0", "5")),
        1.99969,
    ),
    "upsample_pixelshuffle(8, mode='3L')": ("0", -5.09542),
    "upsample_upconv(8, mode='4BR')": ("1 2", -37.42490),
    "upsample_convtranspose(8, mode='3')": ("", 13.06256),
    "downsample_strideconv(8, 4, mode='3R')": ("0", -1.85364),
    "downsample_maxpool(8, 4)": ("1", -1.53992),
    "downsample_avgpool(8, 4, mode='3IL')": ("1 2", -6.70972),
    "NonLocalBlock2D(8)": ("W.0 W.1 theta phi g", 11.78032),
    "NonLocalBlock2D(8, act_mode='L', downsample=True, negative_slope=0.5)": ("W.0 theta phi.1 g.1", 1.34250),
    "NonLocalBlock2D(8, 1, 1, 0, False, '', True, 'strideconv')": ("W theta phi g", 0.40539),
    "NonLocalBlock2D(8, downsample=True, downsample_mode='avgpool')": ("W.0 W.1 theta phi.1 g.1", 36.36073),
}


def build(call):
    """Parsed, and never run."""
    parsed = ast.parse(call, mode="eval").body
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in parsed.keywords}
    torch.manual_seed(0)
    return getattr(B, parsed.func.id)(*map(ast.literal_eval, parsed.args), **keywords)


def image(size=18):
    return torch.randn(2, 8, size, size, generator=torch.Generator().manual_seed(1))


def probe(block):
    """One number that every value of the output, and its place, has a part in."""
    output = block.double()(image().double()).flatten()
    return (output @ torch.arange(len(output), dtype=torch.float64).sin()).item()


def layers_with_state(block):
    return " ".join(dict.fromkeys(key.rpartition(".")[0] for key in block.state_dict()))


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_have_kairs_names_order_and_defaults(name):
    parameters = inspect.signature(getattr(B, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


def test_a_star_import_brings_the_blocks_and_torchs_names():
    assert {*SIGNATURES, "torch", "nn", "F", "OrderedDict"} <= set(B.__all__) <= set(vars(B))


@pytest.mark.parametrize("call", GOLDEN)
def test_a_seeded_block_has_kairs_keys_and_output(call):
    block, (layers, number) = build(call), GOLDEN[call]
    assert layers_with_state(block) == layers
    assert probe(block) == pytest.approx(number, abs=1e-4)


@pytest.mark.parametrize(
    ("letters", "reference"),
    [
        ("Rr", F.relu),
        ("Ll", lambda x: F.leaky_relu(x, 0.3)),
        ("B", lambda x: F.batch_norm(x, None, None, training=True, eps=1e-4)),
        ("I", F.instance_norm),
        ("2", lambda x: F.pixel_shuffle(x, 2)),
        ("3", lambda x: F.pixel_shuffle(x, 3)),
        ("4", lambda x: F.pixel_shuffle(x, 4)),
        ("U", lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)),
        ("u", lambda x: x.repeat_interleave(3, 2).repeat_interleave(3, 3)),
        ("v", lambda x: x.repeat_interleave(4, 2).repeat_interleave(4, 3)),
        ("M", lambda x: F.max_pool2d(x, 3, 2)),
        ("A", lambda x: F.avg_pool2d(x, 3, 2)),
    ],
)
def test_each_letter_is_its_layer(letters, reference):
    x = torch.randn(2, 144, 5, 5)
    for letter in letters:
        given = x.clone()
        torch.testing.assert_close(B.conv(1, 144, 3, 2, mode=letter, negative_slope=0.3)(given), reference(x))
        assert torch.equal(given, x) == (letter not in "RL")


def test_batchnorm_follows_the_batch_closely():
    norm = B.conv(8, 8, mode="B")
    norm(image() + 1)
    torch.testing.assert_close(norm.running_mean, 0.9 * (image() + 1).mean((0, 2, 3)))


def test_sequential_numbers_its_layers_flat():
    first, second, third = nn.ReLU(), nn.Tanh(), nn.ELU()
    assert B.sequential(first) is first
    assert list(B.sequential(nn.Sequential(first, second, first), None, third)) == [first, second, third]


def test_a_submodule_is_added_or_appended():
    x, layer = image(), B.conv(8, 8, mode="C")
    added, appended = B.ShortcutBlock(submodule=layer), B.ConcatBlock(submodule=layer)
    assert torch.equal(added(x), x + layer(x)) and torch.equal(appended(x), torch.cat([x, layer(x)], 1))
    assert list(added.state_dict()) == list(appended.state_dict()) == ["sub.weight", "sub.bias"]


def test_unshuffling_undoes_a_shuffle_and_can_be_viewed():
    output = B.PixelUnShuffle(2)(F.pixel_shuffle(image(), 2).contiguous(memory_format=torch.channels_last))
    assert torch.equal(output.view(2, -1), image().flatten(1))


def test_each_class_has_its_own_scale_and_shift():
    norm = build("ConditionalBatchNorm2d(8, 3)")
    table = norm.embed.weight.detach()
    assert layers_with_state(norm) == "bn embed" and not table[:, 8:].any()
    assert table[2, 7].item() == pytest.approx(0.995620, abs=1e-5)  # measured from KAIR's
    table[:, 8:] = torch.randn(3, 8)
    output = norm(image(), torch.tensor([2, 0]))
    for sample, row in enumerate(table[[2, 0]]):
        torch.testing.assert_close(output[sample], F.batch_norm(image(), None, None, row[:8], row[8:], True)[sample])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("conv(8, 8, mode='CX')", 'not "X"'),
        ("sequential(None, [])", "not a list"),
        ("ResBlock(8, 16)", "not 8 and 16"),
        ("ResBlock(8, 8, mode='')", "at least one letter"),
        ("ResBlock(8, 'CRC')", "each letter of act_mode"),
        ("RCABlock(8, 16)", "not 8 and 16"),
        ("RCAGroup(8, 16, nb=0)", "not 8 and 16"),
        ("IMDBlock(mode='LC')", "must begin with the convolution"),
        ("CFRB(mode='')", "must begin with the convolution"),
        ("upsample_upconv(mode='')", "must be a factor"),
        ("upsample_convtranspose(mode='2BRR')", "at most two letters"),
        ("upsample_pixelshuffle(mode='2BR')", "normalises"),
        ("downsample_maxpool(mode='4')", r"\(2, 3\)"),
        ("NonLocalBlock2D(downsample=True, downsample_mode='median')", 'not "median"'),
    ],
)
def test_a_wrong_argument_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        build(call)


@pytest.mark.parametrize(
    ("call", "key"),
    [
        ("ResBlock(8, 'BL')", "res.1.weight"),
        ("ResBlock(8, 8, mode='CBRCB')", "res.4.weight"),
        ("ResBlock(8, 8, mode='B')", "res.weight"),
        ("RCABlock(8, 8, mode='CILC', reduction=2)", "res.1.weight"),
        ("ResidualDenseBlock_5C(8, 4, mode='CBL')", "conv5.1.weight"),
    ],
)
def test_last_gamma_finds_the_last_normalisation_of_a_branch(call, key):
    block = build(call)
    initialize(block, InitOptions(last_gamma=0.25))
    assert [name for name, value in block.named_parameters() if (value == 0.25).all()] == [key]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("conv(4, 8)", nn.Conv2d(4, 8, 3, padding=1)),
        ("conv(4, 8, 3, bias=False)", nn.Conv2d(4, 8, 3, padding=1, bias=False)),
        ("conv(4, 8, kernel_size=5)", nn.Conv2d(4, 8, 5, padding=2)),
        ("conv(in_nc=4, out_nc=8, dilation=2)", nn.Conv2d(4, 8, 3, padding=2, dilation=2)),
    ],
)
def test_a_released_call_of_conv_is_one_convolution(call, expected):
    assert repr(build(call)) == repr(expected)


@pytest.mark.parametrize(
    "call",
    ["conv()", "conv(4)", "conv(4, 8, 3, 1)", "conv(4, 8, padding=1)", "conv(4, out_channels=8)", "conv(4, 8, (3, 3))"],
)
def test_any_other_call_of_conv_has_kairs_default_mode(call):
    assert [type(layer) for layer in build(call)] == [nn.Conv2d, nn.BatchNorm2d, nn.ReLU]


@pytest.mark.parametrize("call", ["conv(4, 8, dilation=2, mode='C')", "ResBlock(8, act_mode='R', mode='CRC')"])
def test_the_two_forms_do_not_mix(call):
    with pytest.raises(TypeError, match="unexpected keyword"):
        build(call)


@pytest.mark.parametrize(
    ("call", "width", "between", "bias"),
    [
        ("ResBlock(8, 'R')", 8, [nn.ReLU], True),
        ("ResBlock(nc=8, act_mode='bl', bias=False)", 8, [nn.BatchNorm2d, nn.LeakyReLU], False),
        ("ResBlock(8, '')", 8, [], True),
        ("ResBlock()", 64, [nn.ReLU], True),
        ("ResBlock(64)", 64, [nn.ReLU], True),
        ("ResBlock(8, 8, bias=False)", 8, [nn.ReLU], False),
        ("ResBlock(8, 8, mode='CILC')", 8, [nn.InstanceNorm2d, nn.LeakyReLU], True),
    ],
)
def test_resblock_takes_both_forms(call, width, between, bias):
    block, x = build(call), torch.randn(2, width, 4, 4)
    assert type(block) is B.ResBlock and [type(layer) for layer in block.res] == [nn.Conv2d, *between, nn.Conv2d]
    assert (block.res[-1].bias is not None) == bias and torch.equal(block(x), x + block.res(x))


class Halved(B.ResBlock):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.gain * super().forward(x)


@pytest.mark.parametrize("arguments", [(8, "L"), (8, 8, 3, 1, 1, True, "CLC")])
@pytest.mark.parametrize(("kind", "gain"), [(B.ResBlock, 1), (Halved, 0.5)])
def test_either_form_can_be_subclassed_copied_and_pickled(kind, gain, arguments):
    block, x = kind(*arguments), image()
    expected = gain * (x + block.res[2](F.leaky_relu(block.res[0](x), 0.2)))
    for twin in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert type(twin) is kind and isinstance(twin, B.ResBlock) and torch.equal(twin(x), expected)


def test_conv_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(B.conv)) is B.conv


def test_the_blocks_of_a_built_in_network_count_as_resblocks():
    layers = list(tiny_network("msrresnet0", nb=3).modules())
    assert sum(isinstance(layer, B.ResBlock) for layer in layers) == 3
    assert not any(isinstance(layer, Halved) for layer in layers)


def test_our_own_networks_do_not_depend_on_the_choice_of_form():
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "models").rglob("*.py")}
    imports = [(path, node) for path, tree in trees.items() for node in tree.body if isinstance(node, ast.ImportFrom)]
    assert imports and [path.name for path, node in imports if "basicblock" in ast.unparse(node)] == []
