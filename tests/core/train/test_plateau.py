import numpy as np
import pytest
import torch

from core.optim import Clock, schedules
from core.task import EpochEnd
from core.train import Plateau, init_state
from tests.helpers import toy_task


def test_the_rate_falls_when_torchs_does():
    plateau, optimizer = Plateau(0.5, patience=2), torch.optim.SGD([torch.zeros(1)], 1.0)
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
