"""Turns a model's logits into a `Task`'s loss, evaluator and best metric."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypeAlias, TypedDict, cast

import numpy as np
from ml_collections import ConfigDict
from torch import Tensor

from core import losses, metrics
from core.classify import scores
from core.classify.figures import ShowFn, mistakes, weakest_labels
from core.classify.groups import group_metrics, group_table
from core.classify.options import best_metric, class_weights
from core.classify.scores import Results, binary_cross_entropy, example_scores, is_multi_hot
from core.data import Batch, Data, Source, Spec
from core.errors import UserError
from core.inference import Runner
from core.robust import Robust
from core.storage import Weights
from core.task import Best, Context, Inference
from core.tree import Params

LogitsFn: TypeAlias = Callable[[Any, Batch], Tensor]
"""(module, batch) → logits [B, C]."""


class TaskFields(TypedDict):
    """The arguments of `Task` that a `Classification` supplies. The last four are `Robust`'s."""

    loss: Callable[[Any, Batch, Context], Any]
    evaluate: Callable[[Runner, Data, str], Results]
    example_loss: Callable[[Any, Batch], Tensor]
    show: ShowFn
    best: tuple[Best, ...]
    adapt: Callable[[Weights], Params]
    extras: NotRequired[Any]
    whole_batches: NotRequired[bool]
    environments: NotRequired[str]
    inference: NotRequired[Inference]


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
        environments: The names of the batches' "environment" [B], if any. Each group is then scored.
        robust: The objective.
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
    environments: Sequence[str] = ()
    robust: Robust = Robust()  # noqa: RUF009, since it is frozen.

    @staticmethod
    def from_config(config: ConfigDict, spec: Spec, **fields: Any) -> "Classification":
        """Reads `train.label_smoothing`, `train.balance`, `eval.best`, `robust` and the spec.

        Args:
            fields: `train_logits`, `eval_logits`, `show`, `head` and, optionally, `example_ids`.
        """
        robust = Robust.from_config(config, spec) if "robust" in config else Robust()
        if robust.method != "none" and spec.get("multi_label"):
            raise UserError("robust.method needs one label for each example.")
        return Classification(
            environments=spec.get("environments", ()),
            robust=robust,
            classes=spec["classes"],
            label_smoothing=config.train.label_smoothing,
            class_weights=class_weights(config, spec),
            best=best_metric(config, spec),
            **fields,
        )

    def task_fields(self) -> TaskFields:
        """A new dict, in which a project may replace entries."""
        fields = TaskFields(
            loss=self.loss,
            evaluate=self.evaluate,
            example_loss=self.example_loss,
            show=self.show,
            best=(self.best,),
            adapt=self.adapt,
        )
        return cast(TaskFields, fields | self.robust.task_fields(self.judge))

    def targets(self, labels: Tensor) -> Tensor:
        """Smoothed targets [B, C]. An `augment` that mixes them stores its result as the batch's "target"."""
        if is_multi_hot(labels):  # Each entry is smoothed as a problem of two classes.
            return labels * (1.0 - self.label_smoothing) + self.label_smoothing / 2
        return losses.smoothed_targets(labels, len(self.classes), self.label_smoothing)

    def loss(self, model: Any, batch: Batch, context: Context) -> Any:
        """The cross-entropy against the batch's "target" or, without one, its smoothed labels; and "top1".

        With multi-hot labels there is only "loss": the binary cross-entropy, averaged over the classes.
        With a `robust` method, "loss" is its objective. Under dro the terms come with the new extras.
        """
        labels = batch["label"]
        targets = batch["target"] if "target" in batch else self.targets(labels)
        with self.robust.watching(model, self.head) as inputs:
            logits = self.train_logits(model, batch)
        class_weights = self.class_weights
        if class_weights is not None:
            class_weights = class_weights.to(logits.device, non_blocking=True)
        if is_multi_hot(labels):
            values = binary_cross_entropy(logits, targets, class_weights)
            return {"loss": metrics.weighted(values, batch["weight"])}
        if class_weights is not None:
            targets = targets * class_weights
        accuracy = {"top1": metrics.weighted(metrics.accuracy(logits, labels), batch["weight"])}
        if not self.robust.couples_examples:
            values = losses.cross_entropy(logits, targets)
            return {"loss": metrics.weighted(values, batch["weight"])} | accuracy
        each = functools.partial(losses.cross_entropy, targets=targets)
        terms, extras = self.robust.loss(each, logits, batch, context, inputs=inputs)
        return (terms | accuracy, extras) if extras else terms | accuracy

    def judge(self, model: Any, batch: Batch) -> Batch:
        """`core.task.Inference.judge`."""
        logits = losses.full_precision(self.eval_logits(model, batch))
        slopes = losses.loss_slopes(losses.cross_entropy, logits, batch["label"])
        return {"is_wrong": logits.argmax(1) != batch["label"], "slope": slopes}

    def example_loss(self, model: Any, batch: Batch) -> Tensor:
        """Each example's cross-entropy [B], without augmentation, smoothing or class weights."""
        cross_entropy = binary_cross_entropy if is_multi_hot(batch["label"]) else losses.cross_entropy
        return cross_entropy(self.eval_logits(model, batch), batch["label"])

    def evaluate(self, runner: Runner, data: Data, split: str) -> Results:
        """Scores a split.

        Returns:
            The `single_label_metrics`, any `group_metrics`, and their figures. For multi-hot labels, the
            `multi_label_metrics`, with a table of the labels. With `example_ids`, rank 0 also has
            "confusion.csv" and the arrays "id" [N], "label" [N], "logits" [N, C] and "classes" [C], and the
            other ranks have nothing.
        """

        def score(model: Any, batch: Batch) -> Batch:
            logits = self.eval_logits(model, batch)
            if is_multi_hot(batch["label"]):  # Average precision ranks the logits of the whole split.
                return {"logits": logits, "label": batch["label"].bool()}
            known = {"environment": batch["environment"]} if self.environments else {}
            if self.example_ids:
                return {"logits": logits, "label": batch["label"]} | known
            return example_scores(logits, batch["label"]) | known

        source = data.splits[split]
        scored = runner.collect(score, source, everywhere=self.example_ids is None)
        if not scored:
            return {}
        labels = scored["label"]
        if is_multi_hot(labels):
            figure = {"labels": lambda: weakest_labels(split, scored["logits"], labels, self.classes)}
            return scores.multi_label_metrics(scored["logits"], labels) | figure
        if self.example_ids is None:
            results: Results = scores.single_label_metrics(scored)
        else:
            results = scores.score_logits(scored["logits"], labels, self.classes) | {
                "id": np.array(self.example_ids(source)),
                "label": labels.numpy(),
                "logits": scored["logits"].numpy(),
                "classes": np.array(self.classes),
            }
            scored |= example_scores(scored["logits"], labels)
        if self.environments:
            names = (self.classes, self.environments)
            results |= group_metrics(scored, *names)
            results[f"groups of {split}"] = lambda: group_table(split, scored, *names)
        return results | {"mistakes": lambda: mistakes(split, source, scored, self.classes, self.show)}

    def adapt(self, weights: Weights) -> Params:
        """The tensors to start training from: all, but for a head that was trained for other classes.

        Class names are compared, so a head for as many other classes is dropped too, although its shape
        fits. Weights that name no classes keep their head.
        """
        if weights.spec.get("classes", self.classes) == self.classes:
            return dict(weights.tensors)
        return {name: x for name, x in weights.tensors.items() if not name.startswith(f"{self.head}.")}
