"""Mixed precision, and float16's dynamic loss scale (Micikevicius et al., 2018)."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from core import tree
from core.tree import Params

MIN_SCALE = 2.0**-8
_INITIAL_SCALE = 2.0**16
_MAX_SCALE = 2.0**24

_COMPOSITE_FUNCTIONS = (torch.nn.functional.scaled_dot_product_attention, torch.einsum)
_NORM_FUNCTIONS = (torch.nn.functional.layer_norm, torch.nn.functional.group_norm)


def resolve(precision: str, device: torch.device) -> str:
    """The precision's name, with "auto" replaced by what it means on a device."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype that `autocast` takes for a recipe's precision."""
    return getattr(torch, resolve(precision, device))


def init_loss_scale(precision: str) -> Params:
    """The loss scale's state, which is empty unless the precision is float16."""
    if precision != "float16":
        return {}
    return {"scale": torch.tensor(_INITIAL_SCALE), "good_steps": torch.tensor(0)}


def update_loss_scale(state: Params, finite: Tensor, growth_interval: int) -> Params:
    """Halves the scale after an overflow, and doubles it after `growth_interval` steps without one."""
    if not state:
        return state
    good_steps = torch.where(finite, state["good_steps"] + 1, 0)
    grow = good_steps >= growth_interval
    factor_if_finite = torch.where(grow, 2.0, 1.0)
    factor = torch.where(finite, factor_if_finite, 0.5)
    return {
        "scale": (state["scale"] * factor).clamp(MIN_SCALE, _MAX_SCALE),
        "good_steps": torch.where(grow, 0, good_steps),
    }


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager:
    """Mixed precision on a device, unless `dtype` is float32."""
    if dtype == torch.float32:
        return contextlib.nullcontext()
    if tree.is_traced() and not torch.compiler.is_compiling():
        return _autocast_under_vmap(device.type, dtype)
    return torch.autocast(device.type, dtype)


@contextlib.contextmanager
def _autocast_under_vmap(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    with torch.autocast(device_type, dtype), _CastInputsFirst(device_type, dtype):
        yield


class _CastInputsFirst(TorchFunctionMode):
    """Casts the inputs of the few functions whose gradients under `vmap` cannot follow autocast."""

    def __init__(self, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._device_type = device_type
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NORM_FUNCTIONS and args and args[0].dtype == self._dtype:
            return func(args[0].float(), *args[1:], **kwargs)  # As autocast does on a GPU.
        if func in _COMPOSITE_FUNCTIONS and torch.is_autocast_enabled(self._device_type):
            args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs))
            with torch.autocast(self._device_type, enabled=False):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _cast(self, x: Tensor) -> Tensor:
        if x.is_floating_point() and x.dtype != torch.float64:
            return x.to(self._dtype)
        return x
