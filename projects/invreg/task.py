"""Face recognition with the invariance penalty, as a `Task`."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import metrics, optim, rng
from core.data import Batch, Spec, augment
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context, Recipe, Sampled, Sharded, Task
from core.tree import Params
from projects.invreg import configs, groups, inference, invariance, large_head, recipe
from projects.invreg.data import default_spec
from projects.invreg.head import MarginHead
from projects.invreg.iresnet import IResNet


class FaceModel(nn.Module):
    """A `backbone`, and a `head` over the training identities. Imported backbones have none to train on."""

    def __init__(self, config: ConfigDict, identities: int) -> None:
        super().__init__()
        self.backbone = IResNet(image_size=config.data.image_size, **config.model)
        if identities:
            margin = {key: value for key, value in config.head.items() if key != "sample_rate"}
            self.head = MarginHead(config.model.embedding_size, identities, **margin)


def objective(
    config: ConfigDict, head: MarginHead, embeddings: Tensor, batch: Batch, context: Context
) -> Terms:
    """mean ℓ + λ · penalty, with its parts."""
    labels, weight = batch["label"], batch["weight"]
    if config.head.sharded or config.head.sample_rate < 1:
        scores = large_head.scores(head, embeddings, labels, weight, context)
    else:
        scores = head(embeddings, labels, weight)
    values = {"loss": scores.loss, "top1": scores.accuracy}
    if invariance.is_on(config):
        penalty = invariance.penalty(config, scores, labels, weight, context.extras)
        strength = invariance.penalty_weight(config, context.clock.epoch.floor()).to(penalty.dtype)
        values |= {
            "loss": scores.loss + strength * penalty,
            "cross_entropy": scores.loss,
            "penalty": penalty,
            "penalty_weight": strength,
        }
    return {name: metrics.weighted(value, weight) for name, value in values.items()}


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has "identities", "examples", and "roster", a hash of who they are."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    identities, size, options = spec["identities"], config.data.image_size, config.augment
    given = [groups.decoded(text) for text in spec.get("given_partitions", ())]
    regularized = invariance.is_on(config)

    def example(key: Tensor, count: int) -> Batch:
        return {
            "image": rng.randint(rng.fold(key, "image"), 256, (count, 3, size, size)).to(torch.uint8),
            "label": rng.randint(rng.fold(key, "label"), max(1, identities), (count,)),
        }

    def augmented(batch: Batch, context: Context) -> Batch:
        images = augment.flip(batch["image"], context.keys, options.flip).float()
        if options.warp:
            images = augment.warp(images, context.keys, options.warp)
        if options.color_jitter:
            images = augment.color_jitter(images, context.keys, options.color_jitter)
        images = inference.normalize(images)
        if options.erase:
            images = augment.erase(images, context.keys, options.erase)
        return batch | {"image": images}

    def loss(model: FaceModel, batch: Batch, context: Context) -> Terms:
        return objective(config, model.head, model.backbone(batch["image"]), batch, context)

    def example_loss(model: FaceModel, batch: Batch) -> Tensor:
        return model.head.margin_loss(inference.embed(model, batch), batch["label"])

    def adapt(weights: Weights) -> Params:
        # A head for other people is of no use, even if there are as many.
        same = weights.spec.get("roster") in (None, spec.get("roster"))
        return {name: x for name, x in weights.tensors.items() if same or not name.startswith("head.")}

    sharded = Sharded(large_head.KERNEL, 1, large_head.initial_part)
    sampled = Sampled(
        large_head.KERNEL, 1, functools.partial(large_head.sample_identities, config, identities)
    )
    return Task(
        model=functools.partial(FaceModel, config, identities),
        loss=loss,
        optimizer=recipe.optimizer(config),
        recipe=Recipe.from_config(
            config, spec["examples"], drop_last=True, clipped=optim.matching("backbone.*")
        ),
        example=example,
        augment=augmented,
        extras=(lambda key: invariance.no_partitions(config, identities, given)) if regularized else None,
        after_epoch=invariance.make_hook(config, inference.embed) if regularized else None,
        evaluate=functools.partial(inference.evaluate, config),
        example_loss=example_loss,
        show=inference.show,
        show_augmented=lambda batch: inference.show(
            batch | {"image": augment.to_pixels(batch["image"], [0.5], [0.5])}
        ),
        figures=invariance.partition_sizes if regularized else None,
        best=(Best("accuracy"),),
        predict=functools.partial(inference.predict, config),
        export=inference.export(config),
        adapt=adapt,
        fresh=("head.*",),
        sharded=(sharded,) if identities and config.head.sharded else (),
        sampled=(sampled,) if identities and config.head.sample_rate < 1 else (),
    )
