"""Training faces from a RecordIO file."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history, identity
from core.data.cache import cached_arrays
from core.errors import UserError
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import Faces, Records, decode_face, with_face
from projects.invreg.data.spec import roster_hash
from third_party import recordio

_log = logging.getLogger(__name__)
_SPARSE_LABELS = 400_000
"""Labels may exceed the number of records up to here, as in a sample of the largest public sets."""
_INSIGHTFACE_LABELS = 2
"""A record of InsightFace's own sets may have a second label, which training never uses."""


def read_records(path: Path, options: ConfigDict, cropper: Cropper, screen: Screen) -> tuple[Faces, str]:
    """The faces of a .rec file that pass the screen, and the spec's "roster" of their identities.

    The offsets, labels and hashes are read once, into the cache. `options` are the config's `data`.
    """
    if options.train_folds or options.min_images > 1:
        history.refuse(f"data.train_folds and data.min_images pick among folders, and not within {path}.")
    screen.layout = f"the records of {path}"
    files = [path, path.with_suffix(".idx")]
    cached = functools.partial(cached_arrays, options.cache_dir)
    offsets = cached("image-offsets", files, lambda: [{"all": recordio.image_offsets(path)}])["all"]
    if len(offsets) and recordio.has_image_after(path, int(offsets.max())):
        history.refuse(
            f"{path} has more images than its index or its header lists. "
            "Remove the .idx file, and the .rec file is scanned instead."
        )

    unhashed = Records(path, offsets, np.zeros(0, np.uint64))
    is_readable = screen.records("records", files, len(offsets), functools.partial(decode_face, unhashed))
    offsets = offsets if is_readable.all() else offsets[is_readable]  # Whole, it stays a mapped file.

    position = max(1, options.record_label)
    read_labels = functools.partial(_read_labels, path, offsets, position)
    arrays = cached(f"record-labels-{position}-{len(offsets)}", files, read_labels)
    if arrays["most"][0] > _INSIGHTFACE_LABELS and not options.record_label:
        history.refuse(
            f"The records of {path} have up to {arrays['most'][0]} labels. "
            "Say which is the identity, from 1, in data.record_label."
        )
    store = Records(path, offsets, arrays["hashes"])
    _check_labels(store, arrays["labels"])
    is_kept = with_face(store, cropper, screen)
    if not is_kept.all():
        store = Records(path, offsets[is_kept], store.image_hashes[is_kept])
    labels = np.array(arrays["labels"][is_kept], np.int64)
    image_counts = np.bincount(labels)
    roster = roster_hash(image_counts.tobytes())
    # Number 7 of another record file, or a folder of that name, is someone else.
    return Faces(store, labels, cropper, [f"{roster}:{label}" for label in range(len(image_counts))]), roster


def _read_labels(path: Path, offsets: np.ndarray, position: int) -> Iterator[dict[str, np.ndarray]]:
    """The "labels" [N] at a position from 1, the images' "hashes" [N], and the "most" labels [1]."""
    _log.info("Reading the labels of %s, once.", path)
    labels = np.empty(len(offsets), np.float32)
    hashes = np.empty(len(offsets), np.uint64)
    most = 0
    with path.open("rb", buffering=0) as file:
        for index, offset in enumerate(offsets):
            record = recordio.read_record(file, int(offset))
            if len(record.labels) < position:
                raise UserError(f"data.record_label: {path} has no label {position} at byte {offset}.")
            labels[index] = record.labels[position - 1]
            [hashes[index]] = identity.of_contents([record.data])
            most = max(most, len(record.labels))
    yield {"labels": labels, "hashes": hashes, "most": np.array([most])}


def _check_labels(store: Records, labels: np.ndarray) -> None:
    if labels.max(initial=0) > recordio.LAST_EXACT_FLOAT32:
        history.refuse(
            f"{store.path} has labels above 2²⁴, where float32 cannot tell neighbouring identities apart. "
            "Number the identities from 0, or give the faces as folders or shards."
        )
    count = recordio.identity_count(store.path) or max(len(store), _SPARSE_LABELS)
    problems = {
        "which is not a whole number": labels != np.floor(labels),
        f"outside 0 … {count - 1}": (labels < 0) | (labels >= count),
    }
    for problem, is_wrong in problems.items():
        if is_wrong.any():
            first = int(is_wrong.argmax())
            raise UserError(f"{store.name(first)} has the label {labels[first]:g}, {problem}.")
