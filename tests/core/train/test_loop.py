import math

import pytest
import torch

from core import optim
from core.errors import Diverged
from core.state import replace
from core.task import Average, Best
from core.testing import assert_identical
from core.train import Observer, fit, init_state
from tests.helpers import toy_data, toy_loss, toy_task


class Diary(Observer):
    def __init__(self):
        self.states = []
        self.metrics = []
        self.examples = []
        self.results = []
        self.improved = []

    def on_step(self, state, metrics, examples, waited):
        self.states.append(state)
        self.metrics.append(metrics)
        self.examples.append(examples)

    def on_evaluated(self, state, metrics, improved):
        self.results.append(metrics)
        self.improved.append(bool(improved))


def watch(task, data=None, **options):
    diary = Diary()
    return fit(task, init_state(task), data or toy_data(), observer=diary, **options), diary


def test_ramped_accumulation_loses_no_example():
    seen = []

    def loss(model, batch, context):
        seen.extend(batch["index"].tolist())
        return toy_loss(model, batch, context)

    _, diary = watch(toy_task(loss=loss, accumulate=lambda batch: min(4, 1 + batch // 2)))
    # Batches 0 and 1 stand alone, 2-3 go in a pair, and an epoch's end cuts an update short.
    assert diary.examples == [4, 4, 8, 6, 16, 6]
    assert sorted(seen[:22]) == sorted(seen[22:]) == list(range(22))
    assert seen[:22] != seen[22:]


def test_drop_last():
    assert watch(toy_task(drop_last=True))[1].examples == [4] * 10


def test_the_epochs_loss_weighs_examples_equally():
    _, diary = watch(toy_task(epochs=1))
    expected = sum(float(m["loss"]) * n for m, n in zip(diary.metrics, diary.examples, strict=True)) / 22
    assert diary.results[0]["train/epoch_loss"] == pytest.approx(expected)


def test_fit_resumes_from_every_state_it_passes_through():
    task = toy_task(
        norm=True, dropout=0.2, drop_path=0.2, accumulate=2, average=Average(0.9), best=(Best("loss", False),)
    )
    data = toy_data(val=5)
    final, diary = watch(task, data)
    for state in diary.states:
        assert_identical(fit(task, state, data), final)
        assert_identical(
            fit(task, init_state(task), data, stop_at_step=int(state["step"]))["params"], state["params"]
        )


def test_only_validation_data_chooses_the_best():
    scores = iter([1.0, 3.0, 2.0, math.nan, 4.0])
    task = toy_task(epochs=5, best=(Best("score"),), evaluate=lambda *_: {"score": next(scores)})
    _, diary = watch(task, toy_data(val=3, test=3))
    assert diary.improved == [True, True, False, False, True]
    _, diary = watch(toy_task(best=(Best("loss"),)), toy_data(test=3))
    assert diary.improved == [False, False]
    assert "test/loss" in diary.results[0]


def test_a_hook_can_fit_a_task_of_its_own_and_lower_the_rate():
    inner = toy_task(epochs=1)

    def hook(state, end):
        assert list(end.scratch.iterdir()) == []
        (end.scratch / "features").touch()
        learned = fit(inner, init_state(inner, end.epoch), end.data)["params"]["head.bias"]
        rate = state["opt"]["rate"] | {"factor": state["opt"]["rate"]["factor"] / 2}
        return replace(state, extras={"learned": learned}, opt=state["opt"] | {"rate": rate})

    final, diary = watch(toy_task(after_epoch=hook, extras=lambda key: {"learned": torch.zeros(3)}))
    assert [float(m["lr"]) for m in diary.metrics] == [0.1] * 6 + [0.05] * 6
    assert torch.equal(
        final["extras"]["learned"], fit(inner, init_state(inner, 1), toy_data())["params"]["head.bias"]
    )


def test_a_hook_may_not_grow_the_state():
    with pytest.raises(ValueError, match="extras/new"):
        watch(toy_task(after_epoch=lambda state, _: replace(state, extras={"new": torch.ones(1)})))


def test_ten_bad_steps_in_a_row_stop_the_run_and_nine_do_not():
    def poisoned(first, last):
        def augment(batch, context):
            return batch | {"x": batch["x"] / ((context.clock.step < first) | (context.clock.step > last))}

        return toy_task(epochs=4, augment=augment, optimizer=optim.adam(0.01))

    assert watch(poisoned(3, 11))[0]["skipped"] == 9
    with pytest.raises(Diverged, match="step 13"):
        watch(poisoned(3, 12))
