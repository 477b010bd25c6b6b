"""Faces that are files, by identity: from folders of identities, or from a table; and their hold-out."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.folders import FileList
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.data.splitting import Holdout, held_out
from core.datasets import read_manifest
from core.errors import UserError, abridge
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import Faces, Files, person, with_face
from projects.invreg.data.layout import pointing_to_scripts
from projects.invreg.data.spec import roster_hash

_log = logging.getLogger(__name__)
_FEWEST_PEOPLE = 4  # Two to train on, and two to verify.
_MOST_ADDED = 8


@dataclasses.dataclass(frozen=True)
class People(Faces):
    """Faces that are files. Their `names` are such as "ann" or, at `data.label_level=2`, "east/ann"."""

    store: Files

    def inputs(self) -> FileList:
        return self.store.files

    def manifest_row(self, index: int) -> dict[str, object]:
        return {"file": self.store.fetch(index), "label": self.names[self.labels[index]]}

    def where(self, is_kept: np.ndarray) -> "People":
        """The images for which `is_kept` [N] is true, with identities numbered in order of appearance."""
        present, first_rows, labels = np.unique(self.labels[is_kept], return_index=True, return_inverse=True)
        order = first_rows.argsort()
        names = [self.names[label] for label in present[order]]
        return People(Files(self.inputs().where(is_kept)), order.argsort()[labels], self.cropper, names)

    def without(self, is_left_out: np.ndarray, what: str, screen: Screen) -> "People":
        """Without the identities for which `is_left_out` [len(names)] is true. The screen is told of them."""
        screen.pass_over(what, [self.names[label] for label in np.flatnonzero(is_left_out).tolist()])
        return self.where(~is_left_out[self.labels])

    def image_counts(self) -> np.ndarray:
        """How many images each identity has."""
        return np.bincount(self.labels, minlength=len(self.names))

    def roster(self) -> str:
        """The spec's hash of who they are."""
        return roster_hash(repr(self.names).encode())


def read_people(
    options: ConfigDict, root: Path, ignore: Sequence[str], cropper: Cropper, screen: Screen
) -> dict[str, People]:
    """The people of each split that the data names. Without any, all are in "train".

    Args:
        options: From `configs.table_options`.
        ignore: Patterns of the files that are read in other ways, as in `data.ignore`.
    """
    with pointing_to_scripts():
        manifest = read_manifest(options, root, IMAGE_SUFFIXES, screen, kind="identities", ignore=ignore)
    screen.pass_over("images without an identity", manifest.files.where(manifest.labels < 0).paths())
    manifest = manifest.where(manifest.labels >= 0)
    manifest = manifest.where(screen.files("images", manifest.files, decode_image))
    manifest = manifest.where(with_face(Files(manifest.files), cropper, screen))
    by_split = {}
    for split, part in manifest.by_split().items():
        people = People(Files(part.files), part.labels, cropper, part.classes)
        people = _with_namesakes_settled(people.where(np.ones(len(people), bool)), options)
        is_rare = people.image_counts() < options.min_images
        by_split[split] = people.without(is_rare, "identities below data.min_images", screen)
    return by_split


def _with_namesakes_settled(people: People, options: ConfigDict) -> People:
    """day1/ann and day2/ann may be one person, where east/001 and west/001 may be two."""
    is_literal = options.label_spelling == "keep"
    keys = [name.rpartition("/")[2] if is_literal else person(name) for name in people.names]
    alike = collections.defaultdict(list)
    for label, key in enumerate(keys):
        alike[key].append(label)
    repeated = [" and ".join(people.names[x] for x in labels) for labels in alike.values() if len(labels) > 1]
    if not repeated or options.namesakes == "different":
        return people
    if not options.namesakes:
        raise UserError(
            f"Each of these may be one person or several: {abridge(repeated)}.\n"
            "Set data.namesakes to same for one, or to different for several."
        )
    first_alike = np.array([alike[key][0] for key in keys])
    return dataclasses.replace(people, labels=first_alike[people.labels]).where(np.ones(len(people), bool))


def divided(people: People, config: ConfigDict) -> dict[str, People]:
    """Those to "train" on, and about a share `data.holdout` of the people to "test" on.

    A person's side follows from their name, and people who share a picture are on one side. Where the share
    allows no pairs, the next people in line are added. A set that cannot spare any has no "test".
    """
    counts = people.image_counts()
    spared = max(config.data.holdout * counts.sum(), np.sort(counts)[-2:].sum())
    if len(counts) < _FEWEST_PEOPLE or counts.max() < 2 or counts.sum() - spared < config.train.batch_size:
        _log.warning("%d identities are too few to hold some out.", len(counts))
        return {"train": people}
    hashes, names = people.store.hashes(config.data.cache_dir), people.groups()
    is_held = held_out(Holdout(config.data.holdout), len(hashes), hashes, groups=names)
    for _ in range(_MOST_ADDED):
        if not allow_pairs(np.bincount(people.labels[is_held])):
            rest = np.flatnonzero(~is_held)
            is_held[rest] = held_out(Holdout(), len(rest), hashes[rest], groups=names[rest])
    return {"train": people.where(~is_held), "test": people.where(is_held)}


def allow_pairs(image_counts: np.ndarray) -> bool:
    """Whether people with so many images each give both genuine and impostor pairs."""
    return bool(np.count_nonzero(image_counts) >= 2 and image_counts.max() >= 2)
