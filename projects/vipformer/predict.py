"""Prediction and export of a pretrained encoder or a classifier."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, rng
from core.data import Batch
from core.inference import PredictionRow, Runner, predict_files
from core.task import Export
from projects.vipformer.data.inputs import InputReader, shape_inputs
from projects.vipformer.model.encoders import Classifier
from projects.vipformer.data.spec import ShapeSpec

_EMBEDDING_DECIMALS = 6


def predict(
    config: ConfigDict, spec: ShapeSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """Each shape file's "embedding" and, from a classifier, its "label", "probability" and "top5"."""
    reader = InputReader.from_config(config, spec)

    def read(file: Path) -> Tensor:
        return torch.from_numpy(reader.read(file).cloud)

    def describe(model: Any, points: Tensor) -> list[PredictionRow]:
        features = model.point(points)
        embeddings = features.double().round(decimals=_EMBEDDING_DECIMALS).tolist()
        rows = [{"embedding": embedding} for embedding in embeddings]
        if not isinstance(model, Classifier):
            return rows
        labels = classify.describe(model.classifier(features), spec["classes"])
        return [label | row for label, row in zip(labels, rows, strict=True)]

    return predict_files(config, runner, shape_inputs(path), read, describe)


def export(config: ConfigDict, spec: ShapeSpec) -> Export:
    """The graph from "points" [B, eval.points, C] to "embedding" [B, 2D] and, for a classifier, "logits"."""
    cloud_shape = (config.eval.points, config.data.channels)
    metadata = InputReader.from_config(config, spec).export_metadata()

    def inputs(key: Tensor, size: int) -> Batch:
        return {"points": rng.uniform(key, (size, *cloud_shape), -1, 1)}

    if config.train.stage == "pretrain":
        return Export(_embedding, inputs, ["embedding"], metadata)
    metadata["classes"] = spec["classes"]
    return Export(_embedding_and_logits, inputs, ["embedding", "logits"], metadata)


def _embedding(model: Any, points: Tensor) -> tuple[Tensor]:
    return (model.point(points),)


def _embedding_and_logits(model: Classifier, points: Tensor) -> tuple[Tensor, Tensor]:
    features = model.point(points)
    return features, model.classifier(features)
