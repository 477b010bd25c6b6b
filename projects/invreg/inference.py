"""Embeddings of faces, and what evaluation and prediction make of them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Data
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.inference import Runner, predict_files
from core.paths import user_path
from core.reporting import Html, Tile, chart, thumbnail
from core.task import Export
from projects.invreg.faces import Faces, PairedFaces, fitted
from projects.invreg.pairs import open_pairs
from projects.invreg.verification import Trials, score_groups, squared_distances, unit_embeddings

_PAIRS_AT_ONCE = 2048


def normalize(pixels: Tensor) -> Tensor:
    """Values of 0 … 255 as −1 … 1."""
    return pixels / 127.5 - 1


def embed(model: Any, batch: Batch) -> Tensor:
    """Raw embeddings [B, D] of a batch as a source read it."""
    return model.backbone(normalize(batch["image"]))


def _views(model: Any, batch: Batch) -> dict[str, Tensor]:
    return {"views": torch.stack([embed(model, batch), embed(model, {"image": batch["image"].flip(-1)})], 1)}


def score(
    views: np.ndarray, groups: Mapping[str, tuple[np.ndarray, np.ndarray]], far: float
) -> dict[str, Any]:
    """The metrics of raw embeddings [N, 2, D] of faces and their mirror images, for `PairedFaces.groups`."""
    return _score(views.sum(1), np.linalg.norm(views, axis=2).mean(1), groups, far)


def _summed(model: Any, batch: Batch) -> dict[str, Tensor]:
    """All that verification needs of a face's two views: their "sum" [B, D], and their mean "norm" [B]."""
    views = _views(model, batch)["views"]
    return {"sum": views.sum(1), "norm": views.norm(dim=2).mean(1)}


def _distances(sums: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A few thousand pairs at a time, so that the embeddings are never all in float64."""
    distances = []
    for some in np.array_split(pairs, 1 + len(pairs) // _PAIRS_AT_ONCE):
        unit = unit_embeddings(sums[some.ravel(), None])
        distances.append(squared_distances(unit, np.arange(some.size).reshape(-1, 2)))
    return np.concatenate(distances)


def _score(
    sums: np.ndarray, norms: np.ndarray, groups: Mapping[str, tuple[np.ndarray, np.ndarray]], far: float
) -> dict[str, Any]:
    trials = {name: Trials(_distances(sums, pairs), same == 1) for name, (pairs, same) in groups.items()}
    used = np.concatenate([pairs for pairs, _ in groups.values()])
    norm = float(norms[used].mean())
    return score_groups(trials, far) | {"norm": norm, "roc": lambda: [_roc(trials)]}


def _roc(groups: Mapping[str, Trials]) -> Html:
    curves = {}
    for name, trials in groups.items():
        thresholds = np.nextafter(np.sort(trials.distances[~trials.same]), np.inf)
        thresholds = thresholds[np.unique(np.geomspace(1, len(thresholds), 200).astype(int)) - 1]
        curves[name] = np.stack(
            [np.log10(trials.rate(False, thresholds)), 100 * trials.rate(True, thresholds)], 1
        )
    return chart("ROC: true accepts, in percent", curves, "log₁₀ of the false accept rate")


def evaluate(config: ConfigDict, runner: Runner, data: Data, split: str) -> dict[str, float]:
    """Verifies a split's pairs."""
    source = data.splits[split]
    assert isinstance(source, PairedFaces)
    found = runner.collect(_summed, source, everywhere=False)
    return (
        _score(found["sum"].numpy(), found["norm"].numpy(), source.groups, config.eval.far) if found else {}
    )


def predict(
    config: ConfigDict, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each face's unit "embedding" or, with --pairs, each pair's cosine "score" and squared "distance"."""
    if flags.get("pairs"):
        yield from _score_pairs(config, runner, user_path(flags["pairs"]), path)
        return

    def describe(model: Any, images: Tensor) -> list[dict[str, Any]]:
        units = unit_embeddings(_views(model, {"image": images})["views"].cpu().numpy())
        return [{"embedding": unit} for unit in units.round(7).tolist()]

    files, size = input_list(path, IMAGE_SUFFIXES), config.data.image_size
    yield from predict_files(config, runner, files, lambda file: fitted(decode_image(file), size), describe)


def _score_pairs(
    config: ConfigDict, runner: Runner, file: Path, images: Path | None
) -> Iterator[dict[str, Any]]:
    store, pairs, same = open_pairs(file, config.data.cache_dir, images)
    found = runner.collect(
        _summed, Faces(store, np.zeros(len(store)), config.data.image_size), everywhere=False
    )
    if not found:  # Rank 0 prints them.
        return
    for (first, second), truth, distance in zip(
        pairs, same, _distances(found["sum"].numpy(), pairs), strict=True
    ):
        names = {"input": str(file), "first": store.name(first), "second": store.name(second)}
        scores = {"score": float(1 - distance / 2), "distance": float(distance)}
        yield names | scores | ({"same": bool(truth)} if truth >= 0 else {})


def show(batch: Batch) -> list[Tile]:
    """Each face, with its identity's number."""
    return [Tile(thumbnail(x), f"identity {y}") for x, y in zip(batch["image"], batch["label"], strict=True)]


def export(config: ConfigDict) -> Export:
    """Normalised faces → raw embeddings, as InsightFace's models have it."""
    side = config.data.image_size
    return Export(
        function=lambda model, images: model.backbone(images),
        inputs=lambda key, size: {"data": normalize(rng.randint(key, 256, (size, 3, side, side)))},
        outputs=["embedding"],
        metadata={"size": side, "mean": 127.5, "std": 127.5, "channels": "RGB"},
    )
