"""Each check passes a sound task, and catches the fault that it is for."""

import itertools

import pytest
import torch
from torch import nn

from core import testing
from core.metrics import Term
from tests.helpers import ToyNet, toy_loss, toy_task


def test_a_sound_task_passes():
    testing.check_task(toy_task(norm=True, dropout=0.1, drop_path=0.1))


def scaled(factor):
    def loss(model, batch, context):
        term = toy_loss(model, batch, context)["loss"]
        return {"loss": Term(term.total * factor(model, batch), term.size)}

    return toy_task(loss=loss)


def with_spare_layer():
    model = ToyNet()
    model.spare = nn.Linear(2, 2)
    return model


class Remembering(ToyNet):
    """It depends on the identity of its parameter's memory, which a pure step does not keep."""

    def forward(self, x):
        first = addresses.setdefault(id(self), self.head.weight.data_ptr())
        return super().forward(x) * (1 if first == self.head.weight.data_ptr() else 2)


calls = itertools.count(1)
addresses = {}
FAULTS = [
    (testing.check_purity, toy_task(augment=lambda batch, _: batch | {"x": batch["x"].mul_(2)}), "batch/x"),
    (testing.check_determinism, scaled(lambda *_: next(calls)), "differ"),
    (testing.check_matches_torch, toy_task(model=Remembering), "stem.weight.* differ from plain torch"),
    (testing.check_gradients, toy_task(model=with_spare_layer), "No gradient reaches spare.weight"),
    (
        testing.check_gradients,
        scaled(lambda model, _: (0 * model.head.bias.sum()).sqrt()),
        "not finite for head.bias",
    ),
    (testing.check_no_host_sync, scaled(lambda _, batch: batch["x"].max().item()), "value"),
    (
        testing.check_overfits,
        toy_task(augment=lambda batch, _: batch | {"x": torch.zeros_like(batch["x"])}),
        "took the loss",
    ),
]


@pytest.mark.parametrize(("check", "task", "message"), FAULTS)
def test_a_fault_is_caught(check, task, message):
    with pytest.raises(AssertionError, match=message):
        check(task)
