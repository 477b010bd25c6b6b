"""A small model's step, compiled whole, against the plain step."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from core import optim, tree
from core.task import Average
from core.train import init_state, make_train_step
from core.train.recording import Recorded
from tests.helpers import toy_loss, toy_task


def both_ways(task, batches):
    """The last states of a compiled and a plain run, and the graphs that were compiled."""
    graphs, ends = [], []
    for on in (True, False):
        variant = dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, compile=on))
        step = make_train_step(variant, backend=lambda graph, _: graphs.append(graph) or graph, donate=True)
        state = init_state(variant)
        for batch in batches:
            state, metrics = step(state, batch)
        ends.append({"state": state, "metrics": metrics})
    return *map(tree.flatten, ends), graphs


def test_one_graph_has_the_update_the_average_and_the_skipping_of_a_bad_step():
    task = toy_task(norm=True, dropout=0.5, clip_norm=0.1, average=Average(0.9, optim.schedules.ratio_ramp))
    task = dataclasses.replace(task, optimizer=optim.adamw(1e-3, optim.schedules.cosine(4, "step"), eps=1e-3))
    batches = [task.example_batch(seed) for seed in range(4)]
    batches[1]["x"][0] = torch.nan
    compiled, plain, [graph] = both_ways(task, batches)
    torch.testing.assert_close(compiled, plain)
    assert compiled["state/skipped"] == 1 and "aten.cos" in graph.code


@pytest.mark.parametrize("read", [float, np.asarray, torch.Tensor.tolist, lambda _: random.random()])
def test_a_schedule_that_leaves_torch_is_not_frozen_at_its_first_value(read):
    optimizer = optim.sgd(0.1, lambda value, clock: value / (1 + float(read(clock.step))))
    task = dataclasses.replace(toy_task(), optimizer=optimizer)
    compiled, plain, [graph] = both_ways(task, [task.example_batch(seed) for seed in range(3)])
    torch.testing.assert_close(compiled, plain)
    assert "aten.mm" in graph.code  # The passes are compiled all the same.


def test_each_layout_has_its_own_record():
    recorded = Recorded(lambda nest: {"sum": sum(tree.flatten(nest).values()), "same": nest}, fallback="")
    one, two = torch.ones(2), torch.full((2,), 2.0)
    for nest in (
        {"a": one, "b": one},
        {"a": one, "b": two},
        {"a": {"b": two}},
        {"a": {}, "b": two},
        {"b": one[0]},
    ):
        result = recorded(nest)
        torch.testing.assert_close(result, {"sum": sum(tree.flatten(nest).values()), "same": nest})


def test_a_loss_that_reads_data_does_not_keep_the_first_batchs_labels():
    task = toy_task(loss=lambda model, batch, _: toy_loss(model, batch | {"y": batch["y"].data}, None))
    compiled, plain, _ = both_ways(task, [task.example_batch(seed) for seed in range(3)])
    torch.testing.assert_close(compiled, plain)


def test_a_view_that_no_operator_made_is_not_recorded_as_a_constant():
    recorded = Recorded(lambda x: [torch.nn.Parameter(2 * x, requires_grad=False) + 1], fallback="")
    assert recorded(torch.ones(2)) is None


def test_recording_does_not_repeat_a_write_to_an_argument():
    velocity = torch.ones(2)
    assert Recorded(lambda x: [x[:1].mul_(0.5)], fallback="")(velocity) is None
    assert velocity.tolist() == [1, 1]
