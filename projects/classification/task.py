"""Image classification as a `Task`."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, losses, rng
from core.data import Batch, Spec
from core.data.mixing import Mixing
from core.metrics import Terms
from core.nn import channels_last
from core.task import Best, Context, Task
from projects.classification import configs, inference, recipe
from projects.classification.data import default_spec
from projects.classification.models import build_model, output_layer
from projects.classification.preprocessing import Preprocessing


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has "classes", "channels", "image_size", "stored_size", "examples"."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    classes, channels = spec["classes"], spec["channels"]
    pipeline = Preprocessing.from_config(config, spec)
    logits, show = functools.partial(inference.logits, pipeline), functools.partial(inference.show, spec)
    options, smoothing, head = config.augment, config.train.label_smoothing, output_layer(config.model.name)
    mixing = Mixing(options.mixup, options.cutmix, options.mix_probability, mode=options.mix_mode)

    def example(key: Tensor, size: int) -> Batch:
        sides = spec["stored_size"] if pipeline.crops_in_step else (pipeline.size, pipeline.size)
        return {
            "image": rng.randint(rng.fold(key, "image"), 256, (size, channels, *sides)).to(torch.uint8),
            "label": rng.randint(rng.fold(key, "label"), len(classes), (size,)),
        }

    def augment(batch: Batch, context: Context) -> Batch:
        images = pipeline.augment(batch["image"], context.keys)
        targets = losses.smoothed_targets(batch["label"], len(classes), smoothing)
        images, targets = mixing(images, targets, batch["weight"], context.key)
        return batch | {"image": images, "target": targets}

    def loss(model: nn.Module, batch: Batch, context: Context) -> Terms:
        return classify.training_terms(model(channels_last(batch["image"])), batch["target"], batch)

    return Task(
        model=functools.partial(
            build_model, channels=channels, size=pipeline.size, classes=len(classes), **config.model
        ),
        loss=loss,
        optimizer=recipe.optimizer(config),
        recipe=recipe.recipe(config, spec["examples"]),
        example=example,
        augment=augment,
        evaluate=functools.partial(classify.evaluate, logits, classes, show),
        example_loss=lambda model, batch: losses.cross_entropy(logits(model, batch), batch["label"]),
        show=show,
        best=(Best("top1"),),
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(spec, pipeline),
        adapt=lambda weights: classify.without_foreign_head(weights, classes, head),
        fresh=(f"{head}.*",),
    )
