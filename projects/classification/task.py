"""Image classification as a `Task`."""

import functools
from collections.abc import Callable

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.backbones import Description, pretrained_tensors
from core.data import Batch
from core.data.mixing import Mixing
from core.features import Features
from core.inference import predict_files
from core.nn import channels_last
from core.task import Context, Task
from projects.classification import configs, pictures, predict, recipe
from projects.classification.data import backbone_entry, default_spec, features
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.data.spec import ImageSpec, reading_of
from projects.classification.model import build_model, output_layer
from projects.classification.model.pretrained import PretrainedClassifier

_KEYS_THAT_NEED_IMAGES = (
    "augment.crop",
    "augment.erase",
    "augment.mixup",
    "augment.cutmix",
    "augment.rand_ops",
    "model.dropout",
)


def build(config: ConfigDict, spec: ImageSpec | None = None) -> Task:
    """The task for a config. What the spec lacks is taken from `default_spec`."""
    configs.check(config)
    given = (spec or ImageSpec()) | reading_of(spec)
    spec = default_spec(config) | given | backbone_entry(config.model.name, spec)
    backbone = spec.get("backbones", {}).get(config.model.name)
    head = output_layer(config.model.name)
    pipeline = Preprocessing.from_config(config, spec)
    mixing = Mixing(
        config.augment.mixup,
        config.augment.cutmix,
        config.augment.mix_probability,
        mode=config.augment.mix_mode,
    )
    classification = classify.Classification.from_config(
        config,
        spec,
        train_logits=functools.partial(_train_logits, head),
        eval_logits=functools.partial(predict.logits, pipeline, head=head),
        show=functools.partial(pictures.show, spec["classes"]),
        head=head,
    )

    def augment(batch: Batch, context: Context) -> Batch:
        targets = classification.targets(batch["label"])
        if "features" in batch:
            chosen = features.random_flip(batch["features"], context.keys, pipeline.flip)
            return batch | {"features": chosen, "target": targets}
        images = pipeline.augment(batch["image"], context.keys)
        images, targets = mixing(images, targets, batch["weight"], context.key)
        return batch | {"image": images, "target": targets}

    return Task(
        **classification.task_fields(),
        model=_model(config, spec, pipeline.size, backbone),
        optimizer=recipe.optimizer(config, backbone),
        recipe=recipe.recipe(config, spec["examples"], backbone),
        example=functools.partial(_random_batch, spec, pipeline),
        augment=augment,
        show_augmented=functools.partial(pictures.show_augmented, spec["classes"], pipeline),
        predict=functools.partial(
            predict.predict, spec, pipeline, head, functools.partial(predict_files, config)
        ),
        export=predict.export(spec, pipeline),
        initial=functools.partial(pretrained_tensors, backbone, "backbone") if backbone else None,
        fresh=(f"{head}.*",),
        features=_cached_features(config, spec, pipeline, head),
    )


def _model(
    config: ConfigDict, spec: ImageSpec, size: int, backbone: Description | None
) -> Callable[[], nn.Module]:
    classes = len(spec["classes"])
    if backbone:
        return functools.partial(PretrainedClassifier, backbone, classes, config.model.dropout)
    return functools.partial(
        build_model, channels=spec["channels"], size=size, classes=classes, **config.model
    )


def _cached_features(
    config: ConfigDict, spec: ImageSpec, pipeline: Preprocessing, head: str
) -> Features | None:
    if not config.train.cache_features:
        return None
    # Dropout and drop-path are off while features are computed, so they are no part of the cache's key.
    own_model = {key: value for key, value in config.model.items() if "drop" not in key}
    architecture = spec.get("backbones") or own_model
    disabled = tuple(key for key in _KEYS_THAT_NEED_IMAGES if config[key])
    return features.cached_features(architecture, spec["channels"], pipeline, head, disabled)


def _train_logits(head: str, model: nn.Module, batch: Batch) -> Tensor:
    if "features" in batch:
        return features.head_logits(model, head, batch["features"])
    return model(channels_last(batch["image"]))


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
