"""The two models' objectives. Targets are (cx, cy, w, h) [B, 4] as shares of the input; all zero for none."""

import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from core import metrics
from core.metrics import Term, Terms
from projects.simrec.boxes import box_loss, corners, iou
from projects.simrec.models.heads import STRIDE, Outputs, cell_origins

_NEAR, _BEST_IOUS, _BOX_WEIGHT = 2.5 * STRIDE, 10, 5
_MASK_DIVISOR = 640


def _bce(logits: Tensor, targets: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(
        logits, targets.to(logits.dtype).expand_as(logits), reduction="none"
    )


def _in_pixels(targets: Tensor, outputs: Outputs) -> Tensor:
    rows, columns = outputs.raw.shape[2:4]
    return STRIDE * torch.stack([targets[:, i] * (rows if i % 2 else columns) for i in range(4)], 1)


def assign(outputs: Outputs, targets: Tensor) -> Tensor:
    """SimOTA (Ge et al., 2021) for one object an image: which cells [B, H · W] are positive.

    Candidates have their centre inside the target or near its centre. The k best by IoU are positive, those
    that are both going first, where k is the sum of the ten best IoUs, rounded down, and at least 1.
    """
    target = _in_pixels(targets, outputs)[:, None]
    offsets = (STRIDE * (cell_origins(outputs.raw).flatten(0, 1) + 0.5) - target[..., :2]).abs()
    inside, near = (offsets < target[..., 2:] / 2).all(2), (offsets < _NEAR).all(2)
    candidate = (inside | near) & targets.ne(0).any(1, keepdim=True)
    overlap = iou(corners(outputs.boxes.detach().flatten(1, 3)), corners(target)) * candidate
    count = overlap.topk(min(_BEST_IOUS, overlap.shape[1])).values.sum(1, keepdim=True).long().clamp(min=1)
    # The published cost, −3 ln IoU with a large addition unless both hold, ranks the cells as this does.
    merit = overlap + 2 * candidate + 2 * (inside & near)
    return candidate & (merit.argsort(dim=1, descending=True, stable=True).argsort(1) < count)


def simrec_terms(options: ConfigDict, outputs: Outputs, targets: Tensor, weight: Tensor) -> Terms:
    """(5 · Σ_positives box loss + Σ_cells objectness BCE) / the number of positives in the whole update."""
    positive = assign(outputs, targets)
    errors = box_loss(outputs.boxes.flatten(1, 3), _in_pixels(targets, outputs)[:, None], options.box)
    wanted = positive.to(errors.dtype).clamp(options.label_smoothing, 1 - options.label_smoothing)
    box = torch.where(positive, errors, 0).sum(1)
    objectness = _bce(outputs.raw[..., 4].flatten(1), wanted).sum(1)
    values = {
        "loss": _BOX_WEIGHT * options.box_weight * box + objectness,
        "box": box,
        "objectness": objectness,
    }
    count = (positive.sum(1) * weight).sum()
    return {name: Term(metrics.weighted(value, weight).total, count) for name, value in values.items()}


def _detection(outputs: Outputs, anchors: Tensor, targets: Tensor, box_weight: float) -> Tensor:
    """YOLOv3's loss [B]. The positive is the target's cell, with the anchor whose shape fits it best."""
    raw, target = outputs.raw, _in_pixels(targets, outputs)[:, None, None, None]
    place, size, anchors = target[..., :2] / STRIDE, target[..., 2:], anchors[:, None, None]
    fits = iou(*(torch.cat([torch.zeros_like(x), x], -1) for x in (size, anchors)))
    chosen = fits.argmax(1, keepdim=True) == torch.arange(len(anchors), device=raw.device)[:, None, None]
    positive = chosen & (cell_origins(raw) == place.floor()).all(4) & (size > 0).all(4)
    errors = (
        _bce(raw[..., :2], place.frac()) + (raw[..., 2:4] - torch.log(size / anchors + 1e-16)).square() / 2
    )
    regression = (2 - targets[:, 2] * targets[:, 3]) * torch.where(positive, errors.sum(4), 0).sum((1, 2, 3))
    counted = positive | (iou(corners(outputs.boxes.detach()), corners(target)) <= 0.5)
    return box_weight * regression + (_bce(raw[..., 4], positive) * counted).sum((1, 2, 3))


def mcn_terms(
    options: ConfigDict, outputs: Outputs, anchors: Tensor, targets: Tensor, masks: Tensor, weight: Tensor
) -> Terms:
    """The mean of detection + Σ_pixels mask BCE / 640 + consistency_weight · −ln(agreement + 1e-6)."""
    assert outputs.mask_logits is not None
    values = {
        "detection": _detection(outputs, anchors, targets, options.box_weight),
        "segmentation": _bce(outputs.mask_logits, masks).sum((1, 2)) / _MASK_DIVISOR,
    }
    loss = values["detection"] + options.mask_weight * values["segmentation"]
    if outputs.agreement is not None:
        values["consistency"] = -torch.log(outputs.agreement.clamp(min=0) + 1e-6)
        loss = loss + options.consistency_weight * values["consistency"]
    return {name: metrics.weighted(value, weight) for name, value in ({"loss": loss} | values).items()}
