"""What evaluation, prediction and export make of a trained classifier."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.data import Batch, Spec, augment
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.inference import Runner, inputs_of, predict_files
from core.nn import channels_last
from core.reporting import Tile, thumbnail
from core.task import Export
from projects.classification.models import output_layer
from projects.classification.preprocessing import Preprocessing


def logits(pipeline: Preprocessing, model: nn.Module, batch: Batch, head: str = "logits") -> Tensor:
    """[B, classes], of a batch as a source read it for evaluation, or of its cached features."""
    if "features" in batch:
        views = batch["features"].unbind(1)[: 2 if pipeline.eval_flip else 1]
        return torch.stack([model.get_submodule(head)(x).flatten(1) for x in views]).mean(0)
    return _over_views(pipeline, model, channels_last(pipeline.normalize(batch["image"])))


def _over_views(pipeline: Preprocessing, model: nn.Module, images: Tensor) -> Tensor:
    return (model(images) + model(images.flip(-1))) / 2 if pipeline.eval_flip else model(images)


def show(spec: Spec, batch: Batch) -> list[Tile]:
    """Each image, with its class or classes."""

    def caption(label: Tensor) -> str:
        numbers = label.nonzero()[:, 0].tolist() if label.ndim else [int(label)]
        return ", ".join(spec["classes"][number] for number in numbers)

    return [Tile(thumbnail(x), caption(y)) for x, y in zip(batch["image"], batch["label"], strict=True)]


def show_augmented(spec: Spec, pipeline: Preprocessing, batch: Batch) -> list[Tile]:
    """The same for the model's own input."""
    return show(spec, batch | {"image": augment.to_pixels(batch["image"], pipeline.mean, pipeline.std)})


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each image's "label", "probability" and "top5" or, with several labels, "labels" and "probabilities".

    Its "embedding" is the input of the output layer.
    """
    in_words = classify.describe_labels if spec.get("multi_label") else classify.describe
    pipeline = Preprocessing.from_config(config, spec)

    def describe(model: nn.Module, images: Tensor) -> list[dict[str, Any]]:
        return in_words(logits(pipeline, model, {"image": images}), spec["classes"])

    def describe_and_embed(model: nn.Module, images: Tensor) -> list[dict[str, Any]]:
        with inputs_of(model, output_layer(config.model.name)) as features:
            rows = describe(model, images)
        return [row | {"embedding": x} for row, x in zip(rows, features[0].flatten(1).tolist(), strict=True)]

    return predict_files(
        config,
        runner,
        input_list(path, IMAGE_SUFFIXES),
        lambda file: pipeline.centre(decode_image(file, spec["channels"])),
        describe_and_embed if flags.get("embed") else describe,
    )


def export(spec: Spec, pipeline: Preprocessing) -> Export:
    """Normalised images → logits."""
    shape = (spec["channels"], pipeline.size, pipeline.size)
    return Export(
        function=functools.partial(_over_views, pipeline),
        inputs=lambda key, size: {"image": pipeline.normalize(rng.randint(key, 256, (size, *shape)))},
        outputs=["logits"],
        metadata={
            "classes": spec["classes"],
            "mean": pipeline.mean,
            "std": pipeline.std,
            "size": pipeline.size,
            "resize": pipeline.eval_size,
            "keep_aspect": bool(pipeline.view and pipeline.view["keep_aspect"]),
            "interpolation": pipeline.view["interpolation"] if pipeline.view else "area",
            "multi_label": spec.get("multi_label", False),
        },
    )
