"""Faces that are files, by identity: from folders of identities, or from a table."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.folders import FileList
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.datasets import Manifest, read_manifest
from core.errors import UserError, abridge
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import FaceFiles, Files, person, with_face
from projects.invreg.data.layout import pointing_to_scripts
from projects.invreg.data.spec import roster_hash


class People(NamedTuple):
    """Image files by identity.

    Attributes:
        files: The N images.
        labels: [N], each image's position in `names`.
        names: The identities, such as "ann" or, at `data.label_level=2`, "east/ann".
    """

    files: FileList
    labels: np.ndarray
    names: list[str]

    def where(self, is_kept: np.ndarray) -> "People":
        """The images for which `is_kept` [N] is true, with identities numbered in order of appearance."""
        present, first_rows, labels = np.unique(self.labels[is_kept], return_index=True, return_inverse=True)
        order = first_rows.argsort()
        return People(
            self.files.where(is_kept), order.argsort()[labels], [self.names[x] for x in present[order]]
        )

    def without(self, is_left_out: np.ndarray, what: str, screen: Screen) -> "People":
        """Without the identities for which `is_left_out` [len(names)] is true. The screen is told of them."""
        screen.pass_over(what, [self.names[label] for label in np.flatnonzero(is_left_out)])
        return self.where(~is_left_out[self.labels])

    def image_counts(self) -> np.ndarray:
        """How many images each identity has."""
        return np.bincount(self.labels, minlength=len(self.names))

    def roster(self) -> str:
        """The spec's hash of who they are."""
        return roster_hash(repr(self.names).encode())

    def source(self, cropper: Cropper) -> FaceFiles:
        """Their faces."""
        return FaceFiles(Files(self.files), self.labels, cropper, self.names)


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
        people = _with_namesakes_settled(part, options)
        is_rare = people.image_counts() < options.min_images
        by_split[split] = people.without(is_rare, "identities below data.min_images", screen)
    return by_split


def _with_namesakes_settled(manifest: Manifest, options: ConfigDict) -> People:
    """day1/ann and day2/ann may be one person, where east/001 and west/001 may be two."""
    people = People(manifest.files, manifest.labels, manifest.classes).where(np.ones(len(manifest), bool))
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
    return people._replace(labels=first_alike[people.labels]).where(np.ones(len(manifest), bool))
