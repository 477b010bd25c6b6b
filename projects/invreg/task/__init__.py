"""Face recognition with the invariance penalty, as a `Task`. `partitions` has the phase between epochs."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import optim, rng
from core.config import Optimization
from core.data import Batch, augment
from core.metrics import Terms
from core.reporting import Tile, thumbnail
from core.task import Best, Context, Recipe, Sampled, Sharded, Task
from projects.invreg import configs, evaluate, predict, weights
from projects.invreg.data import default_spec, migrations
from projects.invreg.data.spec import FaceSpec
from projects.invreg.losses.invariance import Penalty, objective
from projects.invreg.model import FaceModel, normalize, partial_fc
from projects.invreg.task import partitions


def build(config: ConfigDict, spec: FaceSpec | None = None) -> Task:
    """The task for a config, and for the data that `spec` describes. It reads no data."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    identities, size = spec["identities"], config.data.image_size
    has_partitions = config.partition.at_epochs or config.partition.initial or config.partition.use_groups
    penalty = Penalty(**config.penalty) if config.penalty.weight and has_partitions else None
    is_sharded = identities > 0 and config.head.sharded
    is_sampled = identities > 0 and config.head.sample_rate < 1
    sample = functools.partial(
        partial_fc.sample_identities, identities, config.head.sample_rate, config.train.batch_size
    )

    def loss(model: FaceModel, batch: Batch, context: Context) -> Terms:
        embeddings = model.backbone(batch["image"])
        sampled = context.sampled.get(partial_fc.KERNEL)
        scores = partial_fc.scores(model.head, embeddings, batch["label"], batch["weight"], sampled)
        return objective(penalty, scores, batch, context)

    def example(key: Tensor, count: int) -> Batch:
        pixels = rng.randint(rng.fold(key, "image"), 256, (count, 3, size, size))
        labels = rng.randint(rng.fold(key, "label"), max(1, identities), (count,))
        return {"image": pixels.to(torch.uint8), "label": labels}

    return Task(
        model=functools.partial(FaceModel, config, identities),
        loss=loss,
        optimizer=Optimization.from_config(config).optimizer(),
        recipe=Recipe.from_config(
            config, spec["examples"], drop_last=True, clipped=optim.matching("backbone.*")
        ),
        example=example,
        augment=functools.partial(augment_faces, **config.augment),
        extras=(lambda key: partitions.initial_partitions(config, spec)) if penalty else None,
        after_epoch=functools.partial(partitions.after_epoch, config) if penalty else None,
        figures=partitions.partition_sizes if penalty else None,
        evaluate=functools.partial(evaluate.evaluate, config.eval.far, config.eval.fpir),
        example_loss=lambda model, batch: model.head.margin_loss(model.embed(batch), batch["label"]),
        show=_show,
        show_augmented=lambda x: _show(x | {"image": augment.to_pixels(x["image"], [0.5], [0.5])}),
        best=(Best("accuracy"),),
        predict=functools.partial(predict.predict, config, migrations.resizes_photographs(spec)),
        export=predict.export(size),
        adapt=functools.partial(weights.without_foreign_head, spec.get("roster")),
        fresh=("head.*",),
        sharded=(Sharded(partial_fc.KERNEL, 1, partial_fc.initial_part),) if is_sharded else (),
        sampled=(Sampled(partial_fc.KERNEL, 1, sample),) if is_sampled else (),
    )


def augment_faces(
    batch: Batch, context: Context, *, flip: float, warp: float, color_jitter: float, erase: float
) -> Batch:
    """Turns the uint8 "image" [B, 3, S, S] into the backbone's input. The options are `config.augment`."""
    images = augment.flip(batch["image"], context.keys, flip).float()
    if warp:
        images = augment.warp(images, context.keys, warp)
    if color_jitter:
        images = augment.color_jitter(images, context.keys, color_jitter)
    images = normalize(images)
    if erase:
        images = augment.erase(images, context.keys, erase)
    return batch | {"image": images}


def _show(batch: Batch) -> list[Tile]:
    faces = zip(batch["image"], batch["label"], strict=True)
    return [Tile(thumbnail(image), f"identity {label}") for image, label in faces]
