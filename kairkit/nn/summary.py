"""A network and its tensors as text, for the log."""

import torch
from torch import nn


def describe_model(model: nn.Module, label: str = "models name") -> str:
    model = _bare(model)
    count = sum(parameter.numel() for parameter in model.parameters())
    return f"\n{label}: {type(model).__name__}\nParams number: {count}\nNet structure:\n{model}\n"


def describe_params(model: nn.Module) -> str:
    """A table of each tensor's mean, range and spread."""
    lines = [" | ".join(["", *(f"{title:^6}" for title in ("mean", "min", "max", "std")), f"{'shape':<20}"])]
    for name, tensor in _bare(model).state_dict().items():
        if not name.endswith("num_batches_tracked") and tensor.numel():
            values = tensor.float()
            spread = values.std() if values.numel() > 1 else torch.nan
            figures = (f"{figure:6.3f}" for figure in (values.mean(), values.min(), values.max(), spread))
            lines.append(" | ".join(["", *figures, f"{tensor.shape} || {name}"]))
    return "\n" + "\n".join(lines) + "\n"


def _bare(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
