"""Box geometry. A box is (cx, cy, w, h) on the last axis, unless it is called corners: (x1, y1, x2, y2)."""

import torch
from torch import Tensor


def corners(boxes: Tensor) -> Tensor:
    """(x1, y1, x2, y2)."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The intersection and union of corners."""
    shared = _area(
        (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    )
    return shared, _area(a[..., 2:] - a[..., :2]) + _area(b[..., 2:] - b[..., :2]) - shared


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of corners that broadcast against each other."""
    shared, union = _overlap(a, b)
    return shared / (union + 1e-16)


def box_loss(a: Tensor, b: Tensor, kind: str = "iou") -> Tensor:
    """1 − IoU² between boxes or, for "giou", 1 − IoU + the share of their enclosing box in neither."""
    a, b = corners(a), corners(b)
    if kind == "iou":
        return 1 - iou(a, b).square()
    enclosing = _area(torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2]))
    return 1 - (iou(a, b) - (enclosing - _overlap(a, b)[1]) / enclosing.clamp(min=1e-16)).clamp(-1, 1)


def mirror(boxes: Tensor) -> Tensor:
    """Normalised boxes after a left-right flip."""
    return torch.cat([1 - boxes[..., :1], boxes[..., 1:]], -1)
