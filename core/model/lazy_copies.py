"""Copy-on-write tensors, which let a forward pass write to its weights without changing the state's."""

from typing import Any

import torch
from torch import Tensor

from core import tree


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that holds its values itself, and so has no memory to point at."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until it is written to, or the tensor itself where torch cannot do that."""
    is_ordinary = tensor.layout == torch.strided and not tensor.is_meta and not tensor.requires_grad
    if not is_ordinary or tree.is_traced() or is_wrapper(tensor):
        return tensor
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Its memory is not torch's own, but numpy's for example.
        return tensor.clone()


def is_untouched(copy: Tensor, source: Tensor) -> bool:
    """Whether what `copy_on_write` gave has certainly not been written to: it still shares the memory."""
    if copy is source:
        return True
    internals: Any = torch._C
    if not internals._is_cow_tensor(copy):
        return False
    same_address = internals._data_address(copy) == internals._data_address(source)
    return same_address and copy.stride() == source.stride()
