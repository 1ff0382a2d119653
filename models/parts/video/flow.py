"""Optical flow: N x 2 x h x w, horizontal then vertical, in pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def warp(x: Tensor, flow: Tensor, mode: str = "bilinear", padding: str = "zeros") -> Tensor:
    """`x`, N x C x h x w, read at p + flow(p). Positions are at least float32: half precision cannot hold them."""
    height, width = x.shape[-2:]
    dtype = torch.promote_types(x.dtype, torch.float32)
    columns = flow[:, 0].to(dtype) + torch.arange(flow.shape[-1], device=x.device)
    rows = flow[:, 1].to(dtype) + torch.arange(flow.shape[-2], device=x.device)[:, None]
    grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], dim=-1)
    return F.grid_sample(x.to(dtype), grid, mode, padding, align_corners=False).to(x.dtype)


def followed_by(first: Tensor, second: Tensor, padding: str = "zeros") -> Tensor:
    """The flow from frame a to c, given that from a to b and that from b to c."""
    return first + warp(second, first, padding=padding)


def warp_corners(x: Tensor, flow: Tensor) -> Tensor:
    """The four pixels around p + flow(p), unmixed: N x 4C x h x w. The left two come first, the upper one of each."""
    bounds = flow.detach().floor(), flow.detach().ceil()
    corners = (torch.stack([across[:, 0], down[:, 1]], dim=1) for across in bounds for down in bounds)
    return torch.cat([warp(x, corner, "nearest") for corner in corners], dim=1)
