"""Builds a user's module as plain torch would, from a key, and lists the tensors that it holds."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from core import rng
from core.errors import UnsupportedModule, abridge
from core.tree import Params

Make: TypeAlias = Callable[[], nn.Module]
FirstPass: TypeAlias = Callable[[nn.Module], object]
"""Runs a module on some input, from which its lazy layers take their sizes."""


def tensors_of(module: nn.Module) -> Params:
    """The parameters and buffers by name. A tensor with several names has its first."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def lazy_names(module: nn.Module) -> list[str]:
    """The tensors that have no shape yet."""
    return [name for name, tensor in tensors_of(module).items() if is_lazy(tensor)]


def build(
    make: Make, key: Tensor, first_pass: FirstPass | None = None, then: FirstPass | None = None
) -> nn.Module:
    """A module in training mode, whose initialisers have drawn from `key`, as `then(module)` may go on to."""
    with rng.seeded(key), rng.seeded_libraries(key):
        module = make()
        if not isinstance(module, nn.Module):
            raise TypeError(f"The model's function must return an nn.Module, not {type(module).__name__}.")
        module.train()
        if first_pass and lazy_names(module):
            _settle(module, first_pass)
        if then:
            then(module)
    return module


def _settle(module: nn.Module, first_pass: FirstPass) -> None:
    """Initialises the lazy layers, and takes back whatever else the pass did to a tensor."""
    initial: dict[Tensor, Tensor] = {}

    def note(layer: nn.Module, inputs: object = None) -> None:
        for tensor in tensors_of(layer).values():
            if not is_lazy(tensor) and tensor not in initial:
                initial[tensor] = tensor.detach().clone()

    note(module)
    buffers = [(layer, dict(layer._buffers)) for layer in module.modules()]
    # These run after torch's own hook has initialised the layer, and before the layer sees the input.
    hooks = [layer.register_forward_pre_hook(note) for layer in module.modules() if lazy_names(layer)]
    try:
        first_pass(module)
    finally:
        for hook in hooks:
            hook.remove()
    if unreached := lazy_names(module):
        raise UnsupportedModule(
            f"The loss does not reach the lazy {abridge(unreached)} on the task's example batch, "
            "so the size is unknown. Give such a layer its input size."
        )
    for layer, before in buffers:
        for name in layer._buffers.keys() - before.keys():
            del layer._buffers[name]
        layer._buffers.update(before)
    with torch.no_grad():
        for tensor, value in initial.items():
            tensor.copy_(value)


def overlapping(tensors: Params) -> Iterator[tuple[str, str]]:
    """The pairs of names whose tensors share memory."""
    spans = sorted(
        (x.data_ptr(), x.data_ptr() + (x.nbytes if x.is_contiguous() else 1), name)
        for name, x in tensors.items()
        if not is_lazy(x) and x.layout == torch.strided and x.numel() and x.data_ptr()
    )
    end, owner = 0, ""
    for start, stop, name in spans:
        if start < end:
            yield owner, name
        if stop > end:
            end, owner = stop, name
