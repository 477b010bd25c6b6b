"""Image classification as a `Task`."""

import functools
from collections.abc import Callable

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.backbones import pretrained_tensors
from core.data import Batch, Spec
from core.data.mixing import Mixing
from core.nn import channels_last
from core.task import Context, Task
from projects.classification import configs, features, inference, recipe
from projects.classification.data import backbone_entry, default_spec
from projects.classification.models import build_model, output_layer
from projects.classification.models.pretrained import PretrainedClassifier
from projects.classification.preprocessing import Preprocessing


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has "classes", "channels", "image_size", "stored_size", "examples"."""
    configs.check(config)
    spec = default_spec(config) | (spec or {}) | backbone_entry(config, spec)
    classes, channels, multi_label = spec["classes"], spec["channels"], spec.get("multi_label", False)
    backbone = spec.get("backbones", {}).get(config.model.name)
    pipeline = Preprocessing.from_config(config, spec)
    options, head = config.augment, output_layer(config.model.name)
    logits = functools.partial(inference.logits, pipeline, head=head)
    show = functools.partial(inference.show, spec)
    mixing = Mixing(options.mixup, options.cutmix, options.mix_probability, mode=options.mix_mode)

    def train_logits(model: nn.Module, batch: Batch) -> Tensor:
        if "features" in batch:
            return model.get_submodule(head)(batch["features"]).flatten(1)
        return model(channels_last(batch["image"]))

    classification = classify.Classification.from_config(
        config, spec, train_logits=train_logits, eval_logits=logits, show=show, head=head
    )

    def example(key: Tensor, size: int) -> Batch:
        sides = spec["stored_size"] if pipeline.crops_in_step else (pipeline.size, pipeline.size)
        choices, shape = (2, (size, len(classes))) if multi_label else (len(classes), (size,))
        return {
            "image": rng.randint(rng.fold(key, "image"), 256, (size, channels, *sides)).to(torch.uint8),
            "label": rng.randint(rng.fold(key, "label"), choices, shape),
        }

    def augment(batch: Batch, context: Context) -> Batch:
        targets = classification.targets(batch["label"])
        if "features" in batch:
            chosen = features.training_view(batch["features"], context.keys, options.flip)
            return batch | {"features": chosen, "target": targets}
        images = pipeline.augment(batch["image"], context.keys)
        images, targets = mixing(images, targets, batch["weight"], context.key)
        return batch | {"image": images, "target": targets}

    model: Callable[[], nn.Module]
    if backbone:
        model = functools.partial(PretrainedClassifier, backbone, len(classes), config.model.dropout)
    else:
        sizes = {"channels": channels, "size": pipeline.size, "classes": len(classes)}
        model = functools.partial(build_model, **sizes, **config.model)
    return Task(
        model=model,
        **classification.task_fields(),
        optimizer=recipe.optimizer(config, backbone),
        recipe=recipe.recipe(config, spec["examples"], backbone),
        example=example,
        augment=augment,
        show_augmented=functools.partial(inference.show_augmented, spec, pipeline),
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(spec, pipeline),
        initial=functools.partial(pretrained_tensors, backbone, "backbone") if backbone else None,
        fresh=(f"{head}.*",),
        features=features.cached_features(config, spec, pipeline, head)
        if config.train.cache_features
        else None,
    )
