"""What prediction and export make of a trained encoder, and evaluation of a classifier."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, rng
from core.data import Batch, Spec
from core.data.folders import input_list
from core.inference import Runner, predict_files
from core.reporting import Tile, dots
from core.task import Export
from projects.vipformer.clouds import SHAPE_SUFFIXES, read_cloud
from projects.vipformer.model import Classifier


def _outputs(model: Any, points: Tensor) -> tuple[Tensor, ...]:
    features = model.point(points)
    return (features, model.classifier(features)) if isinstance(model, Classifier) else (features,)


def logits(config: ConfigDict, model: Classifier, batch: Batch) -> Tensor:
    """[B, classes], of a batch as a source read it for evaluation."""
    return _outputs(model, batch["points"][:, : config.eval.points])[1]


def show(spec: Spec, batch: Batch) -> list[Tile]:
    """Each cloud, with its class."""
    return [Tile(dots(x), spec["classes"][y]) for x, y in zip(batch["points"], batch["label"], strict=True)]


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each shape's "embedding" and, from a classifier, its "label", "probability" and "top5"."""

    def read(file: Path) -> Tensor:
        return torch.from_numpy(read_cloud(file, config)[: config.eval.points])

    def describe(model: Any, points: Tensor) -> list[dict[str, Any]]:
        features, *scores = _outputs(model, points)
        labels = classify.describe(scores[0], spec["classes"]) if scores else [{}] * len(points)
        embeddings = features.double().round(decimals=6).tolist()
        return [label | {"embedding": x} for label, x in zip(labels, embeddings, strict=True)]

    return predict_files(config, runner, input_list(path, SHAPE_SUFFIXES), read, describe)


def export(config: ConfigDict, spec: Spec) -> Export:
    """Clouds → features and, from a classifier, logits."""
    classifies = config.train.stage == "finetune"
    metadata = {"points": config.eval.points, "unit_sphere": config.data.normalize}
    return Export(
        function=_outputs,
        inputs=lambda key, size: {"points": rng.uniform(key, (size, config.eval.points, 3), -1, 1)},
        outputs=["embedding", "logits"] if classifies else ["embedding"],
        metadata=metadata | ({"classes": spec["classes"]} if classifies else {}),
    )
