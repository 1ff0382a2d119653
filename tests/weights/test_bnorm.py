import pytest
import torch
from torch import nn

from kairkit.weights.folding import can_fold, fold_batchnorm
from tests.support.tiny_networks import inputs_for, tiny_network
from utils.utils_bnorm import add_bn, deleteLayer, merge_bn, tidy_sequential


class Wired(nn.Module):
    """Named layers, connected by a function."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def conv():
    return nn.Conv2d(4, 4, 1, bias=False)


def norm():
    return nn.BatchNorm2d(4)


def assert_folds(network, pairs, *inputs):
    """Fresh statistics are nearly the identity and would hide mistakes, so they are drawn at random."""
    torch.manual_seed(0)
    network.double().eval()
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
    inputs = [x.double() if torch.is_tensor(x) else x for x in inputs or [torch.randn(2, 4, 5, 5)]]
    expected = network(*inputs)
    assert can_fold(network) == bool(pairs)
    assert fold_batchnorm(network) == pairs
    torch.testing.assert_close(network(*inputs), expected, rtol=1e-9, atol=1e-9)
    assert network.batchnorm_folded
    assert not any(module.training for module in network.modules())
    assert not can_fold(network)


@pytest.mark.parametrize(
    ("layer", "batchnorm", "shape"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6, eps=0.1), (2, 4, 5, 5)),
        (nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6, affine=False), (2, 4, 5, 5)),
        (nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last), nn.SyncBatchNorm(6), (2, 4, 5, 5)),
        (nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4), (2, 4, 5, 5)),
        (nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6), (2, 4, 5, 5)),
        (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), (2, 4, 5)),
        (nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), (2, 4)),
    ],
)
def test_each_kind_of_layer(layer, batchnorm, shape):
    assert_folds(nn.Sequential(layer, batchnorm), 1, torch.randn(shape))


@pytest.mark.parametrize(
    ("wiring", "pairs"),
    [
        (lambda m, x: m.a(m.n(m.b(x))), 1),
        (lambda m, x: m.n(m.a(m.n(m.a(x)))), 1),
        (lambda m, x: m.a(m.n(x)), 0),
        (lambda m, x: m.n(m.a(x).relu()), 0),
        (lambda m, x: m.n(y := m.a(x)) + y, 0),
        (lambda m, x: m.n(m.a(x)) + m.a(x), 0),
        (lambda m, x: m.n(m.a(x)) + m.n(m.b(x)), 0),
        (lambda m, x: m.n(m.a(x)) + m.a.weight.sum(), 0),
        (lambda m, x: m.n(m.a(x)) + (m.a(x) if m.training else 0), 0),
        (lambda m, x: m.n(m.a(x)) if x.sum() < 1e9 else x, 0),
    ],
)
def test_pairs_follow_the_data_and_not_the_order(wiring, pairs):
    network = Wired(wiring, a=conv(), n=norm(), b=conv())
    assert_folds(network, pairs)
    assert isinstance(network.n, nn.Identity) == bool(pairs)


def test_layers_that_compute_something_else_are_left():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight / self.weight.std(), self.bias)

    tied, other = conv(), conv()
    other.weight = tied.weight
    layers = [Standardised(4, 4, 1), nn.utils.spectral_norm(conv()), nn.Linear(4, 4), tied]
    network = nn.Sequential(*(part for layer in layers for part in (layer, norm())), other)
    network.extend([conv(), nn.BatchNorm2d(4, track_running_stats=False)])
    assert_folds(network, 0, torch.randn(2, 4, 4, 4))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.body(x) if x.sum() < 1e9 else x,
        lambda m, x: m.body[3](m.body[2](m.body[1](m.body[0](x)))),
        lambda m, x: m.body[3:](x + m.body[:3](x)),
    ],
)
def test_untraceable_indexed_and_sliced_sequentials(wiring):
    network = Wired(wiring, body=nn.Sequential(conv(), norm(), nn.Tanh(), conv()))
    assert_folds(network, 1)
    assert list(network.state_dict()) == ["body.0.weight", "body.0.bias", "body.3.weight"]


@pytest.mark.parametrize(("name", "pairs"), [("dncnn", 2), ("rrdb", 17), ("imdn", 6), ("drunet", 7), ("usrnet", 7)])
def test_built_in_networks(name, pairs):
    network = tiny_network(name, act_mode="BR")
    assert_folds(network, pairs, *inputs_for(network))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in network.modules())


def test_keys_are_those_of_kairs_merged_checkpoints():
    dncnn, rrdb = tiny_network("dncnn"), tiny_network("rrdb", act_mode="BL")
    fold_batchnorm(dncnn)
    merge_bn(rrdb)
    assert list(dncnn.model._modules) == ["0", "1", "2", "4", "5", "7", "8"]
    assert "model.1.sub.0.RDB1.conv5.0.weight" in rrdb.state_dict()
    tidy_sequential(rrdb)
    assert "model.1.sub.0.RDB1.conv5.weight" in rrdb.state_dict()


def test_torchvisions_resnet():
    from torchvision.models import resnet18

    assert_folds(resnet18(), 20, torch.randn(1, 3, 32, 32))


@pytest.mark.parametrize(("name", "pairs"), [("resnet50", 53), ("regnetx_002", 44)])
def test_timms_networks(name, pairs):
    assert_folds(pytest.importorskip("timm").create_model(name), pairs, torch.randn(1, 3, 32, 32))


def test_adding_and_deleting():
    network = nn.Sequential(conv(), nn.ReLU(), conv())
    add_bn(network)
    assert {"0.0.weight", "0.1.running_var", "2.1.running_var"} <= network.state_dict().keys()
    deleteLayer(network)
    tidy_sequential(network)
    assert list(network.state_dict()) == ["0.weight", "2.weight"]
