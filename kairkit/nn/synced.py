"""BatchNorm with statistics over all ranks."""

import sys
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def sync_batchnorm(network: nn.Module) -> list[str]:
    """Convert the layers in place. Returns the kinds that stay as they are, since they do more than normalise.

    torch's converter puts a plain layer in the place of each, which drops such a layer's activation, and any hooks.
    """
    timm = sys.modules.get("timm.layers.norm_act")
    synced = dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), nn.SyncBatchNorm)
    synced |= {timm.BatchNormAct2d: timm.SyncBatchNormAct} if timm else {}
    left: dict[str, None] = {}
    for layer in network.modules():
        if not isinstance(layer, _BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
            continue
        kind: Any = type(layer)
        if kind not in synced and kind.forward is not _BatchNorm.forward:
            left[kind.__name__] = None
            continue
        vars(layer)["process_group"] = None
        if getattr(layer, "cls_to_become", None):  # a lazy layer, at its first pass
            vars(layer)["cls_to_become"] = nn.SyncBatchNorm
        else:  # a subclass keeps its own methods, such as a `train` that freezes it
            layer.__class__ = synced.get(kind) or type(kind.__name__, (kind, nn.SyncBatchNorm), {})
    return list(left)
