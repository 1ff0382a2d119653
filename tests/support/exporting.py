"""What the tests of export share."""

import functools

import pytest
from torch import nn

from kairkit.exporting import formats
from tests.support.harness import assignments


@pytest.fixture(scope="module", autouse=True)
def one_table_of_operators():
    """torch builds it again for each export, which takes longer than a tiny network does."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


def run_export(project, kind, *flags, changes=None):
    changes = {"export.timing_rounds": 1, **(changes or {})}
    return project.command("main_export", "--format", kind, *assignments(changes), *flags)


def fold_wrongly(network, fold=formats.fold_batchnorm):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps += 0.5 * float(layer.running_var.mean())
    return fold(network)
