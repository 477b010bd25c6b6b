"""A shape's parts are chosen among those of its category, and scored by their intersection over union."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data import Batch, Data, Spec
from core.inference import Runner
from core.reporting import Html, Tile, dots, gallery, table, titled

_SHOWN = 8


def part_table(parts: Sequence[Sequence[int]]) -> Tensor:
    """Booleans [categories, parts]: which parts each category has."""
    owned = torch.zeros(len(parts), 1 + max(max(own, default=0) for own in parts), dtype=torch.bool)
    for category, own in enumerate(parts):
        owned[category, list(own)] = True
    return owned


def choose_parts(logits: Tensor, allowed: Tensor) -> Tensor:
    """[B, N]: the best of `logits` [B, N, P] among the parts that are `allowed` [B, P]."""
    return logits.masked_fill(~allowed[:, None], -math.inf).argmax(2)


def shape_ious(predicted: Tensor, true: Tensor, allowed: Tensor) -> Tensor:
    """[B], in percent: the mean IoU over a shape's `allowed` parts.

    One that neither [B, N] has scores 100.
    """
    parts = torch.arange(allowed.shape[1], device=true.device)
    is_predicted, is_true = predicted[..., None] == parts, true[..., None] == parts
    both, either = (is_predicted & is_true).sum(1), (is_predicted | is_true).sum(1)
    ious = torch.where(either > 0, both.double() / either.clamp(min=1), 1)
    return 100 * (ious * allowed).sum(1) / allowed.sum(1)


def evaluate(config: ConfigDict, spec: Spec, runner: Runner, data: Data, split: str) -> dict[str, Any]:
    """The mean IoU over shapes (`instance_miou`) and over categories (`category_miou`), and `accuracy`."""
    owned, count, source = part_table(spec["parts"]).to(runner.device), config.eval.points, data.splits[split]

    def predicted(model: Any, batch: Batch) -> Tensor:
        return choose_parts(model(batch["points"][:, :count], batch["label"]), owned[batch["label"]])

    def score(model: Any, batch: Batch) -> Batch:
        found, true = predicted(model, batch), batch["parts"][:, :count]
        accuracy = 100 * (found == true).double().mean(1)
        return {
            "iou": shape_ious(found, true, owned[batch["label"]]),
            "accuracy": accuracy,
            "label": batch["label"],
        }

    scored = runner.collect(score, source)
    present = scored["label"].unique().tolist()
    by_category = {spec["classes"][x]: float(scored["iou"][scored["label"] == x].mean()) for x in present}

    def figures() -> list[Html]:
        worst = scored["iou"].argsort()[:_SHOWN].numpy()
        batch = source.read(worst, None)
        found = runner(predicted, {name: x.to(runner.device) for name, x in batch.items()}).cpu()
        tiles = [
            Tile(torch.cat([_drawn(points, true), _drawn(points, guess)], 1).numpy(), f"IoU {float(iou):.0f}")
            for points, true, guess, iou in zip(
                batch["points"], batch["parts"], found, scored["iou"][worst], strict=True
            )
        ]
        return [
            titled(f"Mean IoU on {split}", table(["category", "IoU"], by_category.items())),
            gallery(f"The worst shapes of {split}: the true parts, and the predicted ones", tiles),
        ]

    return {
        "instance_miou": float(scored["iou"].mean()),
        "category_miou": sum(by_category.values()) / len(by_category),
        "accuracy": float(scored["accuracy"].mean()),
        "count": len(source),
        "parts": figures,
    }


def _drawn(points: Tensor, parts: Tensor) -> Tensor:
    return torch.from_numpy(dots(points[: len(parts), :3], labels=parts))


def show(spec: Spec, batch: Batch) -> list[Tile]:
    """Each cloud in its parts' colours, with its category."""
    rows = zip(batch["points"], batch["parts"], batch["label"], strict=True)
    return [Tile(_drawn(points, parts).numpy(), spec["classes"][label]) for points, parts, label in rows]
