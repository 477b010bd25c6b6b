"""Scores a frozen encoder, in percent: by a linear SVM, few-shot episodes, and retrieval of renderings."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn.functional import normalize

from core import distributed, metrics, rng
from core.data import Batch, Data, Source, augment
from core.errors import UserError
from core.inference import Runner
from core.task import Evaluation
from projects.vipformer.data.spec import ShapeSpec
from projects.vipformer.evaluate import pictures

_log = logging.getLogger(__name__)
_FEW_SHOT_C = 1.0
_QUERIES_AT_ONCE = 1024


class Labelled(NamedTuple):
    """Features [n, 2D] and their labels [n]."""

    features: np.ndarray
    labels: np.ndarray


def _joined(*parts: Labelled | None) -> Labelled:
    """The rows of those parts that there are, in their order."""
    return Labelled(*map(np.concatenate, zip(*filter(None, parts), strict=True)))


def svm_scores(train: Labelled, test: Labelled, c: float, balanced: bool = False) -> dict[str, float]:
    """Fits scikit-learn's one-versus-one linear SVC on `train`, and gives the scores of `test`.

    Args:
        c: The SVM's C, the inverse of its regularisation strength.
        balanced: Weighs each class by the inverse of its size.
    """
    from sklearn.metrics import accuracy_score, f1_score, recall_score
    from sklearn.svm import SVC

    if len(np.unique(train.labels)) < 2:
        raise UserError("The probe's training shapes are all of one class. Add more, or set data.probe=none.")
    svm = SVC(C=c, kernel="linear", class_weight="balanced" if balanced else None)
    predicted = svm.fit(train.features, train.labels).predict(test.features)
    fractions = {
        "top1": accuracy_score(test.labels, predicted),
        "balanced_top1": recall_score(test.labels, predicted, labels=np.unique(test.labels), average="macro"),
        "macro_f1": f1_score(test.labels, predicted, average="macro"),
    }
    return {name: 100 * float(fraction) for name, fraction in fractions.items()}


def probe(config: ConfigDict, splits: dict[str, Labelled], choices: Sequence[float]) -> dict[str, float]:
    """The linear probe's `svm_scores`, and the chosen C as "svm_c".

    It scores "test" after fitting on "probe" and any "val". Without "test", it scores "val". Of the `choices`
    of C, it takes the first that scores best on "val" by `eval.best` or, without "val", the first.
    """
    train, val, test = splits["probe"], splits.get("val"), splits.get("test")
    balanced = config.train.balance == "weights"
    c = choices[0]
    if val is not None and (test is None or len(choices) > 1):
        by_choice = {choice: svm_scores(train, val, choice, balanced) for choice in choices}
        c = max(choices, key=lambda choice: by_choice[choice][config.eval.best or "top1"])
    scores = by_choice[c] if test is None else svm_scores(_joined(train, val), test, c, balanced)
    return scores | {"svm_c": float(c)}


def few_shot(pool: Labelled, ways: int, shots: int, queries: int, episodes: int) -> list[float]:
    """The SVM's accuracy in each episode. The episodes are the same in every run.

    An episode draws `ways` classes from the pool and, of each, `shots` support shapes and `queries` others.
    There are no episodes if fewer than `ways` classes have that many shapes.
    """
    classes = np.flatnonzero(np.bincount(pool.labels) >= shots + queries)
    if len(classes) < ways:
        return []
    accuracies = []
    for episode in range(episodes):
        key = rng.key(0, "episode", ways, shots, episode)
        chosen = classes[rng.permutation(key, len(classes))[:ways].numpy()]
        shuffled = rng.permutation(rng.fold(key, "shapes"), len(pool.labels)).numpy()
        rows = np.stack([shuffled[pool.labels[shuffled] == label][: shots + queries] for label in chosen])
        support, query = rows[:, :shots].ravel(), rows[:, shots:].ravel()
        # Both sets are standardised with the statistics of the support set.
        mean, deviation = pool.features[support].mean(0), pool.features[support].std(0)
        scale = np.where(deviation > 0, deviation, 1)
        train, test = (Labelled((pool.features[x] - mean) / scale, pool.labels[x]) for x in (support, query))
        accuracies.append(svm_scores(train, test, _FEW_SHOT_C)["top1"])
    return accuracies


def retrieval(clouds: Tensor, images: Tensor) -> dict[str, float]:
    """How often a cloud's own image is its nearest by cosine similarity, and among its ten nearest.

    Args:
        clouds, images: The projections [n, D] of n shapes, in the same order.
    """
    gallery = normalize(images).T
    hits = []
    for rows in torch.arange(len(clouds)).split(_QUERIES_AT_ONCE):
        similarities = clouds[rows] @ gallery
        hits.append(torch.stack([metrics.accuracy(similarities, rows, k) for k in (1, 10)], 1))
    top1, top10 = torch.cat(hits).double().mean(0).tolist()
    return {"retrieval_top1": top1, "retrieval_top10": top10, "count": len(clouds)}


def evaluate(config: ConfigDict, runner: Runner, data: Data, split: str) -> Evaluation:
    """Retrieval on "test_pairs", the probe on "val", and on "test" the probe and the few-shot episodes."""
    if split == "test_pairs":
        return _retrieve_split(runner, data.splits[split], config.eval.points)
    probed = probe_split(config, runner, data, split)
    scores = dict(probed.metrics) | {"count": len(data.splits[split])}
    if split == "test" and config.eval.episodes:
        # As upstream does, it draws the episodes from the labelled training shapes.
        sources = [data.splits[name] for name in ("probe", "val") if name in data.splits]
        pool = _joined(*(_features(runner, source, config.eval.few_shot_points) for source in sources))
        scores |= distributed.from_main(lambda: _few_shot_scores(config.eval, pool))
    return Evaluation(scores, figures=probed.figures)


def probe_split(config: ConfigDict, runner: Runner, data: Data, split: str) -> Evaluation:
    """The probe on "val" or "test". All processes extract features, and rank 0 alone fits the SVM."""
    features = {
        name: _features(runner, source, config.eval.points)
        for name, source in data.splits.items()
        if name in ("probe", "val", split)
    }
    # A fold must choose nothing.
    choices = config.eval.svm_c[:1] if "fold" in data.spec else config.eval.svm_c
    scored = features[split]
    classes = cast(ShapeSpec, data.spec)["probe_classes"]
    figures = {"map": lambda: [pictures.embedding_map(split, scored.features, scored.labels, classes)]}
    return Evaluation(distributed.from_main(lambda: probe(config, features, choices)), figures=figures)


def _features(runner: Runner, source: Source, points: int) -> Labelled:
    """The features of each cloud's first `points`. They are collected on rank 0, and are empty elsewhere."""

    def encode(model: Any, batch: Batch) -> Batch:
        return {"features": model.point(batch["points"][:, :points]), "labels": batch["label"]}

    collected = runner.collect(encode, source, everywhere=False)
    if not collected:
        return Labelled(np.empty(0), np.empty(0))
    return Labelled(collected["features"].numpy(), collected["labels"].numpy())


def _few_shot_scores(options: ConfigDict, pool: Labelled) -> dict[str, float]:
    """The mean and deviation of the accuracy for each kind of episode. `options` are `config.eval`."""
    scores = {}
    for ways, shots in itertools.product(options.ways, options.shots):
        name = f"{ways}way_{shots}shot"
        accuracies = few_shot(pool, ways, shots, options.queries, options.episodes)
        if accuracies:
            scores[name] = float(np.mean(accuracies))
            scores[f"{name}_std"] = float(np.std(accuracies))
        else:
            needed = shots + options.queries
            _log.warning("No %s score: fewer than %d classes have %d shapes.", name, ways, needed)
    return scores


def _retrieve_split(runner: Runner, source: Source, points: int) -> Evaluation:
    def project(model: Any, batch: Batch) -> Batch:
        return {
            "clouds": model.point.projection(model.point(batch["points"][:, :points])),
            "images": model.image.projection(model.image(augment.normalize(batch["image"]))),
        }

    collected = runner.collect(project, source, everywhere=False)
    if not collected:  # Only rank 0 has them.
        return Evaluation({})
    figures = {"retrievals": lambda: [pictures.retrievals(source, **collected)]}
    return Evaluation(retrieval(**collected), figures=figures)
