"""Builds the `Task` of each stage. Pretraining and fine-tuning are here, and segmentation is in `parts`."""

import functools
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, losses, rng
from core.data import Batch, Data
from core.inference import Runner
from core.metrics import Term, Terms
from core.task import Best, Context, Evaluation, Task
from core.train import init_state
from projects.vipformer import configs, recipe
from projects.vipformer.data import augment
from projects.vipformer.evaluate import probes
from projects.vipformer import predict
from projects.vipformer.evaluate import pictures
from projects.vipformer.data import default_spec
from projects.vipformer.model.encoders import Classifier, Pretrainer
from projects.vipformer.options import Architecture, Augmentation, Objective, ProbeOptions, has_normals
from projects.vipformer.parts import task as parts_task
from projects.vipformer.data.spec import ShapeSpec

_VIEWS = 2


def build(config: ConfigDict, spec: ShapeSpec | None = None) -> Task:
    """The task of `train.stage`. Entries that the spec lacks take their defaults from the config."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    if config.train.stage == "pretrain":
        return _pretraining(config, spec)
    if config.train.stage == "finetune":
        return _finetuning(config, spec)
    return parts_task.build(config, spec)


def contrastive_terms(
    options: Objective, first: Tensor, second: Tensor, image: Tensor | None, weight: Tensor
) -> Terms:
    """CrossPoint's objective (Afham et al., 2022): loss = intra + λ · cross.

    intra = NT-Xent(z₁, z₂), and cross = NT-Xent((z₁ + z₂) / 2, z_image). The mode "imc-only" has only the
    first term, and "cmc-only" only the second.

    Args:
        first, second: z₁ and z₂ [B, D], the projections of two views of each cloud.
        image: z_image [B, D], that of its rendering. None in the mode "imc-only".
        weight: [B], 0 for the rows that pad a batch and 1 for the others.
    """
    nt_xent = functools.partial(
        losses.nt_xent, weight=weight, temperature=options.temperature, gather=options.gather
    )
    terms: Terms = {}
    totals = []
    if options.mode != "cmc-only":
        terms["intra"] = nt_xent(first, second)
        totals.append(terms["intra"].total)
    if options.mode != "imc-only":
        assert image is not None
        terms["cross"] = nt_xent((first + second) / 2, image)
        totals.append(terms["cross"].total * options.cross_weight)
    anchors = 2 * weight.sum()  # NT-Xent averages over both halves of each pair.
    return {"loss": Term(torch.stack(totals).sum(), anchors)} | terms


def _random_batch(
    key: Tensor, size: int, *, points: int, channels: int, classes: int, image_size: tuple[int, int] | None
) -> Batch:
    batch = {
        "points": rng.uniform(rng.fold(key, "points"), (size, points, channels), -1, 1),
        "label": rng.randint(rng.fold(key, "label"), classes, (size,)),
    }
    if image_size:
        batch["image"] = rng.randint(rng.fold(key, "image"), 256, (size, 3, *image_size)).byte()
    return batch


def _two_views(batch: Batch, context: Context, *, count: int, options: Augmentation, normals: bool) -> Batch:
    """Makes "points" [B, 2, count, C], draws each view's first centre, "start", and augments "image"."""
    view_numbers = torch.arange(_VIEWS, device=context.keys.device)
    keys = rng.fold(context.keys[:, None], "view", view_numbers)
    views = [augment.view(batch["points"], own, count, options, has_normals=normals) for own in keys.T]
    changed = {"points": torch.stack(views, 1), "start": rng.randint(rng.fold(keys, "start"), count)}
    if "image" in batch:
        changed["image"] = augment.image_view(batch["image"], context.keys, options)
    return batch | changed


def _pretraining(config: ConfigDict, spec: ShapeSpec) -> Task:
    objective = Objective.from_config(config)
    probing = ProbeOptions.from_config(config)
    has_images = objective.mode != "imc-only" and spec["images"]
    image_size = configs.image_size(config) if has_images else None

    def loss(model: Any, batch: Batch, context: Context) -> Terms:
        # Both views go through as one batch, and so share batch norm's statistics.
        features = model.point(batch["points"].flatten(0, 1), batch["start"].flatten())
        first, second = model.point.projection(features).unflatten(0, (-1, _VIEWS)).unbind(1)
        image = model.image.projection(model.image(batch["image"])) if has_images else None
        return contrastive_terms(objective, first, second, image, batch["weight"])

    def evaluate(runner: Runner, data: Data, split: str) -> Evaluation:
        results = probes.evaluate(probing, runner, data, split)
        if split != "test" or not config.eval.untrained:
            return results
        initial_state = init_state(task, config.seed, device=runner.device)
        untrained = Runner(task.blueprint, initial_state, runner.batch_size)
        baseline = {"untrained_top1": probes.probe_split(probing, untrained, data, split).metrics["top1"]}
        return Evaluation(dict(results.metrics) | baseline, figures=results.figures)

    task = Task(
        model=functools.partial(
            Pretrainer, Architecture.from_config(config), image_size, config.data.channels
        ),
        loss=loss,
        example=functools.partial(
            _random_batch,
            points=config.data.points,
            channels=config.data.channels,
            classes=len(spec["classes"]),
            image_size=image_size,
        ),
        augment=functools.partial(
            _two_views,
            count=config.data.points,
            options=Augmentation.from_config(config),
            normals=has_normals(config),
        ),
        evaluate=evaluate,
        best=(Best(probing.best),),
        predict=functools.partial(predict.predict, config, spec),
        export=predict.export(config, spec),
        show=pictures.show_pairs,
        show_augmented=pictures.show_pairs,
        **recipe.shared_fields(config, spec["examples"]),
    )
    return task


def _finetuning(config: ConfigDict, spec: ShapeSpec) -> Task:
    classes = spec["classes"]
    train_points = config.data.points
    eval_points = config.eval.points
    is_augmented = config.augment.in_finetuning
    augmentation = Augmentation.from_config(config)
    normals = has_normals(config)

    def augmented(batch: Batch, context: Context) -> Batch:
        if is_augmented:
            points = augment.view(
                batch["points"], context.keys, train_points, augmentation, has_normals=normals
            )
        else:
            points = batch["points"][:, :train_points]
        start = rng.randint(rng.fold(context.keys, "start"), train_points)
        return batch | {"points": points, "start": start}

    def train_logits(model: Classifier, batch: Batch) -> Tensor:
        return model.classifier(model.point(batch["points"], batch["start"]))

    def eval_logits(model: Classifier, batch: Batch) -> Tensor:
        return model.classifier(model.point(batch["points"][:, :eval_points]))

    show = functools.partial(pictures.show_labelled, classes)
    classification = classify.Classification.from_config(
        config, spec, train_logits=train_logits, eval_logits=eval_logits, show=show, head="classifier"
    )
    return Task(
        model=functools.partial(
            Classifier, Architecture.from_config(config), len(classes), config.data.channels
        ),
        example=functools.partial(
            _random_batch,
            points=train_points,
            channels=config.data.channels,
            classes=len(classes),
            image_size=None,
        ),
        augment=augmented,
        predict=functools.partial(predict.predict, config, spec),
        export=predict.export(config, spec),
        show_augmented=show,
        **classification.task_fields(),
        **recipe.shared_fields(config, spec["examples"]),
    )
