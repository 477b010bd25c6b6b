"""Turns a model's outputs into one box and one mask, on the canvas and then in the image's own pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from projects.simrec.data.letterbox import Letterbox
from projects.simrec.model import Outputs


class Prediction(NamedTuple):
    """The answer to one sentence, on the CPU and in the pixels of an image [H, W].

    Attributes:
        box: The corners (x1, y1, x2, y2).
        score: The box's objectness probability.
        mask: Booleans [H, W], from MCN.
    """

    box: Tensor
    score: float
    mask: Tensor | None


def suppress(probabilities: Tensor, boxes: Tensor, kind: str) -> Tensor:
    """Adaptive soft non-located suppression (ASNLS; Luo et al., 2020): reweights each mask by its box.

    Args:
        probabilities: The masks [B, S, S].
        boxes: [B, 5]: corners, of which both ends count as inside, and the score p.
        kind: "adaptive" multiplies by 2 − p inside the box and by p outside, and "hard" by 1 and 0. "off"
            changes nothing.
    """
    if kind == "off":
        return probabilities
    y = torch.arange(probabilities.shape[1], device=boxes.device)[:, None]
    x = torch.arange(probabilities.shape[2], device=boxes.device)
    left, top, right, bottom = boxes[:, :4, None, None].clamp(min=0).floor().unbind(1)
    is_inside = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    if kind == "hard":
        return torch.where(is_inside, probabilities, 0)
    score = boxes[:, 4, None, None]
    return probabilities * torch.where(is_inside, 2 - score, score)


def on_canvas(outputs: Outputs, asnls: str) -> tuple[Tensor, ...]:
    """The best boxes [B, 5], as corners and a score, and from MCN also mask probabilities [B, S, S]."""
    boxes = outputs.best()
    if outputs.mask_logits is None:
        return (boxes,)
    return boxes, suppress(outputs.mask_logits.sigmoid(), boxes, asnls)


def in_image(found: Sequence[Tensor], row: int, letterbox: Letterbox, mask_threshold: float) -> Prediction:
    """Takes one row of what `on_canvas` found back to its image."""
    box, *masks = (tensor[row].cpu() for tensor in found)
    # As upstream's scores do, this counts every pixel that the resized mask touches.
    mask = letterbox.restore_mask(masks[0] > mask_threshold) > 0 if masks else None
    return Prediction(letterbox.restore_box(box[:4]), float(box[4]), mask)
