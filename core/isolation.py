"""Keeps the caller's torch settings and the global random generators away from a task's code."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from core import rng


@contextlib.contextmanager
def isolated(key: Tensor, device: torch.device | None, dtype: torch.dtype) -> Iterator[None]:
    """Runs the body with `torch_defaults`, and with every global generator seeded from `key`.

    Afterwards all is as it was. The generators belong to the whole process, so threads take turns.
    """
    with rng.seeded(key, device), rng.seeded_libraries(key), torch_defaults(dtype):
        yield


def torch_defaults(dtype: torch.dtype = torch.float32) -> contextlib.ExitStack:
    """A context without autocast or inference mode, in which new tensors are on the CPU and of `dtype`."""
    stack = contextlib.ExitStack()
    for device_type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    if torch.get_default_dtype() != dtype:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
    if not torch.empty(0).is_cpu:
        stack.enter_context(torch.device("cpu"))
    return stack
