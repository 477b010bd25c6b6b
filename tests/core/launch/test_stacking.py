import math

import torch

from core import optim
from core.launch.modes.sweep import stacking
from core.metrics import Term
from core.task import Average
from core.testing import assert_identical
from core.train import init_state, make_train_step
from tests.helpers import double, toy_loss, toy_task


def test_stacked_steps_match_single_ones_before_and_after_tracing(monkeypatch):
    monkeypatch.setattr(stacking, "CALLS_BEFORE_RECORDING", 2)
    schedule = optim.schedules.cosine(5, "step")
    tasks = [
        toy_task(
            norm=True, drop_path=0.3, average=Average(0.5), optimizer=optim.sgd(lr, schedule, momentum=0.9)
        )
        for lr in (0.1, 0.3)
    ]
    stacked = stacking.StackedStep(tasks[0])
    states = [double(init_state(task, seed)) for seed, task in enumerate(tasks)]
    for number in range(4):
        batches = [[task.example_batch(2 * number + place)] for place, task in enumerate(tasks)]
        batches[1][0]["x"] *= math.nan if number == 2 else 1
        expected = [make_train_step(task)(*args) for task, *args in zip(tasks, states, batches, strict=True)]
        found = stacked(states, batches)
        torch.testing.assert_close(found, expected, equal_nan=True)
        states = [state for state, _ in found]
    assert [int(state["skipped"]) for state in states] == [0, 1]


def test_recording_changes_no_bit(monkeypatch):
    task = toy_task(norm=True, drop_path=0.5)
    results = []
    for calls in (2, 99):
        monkeypatch.setattr(stacking, "CALLS_BEFORE_RECORDING", calls)
        step = stacking.StackedStep(task)
        states = [init_state(task, seed) for seed in range(2)]
        for _ in range(3):
            states = [state for state, _ in step(states, [[task.example_batch()]] * 2)]
        results.append(dict(zip("ab", states, strict=True)))
    assert_identical(*results)
    assert not torch.equal(states[0]["params"]["head.weight"], states[1]["params"]["head.weight"])


def penalised(strength, **changes):
    def loss(model, batch, context):
        term = toy_loss(model, batch, context)["loss"]
        return {"loss": Term(term.total + strength * model.head.weight.abs().sum(), term.size)}

    task = toy_task(loss=loss, norm=True, **changes)
    return stacking.program_of(task, init_state(task), task.example_batch())


def test_programs_are_equal_only_if_the_states_hold_every_difference():
    assert penalised(0.1) == penalised(0.1, optimizer=optim.sgd(0.5, momentum=0.1))
    assert penalised(torch.tensor(0.1)) == penalised(torch.tensor(0.1))
    different = [
        penalised(0.1),
        penalised(0.2),
        penalised(torch.tensor(0.1)),
        penalised(torch.tensor(0.2)),
        penalised(0.1, optimizer=optim.sgd(0.1, optim.schedules.step_decay([900], 0.1, "step"))),
        penalised(0.1, optimizer=optim.sgd(0.1, optim.schedules.step_decay([901], 0.1, "step"))),
        penalised(0.1, average=Average(0.5)),
        penalised(0.1, average=Average(0.6)),
    ]
    assert len(set(different)) == len(different)
