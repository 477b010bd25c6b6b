"""Identification: which of many enrolled people a face shows, if any.

Each person's first picture is enrolled, and their others are probes. A probe is searched for twice: among
everyone, and as a stranger, with its own person taken out of the gallery. TPIR is the share of the first
searches that give the right person above a threshold, and FPIR the share of the second that give anyone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from projects.invreg.evaluate import summary_of, unit_embeddings

_PROBES_AT_ONCE = 1024


class Searches(NamedTuple):
    """Each probe's row [n], and its cosines [n] with its `own` person and with the nearest `other` one."""

    rows: np.ndarray
    own: np.ndarray
    other: np.ndarray


def search(sums: np.ndarray, rows: np.ndarray, people: np.ndarray) -> Searches | None:
    """Searches among the `rows` [n] of embeddings [N, D] that show `people` [n]. None if they are too few."""
    _, enrolled, labels = np.unique(people, return_index=True, return_inverse=True)
    probes = np.delete(np.arange(len(rows)), enrolled)
    if len(enrolled) < 2 or len(probes) == 0:
        return None
    gallery = unit_embeddings(sums[rows[enrolled], None])
    own, other = [], []
    for chunk in np.array_split(probes, 1 + len(probes) // _PROBES_AT_ONCE):
        cosines = unit_embeddings(sums[rows[chunk], None]) @ gallery.T
        mates = np.arange(len(chunk)), labels[chunk]
        own.append(cosines[mates])
        cosines[mates] = -np.inf
        other.append(cosines.max(1))
    return Searches(rows[probes], np.concatenate(own), np.concatenate(other))


def score_searches(searches: Sequence[Searches], groups: np.ndarray, fpir: float) -> dict[str, float]:
    """Rates in percent, at the lowest threshold whose FPIR over all the searches is at most `fpir`.

    Args:
        searches: The searches among the pictures of each pair list.
        groups: [N], each row's group, or "" if it has none.
    """
    if not searches:
        return {}
    rows, own, other = map(np.concatenate, zip(*searches, strict=True))
    threshold = np.quantile(other, 1 - fpir, method="inverted_cdf")
    outcomes = {
        "rank1": own > other,
        "open_set_tpir": (own > other) & (own > threshold),
        "open_set_fpir": other > threshold,
    }
    names = sorted(set(groups[rows]) - {""})
    results = {"probes": float(len(rows))}
    for metric, outcome in outcomes.items():
        by_group = {f"{name}/{metric}": 100 * float(outcome[groups[rows] == name].mean()) for name in names}
        results |= by_group
        if len(names) > 1 and metric != "open_set_fpir":
            results |= summary_of(metric, list(by_group.values()))
        results[metric] = 100 * float(outcome.mean())
    return results
