"""The verification protocol. A pair is accepted if its squared distance is below a threshold."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

FOLDS = 10
_ACCURACY_GRID, _FAR_GRID = np.arange(400) * 0.01, np.arange(4000) * 0.001


class Trials(NamedTuple):
    """Pairs' squared distances [n] between unit embeddings, and whether each shows one person."""

    distances: np.ndarray
    same: np.ndarray

    def accepted(self, same: bool, thresholds: np.ndarray | float) -> np.ndarray:
        """How many genuine or impostor pairs each threshold accepts."""
        return np.searchsorted(np.sort(self.distances[self.same == same]), thresholds, "left")

    def rate(self, same: bool, thresholds: np.ndarray | float) -> np.ndarray:
        """The true or false accept rate, which is NaN without such pairs."""
        return self.accepted(same, thresholds) / ((self.same == same).sum() or np.nan)

    def best_threshold(self) -> float:
        """The smallest of 0, 0.01, …, 3.99 that gives the highest accuracy."""
        return _ACCURACY_GRID[
            np.argmax(self.accepted(True, _ACCURACY_GRID) - self.accepted(False, _ACCURACY_GRID))
        ]

    def threshold_at(self, far: float) -> float:
        """Where the false accept rate passes `far`, interpolated on a grid of 0.001."""
        rates = self.rate(False, _FAR_GRID)
        last = int((rates <= far).sum()) - 1
        if last in (-1, len(rates) - 1):
            return _FAR_GRID[-1]
        return float(np.interp(far, rates[last : last + 2], _FAR_GRID[last : last + 2]))

    def folds(self) -> Iterator[tuple["Trials", "Trials"]]:
        """(the other nine, the held-out one) of ten contiguous folds.

        If one of those would lack genuine or impostor pairs, as with part of LFW's list, each kind is cut
        into ten instead. Otherwise a threshold would lean away from the kind that it is then tested on.
        """
        folds = np.array_split(np.arange(len(self.same)), FOLDS)
        if any(len(set(self.same[rows])) < 2 for rows in folds):
            kinds = (np.array_split(np.flatnonzero(self.same == kind), FOLDS) for kind in (True, False))
            folds = [np.concatenate(halves) for halves in zip(*kinds, strict=True)]
        for rows in filter(len, folds):
            yield Trials(*(np.delete(x, rows) for x in self)), Trials(*(x[rows] for x in self))


def unit_embeddings(views: np.ndarray) -> np.ndarray:
    """The normalised sums [N, D], in float64, of each image's raw embeddings [N, views, D]."""
    total = views.sum(1, dtype=np.float64)
    return total / np.maximum(np.linalg.norm(total, axis=1, keepdims=True), 1e-12)


def squared_distances(unit: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """[n], between the rows of `unit` that `pairs` [n, 2] names."""
    return np.square(unit[pairs[:, 0]] - unit[pairs[:, 1]]).sum(1)


def cross_validate(trials: Trials, far: float) -> dict[str, np.ndarray]:
    """Each fold's "accuracy" at its "threshold", and "tar" and "far" at its "far_threshold", as shares."""
    rows = []
    for rest, held in trials.folds():
        best, strict = rest.best_threshold(), rest.threshold_at(far)
        accuracy = np.mean((held.distances < best) == held.same)
        rows.append((accuracy, best, held.rate(True, strict), held.rate(False, strict), strict))
    return dict(zip(("accuracy", "threshold", "tar", "far", "far_threshold"), np.array(rows).T, strict=True))


def score_group(trials: Trials, far: float) -> dict[str, float]:
    """Means and population deviations over folds, in percent. A fold without genuine pairs has no TAR."""
    folds = cross_validate(trials, far)
    scores: dict[str, float] = {}
    for name in ("accuracy", "tar"):
        scores |= {name: 100 * np.nanmean(folds[name]), f"{name}_std": 100 * np.nanstd(folds[name])}
    return {name: float(value) for name, value in scores.items()} | {
        "threshold": float(folds["threshold"].mean())
    }


def score_groups(groups: Mapping[str, Trials], far: float) -> dict[str, float]:
    """One group's scores or, for several, each one's under its name and a summary of them.

    The spread is the standard deviation over G groups, with divisor G − 1. The shared threshold gives the
    false accept rate `far` on all groups' pairs together.
    """
    scores = {name: score_group(trials, far) for name, trials in groups.items()}
    pooled = Trials(*map(np.concatenate, zip(*groups.values(), strict=True)))
    if len(groups) == 1:
        return next(iter(scores.values())) | {"count": len(pooled.same)}
    results: dict[str, float] = {}
    for metric in ("accuracy", "tar"):
        values = np.array([score[metric] for score in scores.values()])
        summary = {
            metric: values.mean(),
            f"{metric}_spread": values.std(ddof=1),
            f"{metric}_worst": values.min(),
        }
        results |= {name: float(value) for name, value in summary.items()}
    results["shared_threshold"] = shared = float(pooled.threshold_at(far))
    results["count"] = len(pooled.same)
    for group, trials in groups.items():
        rates = {"shared_far": trials.rate(False, shared), "shared_frr": 1 - trials.rate(True, shared)}
        own = (
            scores[group]
            | {name: 100 * float(rate) for name, rate in rates.items()}
            | {"count": len(trials.same)}
        )
        results |= {f"{group}/{name}": value for name, value in own.items()}
    return results
