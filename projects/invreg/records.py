"""Training faces from a RecordIO file."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from core.data import Screen
from core.data.cache import cached_arrays
from core.errors import UserError
from projects.invreg.faces import Records, decode_face
from third_party import recordio

_log = logging.getLogger(__name__)
_SPARSE_LABELS = 400_000
"""Labels may exceed the number of records up to here, as in a sample of the largest public sets."""
_INSIGHTFACE_LABELS = 2
"""A record of InsightFace's own sets may have a second label, which training never uses."""


def read_records(path: Path, cache_dir: str, screen: Screen) -> tuple[Records, np.ndarray]:
    """The images of a .rec file that pass the screen, and their int64 labels [N].

    The offsets and the labels are read once, into the cache.
    """
    screen.layout = f"the records of {path}"
    files = [path, path.with_suffix(".idx")]
    offsets = cached_arrays(cache_dir, "image-offsets", files, functools.partial(_read_offsets, path))["all"]
    if len(offsets) and recordio.has_image_after(path, int(offsets.max())):
        advice = "Remove the .idx file, and the .rec file is scanned instead."
        screen.pass_over("files' records that the index or the header does not list", [str(path)], advice)

    store = Records(path, offsets)
    is_readable = screen.records("records", files, len(store), functools.partial(decode_face, store))
    if not is_readable.all():
        store = Records(path, offsets[is_readable])

    labels = cached_arrays(
        cache_dir, f"first-labels-{len(store)}", files, functools.partial(_read_labels, store)
    )
    if labels["most"][0] > _INSIGHTFACE_LABELS:
        screen.pass_over("files' labels after each record's first", [str(path)])
    _check_labels(store, labels["all"])
    return store, np.array(labels["all"], np.int64)


def _read_offsets(path: Path) -> Iterator[dict[str, np.ndarray]]:
    yield {"all": recordio.image_offsets(path)}


def _read_labels(store: Records) -> Iterator[dict[str, np.ndarray]]:
    """Each record's first label as "all" [N], and the most labels that any record has as "most" [1]."""
    _log.info("Reading the labels of %s, once.", store.path)
    first_labels = np.empty(len(store), np.float32)
    most = 0
    with store.path.open("rb", buffering=0) as file:
        for index, offset in enumerate(store.offsets):
            labels = recordio.read_record(file, int(offset)).labels
            first_labels[index] = labels[0]
            most = max(most, len(labels))
    yield {"all": first_labels, "most": np.array([most])}


def _check_labels(store: Records, labels: np.ndarray) -> None:
    if labels.max(initial=0) > recordio.LAST_EXACT_FLOAT32:
        _log.warning(
            "%s has labels above 2²⁴, where float32 cannot tell neighbouring identities apart.", store.path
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
