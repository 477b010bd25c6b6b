"""LFW's verification protocol, as InsightFace applies it.

A genuine pair shows one person, and an impostor pair two. A pair is accepted if the squared distance between
its unit embeddings is below a threshold. TAR and FAR are the shares of genuine and of impostor pairs that
are accepted, and FRR is 1 − TAR.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

FOLDS = 10
# Squared distances between unit vectors lie in 0 … 4.
_ACCURACY_THRESHOLDS = np.arange(400) * 0.01
_FAR_THRESHOLDS = np.arange(4000) * 0.001
_LEAST_NORM = 1e-12


class Trials(NamedTuple):
    """Some pairs' squared `distances` [n], and `same` [n], which is true for the genuine ones."""

    distances: np.ndarray
    same: np.ndarray

    def accepted(self, same: bool, thresholds: np.ndarray | float) -> np.ndarray:
        """How many genuine pairs (if `same`) or impostor pairs each threshold accepts."""
        return np.searchsorted(np.sort(self.distances[self.same == same]), thresholds, "left")

    def true_accept_rate(self, thresholds: np.ndarray | float) -> np.ndarray:
        """TAR at each threshold, in 0 … 1. It is NaN without genuine pairs."""
        return self._accept_rate(True, thresholds)

    def false_accept_rate(self, thresholds: np.ndarray | float) -> np.ndarray:
        """FAR at each threshold, in 0 … 1. It is NaN without impostor pairs."""
        return self._accept_rate(False, thresholds)

    def _accept_rate(self, same: bool, thresholds: np.ndarray | float) -> np.ndarray:
        count = (self.same == same).sum()
        if count == 0:
            return np.full(np.shape(thresholds), np.nan)
        return self.accepted(same, thresholds) / count

    def best_threshold(self) -> float:
        """The smallest of 0, 0.01, …, 3.99 that gives the highest accuracy."""
        genuine = self.accepted(True, _ACCURACY_THRESHOLDS)
        impostors = self.accepted(False, _ACCURACY_THRESHOLDS)
        return _ACCURACY_THRESHOLDS[np.argmax(genuine - impostors)]

    def threshold_at(self, far: float) -> float:
        """Where FAR passes `far`, interpolated on a grid of 0.001. If it never does, the grid's end."""
        rates = self.false_accept_rate(_FAR_THRESHOLDS)
        within_target = int((rates <= far).sum())
        if within_target in (0, len(rates)):
            return _FAR_THRESHOLDS[-1]
        crossing = slice(within_target - 1, within_target + 1)
        return float(np.interp(far, rates[crossing], _FAR_THRESHOLDS[crossing]))

    def folds(self) -> Iterator[tuple["Trials", "Trials"]]:
        """For each of ten contiguous folds: the pairs of the other nine, and its own.

        If a fold would lack genuine or impostor pairs, as with a list that is sorted by kind, each kind is
        cut into ten instead. Otherwise a threshold would lean away from the kind that it is then tested on.
        """
        folds = np.array_split(np.arange(len(self.same)), FOLDS)
        if any(len(set(self.same[rows])) < 2 for rows in folds):
            genuine = np.array_split(np.flatnonzero(self.same), FOLDS)
            impostors = np.array_split(np.flatnonzero(np.logical_not(self.same)), FOLDS)
            folds = [np.concatenate(halves) for halves in zip(genuine, impostors, strict=True)]
        for rows in folds:
            if len(rows):
                rest = Trials(np.delete(self.distances, rows), np.delete(self.same, rows))
                yield rest, Trials(self.distances[rows], self.same[rows])


def unit_embeddings(views: np.ndarray) -> np.ndarray:
    """The normalised sums [N, D], in float64, of each image's raw embeddings [N, views, D]."""
    total = views.sum(1, dtype=np.float64)
    return total / np.maximum(np.linalg.norm(total, axis=1, keepdims=True), _LEAST_NORM)


def squared_distances(unit: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The squared distances [n] between the rows of `unit` [N, D] that `pairs` [n, 2] names."""
    return np.square(unit[pairs[:, 0]] - unit[pairs[:, 1]]).sum(1)


def cross_validate(trials: Trials, far: float) -> dict[str, np.ndarray]:
    """Scores each fold with thresholds that are chosen on the other nine.

    Returns:
        A value for each fold: "accuracy" at the "threshold" of the best accuracy, and "tar" and "far" at
        the "far_threshold" that gives `far`. Rates are between 0 and 1.
    """
    rows = []
    for rest, fold in trials.folds():
        threshold = rest.best_threshold()
        far_threshold = rest.threshold_at(far)
        is_accepted = fold.distances < threshold
        rows.append(
            {
                "accuracy": np.mean(is_accepted == fold.same),
                "threshold": threshold,
                "tar": fold.true_accept_rate(far_threshold),
                "far": fold.false_accept_rate(far_threshold),
                "far_threshold": far_threshold,
            }
        )
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def score_group(trials: Trials, far: float) -> dict[str, float]:
    """The mean "accuracy" and "tar" over folds, in percent, each with its "_std"; and the mean "threshold".

    The deviations have the number of folds as divisor. A fold without genuine pairs has no TAR.
    """
    folds = cross_validate(trials, far)
    scores = {}
    for name in ("accuracy", "tar"):
        scores[name] = float(100 * np.nanmean(folds[name]))
        scores[f"{name}_std"] = float(100 * np.nanstd(folds[name]))
    scores["threshold"] = float(folds["threshold"].mean())
    return scores


def summary_of(metric: str, values: Sequence[float]) -> dict[str, float]:
    """The mean of G groups' values, their "_spread" (the deviation with divisor G − 1), and the "_worst"."""
    spread = float(np.std(values, ddof=1))
    return {metric: float(np.mean(values)), f"{metric}_spread": spread, f"{metric}_worst": min(values)}


def score_groups(groups: Mapping[str, Trials], far: float) -> dict[str, float]:
    """One group's scores or, for several, each one's as "<group>/<metric>" and a summary of them.

    The shared threshold gives the false accept rate `far` on all groups' pairs together. As a cosine, it is
    the "score_threshold".
    """
    pooled = Trials(*map(np.concatenate, zip(*groups.values(), strict=True)))
    shared_threshold = float(pooled.threshold_at(far))
    overall = {"score_threshold": 1 - shared_threshold / 2, "count": len(pooled.same)}
    if len(groups) == 1:
        return score_group(pooled, far) | overall

    by_group = {name: score_group(trials, far) for name, trials in groups.items()}
    results: dict[str, float] = {}
    for metric in ("accuracy", "tar"):
        results |= summary_of(metric, [scores[metric] for scores in by_group.values()])
    results |= {"shared_threshold": shared_threshold} | overall

    for group, trials in groups.items():
        for metric, value in by_group[group].items():
            results[f"{group}/{metric}"] = value
        results[f"{group}/shared_far"] = 100 * float(trials.false_accept_rate(shared_threshold))
        results[f"{group}/shared_frr"] = 100 * float(1 - trials.true_accept_rate(shared_threshold))
        results[f"{group}/count"] = len(trials.same)
    return results
