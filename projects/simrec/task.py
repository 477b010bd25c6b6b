"""Referring-expression boxes and masks, as a `Task`.

A training batch has these entries, for B examples on a canvas of side S:

    image   uint8 [B, 3, S, S]; float32 in 0 … 1 after `augment`. `feature_cache` may replace it by maps.
    tokens  ids [B, L]
    box     [B, 4]: (cx, cy, w, h) in fractions of the canvas
    mask    [B, S, S] in 0 … 1, for MCN
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import optim, rng
from core.backbones import Description, block_patterns
from core.config import Optimization
from core.data import Batch
from core.data.augment import color_jitter, where_rows
from core.metrics import Terms
from core.task import Average, Best, Context, Recipe, Task
from core.tree import Params
from projects.simrec import configs, losses, weights
from projects.simrec.data import feature_cache
from projects.simrec.data.text import GroundingSpec, Tokenizer, tokenizer_for
from projects.simrec.evaluate import evaluate
from projects.simrec.model import Grounder, boxes
from projects.simrec.model.pretrained import IMAGE_NETWORK, TEXT_NETWORK, describe_networks
from projects.simrec.predict import export, predict
from projects.simrec.predict.pictures import show_examples

_REFCOCO_SIZES: GroundingSpec = {"examples": 42_404, "words": 10_000}


def loss_terms(options: SimpleNamespace, model: Grounder, batch: Batch, _: Context | None = None) -> Terms:
    """The loss of SimREC or MCN on an augmented batch. `options` are the config's section `loss`."""
    maps = feature_cache.cached_maps(batch)
    outputs = model.ground(maps, batch["tokens"]) if maps else model(batch["image"], batch["tokens"])
    if outputs.mask_logits is None:
        return losses.simrec_terms(options, outputs, batch["box"], batch["weight"])
    return losses.mcn_terms(options, outputs, batch["box"], batch["mask"], batch["weight"])


def example_losses(options: SimpleNamespace, model: Grounder, batch: Batch) -> Tensor:
    """The loss [B] of each example of an unaugmented batch, as if it were a batch of its own."""
    weight = torch.ones_like(batch["box"][:, 0])
    batch = batch | {"image": batch["image"].to(weight.dtype) / 255, "weight": weight}
    examples = ({name: x[row : row + 1] for name, x in batch.items()} for row in range(len(weight)))
    return torch.stack([loss_terms(options, model, example)["loss"].mean() for example in examples])


def mirrored(batch: Batch, chosen: Tensor, tokenizer: Tokenizer) -> Batch:
    """Flips left to right the examples for which `chosen` [B] holds: image, mask, box and words."""
    flipped: Batch = {name: batch[name].flip(-1) for name in ("image", "mask") if name in batch}
    flipped["box"] = boxes.mirror(batch["box"])
    flipped["tokens"] = tokenizer.mirror(batch["tokens"])
    changed = {name: where_rows(chosen, flipped[name], batch[name]) for name in flipped}
    return batch | changed | feature_cache.select_views(batch, chosen)


def augment(options: SimpleNamespace, tokenizer: Tokenizer, batch: Batch, context: Context) -> Batch:
    """Flips and jitters each example as the config's section `augment` says, and scales pixels to 0 … 1."""
    if options.flip:
        chosen = rng.bernoulli(rng.fold(context.keys, "flip"), options.flip)
        batch = mirrored(batch, chosen, tokenizer)
    if "image" not in batch:  # Its maps are cached.
        return batch
    images = batch["image"]
    if options.color_jitter:
        images = color_jitter(images.float(), context.keys, options.color_jitter)
    return batch | {"image": images / 255}


def random_batch(config: ConfigDict, words: int, key: Tensor, size: int) -> Batch:
    """A training batch of noise, for tests and profiling. Each mask fills its box."""
    side = config.data.image_size
    box = rng.uniform(rng.fold(key, "box"), (size, 4), 0.3, 0.6)
    batch = {
        "image": rng.randint(rng.fold(key, "image"), 256, (size, 3, side, side)).byte(),
        "tokens": rng.randint(rng.fold(key, "tokens"), words, (size, config.text.max_tokens)),
        "box": box,
    }
    if config.model.name == "mcn":
        pixel_centres = (torch.arange(side) + 0.5) / side
        in_columns, in_rows = ((pixel_centres - box[:, :2, None]).abs() < box[:, 2:, None] / 2).unbind(1)
        batch["mask"] = (in_rows[:, :, None] & in_columns[:, None]).float()
    return batch


def optimization(config: ConfigDict, batches_per_epoch: float) -> Optimization:
    """The `optim` section. Upstream's step schedule rises from zero over W batches, as n / (W + 1)."""
    warmup = config.optim.warmup_epochs * batches_per_epoch
    if config.optim.schedule != "step" or not warmup:
        return Optimization.from_config(config, batches_per_epoch)
    from_zero: dict[str, Any] = {"warmup_steps": warmup + 1, "warmup_unit": "batch", "warmup_lr": 0.0}
    return Optimization.from_config(config, batches_per_epoch, warmup_epochs=0.0, **from_zero)


def _without_running_statistics(tensors: Params) -> list[str]:
    return [name for name in tensors if not name.endswith((".running_mean", ".running_var"))]


def _recipe(config: ConfigDict, examples: int, networks: Mapping[str, Description]) -> Recipe:
    """The section `train`. As upstream does, it drops an epoch's last, short batch and ramps the EMA up."""
    decay = config.train.ema_decay
    averaged = optim.everything if config.train.ema_buffers else _without_running_statistics
    ema = Average(decay, optim.schedules.ratio_ramp, averaged) if decay else None
    recipe = Recipe.from_config(config, examples, drop_last=True, average=ema)
    if recipe.recompute is not True or not networks:
        return recipe
    # A pretrained network's layers are no `core.nn.Block`s, so all that recompute are named by patterns.
    layers = [pattern for name, network in networks.items() for pattern in block_patterns(network, name)]
    return dataclasses.replace(recipe, recompute=(*layers, "fusions.*", "neck", "*_garan"))


def build(config: ConfigDict, spec: GroundingSpec | None = None) -> Task:
    """The task of a config. Without a spec from the data, it assumes about the sizes of RefCOCO."""
    configs.check(config)
    config = copy.deepcopy(config)  # The task's functions read it later.
    spec = _REFCOCO_SIZES | (spec or {})
    networks = describe_networks(config, spec)
    tokenizer = tokenizer_for(config, spec)
    spec["words"] = tokenizer.size or spec["words"]
    recipe = _recipe(config, spec["examples"], networks)
    loss_options = SimpleNamespace(**config.loss)
    show = functools.partial(show_examples, tokenizer=tokenizer)
    mask_best = [Best("mask_iou", name="best_mask")] if config.model.name == "mcn" else []
    initial = weights.InitialWeights(config, spec, networks)

    return Task(
        model=functools.partial(Grounder, config, spec["words"], networks),
        loss=functools.partial(loss_terms, loss_options),
        optimizer=optimization(config, recipe.total_batches / recipe.epochs).optimizer(),
        recipe=recipe,
        example=functools.partial(random_batch, config, spec["words"]),
        augment=functools.partial(augment, SimpleNamespace(**config.augment), tokenizer),
        evaluate=functools.partial(evaluate, config),
        best=(Best("accuracy"), *mask_best),
        example_loss=functools.partial(example_losses, loss_options),
        show=show,
        show_augmented=show,
        predict=functools.partial(predict, config, spec),
        export=export(config, spec, networks.get(TEXT_NETWORK)),
        initial=initial.from_files if config.text.vectors or networks else None,
        adapt=initial.adapt,
        features=feature_cache.features(config, networks.get(IMAGE_NETWORK)),
    )
