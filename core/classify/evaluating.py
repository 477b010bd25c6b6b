"""Scores a classifier on a whole split."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from core.classify.figures import mistakes, weakest_labels
from core.classify.scores import confusions, example_scores, multi_label_metrics, single_label_metrics
from core.data import Batch, Data
from core.inference import Runner
from core.reporting.figures import Tile
from core.reporting.spreadsheets import csv_text


def evaluate(
    logits_of: Callable[[Any, Batch], Tensor],
    classes: Sequence[str],
    show: Callable[[Batch], list[Tile]],
    runner: Runner,
    data: Data,
    split: str,
) -> dict[str, Any]:
    """With its first three arguments given, a task's evaluator.

    It gives "top1", "top5", "balanced_top1", "macro_f1", "loss" and `mistakes` or, with several labels to an
    example, "map", "macro_f1", "micro_f1" and "loss".
    """

    def score(model: Any, batch: Batch) -> Batch:
        logits, labels = logits_of(model, batch), batch["label"]
        return (
            {"logits": logits, "labels": labels.bool()}
            if labels.ndim == 2
            else example_scores(logits, labels)
        )

    source = data.splits[split]
    scored = runner.collect(score, source)
    if "logits" in scored:
        return multi_label_metrics(**scored) | {
            "labels": lambda: weakest_labels(split, **scored, classes=classes)
        }
    return single_label_metrics(scored) | {"mistakes": lambda: mistakes(split, source, scored, classes, show)}


def score_logits(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """A whole split's metrics, and its "confusion.csv", which has a row for each true class."""
    scored = example_scores(logits.double(), labels)
    counts = confusions(labels, scored["predicted"], len(classes)).tolist()
    rows = [
        ["true \\ predicted", *classes],
        *([name, *row] for name, row in zip(classes, counts, strict=True)),
    ]
    return single_label_metrics(scored) | {"confusion.csv": csv_text(rows)}
