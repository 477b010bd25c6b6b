"""Measures of a frozen encoder, in percent: a linear SVM, few-shot episodes, and retrieval of renderings."""

import itertools
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn.functional import normalize

from core import distributed, metrics, rng
from core.data import Batch, Data, Source, augment
from core.errors import UserError
from core.inference import Runner
from projects.vipformer import pictures

_log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """Features [n, 2D] and their labels [n]."""

    features: np.ndarray
    labels: np.ndarray

    def join(self, other: "Labelled | None") -> "Labelled":
        return self if other is None else Labelled(*map(np.concatenate, zip(self, other, strict=True)))


def svm_accuracy(train: Labelled, test: Labelled, c: float) -> float:
    """Of scikit-learn's one-versus-one linear SVC, on unscaled features."""
    from sklearn.svm import SVC

    if len(np.unique(train.labels)) < 2:
        raise UserError(
            "The probe's training shapes are all of one class. Give it more, or set data.probe=none."
        )
    return 100 * float(SVC(C=c, kernel="linear").fit(*train).score(*test))


def probe(
    train: Labelled, val: Labelled | None, test: Labelled | None, choices: tuple[float, ...]
) -> dict[str, float]:
    """Chooses C on `val` (the first of equals), and scores that or, refitted with it, `test`."""
    searched = val is not None and (test is None or len(choices) > 1)
    scores = [svm_accuracy(train, val, c) for c in choices] if val is not None and searched else [0.0]
    c = float(choices[int(np.argmax(scores))])
    return {"top1": max(scores) if test is None else svm_accuracy(train.join(val), test, c), "svm_c": c}


def few_shot(pool: Labelled, ways: int, shots: int, queries: int, episodes: int) -> list[float]:
    """The accuracy of each episode, whose features are standardised by its support set and given to the SVM.

    The episodes are the same in every run. There are none if fewer than `ways` classes have enough shapes.
    """
    classes = np.flatnonzero(np.bincount(pool.labels) >= shots + queries)
    scores = []
    for episode in range(episodes if len(classes) >= ways else 0):
        key = rng.key(0, "episode", ways, shots, episode)
        order = rng.permutation(rng.fold(key, "shapes"), len(pool.labels)).numpy()
        chosen = classes[rng.permutation(key, len(classes))[:ways].numpy()]
        rows = np.stack([order[pool.labels[order] == label][: shots + queries] for label in chosen])
        support, query = rows[:, :shots].ravel(), rows[:, shots:].ravel()
        mean, spread = pool.features[support].mean(0), pool.features[support].std(0)
        sets = (
            Labelled((pool.features[x] - mean) / np.where(spread > 0, spread, 1), pool.labels[x])
            for x in (support, query)
        )
        scores.append(svm_accuracy(next(sets), next(sets), 1.0))
    return scores


def retrieval(clouds: Tensor, images: Tensor) -> dict[str, float]:
    """How often a cloud's own image is the nearest by cosine, or among the ten nearest. Both are [n, D]."""
    gallery, hits = normalize(images).T, []
    for rows in torch.arange(len(clouds)).split(1024):
        hits.append(torch.stack([metrics.accuracy(clouds[rows] @ gallery, rows, k) for k in (1, 10)], 1))
    top1, top10 = torch.cat(hits).double().mean(0).tolist()
    return {"retrieval_top1": top1, "retrieval_top10": top10, "count": len(clouds)}


def _features(runner: Runner, source: Source, points: int) -> Labelled:
    """On rank 0, which alone fits the probes. The others' are empty."""
    found = runner.collect(
        lambda model, b: {"h": model.point(b["points"][:, :points]), "y": b["label"]},
        source,
        everywhere=False,
    )
    return Labelled(*(found.get(name, torch.empty(0)).numpy() for name in "hy"))


def probe_split(config: ConfigDict, runner: Runner, data: Data, split: str) -> dict[str, Any]:
    """The probe on "val" or "test". All processes extract features, and rank 0 alone fits."""
    names = [name for name in ("probe", "val", split) if name in data.splits]
    found = {name: _features(runner, data.splits[name], config.eval.points) for name in dict.fromkeys(names)}
    scores = distributed.from_main(
        lambda: probe(found["probe"], found.get("val"), found.get("test"), config.eval.svm_c)
    )
    return scores | {
        "map": lambda: [pictures.embedding_map(split, *found[split], data.spec["probe_classes"])]
    }


def _few_shot_scores(config: ConfigDict, runner: Runner, data: Data) -> dict[str, float]:
    options = config.eval
    pool, *rest = (
        _features(runner, data.splits[x], options.few_shot_points)
        for x in ("probe", "val")
        if x in data.splits
    )

    def score() -> dict[str, float]:
        results: dict[str, float] = {}
        for ways, shots in itertools.product(options.ways, options.shots):
            name = f"{ways}way_{shots}shot"
            if scores := few_shot(
                pool.join(rest[0] if rest else None), ways, shots, options.queries, options.episodes
            ):
                results |= {name: float(np.mean(scores)), f"{name}_std": float(np.std(scores))}
            else:
                _log.warning(
                    "No %s score: fewer than %d classes have %d shapes.", name, ways, shots + options.queries
                )
        return results

    return distributed.from_main(score)


def evaluate(config: ConfigDict, runner: Runner, data: Data, split: str) -> dict[str, Any]:
    """Retrieval on "test_pairs"; otherwise the probe, and with "test" the few-shot episodes too."""

    def project(model: Any, batch: Batch) -> dict[str, Tensor]:
        return {
            "clouds": model.point.projection(model.point(batch["points"][:, : config.eval.points])),
            "images": model.image.projection(model.image(augment.normalize(batch["image"]))),
        }

    if split == "test_pairs":
        found = runner.collect(project, data.splits[split], everywhere=False)
        if not found:
            return {}
        return retrieval(**found) | {"retrievals": lambda: [pictures.retrievals(data.splits[split], **found)]}
    results = probe_split(config, runner, data, split) | {"count": len(data.splits[split])}
    return results | (
        _few_shot_scores(config, runner, data) if split == "test" and config.eval.episodes else {}
    )
