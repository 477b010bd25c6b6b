"""Pretraining and fine-tuning, each as a `Task`."""

import functools
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, losses, rng
from core.data import Batch, Data, Spec
from core.inference import Runner
from core.metrics import Term, Terms
from core.task import Best, Context, Recipe, Task
from core.train import init_state
from projects.vipformer import augment, configs, evaluators, inference, recipe
from projects.vipformer.data import default_spec
from projects.vipformer.model import Classifier, Pretrainer
from projects.vipformer.parts import task as parts_task


def contrastive_terms(
    options: ConfigDict, first: Tensor, second: Tensor, image: Tensor | None, weight: Tensor
) -> Terms:
    """loss = intra + λ · cross, as the mode has them: NT(z₁, z₂) and NT((z₁ + z₂) / 2, z_image)."""
    nt_xent = functools.partial(
        losses.nt_xent, weight=weight, temperature=options.temperature, gather=options.gather
    )
    terms = {} if options.mode == "cmc-only" else {"intra": nt_xent(first, second)}
    if options.mode != "imc-only":
        assert image is not None
        terms["cross"] = nt_xent((first + second) / 2, image)
    totals = [term.total * (options.cross_weight if name == "cross" else 1) for name, term in terms.items()]
    return {"loss": Term(torch.stack(totals).sum(), 2 * weight.sum())} | terms


def _example(config: ConfigDict, spec: Spec, key: Tensor, size: int) -> Batch:
    batch = {
        "points": rng.uniform(
            rng.fold(key, "points"), (size, config.data.points, config.data.channels), -1, 1
        ),
        "label": rng.randint(rng.fold(key, "label"), len(spec["classes"]), (size,)),
    }
    if config.train.stage == "pretrain" and config.loss.mode != "imc-only":
        shape = (size, 3, *configs.image_size(config))
        batch["image"] = rng.randint(rng.fold(key, "image"), 256, shape).byte()
    return batch


def _task(config: ConfigDict, spec: Spec, **fields: Any) -> Task:
    """What both stages share."""
    return Task(
        optimizer=recipe.optimizer(config),
        recipe=Recipe.from_config(config, spec["examples"]),
        example=functools.partial(_example, config, spec),
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(config, spec),
        spare=recipe.spare_tensors(config),
        **recipe.plateau_fields(config),
        **fields,
    )


def _pretraining(config: ConfigDict, spec: Spec) -> Task:
    images = config.loss.mode != "imc-only" and spec["images"]

    def augmented(batch: Batch, context: Context) -> Batch:
        keys = rng.fold(context.keys[:, None], "view", torch.arange(2, device=context.keys.device))
        views = [
            augment.view(
                batch["points"],
                view_keys,
                config.data.points,
                config.augment,
                has_normals=augment.has_normals(config),
            )
            for view_keys in keys.T
        ]
        changed = {
            "points": torch.stack(views, 1),
            "start": rng.randint(rng.fold(keys, "start"), config.data.points),
        }
        if images:
            changed["image"] = augment.image_view(batch["image"], context.keys, config.augment)
        return batch | changed

    def loss(model: Any, batch: Batch, context: Context) -> Terms:
        # Both views go through as one batch, and so share batch norm's statistics.
        features = model.point(batch["points"].flatten(0, 1), batch["start"].flatten())
        first, second = model.point.projection(features).unflatten(0, (-1, 2)).unbind(1)
        image = model.image.projection(model.image(batch["image"])) if images else None
        return contrastive_terms(config.loss, first, second, image, batch["weight"])

    def evaluate(runner: Runner, data: Data, split: str) -> dict[str, Any]:
        results = evaluators.evaluate(config, runner, data, split)
        if split == "test" and config.eval.untrained:
            initial = Runner(
                task.model, init_state(task, config.seed, device=runner.device), runner.batch_size
            )
            results["untrained_top1"] = evaluators.probe_split(config, initial, data, split)["top1"]
        return results

    task = _task(
        config,
        spec,
        model=functools.partial(
            Pretrainer, config.model, configs.image_size(config) if images else None, config.data.channels
        ),
        loss=loss,
        augment=augmented,
        evaluate=evaluate,
        show=inference.show_pairs,
        show_augmented=inference.show_pairs,
        best=(Best("top1"),),
        fresh=("image.*", "point.projection.*", "classifier.*", "parts.*"),
    )
    return task


def _finetuning(config: ConfigDict, spec: Spec) -> Task:
    classes, count = spec["classes"], config.data.points
    class_weights = classify.class_weights(config, spec)

    def augmented(batch: Batch, context: Context) -> Batch:
        points = batch["points"][:, :count]
        if config.augment.in_finetuning:
            points = augment.view(
                batch["points"], context.keys, count, config.augment, has_normals=augment.has_normals(config)
            )
        return batch | {"points": points, "start": rng.randint(rng.fold(context.keys, "start"), count)}

    def loss(model: Any, batch: Batch, context: Context) -> Terms:
        targets = losses.smoothed_targets(batch["label"], len(classes), config.train.label_smoothing)
        return classify.training_terms(
            model.classifier(model.point(batch["points"], batch["start"])), targets, batch, class_weights
        )

    logits, show = functools.partial(inference.logits, config), functools.partial(inference.show, spec)
    return _task(
        config,
        spec,
        model=functools.partial(Classifier, config.model, len(classes), config.data.channels),
        loss=loss,
        augment=augmented,
        evaluate=functools.partial(classify.evaluate, logits, classes, show),
        example_loss=lambda model, batch: losses.cross_entropy(logits(model, batch), batch["label"]),
        show=show,
        show_augmented=show,
        best=(classify.best_metric(config),),
        adapt=lambda weights: classify.without_foreign_head(weights, classes, "classifier"),
        fresh=("image.*", "point.projection.*", "classifier.*", "parts.*"),
    )


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task of `train.stage`. The spec has "examples", "classes", and "images": whether to encode them."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    if config.train.stage == "segment":
        return parts_task.build(config, spec)
    return _pretraining(config, spec) if config.train.stage == "pretrain" else _finetuning(config, spec)
