"""What the tests of export share."""

from torch import nn

from kairkit.exporting import formats
from tests.support.harness import assignments


def run_export(project, kind, *flags, changes=None):
    changes = {"export.timing_rounds": 1, **(changes or {})}
    return project.command("main_export", "--format", kind, *assignments(changes), *flags)


def fold_wrongly(network, fold=formats.fold_batchnorm):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps += 0.5 * float(layer.running_var.mean())
    return fold(network)
