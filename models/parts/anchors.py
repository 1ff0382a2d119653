"""Anchors, and boxes relative to them. A box is (y1, x1, y2, x2), where the image spans -1 to 1 on both axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGEST_LOG_SIZE = math.log(1000)


def cell_centres(height: int, width: int, device: torch.device) -> Tensor:
    """height x width x 2, as (y, x)."""
    axes = [(2 * torch.arange(cells, device=device) + 1) / cells - 1 for cells in (height, width)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)


def anchor_shapes(ratios: Sequence[float], scales: Sequence[float]) -> Tensor:
    """Height and width of a cell's anchors, in cells. The ratio varies slowest."""
    return torch.tensor([(scale * ratio**0.5, scale / ratio**0.5) for ratio in ratios for scale in scales])


def level_anchors(height: int, width: int, shapes: Tensor) -> Tensor:
    """A level's anchors as boxes, in the order of row, column and shape."""
    centres = cell_centres(height, width, shapes.device)[:, :, None]
    halves = torch.stack([shapes[:, 0] / height, shapes[:, 1] / width], dim=-1)
    return torch.cat([centres - halves, centres + halves], dim=-1).reshape(-1, 4)


def coverage(boxes: Tensor, height: int, width: int) -> Tensor:
    """The share of each cell that lies in each of N boxes: N x height x width."""
    rows, columns = _shares(boxes[:, 0::2], height), _shares(boxes[:, 1::2], width)
    return rows[:, :, None] * columns[:, None]


def grid_overlaps(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Every box of whole cells, A x 4, and its IoU with each of N x height x width soft masks, N x A."""
    _, height, width = maps.shape
    down, across = _spans(height, maps.device), _spans(width, maps.device)
    rows, columns = _shares(down, height), _shares(across, width)
    shared, areas = rows @ maps @ columns.T, rows.sum(dim=1)[:, None] * columns.sum(dim=1)
    overlaps = shared / (areas + maps.sum(dim=(1, 2), keepdim=True) - shared)
    boxes = torch.stack(torch.broadcast_tensors(down[:, None], across), dim=-1)  # spans x spans x (start, end) x (y, x)
    return boxes.reshape(-1, 4), overlaps.flatten(1)


def iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union, pair by pair, with broadcasting."""
    sides = torch.minimum(boxes[..., 2:], others[..., 2:]) - torch.maximum(boxes[..., :2], others[..., :2])
    shared = sides.clamp(min=0).prod(dim=-1)
    return shared / (_size(boxes).prod(dim=-1) + _size(others).prod(dim=-1) - shared)


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The shift of the centre in anchor sizes, then the logarithm of the size over the anchor's."""
    shift = (_centre(boxes) - _centre(anchors)) / _size(anchors)
    return torch.cat([shift, (_size(boxes) / _size(anchors)).log()], dim=-1)


def decode(offsets: Tensor, anchors: Tensor) -> Tensor:
    centre = _centre(anchors) + offsets[..., :2] * _size(anchors)
    half = offsets[..., 2:].clamp(max=_LARGEST_LOG_SIZE).exp() * _size(anchors) / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def from_pixels(boxes: Tensor, sizes: Tensor) -> Tensor:
    """From N x (x1, y1, x2, y2) in images of N x (height, width)."""
    return _swap_axes(boxes) / sizes.repeat(1, 2) * 2 - 1


def to_pixels(boxes: Tensor, sizes: Tensor) -> Tensor:
    return _swap_axes((boxes + 1) / 2 * sizes.repeat(1, 2))


def _spans(cells: int, device: torch.device) -> Tensor:
    """Every run of whole cells along an axis: S x (start, end)."""
    return torch.triu_indices(cells + 1, cells + 1, 1, device=device).T * 2 / cells - 1


def _shares(spans: Tensor, cells: int) -> Tensor:
    """How much of each cell of an axis lies in each of S x (start, end): S x cells."""
    reached = ((spans[:, :, None] + 1) * cells / 2 - torch.arange(cells, device=spans.device)).clamp(0, 1)
    return reached[:, 1] - reached[:, 0]


def _swap_axes(boxes: Tensor) -> Tensor:
    """Not by a list of indices, which would be copied to the GPU with a wait."""
    return torch.stack([boxes[:, column] for column in (1, 0, 3, 2)], dim=1)


def _centre(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _size(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]
