"""Builds a user's module as plain torch would, from a key, and lists the tensors that it holds."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from core.errors import UnsupportedModule, abridge
from core.isolation import isolated
from core.torch_internals import own_buffers
from core.tree import Params

Make: TypeAlias = Callable[[], nn.Module]
"""Builds a module, with its initial weights."""

FirstPass: TypeAlias = Callable[[nn.Module], object]
"""Runs a module on some input, from which its lazy layers take their sizes."""


def tensors_of(module: nn.Module) -> Params:
    """The parameters and buffers by name. A tensor with several names has its first."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def lazy_names(module: nn.Module) -> list[str]:
    """The tensors that have no shape yet."""
    return [name for name, tensor in tensors_of(module).items() if is_lazy(tensor)]


def build(
    make: Make,
    key: Tensor,
    dtype: torch.dtype,
    first_pass: FirstPass | None = None,
    then: FirstPass | None = None,
) -> nn.Module:
    """A module in training mode, built with every global generator seeded from `key`.

    Args:
        dtype: Torch's default dtype while it is built.
        first_pass: Run only if the module has lazy layers.
        then: Called with the module, while the generators are still seeded.
    """
    with isolated(key, None, dtype):
        module = make()
        if not isinstance(module, nn.Module):
            raise TypeError(f"The model's function must return an nn.Module, not {type(module).__name__}.")
        module.train()
        if first_pass and lazy_names(module):
            _initialize_lazy_layers(module, first_pass)
        if then:
            then(module)
    return module


def _initialize_lazy_layers(module: nn.Module, first_pass: FirstPass) -> None:
    """Runs the pass, and undoes whatever it did to a tensor other than initialising it."""
    initial: dict[Tensor, Tensor] = {}

    def save_initial_values(layer: nn.Module, inputs: object = None) -> None:
        for tensor in tensors_of(layer).values():
            if not is_lazy(tensor) and tensor not in initial:
                initial[tensor] = tensor.detach().clone()

    save_initial_values(module)
    buffers = [(layer, dict(own_buffers(layer))) for layer in module.modules()]
    # These run after torch's own hook has initialised the layer, and before the layer sees the input.
    lazy_layers = [layer for layer in module.modules() if lazy_names(layer)]
    hooks = [layer.register_forward_pre_hook(save_initial_values) for layer in lazy_layers]
    try:
        first_pass(module)
    finally:
        for hook in hooks:
            hook.remove()
    unreached = lazy_names(module)
    if unreached:
        raise UnsupportedModule(
            f"The loss does not reach the lazy {abridge(unreached)} on the task's example batch, "
            "so the size is unknown. Give such a layer its input size."
        )
    for layer, before in buffers:
        for name in own_buffers(layer).keys() - before.keys():
            del own_buffers(layer)[name]
        own_buffers(layer).update(before)
    with torch.no_grad():
        for tensor, value in initial.items():
            tensor.copy_(value)


def overlapping(tensors: Params) -> Iterator[tuple[str, str]]:
    """The pairs of names whose tensors share memory."""
    spans = []
    for name, x in tensors.items():
        has_memory = not is_lazy(x) and x.layout == torch.strided and x.numel() and x.data_ptr()
        if has_memory:
            # A strided view may interleave with another without touching it, so only its first byte counts.
            length = x.nbytes if x.is_contiguous() else 1
            spans.append((x.data_ptr(), x.data_ptr() + length, name))
    furthest_stop = 0
    furthest_name = ""
    for start, stop, name in sorted(spans):
        if start < furthest_stop:
            yield furthest_name, name
        if stop > furthest_stop:
            furthest_stop = stop
            furthest_name = name
