"""Weighted epochs, and torch's Datasets as sources."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from core import rng
from core.data import ArraySource, Data, DatasetSource, Weighted, class_balanced, limit, training_batches
from core.errors import InvalidArgument
from core.testing import assert_identical
from core.train import fit, init_state
from tests.helpers import double, toy_data, toy_loss, toy_task
from tests.processes import results


def epoch(source, number=0, seed=0, name="index"):
    numbers = {"numbers": range(number, number + 1), "batches_per_epoch": 1}
    return next(training_batches(source, len(source), seed=seed, epoch=number, **numbers))[name]


def test_draws_follow_the_weights_the_seed_and_the_epoch():
    kinds = np.arange(4000) % 4
    source = Weighted(ArraySource(kind=kinds), kinds)
    counts = epoch(source, name="kind").bincount().numpy()
    assert counts[0] == 0 and stats.chisquare(counts[1:], 4000 * np.arange(1, 4) / 6).pvalue > 0.01
    assert torch.equal(epoch(source), epoch(source))
    assert not torch.equal(epoch(source), epoch(source, 1)) and not torch.equal(
        epoch(source), epoch(source, seed=1)
    )


def test_classes_are_balanced_also_in_a_subset():
    labels = np.repeat([7, 2, 5], [5000, 600, 400])
    drawn = epoch(limit(class_balanced(ArraySource(label=labels), labels), 3000), name="label")
    assert all(900 < count < 1100 for count in drawn.unique(return_counts=True)[1])


@pytest.mark.parametrize("weights", [[1, 1], [0, 0, 0], [1, -1, 1], [1, np.nan, 1]])
def test_bad_weights(weights):
    with pytest.raises(InvalidArgument):
        Weighted(ArraySource(x=np.arange(3)), weights)


def test_an_example_that_is_drawn_again_has_a_new_key():
    keys = []
    task = toy_task(loss=lambda *args: (keys.extend(args[2].keys.tolist()), toy_loss(*args))[1])
    fit(task, init_state(task), Data({"train": Weighted(toy_data().splits["train"], np.eye(22)[3])}))
    assert len(set(keys)) == 44


class Noisy(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = [random.random(), np.random.rand(), torch.rand(()).item()]
        return np.array([index / 22, *noise]), index % 3, f"{index}.png"


def noisy_data():
    return Data({"train": Weighted(DatasetSource(Noisy(), ("x", "y", None)), np.arange(22))})


def trained(**options):
    task = toy_task()
    return fit(task, double(init_state(task)), noisy_data(), **options)


def test_a_datasets_own_transforms_resume_with_any_workers_and_processes():
    before = rng.library_states(), torch.get_rng_state().tolist()
    whole = trained()
    assert (rng.library_states(), torch.get_rng_state().tolist()) == before
    assert_identical(fit(toy_task(), trained(stop_at_step=4, workers=2), noisy_data(), workers=1), whole)
    torch.testing.assert_close(results(3, trained)[0], whole, rtol=1e-9, atol=1e-12)
    noise = torch.cat([epoch(noisy_data().splits["train"], number, name="x") for number in (0, 1)])[:, 1:]
    assert noise.unique().numel() == noise.numel()


def test_items_may_be_dicts_or_single_values_and_the_identity_follows_them():
    assert DatasetSource([{"a": 1.5}, {"a": 2.5}]).read(np.array([1]), None)["a"].tolist() == [2.5]
    assert DatasetSource([torch.ones(2)]).read(np.array([0]), None)["x"].shape == (1, 2)
    sources = [DatasetSource(TensorDataset(torch.full((3, 2), x), torch.arange(3))) for x in (1.0, 1.0, 2.0)]
    assert sources[0].identity() == sources[1].identity() != sources[2].identity()


class OwnGenerator(Noisy):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random()


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (OwnGenerator(), "global generator"),
        (Noisy(), "3 values"),
        ([(Image.new("L", (2, 2)), 0)], "'x' is a Image"),
        ([{"name": "a"}], "'name' is a str"),
        ([torch.ones(1), torch.ones(2)], "one shape"),
        (type("Stream", (IterableDataset,), {"__iter__": None})(), "__len__"),
    ],
)
def test_what_cannot_be_a_source(dataset, message):
    with pytest.raises(InvalidArgument, match=message):
        source = DatasetSource(dataset)
        source.identity()
        epoch(source)
