"""Torch's global settings during a job: its defaults, `train.deterministic`, `train.tf32` and its memory."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.deterministic
from ml_collections import ConfigDict

from core.errors import UserError
from core.isolation import torch_defaults

_NO_SUCH_KERNEL = "does not have a deterministic implementation"
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@contextlib.contextmanager
def defaults() -> Iterator[None]:
    """Sets aside whatever the calling program has set that would change a run's numbers."""
    with torch_defaults(), torch.enable_grad(), contextlib.ExitStack() as stack:
        precision = torch.get_float32_matmul_precision()
        if precision != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        yield


@contextlib.contextmanager
def chosen(settings: ConfigDict, device: torch.device) -> Iterator[None]:
    """Sets torch's global switches from the config's `train` section, and puts them back afterwards."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), contextlib.ExitStack() as stack:
        stack.enter_context(_set(torch.backends.cudnn, "benchmark", not settings.deterministic))
        if settings.tf32 is not None:
            for kernels in (torch.backends.cudnn, torch.backends.cuda.matmul):
                stack.enter_context(_set(kernels, "allow_tf32", settings.tf32))
        if settings.deterministic:
            stack.enter_context(_deterministic())
        yield


@contextlib.contextmanager
def _set(owner: Any, name: str, value: bool) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Strictly so: told only to warn, fused attention keeps its nondeterministic backward pass."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        # Filling would cost a kernel for each `empty`.
        with _set(torch.utils.deterministic, "fill_uninitialized_memory", False):
            yield
    except RuntimeError as error:
        if _NO_SUCH_KERNEL not in str(error):
            raise
        operator = str(error).partition(_NO_SUCH_KERNEL)[0].strip()
        raise UserError(
            f"train.deterministic is set, but torch has no deterministic kernel for {operator}. Use another "
            "operator, or turn it off."
        ) from error
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the kernel, which would have to clear them for each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
