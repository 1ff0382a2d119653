"""KAIR's `utils_bnorm`: folding, adding and removing BatchNorm layers."""

from torch import nn

from kairkit.weights.folding import can_fold, deleteLayer, fold_batchnorm, merge_bn, tidy_sequential

__all__ = ["add_bn", "can_fold", "deleteLayer", "fold_batchnorm", "merge_bn", "tidy_sequential"]


def add_bn(model: nn.Module) -> None:
    """Put a new BatchNorm after each 2-D convolution."""
    for name, child in list(model.named_children()):
        if isinstance(child, nn.Conv2d | nn.ConvTranspose2d):
            norm = nn.BatchNorm2d(child.out_channels, device=child.weight.device, dtype=child.weight.dtype)
            setattr(model, name, nn.Sequential(child, norm).train(child.training))
        else:
            add_bn(child)
