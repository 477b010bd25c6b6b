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
from core.torch_internals import never_compiled

NOT_REPEATABLE = "A recomputed layer must do the same when it runs again, and leave its inputs as they are."


def chosen_blocks(module: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """The outermost layers whose names match a pattern or, without patterns, that are `core.nn.Block`s."""
    layers = {  # A list or dict of layers is never called itself.
        name: layer
        for name, layer in module.named_modules()
        if getattr(layer.forward, "__func__", None) is not nn.Module.forward
    }
    shallow_names = [name for name in layers if name and name.count(".") < 3]
    examples = abridge(shallow_names, 8) or "nothing"
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in layers if name):
            raise UserError(
                f"train.recompute_blocks: {pattern!r} matches no layer. They are named {examples}."
            )
    chosen: dict[str, nn.Module] = {}
    for name, layer in layers.items():
        if patterns:
            is_wanted = name != "" and any(fnmatchcase(name, pattern) for pattern in patterns)
        else:
            is_wanted = isinstance(layer, Block)
        # The root module's name is empty.
        if is_wanted and not any(outer == "" or name.startswith(f"{outer}.") for outer in chosen):
            chosen[name] = layer
    if not chosen:
        raise UserError(
            "train.recompute is on, but this model has no core.nn.Block to recompute.\n"
            f"Choose layers with train.recompute_blocks. They are named {examples}."
        )
    return list(chosen.values())


class _Caller(nn.Module):
    """Lets `functional_call` run any function of a module, where it would only run `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # torch's own tying swaps the tensors of a layer with two names twice, and puts the wrong ones back.
        names_by_id: dict[int, list[str]] = {}
        for path, layer in module.named_modules():
            for named in (layer.named_parameters, layer.named_buffers):
                for name, tensor in named(path, recurse=False, remove_duplicate=False):
                    names_by_id.setdefault(id(tensor), []).append(name)
        self._aliases = {names[0]: names for names in names_by_id.values()}

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def run(self, tensors: dict[str, Any], function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` while the module holds `tensors`."""
        placed = {}
        for name, tensor in tensors.items():
            for alias in self._aliases.get(name, [name]):
                placed[f"module.{alias}"] = tensor
        return functional_call(self, placed, (function, *args), tie_weights=False)


def _snapshot(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of the lists, dicts and plain objects in an argument, around the same tensors.

    A block may append to them, as transformers' layers do to their cache of keys and values. `copies` has the
    objects copied so far by their ids, so that shared and circular references stay so.
    """
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, copies) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, copies) for key, item in value.items()}
    is_code = callable(value) or inspect.ismodule(value)
    if is_code or isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        return value
    twin = copy.copy(value)
    copies[id(value)] = twin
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
        surroundings: Makes the context that the first run had around it, and that the second needs too.
    """
    caller = _Caller(block)

    @never_compiled
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        params = dict(block.named_parameters())
        # The second run gets the buffers as the first found them, so that running statistics advance once.
        initial_buffers = {name: buffer.clone() for name, buffer in block.named_buffers()}
        # The functions below must not capture the tensor arguments, whose lifetime `checkpoint` manages.
        positional_count = len(args)
        keywords = list(kwargs)
        non_tensors = [None if isinstance(x, torch.Tensor) else x for x in (*args, *kwargs.values())]
        initial_non_tensors = _snapshot(non_tensors, {})
        has_run = False

        def call_forward(*values: Any) -> Any:
            by_keyword = dict(zip(keywords, values[positional_count:], strict=True))
            return forward(*values[:positional_count], **by_keyword)

        def call_again(*values: Any) -> Any:
            pairs = zip(values, _snapshot(initial_non_tensors, {}), strict=True)
            restored = [value if isinstance(value, torch.Tensor) else initial for value, initial in pairs]
            with surroundings():
                return call_forward(*restored)

        def run(*values: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return call_forward(*values)
            try:
                buffers = {name: x.clone() for name, x in initial_buffers.items()}
                return caller.run(params | buffers, call_again, *values)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                reason = f"Recomputing a {type(block).__name__} failed: {error}"
                raise UserError(f"{reason}\n{NOT_REPEATABLE}") from error

        # torch finds the devices whose generators it must restore among positional arguments only.
        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)

    return checkpointed
