"""Pretraining and fine-tuning, each as a `Task`."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, losses, optim, rng
from core.data import Batch, Data, Spec
from core.data.folders import input_files
from core.inference import Runner
from core.metrics import Term, Terms
from core.optim import schedules
from core.reporting.figures import Tile, dots
from core.task import Best, Context, Export, Recipe, Task
from core.train import Plateau, init_state
from projects.vipformer import augment, configs, evaluators
from projects.vipformer.clouds import SHAPE_SUFFIXES, read_cloud
from projects.vipformer.data import default_spec
from projects.vipformer.model import Classifier, Pretrainer


def rate_schedule(config: ConfigDict) -> optim.Schedule:
    """The named schedule. That of "plateau" is constant, since a hook lowers the rate."""
    options = config.optim
    return {
        "coswarm": schedules.warm_restarts(
            options.cycle_epochs or config.train.epochs,
            options.warmup_epochs,
            "epoch",
            floor=options.min_lr,
            factor=options.cycle_factor,
        ),
        "cos": schedules.cosine(config.train.epochs, "whole_epoch"),
        "step": schedules.staircase(options.step_epochs, options.factor, "whole_epoch"),
        "plateau": schedules.constant,
    }[options.schedule]


def _optimizer(config: ConfigDict) -> optim.Transform:
    name, given = config.optim.name, config.optim.weight_decay
    decay = {"sgd": 0.0, "adam": 1e-6, "adamw": 0.01}[name] if given < 0 else given
    if name == "sgd":
        return optim.sgd(config.optim.lr, rate_schedule(config), momentum=0.9, weight_decay=decay)
    return (optim.adam if name == "adam" else optim.adamw)(
        config.optim.lr, rate_schedule(config), weight_decay=decay
    )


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
        "points": rng.uniform(rng.fold(key, "points"), (size, config.data.points, 3), -1, 1),
        "label": rng.randint(rng.fold(key, "label"), len(spec["classes"]), (size,)),
    }
    if config.train.stage == "pretrain" and config.loss.mode != "imc-only":
        batch["image"] = rng.randint(
            rng.fold(key, "image"), 256, (size, 3, *configs.image_size(config))
        ).byte()
    return batch


def _outputs(model: Any, points: Tensor) -> tuple[Tensor, ...]:
    features = model.point(points)
    return (features, model.classifier(features)) if isinstance(model, Classifier) else (features,)


def _predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    files = input_files(path, SHAPE_SUFFIXES)
    for start in range(0, len(files), runner.batch_size):
        chunk = files[start : start + runner.batch_size]
        clouds = np.stack([read_cloud(file, config)[: config.eval.points] for file in chunk])
        features, *logits = runner(_outputs, torch.from_numpy(clouds).to(runner.device))
        labels = classify.describe(logits[0], spec["classes"]) if logits else [{}] * len(chunk)
        for file, label, embedding in zip(
            chunk, labels, features.double().round(decimals=6).tolist(), strict=True
        ):
            yield {"input": str(file), **label, "embedding": embedding}


def _task(config: ConfigDict, spec: Spec, outputs: list[str], **fields: Any) -> Task:
    """What both stages share."""
    if config.optim.schedule == "plateau":
        plateau = Plateau(config.optim.factor, config.optim.patience)
        fields |= {"extras": plateau.extras, "after_epoch": plateau.after_epoch}
    metadata = {"points": config.eval.points, "unit_sphere": config.data.normalize}
    return Task(
        optimizer=_optimizer(config),
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True),
        example=functools.partial(_example, config, spec),
        best=(Best("top1"),),
        predict=functools.partial(_predict, config, spec),
        export=Export(
            function=_outputs,
            inputs=lambda key, size: {"points": rng.uniform(key, (size, config.eval.points, 3), -1, 1)},
            outputs=outputs,
            metadata=metadata | ({"classes": spec["classes"]} if "logits" in outputs else {}),
        ),
        **fields,
    )


def _pretraining(config: ConfigDict, spec: Spec) -> Task:
    images = config.loss.mode != "imc-only" and spec["images"]

    def augmented(batch: Batch, context: Context) -> Batch:
        keys = rng.fold(context.keys[:, None], "view", torch.arange(2, device=context.keys.device))
        views = [
            augment.view(batch["points"], view_keys, config.data.points, config.augment)
            for view_keys in keys.T
        ]
        changed = {
            "points": torch.stack(views, 1),
            "start": rng.randint(rng.fold(keys, "start"), config.data.points),
        }
        return (
            batch
            | changed
            | ({"image": augment.image_view(batch["image"], context.keys, config.augment)} if images else {})
        )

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
        ["embedding"],
        model=functools.partial(Pretrainer, config.model, configs.image_size(config) if images else None),
        loss=loss,
        augment=augmented,
        evaluate=evaluate,
        fresh=("image.*", "point.projection.*", "classifier.*"),
    )
    return task


def _finetuning(config: ConfigDict, spec: Spec) -> Task:
    classes, count = spec["classes"], config.data.points

    def augmented(batch: Batch, context: Context) -> Batch:
        points = batch["points"][:, :count]
        if config.augment.in_finetuning:
            points = augment.view(batch["points"], context.keys, count, config.augment)
        return batch | {"points": points, "start": rng.randint(rng.fold(context.keys, "start"), count)}

    def loss(model: Any, batch: Batch, context: Context) -> Terms:
        targets = losses.smoothed_targets(batch["label"], len(classes), config.train.label_smoothing)
        return classify.training_terms(
            model.classifier(model.point(batch["points"], batch["start"])), targets, batch
        )

    def logits_of(model: Any, batch: Batch) -> Tensor:
        return _outputs(model, batch["points"][:, : config.eval.points])[1]

    def show(batch: Batch) -> list[Tile]:
        return [
            Tile(dots(x), classes[label]) for x, label in zip(batch["points"], batch["label"], strict=True)
        ]

    return _task(
        config,
        spec,
        ["embedding", "logits"],
        model=functools.partial(Classifier, config.model, len(classes)),
        loss=loss,
        augment=augmented,
        evaluate=functools.partial(classify.evaluate, logits_of, classes, show),
        example_loss=lambda model, batch: losses.cross_entropy(logits_of(model, batch), batch["label"]),
        show=show,
        adapt=lambda weights: classify.without_foreign_head(weights, classes, "classifier"),
        fresh=("image.*", "point.projection.*", "classifier.*"),
    )


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task of `train.stage`. The spec has "examples", "classes", and "images": whether to encode them."""
    configs.check(config)
    return (_finetuning if config.train.stage == "finetune" else _pretraining)(
        config, default_spec(config) | (spec or {})
    )
