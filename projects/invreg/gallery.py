"""The enrolled people of --gallery. Their embeddings lie in the cache, and are searched a block at a time."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data import Screen
from core.data.cache import cached_arrays, take_rows
from core.data.folders import FileList, composed, files_in, subfolders, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.errors import UserError
from core.inference import PredictionRow, Runner
from core.storage import Workdir, tensor_files
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import Files, with_face

_log = logging.getLogger(__name__)
_ENROLLED_AT_ONCE = 8192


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


def enrol(
    config: ConfigDict,
    runner: Runner,
    root: Path,
    threshold: float,
    embed: Callable[[Any, Tensor], np.ndarray],
) -> Gallery:
    """The gallery of <person>/*.jpg or <person>.jpg under `root`. `embed` gives crops' unit embeddings."""

    def is_wrapper(folder: Path) -> bool:
        return bool(subfolders(folder)) and not files_in(folder.parent, *(f"*{x}" for x in IMAGE_SUFFIXES))

    if not root.is_dir():
        raise UserError(f"--gallery: {root} is not a folder.")
    root = unwrapped(root, is_wrapper)[-1]
    screen, cropper = Screen(config), Cropper.of(config.data)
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
            crops = torch.stack([cropper.crop(files[row]) for row in rows])
            yield {"units": runner(embed, crops.to(runner.device)).astype(np.float32)}

    digest = hashlib.sha256(repr((config.model.to_dict(), cropper.size, cropper.version)).encode())
    digest.update(Files(files).hashes(cropper.cache_dir).tobytes())
    runner(functools.partial(_add_backbone, digest))
    arrays = cached_arrays(cropper.cache_dir, f"gallery-{digest.hexdigest()[:32]}", [], chunks)
    return Gallery(files, arrays["units"], threshold)


def _add_backbone(digest: Any, model: Any) -> None:
    for tensor in model.backbone.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())


def threshold_of(flags: Mapping[str, str]) -> float:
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
        is_scored = key in summary.get("metrics", {}) and summary["weights"]["file"] == weights.name
        if is_scored and summary["weights"]["step"] == tensor_files.peek(weights).get("step"):
            _log.info("A face is named from a score of %.4f, the run's %s.", summary["metrics"][key], key)
            return summary["metrics"][key]
    raise UserError(
        f"--gallery needs a threshold, and no finished run has one for {weights}.\n"
        "Give --threshold=COSINE, such as the score_threshold that --mode=eval reports."
    )
