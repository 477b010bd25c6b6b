"""Chooses each point's part among those of its shape's category, and scores that by intersection over union.

A shape has N points, and all categories together have P parts.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from core.data import Batch, Data
from core.inference import Runner
from core.reporting import Html, Tile, dots, gallery, table, titled
from core.task import Evaluation
from projects.vipformer.data.spec import ShapeSpec
from projects.vipformer.model.segmenter import Segmenter

_SHOWN_SHAPES = 8


def part_mask(parts_of_each: Sequence[Sequence[int]]) -> Tensor:
    """Booleans [categories, P] that say which parts each category has, from its list of them."""
    part_count = 1 + max(max(parts, default=0) for parts in parts_of_each)
    mask = torch.zeros(len(parts_of_each), part_count, dtype=torch.bool)
    for category, parts in enumerate(parts_of_each):
        mask[category, list(parts)] = True
    return mask


def choose_parts(logits: Tensor, allowed: Tensor) -> Tensor:
    """Part labels [B, N]: the largest of `logits` [B, N, P] among the parts that are `allowed` [B, P]."""
    return logits.masked_fill(~allowed[:, None], -math.inf).argmax(2)


def shape_ious(predicted: Tensor, true: Tensor, allowed: Tensor) -> Tensor:
    """Each shape's mean IoU [B] over the parts of its category, in percent.

    As in PointNet's protocol, a part that is neither present nor predicted has an IoU of 1.

    Args:
        predicted, true: Part labels [B, N].
        allowed: Booleans [B, P], the parts of each shape's category.
    """
    parts = torch.arange(allowed.shape[1], device=true.device)
    is_predicted = predicted[..., None] == parts
    is_true = true[..., None] == parts
    intersection = (is_predicted & is_true).sum(1)
    union = (is_predicted | is_true).sum(1)
    ious = torch.where(union > 0, intersection.double() / union.clamp(min=1), 1)
    return 100 * torch.where(allowed, ious, 0).sum(1) / allowed.sum(1)


def evaluate(spec: ShapeSpec, points: int, runner: Runner, data: Data, split: str) -> Evaluation:
    """The mean IoU over shapes, "instance_miou", and over categories, "category_miou"; and point "accuracy".

    Only the first `points` of each cloud are scored.
    """
    source = data.splits[split]
    mask = part_mask(spec["parts"]).to(runner.device)

    def predict(model: Segmenter, batch: Batch) -> Tensor:
        return choose_parts(model(batch["points"][:, :points], batch["label"]), mask[batch["label"]])

    def score(model: Segmenter, batch: Batch) -> Batch:
        predicted = predict(model, batch)
        true = batch["parts"][:, :points]
        return {
            "iou": shape_ious(predicted, true, mask[batch["label"]]),
            "accuracy": 100 * (predicted == true).double().mean(1),
            "label": batch["label"],
        }

    scored = runner.collect(score, source)
    ious = scored["iou"]
    labels = scored["label"]
    by_category = [(spec["classes"][x], float(ious[labels == x].mean())) for x in labels.unique().tolist()]

    def figures() -> list[Html]:
        worst = ious.argsort()[:_SHOWN_SHAPES]
        batch = source.read(worst.numpy(), None)
        predicted = runner(predict, {name: x.to(runner.device) for name, x in batch.items()}).cpu()
        tiles = []
        for row, iou in enumerate(ious[worst].tolist()):
            cloud = batch["points"][row, :points, :3]
            panels = [dots(cloud, labels=batch["parts"][row, :points]), dots(cloud, labels=predicted[row])]
            tiles.append(Tile(np.hstack(panels), f"IoU {iou:.0f}"))
        return [
            titled(f"Mean IoU on {split}", table(["category", "IoU"], by_category)),
            gallery(f"The worst shapes of {split}: the true parts, and the predicted ones", tiles),
        ]

    metrics = {
        "instance_miou": float(ious.mean()),
        "category_miou": sum(iou for _, iou in by_category) / len(by_category),
        "accuracy": float(scored["accuracy"].mean()),
        "count": len(source),
    }
    return Evaluation(metrics, figures={"parts": figures})
