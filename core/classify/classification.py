"""Turns a model's logits into a `Task`'s loss, evaluator and best metric."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from ml_collections import ConfigDict
from torch import Tensor

from core.classify import evaluating, loss
from core.classify.evaluating import LogitsFn, Results
from core.classify.figures import ShowFn
from core.classify.heads import without_foreign_head
from core.classify.options import best_metric, class_weights
from core.data import Batch, Data, Source, Spec
from core.inference import Runner
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context
from core.tree import Params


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
        class_weights: [C], each class's weight in the training loss.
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
    def from_config(
        config: ConfigDict,
        spec: Spec,
        *,
        train_logits: LogitsFn,
        eval_logits: LogitsFn,
        show: ShowFn,
        head: str,
        example_ids: Callable[[Source], Sequence[str]] | None = None,
    ) -> "Classification":
        """Reads `train.label_smoothing`, `train.balance` and `eval.best`, and the spec's classes."""
        return Classification(
            classes=spec["classes"],
            train_logits=train_logits,
            eval_logits=eval_logits,
            show=show,
            head=head,
            label_smoothing=config.train.label_smoothing,
            class_weights=class_weights(config, spec),
            best=best_metric(config, spec),
            example_ids=example_ids,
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
        return loss.smoothed_targets(labels, len(self.classes), self.label_smoothing)

    def loss(self, model: Any, batch: Batch, context: Context) -> Terms:
        """`training_terms` against the batch's "target" or, without one, its smoothed labels."""
        targets = batch["target"] if "target" in batch else self.targets(batch["label"])
        return loss.training_terms(self.train_logits(model, batch), targets, batch, self.class_weights)

    def example_loss(self, model: Any, batch: Batch) -> Tensor:
        """Each example's cross-entropy [B], without augmentation, smoothing or class weights."""
        return loss.example_loss(self.eval_logits(model, batch), batch["label"])

    def evaluate(self, runner: Runner, data: Data, split: str) -> Results:
        """The metrics of `core.classify.evaluate` on a split, and its figures for the report."""
        if self.example_ids is None:
            return evaluating.evaluate(self.eval_logits, self.classes, self.show, runner, data, split)
        return evaluating.evaluate_and_save_logits(
            self.eval_logits, self.classes, self.show, self.example_ids, runner, data, split
        )

    def adapt(self, weights: Weights) -> Params:
        """The tensors to start training from: all, but for a head that was trained for other classes."""
        return without_foreign_head(weights, self.classes, self.head)
