import inspect

from models.select_network import DISCRIMINATORS, NETWORKS, BasicSRInitOptions, network_declarations


def is_basicsrs(factory):
    return any(block.options is BasicSRInitOptions for block in network_declarations(factory))


def test_the_networks_with_basicsrs_arguments_say_so():
    for registry in (NETWORKS, DISCRIMINATORS):
        for factory in map(registry.resolve, registry.entries):
            assert is_basicsrs(factory) == ("num_in_ch" in inspect.signature(factory).parameters), factory


def test_an_arguments_name_does_not_decide():
    class Own:
        def __init__(self, num_in_ch=3): ...

    assert not is_basicsrs(Own)
