import pytest
import torch
from torch import nn

from kairkit.core.errors import InputError
from models.select_network import define_D, define_G, init_weights
from tests.support.tiny_networks import tiny_network, tiny_section

FAN_IN, FAN_OUT = 32 * 9, 64 * 9


def for_training(name, **changes):
    return define_G({"is_train": True, "netG": tiny_section(name, **changes)})


@pytest.mark.parametrize(
    ("init_type", "std"),
    [
        ("normal", 0.5 * 0.1),
        ("uniform", 0.5 * 0.2 / 3**0.5),
        ("xavier_normal", 0.5 * (2 / (FAN_IN + FAN_OUT)) ** 0.5),
        ("xavier_uniform", 0.5 * (2 / (FAN_IN + FAN_OUT)) ** 0.5),
        ("kaiming_normal", 0.5 * (2 / FAN_IN) ** 0.5),
        ("kaiming_uniform", 0.5 * (2 / FAN_IN) ** 0.5),
        ("orthogonal", 0.5 / FAN_IN**0.5),
        ("trunc_normal", 0.02),
        ("trunc_normal@0.1", 0.1),
    ],
)
def test_each_type_has_its_distribution(init_type, std):
    layer = nn.Conv2d(32, 64, 3).to(memory_format=torch.channels_last)
    init_weights(layer, init_type, gain=0.5)
    assert layer.weight.std().item() == pytest.approx(std, rel=0.02)
    assert (layer.weight.abs().max() < 1.01 * 3**0.5 * std) == ("uniform" in init_type)
    assert not layer.bias.any()


def test_norm_layers():
    norms = nn.Sequential(nn.BatchNorm2d(500), nn.LayerNorm(4), nn.BatchNorm2d(4, affine=False))
    for parameter in norms.parameters():
        nn.init.constant_(parameter, 7)
    init_weights(norms, "orthogonal", "uniform")
    assert 0.1 <= norms[0].weight.min() < 0.15 < 0.95 < norms[0].weight.max() <= 1
    assert not norms[0].bias.any()
    assert norms[1].weight.eq(7).all()
    init_weights(norms, "orthogonal", "constant")
    assert norms[0].weight.eq(1).all()
    init_weights(norms, "trunc_normal")
    assert norms[1].weight.eq(1).all()
    assert not norms[1].bias.any()


def test_spectral_norm_has_its_original_weight_redrawn():
    layer = define_D({"netD": {"base_nc": 8, "init_type": "orthogonal", "init_gain": 0.2}}).model.child1[0]
    rows = layer.weight_orig.flatten(1)
    torch.testing.assert_close(rows @ rows.T, 0.04 * torch.eye(16))


def test_a_generator_is_initialised_for_training_only():
    assert not for_training("dncnn", init_type="normal").model[0].bias.any()
    assert for_training("dncnn").model[0].bias.any()
    assert define_G({"netG": tiny_section("dncnn", init_type="normal")}).model[0].bias.any()


@pytest.mark.parametrize(
    ("name", "changes", "key", "std"),
    [
        ("msrresnet1", {"nc": 32}, "HRconv.weight", 0.1 * (2 / FAN_IN) ** 0.5),
        ("rrdbnet", {"nf": 32, "gc": 32}, "RRDB_trunk.0.RDB1.conv1.weight", 0.1 * (2 / FAN_IN) ** 0.5),
        ("rrdbnet", {"nf": 32}, "HRconv.weight", (3 * FAN_IN) ** -0.5),
        ("swinir", {"embed_dim": 64}, "layers.0.residual_group.blocks.0.attn.qkv.weight", 0.02),
        ("discriminator_patchgan", {}, "model.child2.0.weight_orig", 0.02),
    ],
)
def test_weights_at_construction(name, changes, key, std):
    assert tiny_network(name, **changes).state_dict()[key].std().item() == pytest.approx(std, rel=0.03)


def test_pretrained_parts_are_left_alone():
    network = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4))
    network[0].pretrained = True
    before = network[0][0].weight.clone()
    init_weights(network, "trunc_normal")
    assert torch.equal(network[0][0].weight, before)
    assert not network[1].bias.any()


def test_last_gamma_zero_makes_a_dense_block_the_identity(caplog):
    network = for_training("rrdb", act_mode="BL", init_type="trunc_normal", last_gamma=0)
    block, x = network.model[1].sub[0].RDB2, torch.randn(2, 8, 5, 5)
    assert torch.equal(block(x), x)
    assert block.conv4[1].weight.eq(1).all()
    assert not caplog.text


@pytest.mark.parametrize(("act_mode", "warning"), [("BR", "never learn"), ("R", "changes nothing")])
def test_a_last_gamma_that_cannot_help_is_pointed_out(caplog, act_mode, warning):
    for_training("msrresnet0", act_mode=act_mode, last_gamma=0)
    assert warning in caplog.text


@pytest.mark.parametrize(("name", "hint"), [("orthogonl", '"orthogonal"'), ("trunc_normal@x", "positive number")])
def test_unknown_types_are_refused(name, hint):
    with pytest.raises(InputError, match=f"netG.init_type: .*{hint}"):
        for_training("dncnn", init_type=name)
