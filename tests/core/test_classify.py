"""Metrics, class balance and hold-outs, against scikit-learn and torch."""

import csv
import io

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch import nn

from core import classify, rng
from core.classify.scores import multi_label_metrics
from core.config import base_config, extended
from core.data import ArraySource
from core.data.sampling import epoch_order
from core.data.stratifying import held_out, in_fold
from core.reporting.spreadsheets import saving_csv
from tests.helpers import read_json
from tests.projects.registry import PROJECTS

SKEWED, ANIMALS = np.repeat([0, 1, 2], [200, 8, 8]), ["cat", "dog", "frog"]


def prepared(**sections):
    config = extended(base_config(data={"holdout": 0.1}), **classify.options())
    config = extended(config, **sections)
    return config, *classify.prepared_splits(config, {"train": ArraySource(label=SKEWED)}, SKEWED, ANIMALS)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(4))
def test_metrics_are_scikit_learns(seed):
    logits = rng.normal(rng.key(seed), (30, 9)).round()  # With ties, and classes that are absent.
    labels = rng.randint(rng.key(seed, "labels"), 6, (30,))
    found = classify.score_logits(logits, labels, list("abcdefghi"))
    assert found["balanced_top1"] == pytest.approx(
        100 * metrics.balanced_accuracy_score(labels, logits.argmax(1))
    )
    assert found["macro_f1"] == pytest.approx(
        100 * metrics.f1_score(labels, logits.argmax(1), average="macro")
    )

    flags = rng.bernoulli(rng.key(seed, "flags"), 0.3, (30, 9))
    found = multi_label_metrics(logits, flags)
    assert found["map"] == pytest.approx(100 * metrics.average_precision_score(flags, logits))
    for kind in ("macro", "micro"):
        assert found[f"{kind}_f1"] == pytest.approx(100 * metrics.f1_score(flags, logits > 0, average=kind))


def test_always_answering_cat():
    found = classify.score_logits(torch.tensor([[1.0, 0, 0]]).expand(216, 3), torch.tensor(SKEWED), ANIMALS)
    expected = {"top1": 100 * 200 / 216, "balanced_top1": 100 / 3, "macro_f1": 100 * 400 / 416 / 3}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_stratified_hold_out_has_every_class_on_both_sides_and_imbalance_is_named(monkeypatch):
    warnings = []
    monkeypatch.setattr(classify.splits._log, "warning", lambda text, *args: warnings.append(text % args))
    _, splits, spec = prepared(data={"stratify": True})
    assert np.bincount(SKEWED[splits["val"].indices]).tolist() == [20, 1, 1]
    assert spec["class_counts"] == [180, 7, 7]
    [warning] = warnings
    assert "cat has 180 training examples, and dog has 7" in warning


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_whole_and_folds_cover_everything_once(seed):
    noise = np.random.default_rng(seed)
    labels, groups = noise.random((200, 4)) < [0.6, 0.3, 0.1, 0.03], noise.integers(40, size=200)
    parts = [in_fold(labels, groups, 4, fold) for fold in range(4)]
    assert (np.sum(parts, 0) == 1).all()
    for part in (*parts, held := held_out(labels, groups, 0.2)):
        assert not set(groups[part]) & set(groups[~part])
    assert labels[held].any(0).all() and labels[~held].any(0).all()


def test_class_weights_are_scikit_learns_and_enter_the_loss_as_torchs():
    config, splits, spec = prepared(data={"stratify": True}, train={"balance": "weights"})
    weights = classify.class_weights(config, spec)
    trained = SKEWED[splits["train"].indices]
    assert weights.numpy() == pytest.approx(compute_class_weight("balanced", classes=np.arange(3), y=trained))
    logits, targets = rng.normal(rng.key(0), (2, 5, 3))
    for labels, targets_of, loss in (
        (torch.zeros(5, dtype=torch.int64), targets.softmax(1), nn.CrossEntropyLoss(weights)),
        (torch.zeros(5, 3), targets.sigmoid(), nn.BCEWithLogitsLoss(pos_weight=weights)),
    ):
        terms = classify.training_terms(
            logits, targets_of, {"label": labels, "weight": torch.ones(5)}, weights
        )
        torch.testing.assert_close(terms["loss"].mean(), loss(logits, targets_of))


def test_balanced_sampling_draws_each_class_equally_often():
    train = prepared(data={"stratify": True}, train={"balance": "sampling"})[1]["train"]
    drawn = np.concatenate([epoch_order(train, 0, epoch) for epoch in range(20)])
    assert train.read(drawn, None)["label"].bincount() / len(drawn) == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize(
    ("name", "config"),
    [("classification", "smoke"), ("vipformer", "smoke_finetune"), ("parallelformer", "smoke_finetune")],
)
def test_every_classifier_reports_them_and_can_choose_by_them(cli, tmp_path, name, config):
    settings = (
        "eval.best=macro_f1",
        "data.holdout=0.2",
        "data.stratify",
        "train.balance=weights",
        "train.steps=2",
    )
    cli(PROJECTS[name], f"--config={config}", *(f"--config.{x}" for x in settings), "--workdir=run")
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["goal"]["metric"] == "macro_f1" and summary["weights"]["file"] == "best.safetensors"
    assert {"test/balanced_top1", "test/macro_f1"} <= summary["metrics"].keys()


def test_names_stay_text_in_every_csv_file(tmp_path):
    names = ["=1+1", "+a", "-1", "@b"]
    text = classify.score_logits(torch.eye(4), torch.arange(4), names)["confusion.csv"]
    header, *rows = csv.reader(io.StringIO(text))
    assert header[1:] == [row[0] for row in rows] == [f"'{name}" for name in names]
    records = [{"input": "-x.png", "box": [-1.5, 2]}, {"input": "a,b", "box": [0, 1], "words": ["@a", "b"]}]
    assert list(saving_csv(records, tmp_path / "out.csv")) == records
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["input,box_1,box_2,words", "'-x.png,-1.5,2,", """"a,b",0,1,'@a|b"""]
