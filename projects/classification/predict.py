"""Applies a trained classifier to files, and exports it."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.data import Batch
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES
from core.inference import PredictionRow, Runner, inputs_of, predict_files
from core.task import Export
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.data.spec import ImageSpec
from projects.classification.evaluate import forward, logits


def predict(
    config: ConfigDict,
    spec: ImageSpec,
    pipeline: Preprocessing,
    head: str,
    runner: Runner,
    path: Path | None,
    flags: Mapping[str, str],
) -> Iterator[PredictionRow]:
    """With its first four arguments bound, `Task.predict`.

    Yields:
        Each image's "label", "probability" and "top5" or, from a multi-label model, its "labels" and
        "probabilities". With the flag "embed", also its "embedding", which is the input of the head.
    """
    to_records = classify.describe_labels if spec.get("multi_label") else classify.describe

    def read(file: Path) -> Tensor:
        return pipeline.centre(pipeline.read(file, review=True))

    def describe(model: nn.Module, images: Tensor) -> list[PredictionRow]:
        return to_records(logits(pipeline, head, model, {"image": images}), spec["classes"])

    def describe_and_embed(model: nn.Module, images: Tensor) -> list[PredictionRow]:
        with inputs_of(model, head) as features:
            records = describe(model, images)
        embeddings = features[0].flatten(1).tolist()
        return [record | {"embedding": row} for record, row in zip(records, embeddings, strict=True)]

    files = input_list(path, IMAGE_SUFFIXES)
    return predict_files(config, runner, files, read, describe_and_embed if flags.get("embed") else describe)


def read_input(
    spec: ImageSpec, pipeline: Preprocessing, head: str, runner: Runner, path: Path
) -> tuple[Batch, str]:
    """With its first three arguments bound, `Task.read_input`. The labels are the model's own predictions."""
    files = input_list(path, IMAGE_SUFFIXES)
    images = torch.stack([pipeline.centre(pipeline.read(file, review=True)) for file in files])
    predict = functools.partial(logits, pipeline, head)
    chunks = images.split(runner.batch_size)
    scores = torch.cat([runner(predict, {"image": chunk.to(runner.device)}).cpu() for chunk in chunks])
    labels = (scores > 0).long() if spec.get("multi_label") else scores.argmax(1)
    return {"image": images, "label": labels}, "labelled as the model predicts"


def export(spec: ImageSpec, pipeline: Preprocessing) -> Export:
    """The graph from normalised images [B, C, S, S] to logits, with its preprocessing as metadata."""

    def sample_inputs(key: Tensor, size: int) -> Batch:
        pixels = rng.randint(key, 256, (size, spec["channels"], pipeline.size, pipeline.size))
        return {"image": pipeline.normalize(pixels)}

    return Export(
        function=functools.partial(forward, pipeline.eval_flip),
        inputs=sample_inputs,
        outputs=["logits"],
        metadata={
            "classes": spec["classes"],
            "mean": pipeline.mean,
            "std": pipeline.std,
            "size": pipeline.size,
            "resize": pipeline.eval_size,
            "keep_aspect": pipeline.view["keep_aspect"] if pipeline.view else False,
            "interpolation": pipeline.view["interpolation"] if pipeline.view else "area",
            "multi_label": spec.get("multi_label", False),
            **({"measurements": spec["measurements"]} if pipeline.scale else {}),
        },
    )
