"""Referring-expression boxes and masks, as a `Task`."""

import dataclasses
import functools
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import optim, rng
from core.backbones import block_patterns
from core.data import Batch, Spec
from core.data.augment import color_jitter, where_rows
from core.metrics import Terms
from core.optim import schedules
from core.task import Average, Best, Context, Recipe, Task
from core.tree import Params
from projects.simrec import boxes, configs, first_weights, inference, losses, pretrained, recipe, text
from projects.simrec.data import default_spec
from projects.simrec.models import Grounder


def mirrored(batch: Batch, chosen: Tensor, tokenizer: text.Tokenizer) -> Batch:
    """Flips the `chosen` [B] examples left to right: image, mask, box and words."""
    flipped: Batch = {name: batch[name].flip(-1) for name in ("image", "mask") if name in batch}
    flipped |= {"box": boxes.mirror(batch["box"]), "tokens": tokenizer.mirror(batch["tokens"])}
    chosen_rows = {name: where_rows(chosen, x, batch[name]) for name, x in flipped.items()}
    return batch | chosen_rows | pretrained.mirrored_maps(batch, chosen)


def _without_statistics(tensors: Params) -> list[str]:
    return [name for name in tensors if not name.endswith((".running_mean", ".running_var"))]


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has "examples", the "vocabulary", and its number of "words"."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    vocabulary, side, masks = spec.get("vocabulary", []), config.data.image_size, config.model.name == "mcn"
    spec |= pretrained.spec_entries(config, spec)
    tokenizer = text.tokenizer_for(config, spec)
    words = spec["words"] = tokenizer.size or spec["words"]
    networks = {
        "backbone": pretrained.image_network(config, spec),
        "text.embedding": pretrained.text_network(config, spec),
    }

    def example(key: Tensor, size: int) -> Batch:
        box = rng.uniform(rng.fold(key, "box"), (size, 4), 0.3, 0.6)
        inside = ((torch.arange(side) + 0.5) / side - box[:, :2, None]).abs() < box[:, 2:, None] / 2
        return {
            "image": rng.randint(rng.fold(key, "image"), 256, (size, 3, side, side)).byte(),
            "tokens": rng.randint(rng.fold(key, "tokens"), words, (size, config.text.max_tokens)),
            "box": box,
        } | ({"mask": (inside[:, 1, :, None] & inside[:, 0, None]).float()} if masks else {})

    def augment(batch: Batch, context: Context) -> Batch:
        if config.augment.flip:
            batch = mirrored(
                batch, rng.bernoulli(rng.fold(context.keys, "flip"), config.augment.flip), tokenizer
            )
        if "image" not in batch:  # Its maps are cached.
            return batch
        strength = config.augment.color_jitter
        images = color_jitter(batch["image"].float(), context.keys, strength) if strength else batch["image"]
        return batch | {"image": images / 255}

    def loss(model: Any, batch: Batch, context: Context | None) -> Terms:
        if maps := pretrained.cached_maps(batch):
            outputs = model.ground(maps, batch["tokens"], (side, side))
        else:
            outputs = model(batch["image"], batch["tokens"])
        if not masks:
            return losses.simrec_terms(config.loss, outputs, batch["box"], batch["weight"])
        anchors = model.head.anchor_sizes(outputs.raw)
        return losses.mcn_terms(config.loss, outputs, anchors, batch["box"], batch["mask"], batch["weight"])

    def example_loss(model: Any, batch: Batch) -> Tensor:
        """Each example as a batch of its own."""
        alone = [{name: x[row : row + 1] for name, x in batch.items()} for row in range(len(batch["box"]))]
        inputs = (
            x | {"image": x["image"].to(x["box"].dtype) / 255, "weight": torch.ones_like(x["box"][:, 0])}
            for x in alone
        )
        return torch.stack([loss(model, x, None)["loss"].mean() for x in inputs])

    table = functools.cache(lambda: text.word_table(config, vocabulary))

    if not config.init.weights:
        first_weights.warn_of_random_vectors(config)

    def initial() -> Params:
        vectors = {first_weights.TABLE: table()} if config.text.vectors else {}
        return pretrained.first_weights(config, spec) | vectors

    averaged = optim.everything if config.train.ema_buffers else _without_statistics
    average = (
        Average(config.train.ema_decay, schedules.ratio_ramp, averaged) if config.train.ema_decay else None
    )
    plan = Recipe.from_config(config, spec["examples"], drop_last=True, average=average)
    if plan.recompute is True and any(networks.values()):
        blocks = [
            x for prefix, network in networks.items() if network for x in block_patterns(network, prefix)
        ]
        plan = dataclasses.replace(plan, recompute=(*blocks, "fusions.*", "neck", "*_garan"))
    return Task(
        model=functools.partial(Grounder, config, words, *networks.values()),
        loss=loss,
        optimizer=recipe.optimizer(config, plan.total_batches / plan.epochs),
        recipe=plan,
        example=example,
        augment=augment,
        evaluate=functools.partial(inference.evaluate, config),
        example_loss=example_loss,
        show=functools.partial(inference.show, spec, tokenizer=tokenizer),
        show_augmented=functools.partial(inference.show, spec, tokenizer=tokenizer),
        best=(Best("accuracy"), *[Best("mask_iou", name="best_mask")] * masks),
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(config, spec),
        initial=initial if config.text.vectors or any(networks.values()) else None,
        features=pretrained.features(config, spec) if config.train.cache_features else None,
        adapt=functools.partial(first_weights.adapt, config, vocabulary, words, table),
    )
