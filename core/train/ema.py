"""The exponential moving average (EMA) of a model's weights: e ← e + (1 − decay) · (θ − e)."""

import torch
from torch import Tensor

from core import tree
from core.optim import Clock
from core.state import State, device_of, replace
from core.task import EMA


def update_ema(ema: EMA | None, state: State, clock: Clock) -> State:
    """The state with its EMA moved towards its parameters and buffers. Without an EMA it is unchanged."""
    if ema is None:
        return state
    weight = _one_minus_decay(ema, state, clock)
    params = tree.lerp(state["ema"]["params"], state["params"], weight)
    buffers = tree.lerp(state["ema"]["buffers"], state["buffers"], weight)
    return replace(state, ema={"params": params, "buffers": buffers})


def update_ema_in_place(ema: EMA | None, state: State, clock: Clock, finite: Tensor) -> None:
    """Writes `update_ema`'s result into the state's own tensors, if the boolean scalar `finite` is true."""
    if ema is None:
        return
    # A weight of zero leaves the average as it is, without the host having to read `finite`.
    weight = _one_minus_decay(ema, state, clock) * finite
    averages = state["ema"]["params"] | state["ema"]["buffers"]
    tree.lerp_in_place(averages, state["params"] | state["buffers"], weight)


def _one_minus_decay(ema: EMA, state: State, clock: Clock) -> Tensor:
    """The weight of the new values. The decay's schedule counts only the steps that were not skipped."""
    device = device_of(state)
    if tree.is_traced():  # Eager operators accept a host scalar beside a device tensor; traced ones do not.
        clock = clock.to(device)
    applied_clock = Clock(clock.step - state["skipped"], clock.batch, clock.epoch)
    decay = ema.schedule(torch.full_like(clock.step, ema.decay), applied_clock)
    return 1 - decay.to(device, non_blocking=True)
