"""Turns a model's logits into a `Task`'s loss, evaluator and best metric."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np
from ml_collections import ConfigDict
from torch import Tensor

from core import losses, metrics
from core.classify.figures import ShowFn, mistakes, weakest_labels
from core.classify.options import best_metric, class_weights
from core.classify.scores import (
    Results,
    binary_cross_entropy,
    example_scores,
    is_multi_hot,
    multi_label_metrics,
    score_logits,
    single_label_metrics,
)
from core.data import Batch, Data, Source, Spec
from core.inference import Runner
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context
from core.tree import Params

LogitsFn: TypeAlias = Callable[[Any, Batch], Tensor]
"""(module, batch) → logits [B, C]."""


class TaskFields(TypedDict):
    """The arguments of `Task` that a `Classification` supplies."""

    loss: Callable[[Any, Batch, Context], Terms]
    evaluate: Callable[[Runner, Data, str], Results]
    example_loss: Callable[[Any, Batch], Tensor]
    show: ShowFn
    best: tuple[Best, ...]
    adapt: Callable[[Weights], Params]


@dataclasses.dataclass(frozen=True)
class Classification:
    """A classification problem. Use it as `Task(model=..., **classification.task_fields())`.

    Every batch has a "label": class indices [B], or multi-hot rows [B, C].

    Attributes:
        classes: The C class names, in the order of the logits.
        train_logits: (module, batch after the task's `augment`) → logits [B, C].
        eval_logits: (module, batch as read for evaluation) → logits [B, C].
        show: Such a batch → a picture and a caption for each example.
        head: The name of the module whose size depends on the classes.
        label_smoothing: The probability mass that moves from the label to a uniform distribution.
        class_weights: [C]. Each multiplies the training loss on its class's targets. With multi-hot labels
            it multiplies the loss on the positive ones, as torch's `pos_weight` does.
        best: The validation metric that picks the best weights.
        example_ids: A split's source → an id for each of its examples, in order. With this, the final
            evaluation also saves each example's logits, and the confusion matrix as CSV.
    """

    classes: Sequence[str]
    train_logits: LogitsFn
    eval_logits: LogitsFn
    show: ShowFn
    head: str
    label_smoothing: float = 0.0
    class_weights: Tensor | None = None
    best: Best = Best("top1")  # noqa: RUF009, since a NamedTuple is immutable.
    example_ids: Callable[[Source], Sequence[str]] | None = None

    @staticmethod
    def from_config(config: ConfigDict, spec: Spec, **fields: Any) -> "Classification":
        """Reads `train.label_smoothing`, `train.balance`, `eval.best` and the spec's classes.

        Args:
            fields: `train_logits`, `eval_logits`, `show`, `head` and, optionally, `example_ids`.
        """
        return Classification(
            classes=spec["classes"],
            label_smoothing=config.train.label_smoothing,
            class_weights=class_weights(config, spec),
            best=best_metric(config, spec),
            **fields,
        )

    def task_fields(self) -> TaskFields:
        """A new dict, in which a project may replace entries."""
        return TaskFields(
            loss=self.loss,
            evaluate=self.evaluate,
            example_loss=self.example_loss,
            show=self.show,
            best=(self.best,),
            adapt=self.adapt,
        )

    def targets(self, labels: Tensor) -> Tensor:
        """Smoothed targets [B, C]. An `augment` that mixes them stores its result as the batch's "target"."""
        if is_multi_hot(labels):  # Each entry is smoothed as a problem of two classes.
            return labels * (1.0 - self.label_smoothing) + self.label_smoothing / 2
        return losses.smoothed_targets(labels, len(self.classes), self.label_smoothing)

    def loss(self, model: Any, batch: Batch, context: Context) -> Terms:
        """The cross-entropy against the batch's "target" or, without one, its smoothed labels; and "top1".

        With multi-hot labels there is only "loss": the binary cross-entropy, averaged over the classes.
        """
        labels = batch["label"]
        targets = batch["target"] if "target" in batch else self.targets(labels)
        logits = self.train_logits(model, batch)
        class_weights = self.class_weights
        if class_weights is not None:
            class_weights = class_weights.to(logits.device, non_blocking=True)
        if is_multi_hot(labels):
            each = binary_cross_entropy(logits, targets, class_weights)
            return {"loss": metrics.weighted(each, batch["weight"])}
        if class_weights is not None:
            targets = targets * class_weights
        return {
            "loss": metrics.weighted(losses.cross_entropy(logits, targets), batch["weight"]),
            "top1": metrics.weighted(metrics.accuracy(logits, labels), batch["weight"]),
        }

    def example_loss(self, model: Any, batch: Batch) -> Tensor:
        """Each example's cross-entropy [B], without augmentation, smoothing or class weights."""
        cross_entropy = binary_cross_entropy if is_multi_hot(batch["label"]) else losses.cross_entropy
        return cross_entropy(self.eval_logits(model, batch), batch["label"])

    def evaluate(self, runner: Runner, data: Data, split: str) -> Results:
        """Scores a split.

        Returns:
            The `single_label_metrics`, with the figures of `mistakes`. For multi-hot labels, the
            `multi_label_metrics`, with a table of the labels. With `example_ids`, rank 0 also has
            "confusion.csv" and the arrays "id" [N], "label" [N], "logits" [N, C] and "classes" [C], and the
            other ranks have nothing.
        """

        def score(model: Any, batch: Batch) -> Batch:
            logits = self.eval_logits(model, batch)
            if is_multi_hot(batch["label"]):  # Average precision ranks the logits of the whole split.
                return {"logits": logits, "label": batch["label"].bool()}
            if self.example_ids:
                return {"logits": logits, "label": batch["label"]}
            return example_scores(logits, batch["label"])

        source = data.splits[split]
        scored = runner.collect(score, source, everywhere=self.example_ids is None)
        if not scored:
            return {}
        labels = scored["label"]
        if is_multi_hot(labels):
            figure = {"labels": lambda: weakest_labels(split, scored["logits"], labels, self.classes)}
            return multi_label_metrics(scored["logits"], labels) | figure
        if self.example_ids is None:
            results: Results = single_label_metrics(scored)
        else:
            results = score_logits(scored["logits"], labels, self.classes) | {
                "id": np.array(self.example_ids(source)),
                "label": labels.numpy(),
                "logits": scored["logits"].numpy(),
                "classes": np.array(self.classes),
            }
            scored = example_scores(scored["logits"], labels)
        return results | {"mistakes": lambda: mistakes(split, source, scored, self.classes, self.show)}

    def adapt(self, weights: Weights) -> Params:
        """The tensors to start training from: all, but for a head that was trained for other classes.

        Class names are compared, so a head for as many other classes is dropped too, although its shape
        fits. Weights that name no classes keep their head.
        """
        if weights.spec.get("classes", self.classes) == self.classes:
            return dict(weights.tensors)
        return {name: x for name, x in weights.tensors.items() if not name.startswith(f"{self.head}.")}
