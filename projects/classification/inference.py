"""What evaluation, prediction and export make of a trained classifier."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.data import Batch, Spec
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.inference import Runner, inputs_of, predict_files
from core.nn import channels_last
from core.reporting import Tile, thumbnail
from core.task import Export
from projects.classification.models import output_layer
from projects.classification.preprocessing import Preprocessing


def logits(pipeline: Preprocessing, model: nn.Module, batch: Batch) -> Tensor:
    """[B, classes], of a batch as a source read it for evaluation."""
    return model(channels_last(pipeline.normalize(batch["image"])))


def show(spec: Spec, batch: Batch) -> list[Tile]:
    """Each image, with its class."""
    return [
        Tile(thumbnail(x), spec["classes"][y]) for x, y in zip(batch["image"], batch["label"], strict=True)
    ]


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each image's "label", "probability" and "top5". Its "embedding" is the input of the output layer."""
    pipeline = Preprocessing.from_config(config, spec)

    def describe(model: nn.Module, images: Tensor) -> list[dict[str, Any]]:
        return classify.describe(logits(pipeline, model, {"image": images}), spec["classes"])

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
        function=lambda model, images: model(images),
        inputs=lambda key, size: {"image": pipeline.normalize(rng.randint(key, 256, (size, *shape)))},
        outputs=["logits"],
        metadata={
            "classes": spec["classes"],
            "mean": pipeline.mean,
            "std": pipeline.std,
            "size": pipeline.size,
            "resize": pipeline.eval_size,
        },
    )
