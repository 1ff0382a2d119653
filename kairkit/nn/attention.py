"""Attention in the shapes that a device's fused kernel takes. torch's fallback holds every weight in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kairkit.core.backends import backend_of


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Of N x heads x tokens x width each, with a `bias` of 1 x heads x tokens x tokens."""
    backend, width = backend_of(queries.device), queries.shape[-1]
    if backend.most_heads and queries.shape[1] > backend.most_heads:
        parts = (tensor.split(backend.most_heads, dim=1) for tensor in (queries, keys, values, bias))
        return torch.cat([attend(*part) for part in zip(*parts)], dim=1)
    if not (padding := -width % backend.head_multiple):
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
    queries, keys, values = (F.pad(tensor, (0, padding)) for tensor in (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias, scale=width**-0.5)[..., :width]
