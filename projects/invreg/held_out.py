"""Verification pairs for a set that comes without any, made from identities that are not trained on.

The keys are fixed, and do not follow the run's seed: runs that are to be compared get the same pairs.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from core import rng
from projects.invreg.faces import Files, PairList
from projects.invreg.identities import People

_MOST_GENUINE_PAIRS = 3000  # As many as LFW has.
_MOST_OF_ONE_IDENTITY = 15


def choose(people: People, share: float, batch_size: int) -> np.ndarray:
    """Whether each identity is held out: a `share` of those with two or more images, and at least two.

    Nobody is, if that would leave fewer than two identities or `batch_size` images to train on.
    """
    image_counts = people.image_counts()
    eligible = np.flatnonzero(image_counts >= 2)
    count = max(2, round(share * len(eligible)))
    order = rng.permutation(rng.key(0, "identities"), len(eligible)).numpy()
    is_held = np.zeros(len(people.names), bool)
    is_held[eligible[order[:count]]] = True

    left = image_counts[~is_held]
    if len(eligible) < count or np.count_nonzero(left) < 2 or left.sum() < batch_size:
        return np.zeros_like(is_held)
    return is_held


def make_pairs(people: People) -> PairList | None:
    """Up to 3,000 genuine pairs, at most 15 of one identity, each followed by an impostor pair.

    None if the people do not allow both kinds.
    """
    genuine = _genuine_pairs(people.labels)
    if len(genuine) == 0 or np.count_nonzero(people.image_counts()) < 2:
        return None
    impostors = np.stack([genuine[:, 0], _strangers(people.labels, genuine[:, 0])], 1)
    in_turn = np.stack([genuine, impostors], 1).reshape(-1, 2)
    same = np.tile(np.array([1, 0], np.int8), len(genuine))
    return PairList(Files(people.files), in_turn, same)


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
