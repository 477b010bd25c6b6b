"""Evaluates a classifier on a whole split."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from core.classify.figures import ShowFn, mistakes, weakest_labels
from core.classify.loss import is_multi_hot
from core.classify.scores import confusion_matrix, example_scores, multi_label_metrics, single_label_metrics
from core.data import Batch, Data, Source
from core.inference import Runner
from core.spreadsheets import csv_text

LogitsFn: TypeAlias = Callable[[Any, Batch], Tensor]
"""(module, batch) → logits [B, C]."""

Results: TypeAlias = dict[str, Any]
"""Metrics beside files and figures, as `Evaluation.of` takes them."""


def evaluate(
    logits_of: LogitsFn, classes: Sequence[str], show: ShowFn, runner: Runner, data: Data, split: str
) -> Results:
    """Scores a split. With its first three arguments bound, this is a task's evaluator.

    Args:
        logits_of: (module, batch as read for evaluation) → logits [B, C].
        classes: The C class names.
        show: Such a batch → a picture and a caption for each example.

    Returns:
        "top1", "top5", "balanced_top1", "macro_f1", "loss" and "count", with the figures of `mistakes`. For
        multi-hot labels, "map", "macro_f1", "micro_f1", "loss" and "count", with a table of the labels.
    """

    def score(model: Any, batch: Batch) -> Batch:
        logits = logits_of(model, batch)
        if is_multi_hot(batch["label"]):
            # Average precision ranks the whole split, so it needs every logit.
            return {"logits": logits, "label": batch["label"].bool()}
        return example_scores(logits, batch["label"])

    source = data.splits[split]
    scored = runner.collect(score, source)
    if is_multi_hot(scored["label"]):
        draw_labels = functools.partial(weakest_labels, split, scored["logits"], scored["label"], classes)
        return multi_label_metrics(scored["logits"], scored["label"]) | {"labels": draw_labels}
    draw_mistakes = functools.partial(mistakes, split, source, scored, classes, show)
    return single_label_metrics(scored) | {"mistakes": draw_mistakes}


def evaluate_and_save_logits(
    logits_of: LogitsFn,
    classes: Sequence[str],
    show: ShowFn,
    example_ids: Callable[[Source], Sequence[str]],
    runner: Runner,
    data: Data,
    split: str,
) -> Results:
    """Like `evaluate` for single labels, and also gives what an ensemble of runs needs.

    Returns:
        On rank 0, `score_logits` and the arrays "id" [N], "label" [N], "logits" [N, C] and "classes" [C].
        On the other ranks, nothing.
    """

    def forward(model: Any, batch: Batch) -> Batch:
        return {"logits": logits_of(model, batch), "label": batch["label"]}

    source = data.splits[split]
    collected = runner.collect(forward, source, everywhere=False)
    if not collected:
        return {}
    logits = collected["logits"]
    labels = collected["label"]
    outputs = {
        "id": np.array(example_ids(source)),
        "label": labels.numpy(),
        "logits": logits.numpy(),
        "classes": np.array(classes),
        "mistakes": lambda: mistakes(split, source, example_scores(logits, labels), classes, show),
    }
    return score_logits(logits, labels, classes) | outputs


def score_logits(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> Results:
    """Scores a whole split's logits [N, C] against class indices [N], in float64.

    Returns:
        The metrics of `evaluate`, and "confusion.csv", whose text has a row for each true class.
    """
    scored = example_scores(logits.double(), labels)
    counts = confusion_matrix(labels, scored["predicted"], len(classes))
    rows = [["true \\ predicted", *classes]]
    for name, row in zip(classes, counts.tolist(), strict=True):
        rows.append([name, *row])
    return single_label_metrics(scored) | {"confusion.csv": csv_text(rows)}
