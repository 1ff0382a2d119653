"""What holds for every registered network, and how sections become networks."""

import inspect
import json

import pytest
import torch

from kairkit.core.errors import InputError
from models.select_network import DISCRIMINATORS, NETWORKS, build_network, define_D, define_G
from tests.support.tiny_networks import GENERATORS, inputs_for, tiny_network, tiny_section

ALL = [*GENERATORS, *DISCRIMINATORS.entries]
VARIANTS = [
    ("srmd", {"upsample_mode": "upconv", "scale": 3}),
    ("msrresnet0", {"upsample_mode": "pixelshuffle", "scale": 4}),
    ("msrresnet0", {"upsample_mode": "convtranspose", "scale": 3}),
    ("msrresnet0", {"scale": 1}),
    ("msrresnet1", {"scale": 4}),
    ("rrdbnet", {"scale": 4}),
    ("BasicSR_RRDBNet", {"scale": 1}),
    ("BasicSR_RRDBNet", {"scale": 4}),
    ("EDSR", {"scale": 4}),
    ("EDSR", {"scale": 1}),
    ("drunet", {"downsample_mode": "avgpool", "upsample_mode": "upconv"}),
    ("drunet", {"upsample_mode": "pixelshuffle"}),
    ("swinir", {"upsampler": "nearest+conv", "scale": 4, "resi_connection": "3conv", "depths": [3]}),
    ("swinir", {"upsampler": "pixelshuffle", "window_size": 3, "img_size": 6, "depths": [4, 1], "num_heads": [2, 2]}),
    ("swinir", {"upsampler": None, "scale": 1}),
]
LOCAL = [(name, {}) for name in GENERATORS if name not in ("usrnet", "RCAN")] + VARIANTS


def registry_of(name):
    return NETWORKS if name in NETWORKS.entries else DISCRIMINATORS


@pytest.mark.parametrize("name", ALL)
def test_spec_is_json_and_builds_the_same_network(name):
    network = tiny_network(name).eval()
    twin = build_network(json.loads(json.dumps(network.spec)), registry_of(name)).eval()
    twin.load_state_dict(network.state_dict())
    inputs = inputs_for(network)
    assert twin.spec == network.spec
    assert len(network.spec) == 1 + len(inspect.signature(type(network)).parameters)
    assert torch.equal(twin(*inputs), network(*inputs))


@pytest.mark.parametrize("name", [*ALL, "spandrel"])
def test_every_option_is_described(name):
    registry = registry_of(name)
    for block in registry.declares(registry.resolve(name)):
        assert [key for key, field in block.options.model_fields.items() if not field.description] == []


@pytest.mark.parametrize("name", ALL)
def test_trains_every_parameter_in_channels_last_and_bf16(name):
    network = tiny_network(name).to(memory_format=torch.channels_last)
    image, *rest = inputs_for(network)
    image = image.to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        output = network(image, *rest)
    assert output.isfinite().all()
    if name == "discriminator_vgg_128_SN":  # it cannot shrink, and without native bf16 its backward pass takes 10 s
        output = network(image)
    output.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("name", ALL)
def test_makes_no_tensor_on_another_device(name):
    network = tiny_network(name).to("meta")
    inputs = [value.to("meta") if torch.is_tensor(value) else value for value in inputs_for(network)]
    assert network(*inputs).is_meta


@pytest.mark.parametrize("name", ALL)
def test_compiles_without_a_graph_break(name):
    network = tiny_network(name).eval()
    inputs = inputs_for(network)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(network, fullgraph=True, backend="eager")(*inputs), network(*inputs))


@pytest.mark.parametrize(("name", "changes"), LOCAL)
def test_sizes_follow_the_limits(name, changes):
    network = tiny_network(name, **changes).eval()
    limits = network.limits
    for height, width in [(limits.minimum, limits.minimum), (5 * limits.multiple, 7 * limits.multiple)]:
        output = network(*inputs_for(network, height, width))
        assert output.shape == (2, limits.out_channels, height * limits.scale, width * limits.scale)


@pytest.mark.parametrize(("name", "changes"), LOCAL)
def test_reach_covers_the_measured_receptive_field(name, changes):
    network = tiny_network(name, **changes, act_mode="L").double().eval()
    limits = network.limits
    start = (limits.reach // limits.grid + 2) * limits.grid
    image, *rest = (x.double() for x in inputs_for(network, 8, 2 * start + limits.grid, batch=4))
    output = network(image.requires_grad_(), *rest)
    measured = 0
    for column in range(start, start + limits.grid):
        pixels = output[..., column * limits.scale : (column + 1) * limits.scale]
        (gradient,) = torch.autograd.grad(pixels.square().sum(), image, retain_graph=True)
        seen = gradient.abs().sum(dim=(0, 1, 2)).nonzero()
        measured = max(measured, (seen - column).abs().max().item())
    assert 0.7 * limits.reach - 1 <= measured <= limits.reach


@pytest.mark.parametrize(("name", "changes"), LOCAL)
def test_grid_is_the_smallest_shift_that_changes_nothing(name, changes):
    network = tiny_network(name, **changes).double().eval()
    limits = network.limits
    margin = (limits.reach // limits.grid + 2) * limits.grid
    image, *rest = (x.double() for x in inputs_for(network, 8, 2 * margin + limits.grid, batch=1))
    middle = slice(margin * limits.scale, (margin + limits.grid) * limits.scale)
    with torch.no_grad():
        expected = network(image, *rest)[..., middle]
        for shift in range(1, limits.grid + 1):
            shifted = network(image.roll(shift, -1), *rest).roll(-shift * limits.scale, -1)[..., middle]
            assert torch.allclose(shifted, expected, rtol=0, atol=1e-12) == (shift == limits.grid)


def test_instance_norm_and_channel_attention_see_the_whole_image():
    assert tiny_network("RCAN").limits.reach is None
    assert tiny_network("dncnn", act_mode="IR").limits.reach is None


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dncnn", {"nb": 1}, "at least 2"),
        ("dncnn", {"nc": 0}, "netG.nc: should be greater than 0"),
        ("dncnn", {"in_nc": 3}, "must be equal"),
        ("dncnn", {"act_mode": "BX"}, "netG.act_mode"),
        ("srmd", {"scale": 8}, "2, 3 or 4"),
        ("msrresnet0", {"scale": 6}, r"netG \(msrresnet0\): scale must be 3 or a power of two"),
        ("msrresnet0", {"act_mode": "BR", "upsample_mode": "pixelshuffle"}, "normalises"),
        ("msrresnet1", {"scale": 1}, "2, 3 or 4"),
        ("imdn", {"upsample_mode": "convtranspose"}, "netG.upsample_mode"),
        ("drunet", {"nc": [4, 4]}, "four levels"),
        ("usrnet", {"in_nc": 3}, "must be 4"),
        ("swinir", {"img_size": 10}, "multiple of window_size"),
        ("swinir", {"num_heads": [3]}, "multiple of each entry"),
        ("swinir", {"depths": [2, 2]}, "one for each group"),
        ("swinir", {"upsampler": ""}, "nothing is enlarged"),
        ("swinir", {"upsampler": "nearest+conv"}, "enlarges by 4"),
        ("discriminator_patchgan", {"norm_type": "spectal"}, r"netD \(discriminator_patchgan\): norm_type"),
    ],
)
def test_impossible_sections_are_refused(name, changes, message):
    with pytest.raises(InputError, match=message):
        tiny_network(name, **changes)


@pytest.mark.parametrize(
    ("name", "changes", "size", "message"),
    [
        ("drunet", {}, 12, "multiples of 8"),
        ("drunet", {"downsample_mode": "maxpool"}, 64, "do not line up"),
        ("discriminator_unet", {}, 12, "multiples of 8"),
        ("discriminator_vgg_96", {}, 64, "96 x 96"),
        ("discriminator_vgg_96", {}, 8, "96 x 96"),
        ("discriminator_vgg_128_SN", {}, 96, "128 x 128"),
    ],
)
def test_unfit_inputs_are_explained(name, changes, size, message):
    with pytest.raises(InputError, match=message):
        tiny_network(name, **changes)(torch.rand(2, 3, size, size))


def test_usrnet_refuses_a_kernel_larger_than_its_output():
    with pytest.raises(InputError, match="larger than its output"):
        tiny_network("usrnet")(torch.rand(1, 3, 4, 4), torch.rand(1, 1, 9, 9), 2, torch.rand(1, 1, 1, 1))


def test_kept_quirks_are_announced(caplog):
    assert tiny_network("rrdbnet", scale=3).limits.scale == 2
    assert tiny_network("rrdb", gc=8).state_dict()["model.1.sub.0.RDB1.conv1.0.weight"].shape[0] == 32
    assert "enlarges by 2" in caplog.text
    assert "gc 8 is ignored" in caplog.text


def test_swinir_drops_branches_in_training_only_and_checkpoints_exactly():
    network, saving = (tiny_network("swinir", drop_path_rate=0.5, use_checkpoint=flag) for flag in (False, True))
    saving.load_state_dict(network.state_dict())
    same_images = torch.rand(1, 3, 8, 8).expand(64, -1, -1, -1)
    for each in (network, saving):
        torch.manual_seed(1)
        output = each(same_images)
        output.square().sum().backward()
    assert len(output.detach().round(decimals=4).unique(dim=0)) >= 4  # the last block's two branches, kept or not
    assert network.eval()(same_images).std(dim=0).max() < 1e-6
    torch.testing.assert_close([p.grad for p in saving.parameters()], [p.grad for p in network.parameters()])


def test_defaults_of_an_option_file():
    assert define_G({"scale": 3, "netG": tiny_section("imdn")}).limits.scale == 3
    assert tiny_network("swinir", scale=3).spec["upscale"] == 3
    assert tiny_network("swinir", scale=3, upscale=4).spec["upscale"] == 4
    assert tiny_network("drunet").m_head.bias is None
    assert NETWORKS.resolve("drunet")(nc=[4] * 4).m_head.bias is not None
    assert define_D({"netD": {"base_nc": 4}}).spec["net_type"] == "discriminator_patchgan"
    assert build_network(tiny_section("dncnn", net_type="DnCNN")).spec["net_type"] == "dncnn"


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(NotImplementedError, match=r'netG.net_type: .*"swinr".*"swinir"'):
        define_G({"netG": {"net_type": "swinr"}})


USER_CODE = """
from torch import nn
from models.network_imdn import IMDN

class Exact(nn.Module):
    def __init__(self, upscale, width: int = 4, shape=(1, 2), act=nn.ReLU):
        super().__init__()
        self.received = (upscale, width, shape, act)

class Open(nn.Module):
    def __init__(self, width=4, **kwargs):
        super().__init__()
        self.received = kwargs

class Child(IMDN):
    def __init__(self, **kwargs):
        super().__init__(nb=1, **kwargs)
"""


def test_a_users_network_gets_keys_by_its_signature(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)

    def define(name, **keys):
        return define_G({"scale": 3, "netG": {"net_type": f"{tmp_path}/mine.py:{name}", "init_gain": 0.2, **keys}})

    exact = define("Exact", width="6", other=1)
    assert exact.received == (3, 6, (1, 2), torch.nn.ReLU)
    assert exact.spec == {"net_type": "mine.py:Exact", "upscale": 3, "width": 6, "shape": [1, 2]}
    assert define("Open", width=6, other=1).received == {"other": 1}
    assert define("Child", nc=8).limits.scale == 3


def test_kairs_option_files_carry_no_undeclared_key(reference):
    parsed = json.loads((reference / "kair/cases/training/parsed_options.json").read_text())
    sections = [opt[key] for opt in parsed.values() for key in ("netG", "netD") if key in opt]
    assert len(sections) > 20
    for section in sections:
        registry = registry_of(section["net_type"])
        known = {"net_type"}
        for block in registry.declares(registry.resolve(section["net_type"])):
            block.options.read(section)
            known |= block.options.model_fields.keys() | block.options.unused_keys
        assert section.keys() <= known
