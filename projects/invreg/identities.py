"""Training faces from folders of identities, and verification pairs made from held-out ones."""

import collections
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core import rng
from core.data import Screen, class_folders
from core.data.folders import FileList, find_splits, folders_at, scan_classes, splits_among, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from projects.invreg.faces import Files, PairList

_log = logging.getLogger(__name__)
_MOST_PAIRS, _MOST_OF_ONE = 3000, 15


class People(NamedTuple):
    """Image files, each one's identity [N], and the identities' folders."""

    files: FileList
    labels: np.ndarray
    names: list[str]

    def where(self, kept: np.ndarray) -> "People":
        """The identities for which `kept` is true, numbered anew."""
        rows = kept[self.labels]
        names = [name for name, keep in zip(self.names, kept, strict=True) if keep]
        return People(self.files.where(rows), (kept.cumsum() - 1)[self.labels[rows]], names)


def identity_folders(config: ConfigDict, folder: Path, screen: Screen) -> list[str]:
    """The folders at `data.label_level` that have `data.min_images` images."""
    names = folders_at(folder, max(1, config.data.label_level))
    class_folders.check_names(config, folder, names, "identities")
    if config.data.min_images <= 1:
        return names
    is_enough = {
        name: len([*walk(folder / name, IMAGE_SUFFIXES)]) >= config.data.min_images for name in names
    }
    screen.pass_over("identities below data.min_images", (name for name in names if not is_enough[name]))
    return [name for name in names if is_enough[name]]


def scan_people(config: ConfigDict, folder: Path, names: list[str], screen: Screen) -> People:
    """The readable images of these identities. Any in a val/ or test/ of their own are not trained on."""
    level, others = max(1, config.data.label_level), list[str]()
    files, labels = scan_classes(
        folder, names, IMAGE_SUFFIXES, ignore_others=True, level=level, others=others
    )
    screen.pass_over("images outside an identity's folder", (x for x in others if _is_image(x)))
    screen.pass_over(
        "files that are no images", (x for x in others if not _is_image(x) and Path(x).parent != folder)
    )
    paths = files.folders()
    splits = splits_among({part for path in paths for part in path.split("/")[level:]})
    scored = {name for name, split in splits.items() if split != "train"}
    kept = screen.files("images", files, decode_image)
    if scored:
        is_scored = np.array(
            [not scored.isdisjoint(file.relative_to(folder).parts[level:-1]) for file in files]
        )
        screen.pass_over("images in an identity's own val or test folder", map(str, files.where(is_scored)))
        kept &= ~is_scored
    else:
        class_folders.warn_of_deeper_level(config, folder, paths, "identities")
    return People(files.where(kept), labels[kept], names)


def _is_image(name: str) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES


def held_out_folder(folders: list[Path], split: str) -> Path | None:
    """The val/ or test/ with identities of its own that lies beside the training ones, if there is one."""
    found = (find_splits(folder).get(split) for folder in folders)
    return next((unwrapped(path)[-1] for path in found if path and folders_at(path, 1)), None)


def choose_held_out(people: People, share: float, batch_size: int) -> np.ndarray:
    """Booleans, by identity: a fixed random share of those with two or more images, and at least two.

    None are chosen if that would leave under two identities, or under a batch of images.
    """
    eligible = np.flatnonzero(np.bincount(people.labels, minlength=len(people.names)) >= 2)
    count = max(2, round(share * len(eligible)))
    is_held = np.zeros(len(people.names), bool)
    is_held[eligible[rng.permutation(rng.key(0, "identities"), len(eligible))[:count].numpy()]] = True
    if len(eligible) < count or (~is_held).sum() < 2 or (~is_held[people.labels]).sum() < batch_size:
        _log.warning("%d identities are too few to hold some out, so there is no score.", len(people.names))
        is_held[:] = False
    return is_held


def make_pairs(people: People) -> PairList | None:
    """Up to 3,000 genuine pairs and as many impostor ones, in turn, the same in every run.

    No identity has over 15 genuine pairs. None if there are not both kinds.
    """
    order = rng.permutation(rng.key(0, "faces"), len(people.labels)).tolist()
    by_identity = collections.defaultdict(list)
    for row in order:
        by_identity[people.labels[row]].append(row)
    genuine = []
    for rows in by_identity.values():
        nearest_first = (
            (rows[i], rows[i + gap]) for gap in range(1, len(rows)) for i in range(len(rows) - gap)
        )
        genuine += [pair for pair, _ in zip(nearest_first, range(_MOST_OF_ONE), strict=False)]
    if not genuine or len(by_identity) < 2:
        return None
    count = min(len(genuine), _MOST_PAIRS)
    chosen = np.array(genuine)[np.sort(rng.permutation(rng.key(0, "genuine"), len(genuine))[:count].numpy())]
    # An impostor for each: one of the rows, in the order of their identities, that are someone else's.
    by_label = np.argsort(people.labels, kind="stable")
    sizes = np.bincount(people.labels)
    own = people.labels[chosen[:, 0]]
    draws = rng.uniform(rng.key(0, "impostors"), (count,)).double().numpy()
    places = (sizes.cumsum()[own] + (draws * (len(order) - sizes[own])).astype(np.int64)) % len(order)
    impostors = np.stack([chosen[:, 0], by_label[places]], 1)
    same = np.tile(np.array([1, 0], np.int8), count)
    return PairList(Files(people.files), np.stack([chosen, impostors], 1).reshape(-1, 2), same)
