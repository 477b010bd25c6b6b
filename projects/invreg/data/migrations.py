"""Identity folders as they were read for the runs of earlier releases, which must go on as they began.

Their fingerprints count paths from the identities' own folder, and their hold-out is drawn by position.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import rng
from core.data import Screen
from core.data.folders import find_splits, folders_at, subfolders, unwrapped
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.data.split_names import splits_among
from core.datasets.scanning import scan
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import Files, person
from projects.invreg.data.identities import People
from projects.invreg.data.spec import FaceSpec


def resizes_photographs(spec: FaceSpec) -> bool:
    """Whether these are the weights of such a run, which takes any image for a crop."""
    return "roster" in spec and "refuses_photographs" not in spec


def read_people(
    chain: Sequence[Path], options: ConfigDict, screen: Screen, wanted: Collection[str] | None, scored: bool
) -> dict[str, People]:
    """The people at the end of a `layout.descent` and, if `scored`, those of any val/ and test/ along it."""
    found = {"train": chain[-1]}
    for split, folder in itertools.product(("val", "test") if scored else (), chain):
        path = find_splits(folder).get(split)
        if split not in found and path is not None and subfolders(path):
            found[split] = unwrapped(path)[-1]
    return {split: _people_in(folder, options, screen, wanted) for split, folder in found.items()}


def _people_in(folder: Path, options: ConfigDict, screen: Screen, wanted: Collection[str] | None) -> People:
    """Each folder at the label's level is an identity, even an empty one, less its own val/ or test/."""
    level = max(1, options.label_level)
    found = scan(folder, IMAGE_SUFFIXES)
    paths = [path.split("/") for path in found.folders]
    names = folders_at(folder, level)
    label_of = {name: label for label, name in enumerate(names)}
    labels = np.array([label_of.get("/".join(path[:level]), -1) for path in paths], np.int64)[found.folder_of]
    cropper = Cropper(options, is_legacy=True)
    everyone = People(Files(found.files.where(labels >= 0)), labels[labels >= 0], cropper, names)

    is_kept = np.array([wanted is None or person(name) in wanted for name in names], bool)
    if options.min_images > 1:
        is_kept &= everyone.image_counts() >= options.min_images
    people = _only(everyone, is_kept)

    files = people.inputs()
    inner_names = {name for path in files.folders() for name in path.split("/")[level:]}
    scored = {name for name, split in splits_among(inner_names).items() if split != "train"}
    is_used = np.fromiter((scored.isdisjoint(x.split("/")[level:-1]) for x in files.names()), bool)
    is_used &= screen.files("images", files, decode_image)
    return dataclasses.replace(people, store=Files(files.where(is_used)), labels=people.labels[is_used])


def divided(people: People, config: ConfigDict) -> dict[str, People]:
    """Holds out a share of those with two or more images, and at least two, unless that leaves too few."""
    image_counts = people.image_counts()
    eligible = np.flatnonzero(image_counts >= 2)
    count = max(2, round(config.data.holdout * len(eligible)))
    order = rng.permutation(rng.key(0, "identities"), len(eligible)).numpy()
    is_held = np.isin(np.arange(len(people.names)), eligible[order[:count]])
    left = image_counts[~is_held]
    if len(eligible) < count or np.count_nonzero(left) < 2 or left.sum() < config.train.batch_size:
        return {"train": people}
    return {"train": _only(people, ~is_held), "test": _only(people, is_held)}


def _only(people: People, is_kept: np.ndarray) -> People:
    """The identities for which `is_kept` [len(names)] is true, with or without images."""
    rows = is_kept[people.labels]
    labels = (is_kept.cumsum() - 1)[people.labels[rows]]
    names = list(itertools.compress(people.names, is_kept))
    return People(Files(people.inputs().where(rows)), labels, people.cropper, names)
