"""The objectives of SimREC and MCN.

Axes: B examples, A anchors, and a map of H × W cells. Every function takes `targets` [B, 4]: each example's
true (cx, cy, w, h) in fractions of the input's sides, or all zeros if it has no object. `options` are the
keys of the config's section `loss`, and `weight` [B] is 0 for the rows that pad a batch.
"""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from core import metrics
from core.metrics import Term, Terms
from projects.simrec.model.boxes import box_loss, corners, iou
from projects.simrec.model.heads import STRIDE, Outputs, cell_origins

_CENTRE_RADIUS = 2.5 * STRIDE  # How far a cell that is near the target's centre may be, in pixels.
_TOP_IOUS = 10  # How many IoUs are summed to give SimOTA's number of positives.
_SIMREC_BOX_WEIGHT = 5
_IGNORE_IOU = 0.5  # A negative whose box overlaps the target by more than this is left out of MCN's loss.
_MASK_DIVISOR = 640  # Upstream's constant, whatever the input's size.


def _bce(logits: Tensor, targets: Tensor) -> Tensor:
    """Elementwise binary cross-entropy, with targets of any dtype that broadcast to the logits."""
    targets = targets.to(logits.dtype).expand_as(logits)
    return binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _in_pixels(targets: Tensor, outputs: Outputs) -> Tensor:
    """The targets [B, 4] in pixels of the input that `outputs` came from."""
    rows, columns = outputs.raw.shape[2:4]
    cx, cy, w, h = targets.unbind(1)
    return STRIDE * torch.stack([cx * columns, cy * rows, w * columns, h * rows], 1)


def assign(outputs: Outputs, targets: Tensor) -> Tensor:
    """SimOTA (Ge et al., 2021, "YOLOX") for one object an image.

    A cell is a candidate if its centre is inside the target, or near the target's centre. The k cheapest
    candidates are positive, where k = max(1, ⌊the sum of the candidates' ten best IoUs⌋). The cost is
    −3 ln IoU, plus a large constant unless the cell is both inside and near.

    Returns:
        Booleans [B, H · W]: which cells are positive.
    """
    target = _in_pixels(targets, outputs)[:, None]
    cell_centres = STRIDE * (cell_origins(outputs.raw).flatten(0, 1) + 0.5)
    distances = (cell_centres - target[..., :2]).abs()
    is_inside = (distances < target[..., 2:] / 2).all(2)
    is_near = (distances < _CENTRE_RADIUS).all(2)
    has_object = targets.ne(0).any(1, keepdim=True)
    is_candidate = (is_inside | is_near) & has_object

    predicted = outputs.boxes.detach().flatten(1, 3)
    ious = torch.where(is_candidate, iou(corners(predicted), corners(target)), 0)
    top_ious = ious.topk(min(_TOP_IOUS, ious.shape[1])).values
    k = top_ious.sum(1, keepdim=True).long().clamp(min=1)

    # An IoU is at most 1, so these bonuses order the cells as the cost does, without its logarithm.
    merit = ious + torch.where(is_candidate, 2, 0) + torch.where(is_inside & is_near, 2, 0)
    ranks = merit.argsort(dim=1, descending=True, stable=True).argsort(1)
    return is_candidate & (ranks < k)


def simrec_terms(options: SimpleNamespace, outputs: Outputs, targets: Tensor, weight: Tensor) -> Terms:
    """SimREC's loss: (5 · Σ_positives box loss + Σ_cells BCE(objectness, is positive)) / N.

    N is the number of positive cells in the whole update, over all processes.

    Returns:
        The terms "loss", "box" and "objectness".
    """
    is_positive = assign(outputs, targets)
    predicted = outputs.boxes.flatten(1, 3)
    box_losses = box_loss(predicted, _in_pixels(targets, outputs)[:, None], options.box)
    smoothing = options.label_smoothing
    objectness_targets = is_positive.to(box_losses.dtype).clamp(smoothing, 1 - smoothing)

    box = torch.where(is_positive, box_losses, 0).sum(1)
    objectness = _bce(outputs.raw[..., 4].flatten(1), objectness_targets).sum(1)
    loss = _SIMREC_BOX_WEIGHT * options.box_weight * box + objectness

    positives = (is_positive.sum(1) * weight).sum()
    values = {"loss": loss, "box": box, "objectness": objectness}
    return {name: Term(metrics.weighted(value, weight).total, positives) for name, value in values.items()}


def _at_origin(sizes: Tensor) -> Tensor:
    """The corners [..., 4] of boxes of these sizes [..., 2] that start at (0, 0)."""
    return torch.cat([torch.zeros_like(sizes), sizes], -1)


def _detection_loss(outputs: Outputs, targets: Tensor, box_weight: float) -> Tensor:
    """The loss [B] of YOLOv3 (Redmon and Farhadi, 2018).

    The one positive is the cell of the target's centre, with the anchor whose shape fits the target best.
    """
    assert outputs.anchors is not None
    raw = outputs.raw
    # These broadcast against [B, A, H, W, ...].
    target = _in_pixels(targets, outputs)[:, None, None, None]
    centre = target[..., :2] / STRIDE  # In cells.
    size = target[..., 2:]
    anchors = outputs.anchors[:, None, None]
    anchor_numbers = torch.arange(len(anchors), device=raw.device)[:, None, None]

    best_anchor = iou(_at_origin(size), _at_origin(anchors)).argmax(1, keepdim=True)
    is_centre_cell = (cell_origins(raw) == centre.floor()).all(4)
    has_object = (size > 0).all(4)
    is_positive = (best_anchor == anchor_numbers) & is_centre_cell & has_object

    centre_errors = _bce(raw[..., :2], centre.frac())
    size_errors = (raw[..., 2:4] - torch.log(size / anchors + 1e-16)).square() / 2
    errors = (centre_errors + size_errors).sum(4)
    small_box_boost = 2 - targets[:, 2] * targets[:, 3]
    regression = small_box_boost * torch.where(is_positive, errors, 0).sum((1, 2, 3))

    is_negative = iou(corners(outputs.boxes.detach()), corners(target)) <= _IGNORE_IOU
    objectness = torch.where(is_positive | is_negative, _bce(raw[..., 4], is_positive), 0)
    return box_weight * regression + objectness.sum((1, 2, 3))


def mcn_terms(
    options: SimpleNamespace, outputs: Outputs, targets: Tensor, masks: Tensor, weight: Tensor
) -> Terms:
    """MCN's loss (Luo et al., 2020): the mean over examples of

        detection + mask_weight · Σ_pixels BCE / 640 − consistency_weight · ln(E + 1e-6),

    where E is the consistency energy, `outputs.energy`.

    Args:
        masks: [B, 32 H, 32 W] soft targets in 0 … 1.

    Returns:
        The terms "loss", "detection", "segmentation" and, in training mode, "consistency".
    """
    assert outputs.mask_logits is not None
    detection = _detection_loss(outputs, targets, options.box_weight)
    segmentation = _bce(outputs.mask_logits, masks).sum((1, 2)) / _MASK_DIVISOR
    loss = detection + options.mask_weight * segmentation
    parts = {"detection": detection, "segmentation": segmentation}
    if outputs.energy is not None:
        parts["consistency"] = -torch.log(outputs.energy.clamp(min=0) + 1e-6)
        loss = loss + options.consistency_weight * parts["consistency"]
    values = {"loss": loss} | parts
    return {name: metrics.weighted(value, weight) for name, value in values.items()}
