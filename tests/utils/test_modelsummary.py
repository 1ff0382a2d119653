"""`utils_modelsummary`, against sums and KAIR's recorded numbers."""

import pytest
import torch
from torch import nn

from models.network_dncnn import DnCNN
from models.network_imdn import IMDN
from models.network_unet import UNetRes
from utils.utils_modelsummary import get_model_activation, get_model_flops


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Conv2d(4, 6, (3, 1), groups=2), 6 * 3 * 7 * (3 * 2)),
        (nn.ConvTranspose2d(4, 2, 2, stride=2), 2 * 10 * 14 * (2 * 2 * 4)),
        (nn.BatchNorm2d(4), 2 * 140),
        (nn.BatchNorm2d(4, affine=False), 140),
        (nn.PReLU().double(), 140),
        (nn.Linear(7, 3), 4 * 5 * 3 * 7),
        (nn.Sequential(*[nn.ReLU()] * 2), 2 * 140),
        (nn.GELU(), 0),
    ],
)
def test_each_layer_costs_its_outputs_times_the_work_for_one(layer, expected):
    assert get_model_flops(layer, (4, 5, 7), False) == expected


@pytest.mark.parametrize(
    ("build", "shape", "flops", "activations"),
    [
        (IMDN, (3, 32, 32), 914_554_880, (2_408_448, 43)),
        (DnCNN, (1, 20, 30), 334_233_600, (615_000, 17)),
        (lambda: UNetRes(nb=1), (3, 32, 32), 658_087_936, (715_776, 22)),
    ],
)
def test_networks_cost_what_kair_counts(build, shape, flops, activations):
    network = build()
    assert (get_model_flops(network, shape, False), get_model_activation(network, shape)) == (flops, activations)


def test_a_constructor_makes_the_inputs_and_the_table_is_printed(capsys):
    def inputs(shape):
        return {"input": torch.zeros(2, *shape)}

    network = nn.Sequential(nn.Conv2d(3, 1, 1), nn.ReLU())
    assert get_model_activation(network, (3, 4, 4), inputs) == (32, 1)
    assert get_model_flops(network, (3, 4, 4), input_constructor=inputs) == 128
    rows = [line.split()[2:] for line in capsys.readouterr().out.splitlines()]
    assert rows == [["75.0%", "0", "(Conv2d)"], ["25.0%", "1", "(ReLU)"], ["100.0%", "total"]]


def test_the_network_is_left_as_it_was_even_by_a_failure():
    network = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Dropout().eval())
    get_model_flops(network, (3, 4, 4), False)
    with pytest.raises(RuntimeError, match="channels"):
        get_model_flops(network, (1, 4, 4))
    assert [layer.training for layer in network] == [True, True, False] and network[1].num_batches_tracked == 0
    assert not any(layer._forward_hooks for layer in network)
