"""Embeddings of faces, and what evaluation, prediction and export make of them."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Data
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES
from core.inference import PredictionRow, Runner, predict_files
from core.paths import user_path
from core.task import Evaluation, Export
from projects.invreg import figures
from projects.invreg.crops import read_face, warn_of_photograph
from projects.invreg.faces import UNKNOWN, Faces, PairedFaces, PairList
from projects.invreg.pairs import open_pairs
from projects.invreg.verification import Trials, score_groups, unit_embeddings

_PAIRS_AT_ONCE = 2048
_PIXEL_MIDPOINT = 127.5
_EMBEDDING_DECIMALS = 7

Groups: TypeAlias = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""For each group, its n pairs as rows of the faces [n, 2], and whether each is genuine [n]."""


def normalize(pixels: Tensor) -> Tensor:
    """Maps values of 0 … 255 to −1 … 1."""
    return pixels / _PIXEL_MIDPOINT - 1


def embed(model: Any, batch: Batch) -> Tensor:
    """Raw embeddings [B, D] of a batch's uint8 "image" [B, 3, S, S]."""
    return model.backbone(normalize(batch["image"]))


def _embed_views(model: Any, images: Tensor) -> Tensor:
    """Raw embeddings [B, 2, D] of each uint8 image and of its mirror image."""
    plain = embed(model, {"image": images})
    mirrored = embed(model, {"image": images.flip(-1)})
    return torch.stack([plain, mirrored], 1)


def _summed_views(model: Any, batch: Batch) -> dict[str, Tensor]:
    """All that verification needs of a face's two views: their "sum" [B, D], and their mean "norm" [B]."""
    views = _embed_views(model, batch["image"])
    return {"sum": views.sum(1), "norm": views.norm(dim=2).mean(1)}


def _pair_distances(sums: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The squared distances [n] of `pairs` [n, 2] of the rows of `sums` [N, D], once those are normalised."""
    distances = []
    # A few thousand pairs at a time, so that the embeddings are never all in float64.
    for chunk in np.array_split(pairs, 1 + len(pairs) // _PAIRS_AT_ONCE):
        first = unit_embeddings(sums[chunk[:, 0], None])
        second = unit_embeddings(sums[chunk[:, 1], None])
        distances.append(np.square(first - second).sum(1))
    return np.concatenate(distances)


def _verify(sums: np.ndarray, norms: np.ndarray, groups: Groups, far: float) -> Evaluation:
    trials = {name: Trials(_pair_distances(sums, pairs), same == 1) for name, (pairs, same) in groups.items()}
    all_pairs = np.concatenate([pairs for pairs, _ in groups.values()])
    scores = score_groups(trials, far) | {"norm": float(norms[all_pairs].mean())}
    return Evaluation(scores, figures={"roc": functools.partial(figures.roc_curves, trials)})


def score(views: np.ndarray, groups: Groups, far: float) -> Mapping[str, float | Tensor]:
    """The verification metrics of raw embeddings [N, 2, D] of faces and their mirror images."""
    return _verify(views.sum(1), np.linalg.norm(views, axis=2).mean(1), groups, far).metrics


def evaluate(far: float, runner: Runner, data: Data, split: str) -> Evaluation:
    """Verifies a split's pairs, with the true accept rate taken at the false accept rate `far`."""
    source = data.splits[split]
    assert isinstance(source, PairedFaces)
    embedded = runner.collect(_summed_views, source, everywhere=False)
    if not embedded:  # Only rank 0 gets them.
        return Evaluation({})
    return _verify(embedded["sum"].numpy(), embedded["norm"].numpy(), source.pairs, far)


def predict(
    config: ConfigDict, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """Each face's unit "embedding" or, with --pairs, each pair's cosine "score" and squared "distance"."""
    image_size = config.data.image_size
    if flags.get("pairs"):
        pair_file = user_path(flags["pairs"])
        pair_list = open_pairs(pair_file, config.data, images=path)
        return _score_pairs(runner, pair_file, pair_list, image_size)
    files = input_list(path, IMAGE_SUFFIXES)
    warn_of_photograph(files[0], image_size)
    return predict_files(config, runner, files, functools.partial(read_face, size=image_size), _describe)


def _describe(model: Any, images: Tensor) -> list[PredictionRow]:
    units = unit_embeddings(_embed_views(model, images).cpu().numpy())
    return [{"embedding": unit} for unit in units.round(_EMBEDDING_DECIMALS).tolist()]


def _score_pairs(runner: Runner, file: Path, pair_list: PairList, image_size: int) -> Iterator[PredictionRow]:
    store, pairs, same, _ = pair_list
    warn_of_photograph(store.fetch(0), image_size)
    faces = Faces(store, np.zeros(len(store)), image_size)
    embedded = runner.collect(_summed_views, faces, everywhere=False)
    if not embedded:  # Only rank 0 gets them.
        return
    distances = _pair_distances(embedded["sum"].numpy(), pairs)
    for (first, second), truth, distance in zip(pairs, same, distances, strict=True):
        prediction = {
            "input": str(file),
            "first": store.name(first),
            "second": store.name(second),
            "score": float(1 - distance / 2),
            "distance": float(distance),
        }
        if truth != UNKNOWN:
            prediction["same"] = bool(truth)
        yield prediction


def export(image_size: int) -> Export:
    """The graph from normalised faces to raw embeddings, as InsightFace's models have it."""

    def function(model: Any, images: Tensor) -> Tensor:
        return model.backbone(images)

    def inputs(key: Tensor, count: int) -> Batch:
        return {"data": normalize(rng.randint(key, 256, (count, 3, image_size, image_size)))}

    metadata = {"size": image_size, "mean": _PIXEL_MIDPOINT, "std": _PIXEL_MIDPOINT, "channels": "RGB"}
    return Export(function, inputs, outputs=["embedding"], metadata=metadata)
