"""A loss that returns new extras."""

import pytest
import torch

from core import distributed
from core.errors import InvalidArgument
from core.train import init_state, make_train_step
from tests.helpers import toy_loss, toy_task
from tests.processes import results


def stepped(change, count=1):
    def loss(model, batch, context):
        return toy_loss(model, batch, context), change(context.extras, batch)

    task = toy_task(loss=loss, extras=lambda key: {"own": {"seen": torch.tensor(0), "other": torch.ones(2)}})
    return make_train_step(task)(init_state(task), [task.example_batch()] * count)[0]["extras"]["own"]


def test_each_micro_batch_sees_what_the_last_returned():
    own = stepped(lambda extras, batch: {"own": {"seen": 2 * extras["own"]["seen"] + 1}}, count=3)
    assert own["seen"] == 7 and own["other"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda extras, batch: {"own": {"sen": torch.tensor(1)}}, "Did you mean seen"),
        (lambda extras, batch: {"own": {"other": torch.ones(3)}}, r"\[3\] as extras/own/other"),
        (lambda extras, batch: {"own": {"seen": 1}}, "a int as extras/own/seen"),
        (lambda extras, batch: {"own": {"seen": torch.tensor(0.5)}}, "fractions"),
        (lambda extras, batch: {"own": {"other": extras["own"]["other"].add_(1)}}, "in place"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(InvalidArgument, match=message):
        stepped(change)


def with_local_extras():
    with pytest.raises(InvalidArgument) as error:
        stepped(lambda extras, batch: {"own": {"seen": torch.tensor(distributed.rank())}})
    return str(error.value)


def test_extras_that_differ_between_processes_are_refused_on_all():
    assert all("extras/own/seen" in message for message in results(2, with_local_extras))
