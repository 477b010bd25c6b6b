"""Builds the `Task` of part segmentation."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import losses, metrics, rng
from core.data import Batch
from core.errors import UserError
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context, Task
from core.tree import Params
from projects.vipformer import recipe
from projects.vipformer.data import augment
from projects.vipformer.model.geometry import take
from projects.vipformer.options import Architecture, Augmentation, has_normals
from projects.vipformer.parts import inference
from projects.vipformer.evaluate import parts
from projects.vipformer.model.segmenter import Segmenter, tapped_layers
from projects.vipformer.data.spec import ShapeSpec


def point_losses(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The cross-entropy [B, N] of logits [B, N, P] with part labels [B, N], smoothed over all P parts."""
    log_probabilities = losses.full_precision(logits).log_softmax(2)
    of_true_part = log_probabilities.gather(2, labels[..., None])[..., 0]
    return -(1 - smoothing) * of_true_part - smoothing * log_probabilities.mean(2)


def _random_batch(key: Tensor, size: int, *, points: int, channels: int, mask: Tensor) -> Batch:
    """Random clouds, whose lower half is their category's first part and whose upper half is the next."""
    categories, part_count = mask.shape
    clouds = rng.uniform(rng.fold(key, "points"), (size, points, channels), -1, 1)
    label = rng.randint(rng.fold(key, "label"), categories, (size,))
    first_part = mask.byte().argmax(1)[label][:, None]
    parts = torch.where(clouds[..., 1] > 0, (first_part + 1) % part_count, first_part)
    return {"points": clouds, "label": label, "parts": parts}


def _without_foreign_head(meaning: ShapeSpec, weights: Weights) -> Params:
    """The tensors to start from: all, but for a head that was trained for other categories, parts or taps."""
    if all(weights.spec.get(key, value) == value for key, value in meaning.items()):
        return weights.tensors
    return {name: tensor for name, tensor in weights.tensors.items() if not name.startswith("parts.")}


def build(config: ConfigDict, spec: ShapeSpec) -> Task:
    """The task, for a spec that has "examples", the categories as "classes", and the "parts" of each."""
    architecture = Architecture.from_config(config)
    taps = list(tapped_layers(architecture))
    if spec.get("taps", taps) != taps:
        wanted = ",".join(map(str, spec["taps"]))
        raise UserError(f"These weights read other layers than {taps}. Set --config.model.taps={wanted}.")
    classes = spec["classes"]
    mask = parts.part_mask(spec["parts"])
    categories, part_count = mask.shape
    train_points = config.data.points
    eval_points = config.eval.points
    smoothing = config.train.label_smoothing
    augmentation = Augmentation.from_config(config) if config.augment.in_finetuning else None
    normals = has_normals(config)

    def augmented(batch: Batch, context: Context) -> Batch:
        # Shuffling also makes farthest point sampling start at a random point.
        order = rng.permutation(rng.fold(context.keys, "order"), batch["points"].shape[1])[:, :train_points]
        points = take(batch["points"], order)
        if augmentation:
            points = augment.random_pose(points, context.keys, augmentation, has_normals=normals)
        return batch | {"points": points, "parts": batch["parts"].gather(1, order)}

    def loss(model: Segmenter, batch: Batch, context: Context) -> Terms:
        logits = model(batch["points"], batch["label"])
        hits = torch.where(logits.argmax(2) == batch["parts"], 100.0, 0.0)
        return {
            "loss": metrics.weighted(
                point_losses(logits, batch["parts"], smoothing).mean(1), batch["weight"]
            ),
            "accuracy": metrics.weighted(hits.mean(1), batch["weight"]),
        }

    def example_loss(model: Segmenter, batch: Batch) -> Tensor:
        logits = model(batch["points"][:, :eval_points], batch["label"])
        return point_losses(logits, batch["parts"][:, :eval_points], smoothing=0.0).mean(1)

    show = functools.partial(parts.show, classes)
    return Task(
        model=functools.partial(Segmenter, architecture, categories, part_count, config.data.channels),
        loss=loss,
        example=functools.partial(
            _random_batch, points=train_points, channels=config.data.channels, mask=mask
        ),
        augment=augmented,
        evaluate=functools.partial(parts.evaluate, classes=classes, mask=mask, points=eval_points),
        best=(Best("instance_miou"),),
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(config, spec),
        example_loss=example_loss,
        show=show,
        show_augmented=show,
        adapt=functools.partial(
            _without_foreign_head, ShapeSpec(classes=classes, parts=spec["parts"], taps=taps)
        ),
        **recipe.shared_fields(config, spec["examples"]),
    )
