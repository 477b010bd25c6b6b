"""Metrics, class balance and hold-outs, against scikit-learn and torch."""

import csv
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn.functional import cross_entropy

from core import classify, rng
from core.classify.options import class_weights
from core.classify.scores import multi_label_metrics
from core.config import base_config, extended
from core.data import ArraySource
from core.data.sampling import epoch_order
from core.spreadsheets import saving_csv
from tests.helpers import read_json
from tests.projects.registry import PROJECTS

SKEWED = np.repeat([0, 1, 2], [200, 8, 8])
ANIMALS = ["cat", "dog", "frog"]


def prepared(**sections):
    """The config, the splits and the spec of the skewed set."""
    config = extended(base_config(data={"holdout": 0.1}), **classify.options())
    config = extended(config, **sections)
    splits, spec = classify.prepared_splits(config, {"train": ArraySource(label=SKEWED)}, SKEWED, ANIMALS)
    return config, splits, spec


# Few distinct values, so that there are ties.
LOGITS = arrays(np.float32, (12, 6), elements=st.sampled_from([-2, -1, 0, 1, 2]), fill=st.nothing())


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@settings(max_examples=10)
@given(LOGITS, arrays(np.int64, 12, elements=st.integers(0, 3)))
def test_single_label_metrics_are_scikit_learns(logits, labels):
    found = classify.score_logits(torch.tensor(logits), torch.tensor(labels), list("abcdef"))
    predicted = logits.argmax(1)
    assert found["balanced_top1"] == pytest.approx(100 * metrics.balanced_accuracy_score(labels, predicted))
    assert found["macro_f1"] == pytest.approx(100 * metrics.f1_score(labels, predicted, average="macro"))


@settings(max_examples=10)
@given(LOGITS, arrays(bool, (12, 6), fill=st.nothing()))
def test_multi_label_metrics_are_scikit_learns(logits, labels):
    labels = labels | np.eye(12, 6, dtype=bool)  # Every class has a positive.
    found = multi_label_metrics(torch.tensor(logits), torch.tensor(labels))
    assert found["map"] == pytest.approx(100 * metrics.average_precision_score(labels, logits))
    for kind in ("macro", "micro"):
        assert found[f"{kind}_f1"] == pytest.approx(100 * metrics.f1_score(labels, logits > 0, average=kind))


def test_a_classification_smooths_labels_unless_the_batch_has_targets():
    logits = rng.normal(rng.key(0), (5, 3))
    classification = classify.Classification(
        ANIMALS,
        train_logits=lambda model, batch: logits,
        eval_logits=lambda model, batch: -logits,
        show=lambda batch: [],
        head="head",
        label_smoothing=0.2,
    )
    fields = classification.task_fields()
    labels = torch.tensor([0, 1, 2, 0, 1])
    batch = {"label": labels, "weight": torch.ones(5)}
    smoothed = fields["loss"](None, batch, None)["loss"].mean()
    torch.testing.assert_close(smoothed, cross_entropy(logits, labels, label_smoothing=0.2))
    targets = logits.flip(0).softmax(1)
    mixed = fields["loss"](None, batch | {"target": targets}, None)["loss"].mean()
    torch.testing.assert_close(mixed, cross_entropy(logits, targets))
    each = fields["example_loss"](None, batch)
    torch.testing.assert_close(each, cross_entropy(-logits, labels, reduction="none"))


def test_always_answering_cat():
    found = classify.score_logits(torch.tensor([[1.0, 0, 0]]).expand(216, 3), torch.tensor(SKEWED), ANIMALS)
    expected = {"top1": 100 * 200 / 216, "balanced_top1": 100 / 3, "macro_f1": 100 * 400 / 416 / 3}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_stratified_hold_out_has_every_class_on_both_sides_and_imbalance_is_named(caplog):
    _, splits, spec = prepared(data={"stratify": True})
    assert np.bincount(SKEWED[splits["val"].indices]).tolist() == [20, 1, 1]
    assert spec["class_counts"] == [180, 7, 7]
    assert "cat has 180 training examples, and dog has 7" in caplog.text


def test_class_weights_are_scikit_learns_and_enter_the_loss_as_torchs():
    config, splits, spec = prepared(data={"stratify": True}, train={"balance": "weights"})
    weights = class_weights(config, spec)
    trained = SKEWED[splits["train"].indices]
    assert weights.numpy() == pytest.approx(compute_class_weight("balanced", classes=np.arange(3), y=trained))
    logits, targets = rng.normal(rng.key(0), (2, 5, 3))
    for labels, targets_of, loss in (
        (torch.zeros(5, dtype=torch.int64), targets.softmax(1), nn.CrossEntropyLoss(weights)),
        (torch.zeros(5, 3), targets.sigmoid(), nn.BCEWithLogitsLoss(pos_weight=weights)),
    ):
        problem = classify.Classification(
            ANIMALS, lambda *_: logits, None, None, "head", class_weights=weights
        )
        terms = problem.loss(None, {"label": labels, "target": targets_of, "weight": torch.ones(5)}, None)
        torch.testing.assert_close(terms["loss"].mean(), loss(logits, targets_of))


def test_balanced_sampling_draws_each_class_equally_often():
    train = prepared(data={"stratify": True}, train={"balance": "sampling"})[1]["train"]
    drawn = np.concatenate([epoch_order(train, 0, epoch) for epoch in range(20)])
    assert train.read(drawn, None)["label"].bincount() / len(drawn) == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("classification", "smoke"),
        *(
            pytest.param(name, "smoke_finetune", marks=pytest.mark.thorough)
            for name in ("vipformer", "parallelformer")
        ),
    ],
)
def test_every_classifier_reports_them_and_can_choose_by_them(cli, tmp_path, name, config):
    changes = (
        "eval.best=macro_f1",
        "data.holdout=0.2",
        "data.stratify",
        "train.balance=weights",
        "train.steps=2",
    )
    cli(PROJECTS[name], f"--config={config}", *(f"--config.{x}" for x in changes), "--workdir=run")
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
