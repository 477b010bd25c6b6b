"""The natural mistakes in a new project are refused with their remedy, or else do no harm."""

import json

import numpy as np
import pytest
import torch

from core import metrics
from core.data import ArraySource, Data
from core.errors import InvalidArgument
from core.inference import Runner
from core.task import Best
from core.train import evaluate, fit, init_state
from tests.helpers import ToyNet, toy_data, toy_task

X = np.ones((22, 4))
Y = np.zeros(22, np.int64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": ToyNet()}, "function that builds"),
        ({"best": Best("loss")}, "takes a tuple"),
        ({"best": (Best("val/loss"),)}, "the metrics are loss, count"),
        ({"loss": lambda model, batch, _: model(batch["x"]).sum()}, "terms by name"),
        ({"loss": lambda model, batch, _: {"loss": model(batch["x"]).sum()}}, "terms by name"),
        (
            {"loss": lambda model, b, _: {"loss": metrics.weighted(model(b["x"])[:, :1], b["weight"])}},
            "not .4, 1.",
        ),
        ({"examples": 100}, "Data.limited"),
    ],
)
def test_a_mistake_in_a_task(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        task = toy_task(**changes)
        fit(task, init_state(task), toy_data(val=3))


def test_a_mistake_in_the_data():
    with pytest.raises(ValueError, match="Name it 'val'"):
        toy_data(validation=3)
    with pytest.raises(ValueError, match="adds 'weight'"):
        task = toy_task()
        fit(task, init_state(task), Data({"train": ArraySource(x=X, y=Y, weight=Y)}))


def test_float64_data_and_a_tensor_as_a_metric():
    def largest(runner, data, split):
        return {
            "largest": runner.collect(lambda model, b: {"z": model(b["x"])}, data.splits[split])["z"].max()
        }

    task = toy_task(evaluate=largest)
    runner = Runner(task.model, init_state(task))
    found = [evaluate(task, runner, Data({"val": ArraySource(x=x)}), ["val"]) for x in (X, X.astype("f4"))]
    assert json.dumps(found[0]) == json.dumps(found[1])


def test_a_runner_lets_nothing_use_the_module_after_the_call():
    task = toy_task()
    runner = Runner(task.blueprint, init_state(task))
    (lazily,) = runner(lambda model: (model(x) for x in torch.ones(1, 4)))
    assert lazily.equal(runner(lambda model: model(torch.ones(4))))
    with pytest.raises(InvalidArgument, match="only during the call"):
        runner(lambda model: model.head)
