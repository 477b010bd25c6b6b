"""Scores a split of pairs: verification by LFW's protocol, as InsightFace applies it, and identification.

A genuine pair shows one person, and an impostor pair two. A pair is accepted if the squared distance between
its unit embeddings is below a threshold. TAR and FAR are the shares of genuine and of impostor pairs that
are accepted, and FRR is 1 − TAR.

Identification asks which of many enrolled people a face shows, if any.
Each person's first picture is enrolled, and their others are probes. A probe is searched for twice: among
everyone, and as a stranger, with its own person taken out of the gallery. TPIR is the share of the first
searches that give the right person above a threshold, and FPIR the share of the second that give anyone.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.data import Batch, Data
from core.inference import Runner
from core.reporting import Html, chart
from core.task import Evaluation
from projects.invreg.data.faces import PairedFaces
from projects.invreg.model import FaceModel

FOLDS = 10
# Squared distances between unit vectors lie in 0 … 4.
_ACCURACY_THRESHOLDS = np.arange(400) * 0.01
_FAR_THRESHOLDS = np.arange(4000) * 0.001
_LEAST_NORM = 1e-12
_PAIRS_AT_ONCE = 2048
_PROBES_AT_ONCE = 1024
_ROC_POINTS = 200


def evaluate(far: float, fpir: float, runner: Runner, data: Data, split: str) -> Evaluation:
    """Verifies a split's pairs at the false accept rate `far`, and identifies its people at `fpir`."""
    source = data.splits[split]
    assert isinstance(source, PairedFaces)
    embedded = runner.collect(summed_views, source, everywhere=False)
    if not embedded:  # Only rank 0 gets them.
        return Evaluation({})
    sums = embedded["sum"].numpy()
    trials = {name: Trials(distances_of(sums, x), same == 1) for name, (x, same) in source.pairs.items()}
    all_pairs = np.concatenate([pairs for pairs, _ in source.pairs.values()])
    scores = score_groups(trials, far) | {"norm": float(embedded["norm"].numpy()[all_pairs].mean())}
    searches = [search(sums, rows, names) for rows, names in source.people.values()]
    scores |= score_searches([x for x in searches if x], source.image_groups, fpir)
    return Evaluation(scores, figures={"roc": functools.partial(roc_curves, trials)})


def views_of(model: FaceModel, images: Tensor) -> Tensor:
    """Raw embeddings [B, 2, D] of each uint8 image [B, 3, S, S] and of its mirror image."""
    return torch.stack([model.embed({"image": x}) for x in (images, images.flip(-1))], 1)


def summed_views(model: FaceModel, batch: Batch) -> dict[str, Tensor]:
    """All that is needed of a face's two views: their "sum" [B, D], and their mean "norm" [B]."""
    views = views_of(model, batch["image"])
    return {"sum": views.sum(1), "norm": views.norm(dim=2).mean(1)}


def unit_rows(sums: np.ndarray) -> np.ndarray:
    """The rows [N, D] at length 1, in float64."""
    sums = sums.astype(np.float64)
    return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), _LEAST_NORM)


def distances_of(sums: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The squared distances [n] of `pairs` [n, 2] of the rows of `sums` [N, D], once those are normalised."""
    # A few thousand pairs at a time, so that the embeddings are never all in float64.
    chunks = np.array_split(pairs, 1 + len(pairs) // _PAIRS_AT_ONCE)
    differences = (unit_rows(sums[chunk[:, 0]]) - unit_rows(sums[chunk[:, 1]]) for chunk in chunks)
    return np.concatenate([np.square(x).sum(1) for x in differences])


class Trials(NamedTuple):
    """Some pairs' squared `distances` [n], and `same` [n], which is true for the genuine ones."""

    distances: np.ndarray
    same: np.ndarray

    def accepted(self, same: bool, thresholds: np.ndarray | float) -> np.ndarray:
        """How many genuine pairs (if `same`) or impostor pairs each threshold accepts."""
        return np.searchsorted(np.sort(self.distances[self.same == same]), thresholds, "left")

    def accept_rate(self, same: bool, thresholds: np.ndarray | float) -> np.ndarray:
        """TAR (if `same`) or FAR at each threshold, in 0 … 1. It is NaN without pairs of that kind."""
        return self.accepted(same, thresholds) / (np.count_nonzero(self.same == same) or np.nan)

    def best_threshold(self) -> float:
        """The smallest of 0, 0.01, …, 3.99 that gives the highest accuracy."""
        genuine = self.accepted(True, _ACCURACY_THRESHOLDS)
        impostors = self.accepted(False, _ACCURACY_THRESHOLDS)
        return _ACCURACY_THRESHOLDS[np.argmax(genuine - impostors)]

    def threshold_at(self, far: float) -> float:
        """Where FAR passes `far`, interpolated on a grid of 0.001. If it never does, the grid's end."""
        rates = self.accept_rate(False, _FAR_THRESHOLDS)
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


def score_group(trials: Trials, far: float) -> dict[str, float]:
    """The mean "accuracy" and "tar" over folds, in percent, each with its "_std"; and the mean "threshold".

    Each fold is scored with thresholds that are chosen on the other nine. The deviations have the number of
    folds as divisor. A fold without genuine pairs has no TAR.
    """
    thresholds, accuracies, tars = [], [], []
    for rest, fold in trials.folds():
        thresholds.append(rest.best_threshold())
        accuracies.append(np.mean((fold.distances < thresholds[-1]) == fold.same))
        tars.append(fold.accept_rate(True, rest.threshold_at(far)))
    scores = {}
    for name, values in (("accuracy", np.array(accuracies)), ("tar", np.array(tars))):
        scores[name] = float(100 * np.nanmean(values))
        scores[f"{name}_std"] = float(100 * np.nanstd(values))
    return scores | {"threshold": float(np.mean(thresholds))}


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
        results[f"{group}/shared_far"] = 100 * float(trials.accept_rate(False, shared_threshold))
        results[f"{group}/shared_frr"] = 100 * float(1 - trials.accept_rate(True, shared_threshold))
        results[f"{group}/count"] = len(trials.same)
    return results


def roc_curves(groups: Mapping[str, Trials]) -> list[Html]:
    """A chart of each group's true accept rate against its false accept rate."""
    curves = {}
    for name, trials in groups.items():
        impostors = np.sort(trials.distances[~trials.same])
        # Thresholds that just accept 1 … all impostor pairs, evenly spaced on the logarithmic axis.
        counts = np.unique(np.geomspace(1, len(impostors), _ROC_POINTS).astype(int))
        thresholds = np.nextafter(impostors[counts - 1], np.inf)
        log_far = np.log10(trials.accept_rate(False, thresholds))
        curves[name] = np.stack([log_far, 100 * trials.accept_rate(True, thresholds)], 1)
    return [chart("ROC: true accepts, in percent", curves, "log₁₀ of the false accept rate")]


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
    gallery = unit_rows(sums[rows[enrolled]])
    own, other = [], []
    for chunk in np.array_split(probes, 1 + len(probes) // _PROBES_AT_ONCE):
        cosines = unit_rows(sums[rows[chunk]]) @ gallery.T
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
