"""Image classification as a `Task`."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, losses, rng
from core.data import Batch, Spec
from core.data.folders import input_files
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.data.mixing import Mixing
from core.inference import Runner
from core.metrics import Terms
from core.nn import channels_last
from core.reporting.figures import Tile, thumbnail
from core.task import Best, Context, Export, Task
from projects.classification import configs, recipe
from projects.classification.data import default_spec
from projects.classification.models import build_model, output_layer
from projects.classification.preprocessing import Preprocessing


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    return model(channels_last(images))


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has "classes", "channels", "image_size", "stored_size", "examples"."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    classes, channels = spec["classes"], spec["channels"]
    pipeline = Preprocessing.from_config(config, spec)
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
        return classify.training_terms(_logits(model, batch["image"]), batch["target"], batch)

    def logits_of(model: nn.Module, batch: Batch) -> Tensor:
        return _logits(model, pipeline.normalize(batch["image"]))

    def show(batch: Batch) -> list[Tile]:
        return [
            Tile(thumbnail(x), classes[label])
            for x, label in zip(batch["image"], batch["label"], strict=True)
        ]

    def predict(runner: Runner, path: Path | None, flags: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        files = input_files(path, IMAGE_SUFFIXES)
        for start in range(0, len(files), runner.batch_size):
            chunk = files[start : start + runner.batch_size]
            images = torch.stack([pipeline.centre(decode_image(file, channels)) for file in chunk])
            logits = runner(_logits, pipeline.normalize(images.to(runner.device))).cpu()
            for file, result in zip(chunk, classify.describe(logits, classes), strict=True):
                yield {"input": str(file)} | result

    return Task(
        model=functools.partial(
            build_model, channels=channels, size=pipeline.size, classes=len(classes), **config.model
        ),
        loss=loss,
        optimizer=recipe.optimizer(config),
        recipe=recipe.recipe(config, spec["examples"]),
        example=example,
        augment=augment,
        evaluate=functools.partial(classify.evaluate, logits_of, classes, show),
        example_loss=lambda model, batch: losses.cross_entropy(logits_of(model, batch), batch["label"]),
        show=show,
        best=(Best("top1"),),
        predict=predict,
        export=Export(
            function=lambda model, images: model(images),
            inputs=lambda key, size: {"image": pipeline.normalize(example(key, size)["image"])},
            outputs=["logits"],
            metadata={
                "classes": classes,
                "mean": pipeline.mean,
                "std": pipeline.std,
                "size": pipeline.size,
                "resize": pipeline.eval_size,
            },
        ),
        adapt=lambda weights: classify.without_foreign_head(weights, classes, head),
        fresh=(f"{head}.*",),
    )
