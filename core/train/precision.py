"""Mixed precision, and float16's dynamic loss scale (Micikevicius et al., 2018)."""

import contextlib

import torch
from torch import Tensor

from core.tree import Params

MIN_SCALE = 2.0**-8
_INITIAL_SCALE = 2.0**16
_MAX_SCALE = 2.0**24


def resolve(precision: str, device: torch.device) -> str:
    """The precision's name, with "auto" replaced by what it means on a device."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def init_loss_scale(precision: str) -> Params:
    """The loss scale's state, which is empty unless the precision is float16."""
    if precision != "float16":
        return {}
    return {"scale": torch.tensor(_INITIAL_SCALE), "good_steps": torch.tensor(0)}


def update_loss_scale(state: Params, finite: Tensor, growth_interval: int) -> Params:
    """Halves the scale after an overflow, and doubles it after `growth_interval` steps without one."""
    good_steps = torch.where(finite, state["good_steps"] + 1, 0)
    grow = good_steps >= growth_interval
    factor_if_finite = torch.where(grow, 2.0, 1.0)
    factor = torch.where(finite, factor_if_finite, 0.5)
    return {
        "scale": (state["scale"] * factor).clamp(MIN_SCALE, _MAX_SCALE),
        "good_steps": torch.where(grow, 0, good_steps),
    }


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager:
    """Mixed precision on a device, unless a recipe's `precision` means float32 there."""
    name = resolve(precision, device)
    if name == "float32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, name))
