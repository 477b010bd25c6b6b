"""Decides what data without splits is when weights are scored on it: their training set, or a test set."""

import contextlib
import hashlib
import logging
from pathlib import Path

import numpy as np

from core.data.folders import FileList, composed
from core.data.packed import read_bytes
from core.errors import UserError
from projects.classification.layouts.listing import Listing
from projects.classification.spec import ImageSpec

_log = logging.getLogger(__name__)
_SAMPLED_FILES = 32


def as_training_or_test(listing: Listing, signature: list[int] | str, spec: ImageSpec | None) -> Listing:
    """The listing, whose only split is "train", as it is or with all of it as "test".

    It stays a training set, of which a part will be held out, for a new run and for the weights that were
    trained on it.

    Args:
        signature: What the spec keeps as "unsplit": the sizes of the class folders, or a hash of the names.
        spec: That of the weights that are being scored, if any are.
    """
    files = listing.splits["train"].files
    if spec is None:
        return listing._replace(unsplit=signature, unsplit_sample=_sample_of(files))
    sample = spec.get("unsplit_sample", [])
    found = _count_found(sample, files)
    if spec.get("unsplit") == signature and found == len(sample):
        _log.info("These are taken for the weights' own training images, so only their hold-out is scored.")
        return listing._replace(unsplit=signature, unsplit_sample=sample)
    if found:
        _log.warning(
            "All of these images are scored as a test set, but they include about %.0f%% of those that the "
            "run trained and validated on, which flatters its scores.",
            100 * found / len(sample),
        )
    return Listing({"test": listing.splits["train"]}, listing.classes)


def _sample_of(files: FileList) -> list[str]:
    """For some evenly spaced files, a hash of the name followed by a hash of the content."""
    rows = np.unique(np.linspace(0, len(files) - 1, _SAMPLED_FILES).astype(int))
    return [f"{_name_hash(files[row])}:{_content_hash(files[row])}" for row in rows]


def _count_found(sample: list[str], files: FileList) -> int:
    """How many of the sampled files are among these, in any folder."""
    if not sample:
        return 0
    name_hashes = {entry.partition(":")[0] for entry in sample}
    namesakes = [file for file in files if _name_hash(file) in name_hashes]
    present = {f"{_name_hash(file)}:{_content_hash(file)}" for file in namesakes}
    return sum(entry in present for entry in sample)


def _name_hash(file: Path) -> str:
    return _hash(composed(file.name).encode(errors="replace"))


def _content_hash(file: Path) -> str:
    with contextlib.suppress(OSError, UserError):  # Whoever decodes the image reports that.
        return _hash(read_bytes(file))
    return ""


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
