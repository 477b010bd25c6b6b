"""Builds the `Task` of each stage: contrastive pretraining, fine-tuning as a classifier, and segmentation."""

import copy
import functools
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, metrics, rng
from core.config import Optimization
from core.data import Batch, Data
from core.errors import UserError
from core.inference import Runner
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context, Evaluation, Recipe, Task
from core.train import Plateau, init_state
from core.tree import Params
from projects.vipformer import configs, predict
from projects.vipformer.data import augment
from projects.vipformer.data.spec import ShapeSpec, default_spec
from projects.vipformer.evaluate import parts, pictures, probes
from projects.vipformer.losses import contrastive_terms, point_losses
from projects.vipformer.model.encoders import Classifier, Pretrainer
from projects.vipformer.model.geometry import take
from projects.vipformer.model.segmenter import Segmenter

_VIEWS = 2
_UPSTREAM_WEIGHT_DECAY = {"sgd": 0.0, "adam": 1e-6, "adamw": 0.01}
_STAGE_TENSORS = ("image.*", "point.projection.*", "classifier.*", "parts.*")
"""What only one stage has. Weights from another stage may lack these, or have them to spare."""


def build(config: ConfigDict, spec: ShapeSpec | None = None) -> Task:
    """The task of `train.stage`. Entries that the spec lacks take their defaults from the config."""
    configs.check(config)
    stage = {"pretrain": _pretraining, "finetune": _finetuning, "segment": _segmentation}[config.train.stage]
    # The task's functions read the config when they run, so they get a copy that nobody else can change.
    return stage(copy.deepcopy(config), default_spec(config) | (spec or {}))


def _pretraining(config: ConfigDict, spec: ShapeSpec) -> Task:
    count = config.data.points
    image_size = configs.image_size(config) if configs.uses_images(config) and spec["images"] else None

    def two_views(batch: Batch, context: Context) -> Batch:
        """Makes "points" [B, 2, count, C], draws each view's first centre, "start", and augments "image"."""
        keys = rng.fold(context.keys[:, None], "view", torch.arange(_VIEWS, device=context.keys.device))
        views = [augment.view(batch["points"], own, count, config) for own in keys.T]
        changed = {"points": torch.stack(views, 1), "start": rng.randint(rng.fold(keys, "start"), count)}
        if "image" in batch:
            changed["image"] = augment.image_view(batch["image"], context.keys, config)
        return batch | changed

    def loss(model: Pretrainer, batch: Batch, context: Context) -> Terms:
        # Both views go through as one batch, and so share batch norm's statistics.
        features = model.point(batch["points"].flatten(0, 1), batch["start"].flatten())
        first, second = model.point.projection(features).unflatten(0, (-1, _VIEWS)).unbind(1)
        image = model.image.projection(model.image(batch["image"])) if image_size else None
        return contrastive_terms(config.loss, first, second, image, batch["weight"])

    def evaluate(runner: Runner, data: Data, split: str) -> Evaluation:
        results = probes.evaluate(config, runner, data, split)
        if split != "test" or not config.eval.untrained:
            return results
        initial_state = init_state(task, config.seed, device=runner.device)
        untrained = Runner(task.blueprint, initial_state, runner.batch_size)
        baseline = {"untrained_top1": probes.probe_split(config, untrained, data, split).metrics["top1"]}
        return Evaluation(dict(results.metrics) | baseline, figures=results.figures)

    task = _task(
        config,
        spec,
        model=functools.partial(Pretrainer, config.model, image_size, config.data.channels),
        augment=two_views,
        loss=loss,
        evaluate=evaluate,
        best=(Best(config.eval.best or "top1"),),
        show=pictures.show_pairs,
    )
    return task


def _finetuning(config: ConfigDict, spec: ShapeSpec) -> Task:
    count = config.data.points

    def augmented(batch: Batch, context: Context) -> Batch:
        if config.augment.in_finetuning:
            points = augment.view(batch["points"], context.keys, count, config)
        else:
            points = batch["points"][:, :count]
        return batch | {"points": points, "start": rng.randint(rng.fold(context.keys, "start"), count)}

    def train_logits(model: Classifier, batch: Batch) -> Tensor:
        return model.classifier(model.point(batch["points"], batch["start"]))

    def eval_logits(model: Classifier, batch: Batch) -> Tensor:
        return model.classifier(model.point(batch["points"][:, : config.eval.points]))

    show = functools.partial(pictures.show_labelled, spec["classes"])
    classification = classify.Classification.from_config(
        config, spec, train_logits=train_logits, eval_logits=eval_logits, show=show, head="classifier"
    )
    model = functools.partial(Classifier, config.model, len(spec["classes"]), config.data.channels)
    return _task(config, spec, model=model, augment=augmented, **classification.task_fields())


def _segmentation(config: ConfigDict, spec: ShapeSpec) -> Task:
    taps = configs.tapped_layers(config.model)
    if spec.get("taps", taps) != taps:
        wanted = ",".join(map(str, spec["taps"]))
        raise UserError(f"These weights read other layers than {taps}. Set --config.model.taps={wanted}.")
    categories, part_count = parts.part_mask(spec["parts"]).shape

    def augmented(batch: Batch, context: Context) -> Batch:
        # Shuffling also makes farthest point sampling start at a random point.
        order = rng.permutation(rng.fold(context.keys, "order"), batch["points"].shape[1])
        order = order[:, : config.data.points]
        points = take(batch["points"], order)
        if config.augment.in_finetuning:
            points = augment.random_pose(points, context.keys, config)
        return batch | {"points": points, "parts": batch["parts"].gather(1, order)}

    def loss(model: Segmenter, batch: Batch, context: Context) -> Terms:
        logits = model(batch["points"], batch["label"])
        hits = torch.where(logits.argmax(2) == batch["parts"], 100.0, 0.0)
        losses = point_losses(logits, batch["parts"], config.train.label_smoothing)
        return {
            "loss": metrics.weighted(losses.mean(1), batch["weight"]),
            "accuracy": metrics.weighted(hits.mean(1), batch["weight"]),
        }

    def example_loss(model: Segmenter, batch: Batch) -> Tensor:
        logits = model(batch["points"][:, : config.eval.points], batch["label"])
        return point_losses(logits, batch["parts"][:, : config.eval.points], smoothing=0.0).mean(1)

    def without_foreign_head(weights: Weights) -> Params:
        """All the tensors, but for a head that was trained for other categories, parts or taps."""
        meaning = {"classes": spec["classes"], "parts": spec["parts"], "taps": taps}
        fits = all(weights.spec.get(key, value) == value for key, value in meaning.items())
        return {name: x for name, x in weights.tensors.items() if fits or not name.startswith("parts.")}

    return _task(
        config,
        spec,
        model=functools.partial(Segmenter, config.model, categories, part_count, config.data.channels),
        augment=augmented,
        loss=loss,
        evaluate=functools.partial(parts.evaluate, spec, config.eval.points),
        best=(Best("instance_miou"),),
        example_loss=example_loss,
        show=functools.partial(pictures.show_labelled, spec["classes"]),
        adapt=without_foreign_head,
    )


def optimization(config: ConfigDict) -> Optimization:
    """The `optim` section. As upstream, only coswarm has a warm-up and a floor."""
    changes = {} if config.optim.schedule == "coswarm" else {"warmup_epochs": 0.0, "min_lr": 0.0}
    if config.optim.weight_decay < 0:
        changes["weight_decay"] = _UPSTREAM_WEIGHT_DECAY[config.optim.name]
    return Optimization.from_config(config, has_plateau=True, **changes)


def _task(config: ConfigDict, spec: ShapeSpec, **fields: Any) -> Task:
    """A task with a stage's own `fields`, and those that all three stages make in the same way."""
    is_plateau = config.optim.schedule == "plateau"
    plateau = Plateau(config.optim.factor, config.optim.patience) if is_plateau else None
    makers = [make for make in (fields.pop("extras", None), plateau and plateau.extras) if make]

    def extras(key: Tensor) -> Params:
        return {name: x for make in makers for name, x in make(key).items()}

    return Task(
        optimizer=optimization(config).optimizer(),
        recipe=Recipe.from_config(config, spec["examples"]),
        extras=extras if makers else None,
        after_epoch=plateau.after_epoch if plateau else None,
        example=functools.partial(_random_batch, config, spec),
        show_augmented=fields["show"],
        predict=functools.partial(predict.predict, config, spec),
        export=predict.export(config, spec),
        fresh=_STAGE_TENSORS,
        # Upstream's files store a second cross layer, whether or not their model used it.
        spare=("*.trunk.later_cross.*",) if config.model.cross_layers == 1 else (),
        **fields,
    )


def _random_batch(config: ConfigDict, spec: ShapeSpec, key: Tensor, size: int) -> Batch:
    """Random clouds. In segmentation, the lower half is the category's first part, and the upper the next."""
    points = rng.uniform(rng.fold(key, "points"), (size, config.data.points, config.data.channels), -1, 1)
    batch = {"points": points, "label": rng.randint(rng.fold(key, "label"), len(spec["classes"]), (size,))}
    if configs.uses_images(config) and spec["images"]:
        shape = (size, 3, *configs.image_size(config))
        batch["image"] = rng.randint(rng.fold(key, "image"), 256, shape).byte()
    if config.train.stage == "segment":
        mask = parts.part_mask(spec["parts"])
        first_part = mask.byte().argmax(1)[batch["label"]][:, None]
        batch["parts"] = torch.where(points[..., 1] > 0, (first_part + 1) % mask.shape[1], first_part)
    return batch
