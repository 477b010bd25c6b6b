"""Activation checkpointing of chosen blocks: their forward pass runs again in the backward pass."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from core.errors import UserError, abridge
from core.nn import Block

NOT_REPEATABLE = "A recomputed layer must do the same when it runs again, and leave its inputs as they are."


def chosen_blocks(module: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """The outermost layers whose names match a pattern or, without patterns, that are `core.nn.Block`s."""
    layers = {name: layer for name, layer in module.named_modules() if _has_forward(layer)}
    names = abridge([name for name in layers if name and name.count(".") < 3], 8) or "nothing"
    for pattern in patterns:
        if not any(name and fnmatchcase(name, pattern) for name in layers):
            raise UserError(f"train.recompute_blocks: {pattern!r} matches no layer. They are named {names}.")
    chosen: dict[str, nn.Module] = {}
    for name, layer in layers.items():
        matches = (
            name and any(fnmatchcase(name, x) for x in patterns) if patterns else isinstance(layer, Block)
        )
        if matches and not any(not outer or name.startswith(f"{outer}.") for outer in chosen):
            chosen[name] = layer
    if not chosen:
        raise UserError(
            "train.recompute is on, but this model has no core.nn.Block to recompute.\n"
            f"Choose layers with train.recompute_blocks. They are named {names}."
        )
    return list(chosen.values())


def _has_forward(layer: nn.Module) -> bool:
    """A list or dict of layers is never called itself."""
    return getattr(layer.forward, "__func__", None) is not nn.Module.forward


class Caller(nn.Module):
    """Lets `functional_call` run any function of a module, where it would only run `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # torch's own tying swaps the tensors of a layer with two names twice, and puts the wrong ones back.
        by_tensor: dict[int, list[str]] = {}
        for path, layer in module.named_modules():
            for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                if tensor is not None:
                    by_tensor.setdefault(id(tensor), []).append(f"{path}.{name}" if path else name)
        self._places = {names[0]: names for names in by_tensor.values()}

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def run(self, tensors: dict[str, Any], function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` while the module holds `tensors`."""
        placed = {
            f"module.{place}": x for name, x in tensors.items() for place in self._places.get(name, [name])
        }
        return functional_call(self, placed, (function, *args), tie_weights=False)


def _snapshot(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of the lists, dicts and plain objects in an argument, around the same tensors.

    A block may append to them, as transformers' layers do to their cache of keys and values.
    """
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, copies) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, copies) for key, item in value.items()}
    if (
        isinstance(value, torch.Tensor)
        or callable(value)
        or not hasattr(value, "__dict__")
        or inspect.ismodule(value)
    ):
        return value
    twin = copies[id(value)] = copy.copy(value)
    if twin is not value:
        vars(twin).update(_snapshot(vars(value), copies))
    return twin


def recomputed(
    block: nn.Module,
    forward: Callable[..., Any],
    surroundings: Callable[[], contextlib.AbstractContextManager],
) -> Callable[..., Any]:
    """`forward`, made to store only its inputs.

    Args:
        surroundings: What the first run had around it, and the second needs too.
    """
    caller = Caller(block)

    @torch.compiler.disable
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        # The second run gets the buffers as the first found them, so that running statistics advance once.
        params = dict(block.named_parameters())
        before = {name: buffer.clone() for name, buffer in block.named_buffers()}
        count, keywords, started = len(args), list(kwargs), False
        others = _snapshot(
            [None if isinstance(x, torch.Tensor) else x for x in (*args, *kwargs.values())], {}
        )

        def first(*values: Any) -> Any:
            return forward(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        def again(*values: Any) -> Any:
            pairs = zip(values, _snapshot(others, {}), strict=True)
            with surroundings():
                return first(*(x if isinstance(x, torch.Tensor) else other for x, other in pairs))

        def run(*values: Any) -> Any:
            nonlocal started
            if not started:
                started = True
                return first(*values)
            try:
                return caller.run(params | {name: x.clone() for name, x in before.items()}, again, *values)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                reason = f"Recomputing a {type(block).__name__} failed: {error}"
                raise UserError(f"{reason}\n{NOT_REPEATABLE}") from error

        # torch finds the devices whose generators it must restore among positional arguments only.
        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)

    return checkpointed
