"""BatchNorm with statistics over all ranks."""

import sys

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def sync_batchnorm(network: nn.Module) -> list[str]:
    """Convert the layers in place. Returns the kinds that stay as they are, since they do more than normalise.

    torch's converter puts a plain layer in the place of each, which drops such a layer's activation, and any hooks.
    """
    timm = sys.modules.get("timm.layers.norm_act")
    synced = {_BatchNorm.forward: nn.SyncBatchNorm}
    synced |= {timm.BatchNormAct2d.forward: timm.SyncBatchNormAct} if timm else {}
    left: dict[str, None] = {}
    for layer in network.modules():
        if not isinstance(layer, _BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
            continue
        if kind := synced.get(type(layer).forward):
            layer.__class__, vars(layer)["process_group"] = kind, None
        else:
            left[type(layer).__name__] = None
    return list(left)
