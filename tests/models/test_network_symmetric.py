import pytest
import torch

from kairkit.core.errors import InputError
from tests.support.tiny_networks import tiny_network


@pytest.mark.parametrize(("scale", "channels"), [(1, 3), (2, 3), (3, 1), (4, 3)])
def test_flipping_or_turning_the_input_does_the_same_to_the_output(scale, channels):
    network = tiny_network("symmetric", nc=16, scale=scale, in_nc=channels).double()
    for parameter in network.parameters():
        parameter.detach().normal_(std=0.2)
    image = torch.rand(2, channels, 7, 10, dtype=torch.float64)
    for move in (lambda x: x.flip(-1), lambda x: x.rot90(1, (-2, -1))):  # these two make all eight
        torch.testing.assert_close(network(move(image)), move(network(image)))


def test_each_learnt_number_serves_eight_places():
    network = tiny_network("symmetric", nc=16)
    for layer in (network.head, network.body[0].first, network.tail):
        assert layer.places.flatten().bincount().tolist() == [8] * layer.weight.numel()


def test_a_width_that_the_poses_do_not_divide_is_refused():
    with pytest.raises(InputError, match="nc must be a multiple of 8, not 12"):
        tiny_network("symmetric", nc=12)
