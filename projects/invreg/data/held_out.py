"""Verification pairs for a set that comes without any, made from identities that are not trained on.

The keys are fixed, and do not follow the run's seed: runs that are to be compared get the same pairs.
"""

import collections
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from core import rng
from core.data import identity
from core.data.splitting import Holdout, held_out
from projects.invreg.data.faces import Files, PairList, person
from projects.invreg.data.identities import People

_log = logging.getLogger(__name__)
_FEWEST_PEOPLE = 4  # Two to train on, and two to verify.
_MOST_ADDED = 8
_MOST_GENUINE_PAIRS = 3000  # As many as LFW has.
_MOST_OF_ONE_IDENTITY = 15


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
    hashes = identity.of_files(people.files, config.data.cache_dir)
    names = np.array([person(name) for name in people.names], object)[people.labels]
    is_held = held_out(Holdout(config.data.holdout), len(hashes), hashes, groups=names)
    for _ in range(_MOST_ADDED):
        if not _allow_pairs(np.bincount(people.labels[is_held])):
            rest = np.flatnonzero(~is_held)
            is_held[rest] = held_out(Holdout(), len(rest), hashes[rest], groups=names[rest])
    return {"train": people.where(~is_held), "test": people.where(is_held)}


def _allow_pairs(image_counts: np.ndarray) -> bool:
    """Whether people with so many images each give both genuine and impostor pairs."""
    return bool(np.count_nonzero(image_counts) >= 2 and image_counts.max() >= 2)


def make_pairs(people: People) -> PairList | None:
    """Up to 3,000 genuine pairs, at most 15 of one identity, each followed by an impostor pair.

    None if the people do not allow both kinds.
    """
    if not _allow_pairs(people.image_counts()):
        return None
    genuine = _genuine_pairs(people.labels)
    impostors = np.stack([genuine[:, 0], _strangers(people.labels, genuine[:, 0])], 1)
    in_turn = np.stack([genuine, impostors], 1).reshape(-1, 2)
    same = np.tile(np.array([1, 0], np.int8), len(genuine))
    shown = np.array(people.names, object)[people.labels]
    return PairList(Files(people.files), in_turn, same, frozenset(map(person, people.names)), shown)


def _genuine_pairs(labels: np.ndarray) -> np.ndarray:
    """Pairs [n, 2] of rows that have one label, with each identity's pairs together."""
    rows_by_identity = collections.defaultdict(list)
    for row in rng.permutation(rng.key(0, "faces"), len(labels)).tolist():
        rows_by_identity[labels[row]].append(row)
    pairs: list[tuple[int, int]] = []
    for rows in rows_by_identity.values():
        pairs += itertools.islice(_neighbours_first(rows), _MOST_OF_ONE_IDENTITY)
    chosen = rng.permutation(rng.key(0, "genuine"), len(pairs))[:_MOST_GENUINE_PAIRS].numpy()
    return np.array(pairs)[np.sort(chosen)]


def _neighbours_first(rows: Sequence[int]) -> Iterator[tuple[int, int]]:
    """All pairs of the rows, in an order whose first few already use many different rows."""
    for gap in range(1, len(rows)):
        yield from zip(rows, rows[gap:], strict=False)


def _strangers(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of `rows` [n], a uniformly drawn row that has another label."""
    sorted_rows = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    own = labels[rows]
    # In sorted order the others' rows begin where the identity's own end, and wrap around.
    draws = rng.uniform(rng.key(0, "impostors"), (len(rows),)).double().numpy()
    steps = (draws * (len(labels) - counts[own])).astype(np.int64)
    return sorted_rows[(counts.cumsum()[own] + steps) % len(labels)]
