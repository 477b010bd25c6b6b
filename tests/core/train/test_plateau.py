import numpy as np
import pytest
import torch

from core.errors import UserError
from core.optim import Clock, schedules
from core.task import EpochEnd
from core.train import Plateau, fit, init_state
from tests.helpers import toy_data, toy_task


def test_the_rate_falls_when_torchs_does():
    plateau = Plateau(0.5, patience=2)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    state = init_state(toy_task(extras=plateau.extras))
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    for epoch, loss in enumerate(1 + 1e-4 * np.random.default_rng(0).normal(-0.2, 1, 60).cumsum()):
        state = plateau.after_epoch(
            state, EpochEnd(epoch, {"train/epoch_loss": float(loss)}, None, None, None)
        )
        theirs.step(loss)
        assert state["opt"]["rate"]["factor"] == optimizer.param_groups[0]["lr"]
    assert state["opt"]["rate"]["factor"] < 0.2


def test_a_staircase_by_hand():
    rates = schedules.staircase(3, 0.1, "whole_epoch")(
        torch.tensor(2.0), Clock.at(torch.tensor([0, 11, 12, 24]), 4)
    )
    assert rates.tolist() == pytest.approx([2, 2, 0.2, 0.02])


def test_a_validation_metric_counts_only_the_epochs_that_have_it():
    plateau = Plateau(0.5, patience=0, threshold=1.0, metric="val/loss")  # No loss is ever a gain.
    task = toy_task(extras=plateau.extras, after_epoch=plateau.after_epoch, epochs=6)
    state = fit(task, init_state(task), toy_data(val=4), eval_every=3)
    assert state["opt"]["rate"]["factor"] == 0.5**2


def test_a_score_that_should_rise():
    plateau = Plateau(0.5, 1, 0.01, "val/top1", True)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    state = init_state(toy_task(extras=plateau.extras))
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 1, threshold=0.01)
    for epoch, score in enumerate([0.0, 50, 60, 60.1, 59, 70, 70, 70, 70]):
        state = plateau.after_epoch(state, EpochEnd(epoch, {"val/top1": score}, None, None, None))
        theirs.step(score)
        assert state["opt"]["rate"]["factor"] == optimizer.param_groups[0]["lr"]
    assert state["opt"]["rate"]["factor"] == 0.25


@pytest.mark.parametrize(
    ("metric", "splits"),
    [("val/los", {"val": 4}), ("loss", {}), ("train/loss", {}), ("val/loss", {"test": 4})],
)
def test_a_metric_that_will_never_come_is_refused(metric, splits):
    plateau = Plateau(metric=metric)
    task = toy_task(extras=plateau.extras, after_epoch=plateau.after_epoch)
    with pytest.raises(UserError, match=f"watches '{metric}', but .* are train/epoch_loss"):
        fit(task, init_state(task), toy_data(**splits), eval_every=2)
