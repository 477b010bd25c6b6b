"""Copy-on-write tensors, which let a forward pass write to its weights without changing the state's."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from core import torch_internals as internals
from core import tree
from core.tree import Params

Name = TypeVar("Name")


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that holds its values itself, and so has no memory to point at."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until it is written to, or the tensor itself where torch cannot do that."""
    return copies_on_write({"": tensor})[""]


def copies_on_write(tensors: Params) -> Params:
    """`copy_on_write` of each."""
    if torch.compiler.is_compiling():
        return dict(tensors)
    in_transform = internals.in_transform()
    in_graph = torch.is_grad_enabled()
    copies = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_meta or is_wrapper(tensor):
            copies[name] = tensor
        elif in_transform or (in_graph and tensor.requires_grad):
            copies[name] = tensor.clone()
        else:
            try:
                copies[name] = internals.lazy_clone(tensor)
            except RuntimeError:  # Its memory is not torch's own, but numpy's for example.
                copies[name] = tensor.clone()
    return copies


def is_untouched(copy: Tensor, source: Tensor) -> bool:
    """Whether what `copy_on_write` gave has certainly not been written to: it still shares the memory."""
    return copy is source or (internals.still_shares(copy, source) and copy.stride() == source.stride())


def written(copies: Mapping[Name, Tensor], sources: Mapping[Name, Tensor]) -> list[Name]:
    """Which of `copy_on_write`'s copies have been changed.

    Some kernels end the sharing just by reading, as Inductor's and cuDNN's autotuner do. So any copies with
    memory of their own are compared with their sources, in one wait for the device.
    """
    if tree.is_traced():  # There may be no values to read, but the copies are new tensors.
        return [name for name, copy in copies.items() if copy is not sources[name] and any(versions(copy))]
    suspects = [name for name, copy in copies.items() if not is_untouched(copy, sources[name])]
    if not suspects:
        return []
    are_same = torch.stack([same_values(copies[name], sources[name]) for name in suspects]).tolist()
    return [name for name, is_same in zip(suspects, are_same, strict=True) if not is_same]


def versions(tensor: Tensor) -> list[int]:
    """How often the tensor has been written to, as each running transform has seen it."""
    return [internals.version(layer) for layer in internals.layers(tensor)]


def same_values(a: Tensor, b: Tensor) -> Tensor:
    """Whether two dense tensors are equal, counting NaN as equal to itself, as a boolean scalar."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return torch.zeros((), dtype=torch.bool, device=a.device)
    return ((a == b) | (a.isnan() & b.isnan())).all()
