"""Embeddings of faces, and what evaluation, prediction and export make of them."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Data, Screen, read_each
from core.data.folders import FileList, input_list
from core.data.images import IMAGE_SUFFIXES
from core.data.packed import origin
from core.errors import UserError, abridge
from core.inference import PredictionRow, Runner, shared_out
from core.paths import user_path
from core.task import Evaluation, Export
from projects.invreg import figures, gallery, identification
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import FACELESS, UNKNOWN, PairedFaces, with_face
from projects.invreg.data.pairs import open_pairs
from projects.invreg.evaluate import Trials, score_groups, unit_embeddings

_log = logging.getLogger(__name__)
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


def evaluate(far: float, fpir: float, runner: Runner, data: Data, split: str) -> Evaluation:
    """Verifies a split's pairs at the false accept rate `far`, and identifies its people at `fpir`."""
    source = data.splits[split]
    assert isinstance(source, PairedFaces)
    embedded = runner.collect(_summed_views, source, everywhere=False)
    if not embedded:  # Only rank 0 gets them.
        return Evaluation({})
    sums = embedded["sum"].numpy()
    verified = _verify(sums, embedded["norm"].numpy(), source.pairs, far)
    searches = [identification.search(sums, rows, names) for rows, names in source.people.values()]
    identified = identification.score_searches([x for x in searches if x], source.image_groups(), fpir)
    return dataclasses.replace(verified, metrics={**verified.metrics, **identified})


def predict(
    config: ConfigDict, is_legacy: bool, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """A row for each face or, with --pairs, each pair's cosine "score" and squared "distance".

    A face has its unit "embedding", a "box" with a detector, and an "identity" and "score" with --gallery.
    """
    if flags.get("gallery") and flags.get("pairs"):
        raise UserError("--gallery names the faces of --input, so it does not go with --pairs.")
    if flags.get("threshold") and not flags.get("gallery"):
        raise UserError("--threshold is for --gallery.")
    cropper = Cropper.of(config.data, is_legacy and not flags.get("gallery"))
    if flags.get("pairs"):
        return _score_pairs(config, cropper, runner, user_path(flags["pairs"]), path)
    files = input_list(path, IMAGE_SUFFIXES)
    enrolled = None
    if flags.get("gallery"):
        threshold = gallery.threshold_of(flags)
        enrolled = gallery.enrol(config, runner, user_path(flags["gallery"]), threshold, _units)
    return _describe_faces(config, cropper, runner, files, enrolled)


def _units(model: Any, images: Tensor) -> np.ndarray:
    return unit_embeddings(_embed_views(model, images).cpu().numpy())


def _describe_faces(
    config: ConfigDict, cropper: Cropper, runner: Runner, files: FileList, enrolled: gallery.Gallery | None
) -> Iterator[PredictionRow]:

    def describe(chunk: list[Path]) -> list[tuple[str, list[PredictionRow]]]:
        by_file, crops = [], []
        for file, (faces, boxes) in read_each(config, chunk, cropper.faces):
            located = [{"box": box} if cropper.detector else {} for box in boxes.round(1).tolist()]
            by_file.append((origin(file), located))
            crops += faces
        if crops:
            batches = torch.stack(crops).split(runner.batch_size)
            units = np.concatenate([runner(_units, batch.to(runner.device)) for batch in batches])
            matches = enrolled.identify(units) if enrolled else [{}] * len(units)
            rows = (row for _, rows in by_file for row in rows)
            for row, match, unit in zip(
                rows, matches, units.round(_EMBEDDING_DECIMALS).tolist(), strict=True
            ):
                row.update(match, embedding=unit)
        return by_file

    faceless: list[str] = []
    crowded: list[str] = []
    for name, rows in shared_out(files, runner.batch_size, describe):
        yield from ({"input": name} | row for row in rows)
        if len(rows) != 1:
            (crowded if rows else faceless).append(name)
    Screen(config).pass_over(FACELESS, faceless)
    if crowded:
        _log.warning(
            "%d photographs have several faces, and a row for each: %s.", len(crowded), abridge(crowded)
        )


def _score_pairs(
    config: ConfigDict, cropper: Cropper, runner: Runner, file: Path, images: Path | None
) -> Iterator[PredictionRow]:
    listed = open_pairs(file, config.data, images)
    store = listed.store
    has_faces = with_face(store, cropper, Screen(config))[listed.pairs].all(1)
    if not has_faces.any():
        raise UserError(f"data.detector finds a face in both photographs of no pair of {file}.")
    faces = PairedFaces({"": listed.where(has_faces)}, cropper, {})
    embedded = runner.collect(_summed_views, faces, everywhere=False)
    if not embedded:  # Only rank 0 gets them.
        return
    distances = np.full(len(has_faces), np.nan)
    distances[has_faces] = _pair_distances(embedded["sum"].numpy(), faces.pairs[""][0])
    for (first, second), truth, distance in zip(listed.pairs, listed.same, distances, strict=True):
        prediction: PredictionRow = {
            "input": str(file),
            "first": store.name(first),
            "second": store.name(second),
            "score": None if np.isnan(distance) else float(1 - distance / 2),
            "distance": None if np.isnan(distance) else float(distance),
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
