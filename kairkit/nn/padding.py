"""Padding that survives an export."""

import torch.nn.functional as F
from torch import Tensor


def pad_to_multiple(x: Tensor, multiple: int, mode: str = "replicate") -> Tensor:
    """Extend at the bottom and the right. Without a branch on the size, an exported graph fits every size."""
    height, width = x.shape[-2:]
    rows, columns = ((size + multiple - 1) // multiple * multiple - size for size in (height, width))
    return F.pad(x, (0, columns, 0, rows), mode)
