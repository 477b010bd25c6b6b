"""Box geometry. The last axis of a "box" is (cx, cy, w, h), and that of "corners" is (x1, y1, x2, y2)."""

import torch
from torch import Tensor

_EPS = 1e-16


def corners(boxes: Tensor) -> Tensor:
    """The corners [..., 4] of boxes [..., 4]."""
    top_left = boxes[..., :2] - boxes[..., 2:] / 2
    bottom_right = boxes[..., :2] + boxes[..., 2:] / 2
    return torch.cat([top_left, bottom_right], -1)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The two areas, from corners."""
    overlap_sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    intersection = _area(overlap_sides.clamp(min=0))
    union = _area(a[..., 2:] - a[..., :2]) + _area(b[..., 2:] - b[..., :2]) - intersection
    return intersection, union


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over union [...] of corners [..., 4], whose other axes broadcast."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / (union + _EPS)


def box_loss(a: Tensor, b: Tensor, kind: str) -> Tensor:
    """The loss [...] between boxes [..., 4].

    Args:
        kind: "iou" is 1 − IoU². "giou" is 1 − GIoU (Rezatofighi et al., 2019), where
            GIoU = IoU − (E − U) / E, for the union's area U and the enclosing box's E.
    """
    a, b = corners(a), corners(b)
    if kind == "iou":
        return 1 - iou(a, b).square()
    enclosing = _area(torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2]))
    overlap = iou(a, b)
    _, union = _intersection_and_union(a, b)
    giou = overlap - (enclosing - union) / enclosing.clamp(min=_EPS)
    return 1 - giou.clamp(-1, 1)


def mirror(boxes: Tensor) -> Tensor:
    """Boxes [..., 4] in fractions of their image's sides, after a left-right flip."""
    return torch.cat([1 - boxes[..., :1], boxes[..., 1:]], -1)
