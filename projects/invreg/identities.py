"""Training faces from folders of identities."""

import collections
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.data import Screen
from core.data.folders import FileList, scan_classes, splits_among, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.errors import abridge
from projects.invreg.spec import roster_hash

_log = logging.getLogger(__name__)


class People(NamedTuple):
    """Image files by identity.

    Attributes:
        files: The N images.
        labels: [N], each image's position in `names`.
        names: The identities' folders, relative to `files.root`.
    """

    files: FileList
    labels: np.ndarray
    names: list[str]

    def where(self, is_kept: np.ndarray) -> "People":
        """The identities for which `is_kept` [len(names)] is true, numbered anew."""
        rows = is_kept[self.labels]
        new_labels = is_kept.cumsum() - 1
        names = [name for name, keep in zip(self.names, is_kept, strict=True) if keep]
        return People(self.files.where(rows), new_labels[self.labels[rows]], names)

    def image_counts(self) -> np.ndarray:
        """How many images each identity has."""
        return np.bincount(self.labels, minlength=len(self.names))

    def roster(self) -> str:
        """The spec's hash of who they are."""
        return roster_hash(repr(self.names).encode())


def own_name(folder: str) -> str:
    """The last part of an identity's folder, such as "ann" for "east/ann"."""
    return folder.rpartition("/")[2]


def with_enough_images(folder: Path, names: Sequence[str], least: int, screen: Screen) -> list[str]:
    """Those of the identities' folders, `names` in `folder`, that have at least so many images."""
    if least <= 1:
        return list(names)
    counts = {name: len(list(walk(folder / name, IMAGE_SUFFIXES))) for name in names}
    screen.pass_over("identities below data.min_images", [name for name in names if counts[name] < least])
    return [name for name in names if counts[name] >= least]


def scan_people(folder: Path, names: list[str], level: int, screen: Screen) -> People:
    """The images that pass the screen, of the identities whose folders `names` lie `level` below `folder`.

    Images in an identity's own val/ or test/ are left out.
    """
    others: list[str] = []
    files, labels = scan_classes(
        folder, names, IMAGE_SUFFIXES, ignore_others=True, level=level, others=others
    )
    screen.pass_over("images outside an identity's folder", filter(_is_image, others))
    # Lists and notes usually lie beside the identities, and need no mention.
    not_images = [file for file in others if not _is_image(file) and Path(file).parent != folder]
    screen.pass_over("files that are no images", not_images)

    is_readable = screen.files("images", files, decode_image)
    is_held_out = _in_scored_subfolder(files, level)
    if is_held_out.any():
        screen.pass_over("images in an identity's own val or test folder", map(str, files.where(is_held_out)))
    is_kept = is_readable & ~is_held_out
    people = People(files.where(is_kept), labels[is_kept], names)

    empty = [names[label] for label in np.flatnonzero(people.image_counts() == 0)]
    screen.pass_over("folders without a usable image", empty)
    _warn_of_namesakes(folder, names, level)
    return people


def _is_image(name: str) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES


def _in_scored_subfolder(files: FileList, level: int) -> np.ndarray:
    """[N], whether a folder between each image and its identity's folder is named like val or test."""
    inner_names = {part for folder in files.folders() for part in folder.split("/")[level:]}
    scored = {name for name, split in splits_among(inner_names).items() if split != "train"}
    if not scored:
        return np.zeros(len(files), bool)
    return np.array([not scored.isdisjoint(file.relative_to(files.root).parts[level:-1]) for file in files])


def _warn_of_namesakes(folder: Path, names: Sequence[str], level: int) -> None:
    """For layouts such as <session>/<identity>/, in which one person would become several identities."""
    counts = collections.Counter(map(own_name, names))
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        _log.warning(
            "At data.label_level=%d, %s has %d names in more than one folder: %s. "
            "Each folder is taken for another person. If they are the same, merge the folders.",
            level,
            folder,
            len(repeated),
            abridge(repeated),
        )
