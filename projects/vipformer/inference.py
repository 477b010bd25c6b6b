"""What prediction and export make of a trained encoder, and evaluation of a classifier."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, rng
from core.data import Batch, Spec, augment
from core.data.folders import FileList, input_list
from core.data.images import resize
from core.errors import UserError, abridge
from core.inference import Runner, predict_files
from core.reporting import Tile, dots
from core.task import Export
from projects.vipformer.clouds import read_like_test_data
from projects.vipformer.formats.text import is_cloud_text
from projects.vipformer.model import Classifier
from projects.vipformer.shape_files import SHAPE_SUFFIXES

_log = logging.getLogger(__name__)
_SIDE = 128


def _outputs(model: Any, points: Tensor) -> tuple[Tensor, ...]:
    features = model.point(points)
    return (features, model.classifier(features)) if isinstance(model, Classifier) else (features,)


def logits(config: ConfigDict, model: Classifier, batch: Batch) -> Tensor:
    """[B, classes], of a batch as a source read it for evaluation."""
    return _outputs(model, batch["points"][:, : config.eval.points])[1]


def show(spec: Spec, batch: Batch) -> list[Tile]:
    """Each cloud, with its class."""
    clouds = zip(batch["points"], batch["label"], strict=True)
    return [Tile(dots(x[:, :3]), spec["classes"][y]) for x, y in clouds]


def show_pairs(batch: Batch) -> list[Tile]:
    """For pretraining: each cloud or its two views, beside any rendering."""
    tiles = []
    for row, points in enumerate(batch["points"]):
        views = points if points.ndim == 3 else [points]
        parts = [dots(view[:, :3], _SIDE)[:, :, None].repeat(3, 2) for view in views]
        if "image" in batch:
            image = batch["image"][row]
            image = augment.to_pixels(image) if image.is_floating_point() else image
            parts.append(resize(image, _SIDE, _SIDE).permute(1, 2, 0).numpy())
        tiles.append(Tile(np.hstack(parts)))
    return tiles


def shape_inputs(path: Path | None) -> FileList:
    """Among a folder's files, a .txt counts only if it has coordinates."""
    files = input_list(path, SHAPE_SUFFIXES)
    if len(files) == 1:
        return files
    is_shape = np.array([file.suffix.lower() != ".txt" or is_cloud_text(file) for file in files])
    if not is_shape.any():
        raise UserError(f"--input: {path} holds no shapes, only text files without coordinates.")
    if not is_shape.all():
        _log.warning(
            "Passed over text files without coordinates: %s.", abridge([*map(str, files.where(~is_shape))])
        )
    return files.where(is_shape)


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each shape's "embedding" and, from a classifier, its "label", "probability" and "top5"."""

    def read(file: Path) -> Tensor:
        return torch.from_numpy(read_like_test_data(file, config, spec))

    def describe(model: Any, points: Tensor) -> list[dict[str, Any]]:
        features, *scores = _outputs(model, points)
        labels = classify.describe(scores[0], spec["classes"]) if scores else [{}] * len(points)
        embeddings = features.double().round(decimals=6).tolist()
        return [label | {"embedding": x} for label, x in zip(labels, embeddings, strict=True)]

    return predict_files(config, runner, shape_inputs(path), read, describe)


def input_metadata(config: ConfigDict, spec: Spec) -> dict[str, Any]:
    """For whoever feeds an exported graph: how many points it takes, and whether in the unit sphere."""
    stored = spec.get("stored_clouds")
    unit_sphere = stored["in_unit_sphere"] if stored else config.data.normalize
    return {"points": config.eval.points, "unit_sphere": unit_sphere}


def export(config: ConfigDict, spec: Spec) -> Export:
    """Clouds → features and, from a classifier, logits."""
    classifies = config.train.stage == "finetune"
    metadata = input_metadata(config, spec)
    return Export(
        function=_outputs,
        inputs=lambda key, size: {
            "points": rng.uniform(key, (size, config.eval.points, config.data.channels), -1, 1)
        },
        outputs=["embedding", "logits"] if classifies else ["embedding"],
        metadata=metadata | ({"classes": spec["classes"]} if classifies else {}),
    )
