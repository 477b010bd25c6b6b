"""Face recognition with the invariance penalty, as a `Task`."""

import functools
from typing import cast

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import metrics, optim, rng
from core.config import Optimization
from core.data import Batch, augment
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context, Recipe, Sampled, Sharded, Task
from core.tree import Params
from projects.invreg import configs, figures, predict, recipe
from projects.invreg.data import default_spec, groups
from projects.invreg.data.spec import FaceSpec
from projects.invreg.losses import invariance
from projects.invreg.model import partial_fc
from projects.invreg.model.head import MarginHead, Scores
from projects.invreg.model.iresnet import IResNet


class FaceModel(nn.Module):
    """The `backbone` that embeds a face, and the margin `head` over the training identities, if any."""

    def __init__(self, backbone: IResNet, head: MarginHead | None) -> None:
        super().__init__()
        self.backbone = backbone
        if head is not None:
            self.head = head


def build_model(config: ConfigDict, identities: int) -> FaceModel:
    """The config's model for so many identities. With 0, as for a lone backbone's weights, it has no head."""
    backbone = IResNet(image_size=config.data.image_size, **config.model)
    if not identities:
        return FaceModel(backbone, None)
    head = MarginHead(
        config.model.embedding_size,
        identities,
        margin_type=config.head.margin_type,
        scale=config.head.scale,
        margin=config.head.margin,
        cifp=config.head.cifp,
        sharded=config.head.sharded,
    )
    return FaceModel(backbone, head)


def objective(penalty: invariance.Penalty | None, scores: Scores, batch: Batch, context: Context) -> Terms:
    """The loss, mean cross-entropy + λ · penalty, with its parts for the log. None is the baseline."""
    weight = batch["weight"]
    values = {"loss": scores.loss, "top1": scores.accuracy}
    if penalty is not None:
        value = penalty(scores, batch["label"], weight, context.extras)
        strength = penalty.weight_in(context.clock.epoch.floor()).to(value.dtype)
        values["loss"] = scores.loss + strength * value
        values["cross_entropy"] = scores.loss
        values["penalty"] = value
        values["penalty_weight"] = strength
    return {name: metrics.weighted(value, weight) for name, value in values.items()}


def augment_faces(
    batch: Batch, context: Context, *, flip: float, warp: float, color_jitter: float, erase: float
) -> Batch:
    """Turns the uint8 "image" [B, 3, S, S] into the backbone's input. The options are `config.augment`."""
    images = augment.flip(batch["image"], context.keys, flip).float()
    if warp:
        images = augment.warp(images, context.keys, warp)
    if color_jitter:
        images = augment.color_jitter(images, context.keys, color_jitter)
    images = predict.normalize(images)
    if erase:
        images = augment.erase(images, context.keys, erase)
    return batch | {"image": images}


def _loss(penalty: invariance.Penalty | None, model: FaceModel, batch: Batch, context: Context) -> Terms:
    embeddings = model.backbone(batch["image"])
    sample = context.sampled.get(partial_fc.KERNEL)
    scores = partial_fc.scores(model.head, embeddings, batch["label"], batch["weight"], sample)
    return objective(penalty, scores, batch, context)


def _example_loss(model: FaceModel, batch: Batch) -> Tensor:
    return model.head.margin_loss(predict.embed(model, batch), batch["label"])


def _random_batch(identities: int, image_size: int, key: Tensor, count: int) -> Batch:
    pixels = rng.randint(rng.fold(key, "image"), 256, (count, 3, image_size, image_size))
    labels = rng.randint(rng.fold(key, "label"), max(1, identities), (count,))
    return {"image": pixels.to(torch.uint8), "label": labels}


def _without_foreign_head(roster: str | None, weights: Weights) -> Params:
    """The tensors to start from. A head for other people is of no use, even if there are as many."""
    if cast(FaceSpec, weights.spec).get("roster") in (None, roster):
        return dict(weights.tensors)
    return {name: tensor for name, tensor in weights.tensors.items() if not name.startswith("head.")}


def build(config: ConfigDict, spec: FaceSpec | None = None) -> Task:
    """The task for a config, and for the data that `spec` describes. It reads no data."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    identities = spec["identities"]
    image_size = config.data.image_size
    penalty = recipe.penalty(config)
    stages = recipe.stages(config)
    given = [groups.decode(text) for text in spec.get("given_partitions", ())]

    def extras(key: Tensor) -> Params:
        return invariance.initial_partitions(identities, given, stages)

    hook = invariance.make_hook(
        stages, recipe.partition_options(config), config.train.epochs, predict.embed
    )
    sample_identities = functools.partial(
        partial_fc.sample_identities,
        identities=identities,
        sample_rate=config.head.sample_rate,
        batch_size=config.train.batch_size,
    )
    is_sharded = identities > 0 and config.head.sharded
    is_sampled = identities > 0 and config.head.sample_rate < 1
    is_legacy = "roster" in spec and "refuses_photographs" not in spec
    backbone = optim.matching("backbone.*")

    return Task(
        model=functools.partial(build_model, config, identities),
        loss=functools.partial(_loss, penalty),
        optimizer=Optimization.from_config(config).optimizer(),
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, clipped=backbone),
        example=functools.partial(_random_batch, identities, image_size),
        augment=functools.partial(augment_faces, **config.augment),
        extras=extras if penalty else None,
        after_epoch=hook if penalty else None,
        figures=invariance.partition_sizes if penalty else None,
        evaluate=functools.partial(predict.evaluate, config.eval.far, config.eval.fpir),
        example_loss=_example_loss,
        show=figures.show,
        show_augmented=figures.show_augmented,
        best=(Best("accuracy"),),
        predict=functools.partial(predict.predict, config, is_legacy),
        export=predict.export(image_size),
        adapt=functools.partial(_without_foreign_head, spec.get("roster")),
        fresh=("head.*",),
        sharded=(Sharded(partial_fc.KERNEL, 1, partial_fc.initial_part),) if is_sharded else (),
        sampled=(Sampled(partial_fc.KERNEL, 1, sample_identities),) if is_sampled else (),
    )
