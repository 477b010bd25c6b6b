"""What trained weights make of faces: embeddings, scores of pairs, names from a gallery, and the export."""

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Screen, read_each
from core.data.cache import cached_arrays, take_rows
from core.data.folders import FileList, composed, files_in, input_list, subfolders, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.data.packed import origin
from core.errors import UserError, abridge
from core.inference import PredictionRow, Runner, shared_out
from core.paths import user_path
from core.storage import Workdir, tensor_files
from core.task import Export
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import FACELESS, UNKNOWN, Files, PairedFaces, with_face
from projects.invreg.data.pairs import open_pairs
from projects.invreg.evaluate import distances_of, summed_views, unit_rows, views_of
from projects.invreg.model import PIXEL_MIDPOINT, FaceModel, normalize

_log = logging.getLogger(__name__)
_EMBEDDING_DECIMALS = 7
_ENROLLED_AT_ONCE = 8192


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
    cropper = Cropper(config.data, is_legacy and not flags.get("gallery"))
    if flags.get("pairs"):
        return _score_pairs(config, cropper, runner, user_path(flags["pairs"]), path)
    files = input_list(path, IMAGE_SUFFIXES)
    gallery = enrol(config, cropper, runner, flags) if flags.get("gallery") else None
    return _describe_faces(config, cropper, runner, files, gallery)


def _units(runner: Runner, crops: list[Tensor]) -> np.ndarray:
    """The unit embeddings [n, D] of n uint8 crops."""
    batches = torch.stack(crops).split(runner.batch_size)
    views = torch.cat([runner(views_of, batch.to(runner.device)) for batch in batches])
    return unit_rows(views.cpu().numpy().sum(1, dtype=np.float64))


def _describe_faces(
    config: ConfigDict, cropper: Cropper, runner: Runner, files: FileList, gallery: "Gallery | None"
) -> Iterator[PredictionRow]:
    def describe(chunk: list[Path]) -> list[tuple[str, list[PredictionRow]]]:
        by_file, crops = [], []
        for file, (faces, boxes) in read_each(config, chunk, cropper.faces):
            located = [{"box": box} if cropper.detector else {} for box in boxes.round(1).tolist()]
            by_file.append((origin(file), located))
            crops += faces
        if crops:
            units = _units(runner, crops)
            matches = gallery.identify(units) if gallery else [{}] * len(units)
            rows = (row for _, rows in by_file for row in rows)
            for row, match, unit in zip(rows, matches, units.round(_EMBEDDING_DECIMALS), strict=True):
                row.update(match, embedding=unit.tolist())
        return by_file

    faceless: list[str] = []
    crowded: list[str] = []
    for name, rows in shared_out(files, runner.batch_size, describe):
        yield from ({"input": name} | row for row in rows)
        if len(rows) != 1:
            (crowded if rows else faceless).append(name)
    Screen(config).pass_over(FACELESS, faceless)
    if crowded:
        _log.warning("%d photographs have several faces, and a row each: %s.", len(crowded), abridge(crowded))


def _score_pairs(
    config: ConfigDict, cropper: Cropper, runner: Runner, file: Path, images: Path | None
) -> Iterator[PredictionRow]:
    listed = open_pairs(file, config.data, images)
    store = listed.store
    has_faces = with_face(store, cropper, Screen(config))[listed.pairs].all(1)
    if not has_faces.any():
        raise UserError(f"data.detector finds a face in both photographs of no pair of {file}.")
    faces = PairedFaces({"": listed.where(has_faces)}, cropper, {})
    embedded = runner.collect(summed_views, faces, everywhere=False)
    if not embedded:  # Only rank 0 gets them.
        return
    distances = np.full(len(has_faces), np.nan)
    distances[has_faces] = distances_of(embedded["sum"].numpy(), faces.pairs[""][0])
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


class Gallery(NamedTuple):
    """N enrolled `files`, their unit `embeddings` [N, D], and the least cosine that names a face."""

    files: FileList
    embeddings: np.ndarray
    threshold: float

    def identify(self, units: np.ndarray) -> list[PredictionRow]:
        """For each unit embedding [B, D], the "nearest" enrolled file, its "score", and its "identity"."""
        scores = np.full(len(units), -np.inf)
        nearest = np.zeros(len(units), np.int64)
        for start in range(0, len(self.files), _ENROLLED_AT_ONCE):
            count = min(_ENROLLED_AT_ONCE, len(self.files) - start)
            cosines = units.astype(np.float32) @ take_rows(self.embeddings, np.array([start]), count).T
            best = cosines.max(1)
            nearest = np.where(best > scores, start + cosines.argmax(1), nearest)
            scores = np.maximum(scores, best)
        rows = []
        for file, score in zip(self.files.take(nearest).names(), scores.tolist(), strict=True):
            path = PurePosixPath(composed(file))
            name = str(path.parent) if path.parent.name else path.stem
            identity = name if score >= self.threshold else None
            rows.append({"identity": identity, "score": score, "nearest": str(self.files.root / file)})
        return rows


def enrol(config: ConfigDict, cropper: Cropper, runner: Runner, flags: Mapping[str, str]) -> Gallery:
    """The --gallery of <person>/*.jpg or <person>.jpg. Its embeddings lie in the cache."""

    def is_wrapper(folder: Path) -> bool:
        return bool(subfolders(folder)) and not files_in(folder.parent, *(f"*{x}" for x in IMAGE_SUFFIXES))

    threshold, root = _threshold_of(flags), user_path(flags["gallery"])
    if not root.is_dir():
        raise UserError(f"--gallery: {root} is not a folder.")
    root = unwrapped(root, is_wrapper)[-1]
    screen = Screen(config)
    others: list[str] = []
    files = FileList(root, walk(root, IMAGE_SUFFIXES, others=others))
    screen.pass_over("files of the gallery that are no images", others)
    files = files.where(screen.files("images", files, decode_image))
    files = files.where(with_face(Files(files), cropper, screen))
    if not files:
        raise UserError(f"--gallery: {root} has no faces. Lay it out as <person>/*.jpg or <person>.jpg.")

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Enrolling %s faces, once.", f"{len(files):,}")
        for start in range(0, len(files), runner.batch_size):
            rows = range(start, min(len(files), start + runner.batch_size))
            yield {"units": _units(runner, [cropper.crop(files[row]) for row in rows]).astype(np.float32)}

    def add_backbone(model: FaceModel) -> None:
        for tensor in model.backbone.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())

    digest = hashlib.sha256(repr((config.model.to_dict(), cropper.size, cropper.version)).encode())
    digest.update(Files(files).hashes(cropper.cache_dir).tobytes())
    runner(add_backbone)
    arrays = cached_arrays(cropper.cache_dir, f"gallery-{digest.hexdigest()[:32]}", [], chunks)
    return Gallery(files, arrays["units"], threshold)


def _threshold_of(flags: Mapping[str, str]) -> float:
    """--threshold, or the `score_threshold` of the run's final evaluation, if that was of these weights."""
    if flags.get("threshold"):
        try:
            threshold = float(flags["threshold"])
        except ValueError:
            threshold = math.nan
        if not -1 <= threshold <= 1:
            raise UserError(f"--threshold is {flags['threshold']}, but must be a cosine from -1 to 1.")
        return threshold
    weights = Path(flags.get("weights", ""))
    run = Workdir(weights.parent)
    summary = run.summary() if run.summary_file.is_file() else {}
    for key in ("val/score_threshold", "test/score_threshold"):
        stored = summary.get("metrics", {}).get(key)
        if stored is None or summary["weights"]["file"] != weights.name:
            continue
        if summary["weights"]["step"] == tensor_files.peek(weights).get("step"):
            _log.info("A face is named from a score of %.4f, the run's %s.", stored, key)
            return stored
    raise UserError(
        f"--gallery needs a threshold, and no finished run has one for {weights}.\n"
        "Give --threshold=COSINE, such as the score_threshold that --mode=eval reports."
    )


def export(image_size: int) -> Export:
    """The graph from normalised faces to raw embeddings, as InsightFace's models have it."""

    def inputs(key: Tensor, count: int) -> Batch:
        return {"data": normalize(rng.randint(key, 256, (count, 3, image_size, image_size)))}

    metadata = {"size": image_size, "mean": PIXEL_MIDPOINT, "std": PIXEL_MIDPOINT, "channels": "RGB"}
    return Export(lambda model, images: model.backbone(images), inputs, ["embedding"], metadata)
