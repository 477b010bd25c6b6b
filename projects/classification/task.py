"""Image classification as a `Task`, with upstream's recipe. `core.classify` has the loss and the metrics."""

import dataclasses
import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, optim, rng
from core.backbones import Description, block_patterns, layer_groups, pretrained_tensors
from core.config import Optimization
from core.data import Batch
from core.data.augment import to_pixels
from core.data.mixing import Mixing
from core.nn import channels_last
from core.reporting import Tile
from core.task import Average, Context, Recipe, Task
from core.tree import Params
from projects.classification import configs, evaluate, predict
from projects.classification.data import backbone_entry, default_spec, features
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.data.spec import ImageSpec, reading_of
from projects.classification.model import PretrainedClassifier, build_model, output_layer

# The shares of training after which upstream divides the learning rate by 10.
_LATE_MILESTONES = (0.5, 0.75)
_EARLY_MILESTONES = (0.33, 0.66)
_SETS_WITH_LATE_MILESTONES = ("svhn", "cifar10", "cifar100")


def build(config: ConfigDict, spec: ImageSpec | None = None) -> Task:
    """The task for a config. What the spec lacks is taken from `default_spec`."""
    configs.check(config)
    given = (spec or ImageSpec()) | reading_of(spec)
    spec = default_spec(config) | given | backbone_entry(config.model.name, spec)
    backbone = spec.get("backbones", {}).get(config.model.name)
    architecture = ConfigDict(config.model.to_dict())  # A copy, since the model is built later.
    head = output_layer(config.model.name)
    pipeline = Preprocessing(config, spec)
    classes = spec["classes"]
    options = pipeline.options
    mixing = Mixing(options.mixup, options.cutmix, options.mix_probability, mode=options.mix_mode)

    def model() -> nn.Module:
        if backbone:
            return PretrainedClassifier(backbone, len(classes), architecture.dropout)
        return build_model(architecture, pipeline.channels, pipeline.size, len(classes))

    def augment(batch: Batch, context: Context) -> Batch:
        targets = classification.targets(batch["label"])
        if "features" in batch:
            chosen = features.random_flip(batch["features"], context.keys, options.flip)
            return batch | {"features": chosen, "target": targets}
        images = pipeline.augment(batch["image"], context.keys)
        images, targets = mixing(images, targets, batch["weight"], context.key)
        return batch | {"image": images, "target": targets}

    def train_logits(model: nn.Module, batch: Batch) -> Tensor:
        if "features" in batch:
            return features.head_logits(model, head, batch["features"])
        return model(channels_last(batch["image"]))

    def show_augmented(batch: Batch) -> list[Tile]:
        pixels = to_pixels(batch["image"], pipeline.mean, pipeline.std)
        return evaluate.show(classes, batch | {"image": pixels})

    classification = classify.Classification.from_config(
        config,
        spec,
        train_logits=train_logits,
        eval_logits=functools.partial(evaluate.logits, pipeline, head),
        show=functools.partial(evaluate.show, classes),
        head=head,
    )
    layers = functools.partial(layer_groups, backbone, "backbone") if backbone else _own_layer_groups
    is_cached = config.train.cache_features
    return Task(
        **classification.task_fields(),
        model=model,
        optimizer=optimization(config).optimizer(functools.partial(optim.layer_decay, layers)),
        recipe=_recipe(config, spec["examples"], backbone),
        example=functools.partial(_random_batch, spec, pipeline),
        augment=augment,
        show_augmented=show_augmented,
        predict=functools.partial(predict.predict, config, spec, pipeline, head),
        read_input=functools.partial(predict.read_input, spec, pipeline, head),
        export=predict.export(spec, pipeline),
        initial=functools.partial(pretrained_tensors, backbone, "backbone") if backbone else None,
        fresh=(f"{head}.*",),
        features=features.cached_features(config, spec, pipeline, head) if is_cached else None,
    )


def optimization(config: ConfigDict) -> Optimization:
    """The `optim` section, with upstream's milestones.

    With a nominal batch size, the warm-up counts batches, and the weight decay is scaled by the examples in
    an update over that size.
    """
    shares = _LATE_MILESTONES if config.data.dataset in _SETS_WITH_LATE_MILESTONES else _EARLY_MILESTONES
    # In a very short run one would round to 0, and so apply from the start.
    milestones = config.optim.milestones or [max(1, round(share * config.train.epochs)) for share in shares]
    nominal = config.train.nominal_batch_size
    if not nominal:
        return Optimization.from_config(config, milestones=milestones)
    update_size = config.train.batch_size * max(1, round(nominal / config.train.batch_size))
    decay = config.optim.weight_decay * (update_size / nominal)
    return Optimization.from_config(config, milestones=milestones, weight_decay=decay, warmup_unit="batch")


def _recipe(config: ConfigDict, examples: int, backbone: Description | None) -> Recipe:
    """The shared settings, with an EMA whose decay ramps up.

    With a nominal batch size, the batches in an update rise from 1 to nominal / actual size over the warm-up.
    """
    constant = config.train.accumulate
    warmup_batches = config.optim.warmup_steps
    ratio = config.train.nominal_batch_size / config.train.batch_size

    def batches_in_update(batches_so_far: int) -> int:
        if not ratio:
            return constant
        progress = min(1, batches_so_far / warmup_batches) if warmup_batches else 1
        return max(1, round(1 + progress * (ratio - 1)))

    ema = None
    if config.train.ema_decay:
        ema = Average(config.train.ema_decay, optim.schedules.saturating(config.train.ema_ramp))
    shared = Recipe.from_config(config, examples, accumulate=batches_in_update, average=ema)
    if backbone and shared.recompute is True:  # A library's model has no `core.nn.Block`s to go by.
        return dataclasses.replace(shared, recompute=block_patterns(backbone, "backbone"))
    return shared


def _own_layer_groups(params: Params) -> list[list[str]]:
    """For layer decay in this project's models: the stem with the ViT's tokens, then each of `layers`."""
    stem = [name for name in params if name.startswith(("stem.", "cls_token", "pos_embed"))]
    stages = dict.fromkeys(name.split(".")[1] for name in params if name.startswith("layers."))
    return [stem] + [[f"layers.{stage}.*"] for stage in stages]


def _random_batch(spec: ImageSpec, pipeline: Preprocessing, key: Tensor, size: int) -> Batch:
    """Random pixels and labels, of the shapes that the training source gives."""
    height = width = pipeline.size
    if pipeline.stored_size and pipeline.crops_in_step:
        height, width = pipeline.stored_size
    images = rng.randint(rng.fold(key, "image"), 256, (size, spec["channels"], height, width))
    classes = len(spec["classes"])
    if spec.get("multi_label"):
        labels = rng.randint(rng.fold(key, "label"), 2, (size, classes))
    else:
        labels = rng.randint(rng.fold(key, "label"), classes, (size,))
    return {"image": images.to(torch.float32 if pipeline.scale else torch.uint8), "label": labels}
