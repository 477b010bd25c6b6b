import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from core import metrics
from core.inference import Runner
from core.model import materialize
from core.train import init_state
from tests.helpers import toy_data, toy_task


@pytest.mark.parametrize("k", [1, 5])
def test_accuracy_matches_scikit_learn(k):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 9, generator=generator)
    labels = torch.arange(200) % 9
    assert metrics.accuracy(logits, labels, k).mean() == pytest.approx(
        100 * top_k_accuracy_score(labels, logits, k=k)
    )


def test_ties_and_nans_are_not_hits():
    assert metrics.accuracy(torch.zeros(3, 3), torch.arange(3)).tolist() == [100, 0, 0]
    assert metrics.accuracy(torch.full((2, 3), torch.nan), torch.arange(2), 5).tolist() == [0, 0]


def test_top5_of_fewer_classes_is_100():
    assert metrics.accuracy(torch.eye(3), torch.tensor([1, 2, 0]), 5).tolist() == [100] * 3


def test_padding_never_counts():
    term = metrics.weighted(torch.tensor([1.0, 3.0, torch.nan]), torch.tensor([1.0, 1.0, 0.0]))
    assert term.mean() == 2


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_a_runner_counts_each_example_once(batch_size):
    task = toy_task(norm=True)
    data = toy_data(test=13)
    state = init_state(task)
    columns = data.splits["test"].columns
    logits = materialize(task.model, state)(torch.from_numpy(columns["x"])).detach()
    expected = torch.nn.functional.cross_entropy(logits, torch.from_numpy(columns["y"]))
    runner = Runner(task.model, state, batch_size)
    assert task.evaluate(runner, data, "test") == {"loss": pytest.approx(float(expected)), "count": 13}
    collected = runner.collect(lambda model, batch: {"logits": model(batch["x"])}, data.splits["test"])
    torch.testing.assert_close(collected["logits"], logits)
