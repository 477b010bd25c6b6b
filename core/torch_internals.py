"""Every private name of torch that the source uses, so that a new release of torch is checked in one place.

tests/core/test_torch_internals.py tests each of them, and that no other module uses one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward, get_gradient_edge
from torch.utils import _python_dispatch, _pytree

_core: Any = torch._C
_functorch = _core._functorch
_PROXY = _core._TorchDispatchModeKey.PROXY

pytree = _pytree
"""Flattens and maps over nests of lists, tuples and dicts."""
TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""The base class of a context that sees every operator."""
BatchNormBase = nn.modules.batchnorm._BatchNorm
InstanceNormBase = nn.modules.instancenorm._InstanceNorm
weight_norm = torch._weight_norm
"""The function that both of torch's weight normalisations call."""
apply_custom_function = custom_function_call
"""What a function mode is given when a `torch.autograd.Function` is applied under `torch.func`."""
read_number = torch.ops.aten._local_scalar_dense.default
"""The operator that turns a tensor into a Python number."""
convert = torch.ops.aten._to_copy.default
"""The operator behind `Tensor.to` and autocast."""
conjugate = torch.ops.aten._conj.default
"""The view behind `Tensor.conj`, which only marks its result as conjugated."""
without_torch_function: Any = _core._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that only has a `__torch_dispatch__`."""
wrapper_subclass: Any = Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass, with a shape and no memory."""
fused_sgd: Any = torch._fused_sgd_
fused_adam: Any = torch._fused_adam_
fused_adamw: Any = torch._fused_adamw_
REGISTRIES = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module keeps its parameters, its buffers and its layers, in that order."""


def foreach(operation: str) -> Any:
    """The form of an operator, such as "add" or "lerp_", that takes lists of tensors."""
    return getattr(torch, f"_foreach_{operation}")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias by oneDNN, on a CPU and without a gradient."""
    # The kernel would end a `lazy_clone`'s sharing for good, so it gets a copy that is soon freed.
    operands = (y.clone() if y is not None and _core._is_cow_tensor(y) else y for y in (x, weight, bias))
    return torch.ops.mkldnn._linear_pointwise.default(*operands, "none", [], "")


# Modules


def own_buffers(layer: nn.Module) -> dict[str, Any]:
    """The live dict of a layer's buffers, without those of its children. A value may be None."""
    return layer._buffers


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether any of the module's parameters or layers has a hook for the backward pass."""
    on_params = any(x._backward_hooks or x._post_accumulate_grad_hooks for x in module.parameters())
    return on_params or any(x._backward_hooks or x._backward_pre_hooks for x in module.modules())


def backward_from(value: Tensor, slope: Tensor) -> None:
    """`value.backward(slope)`, without its checks in Python, and with any function modes left on."""
    edges = (get_gradient_edge(value),)
    _engine_run_backward(edges, (slope,), False, False, (), allow_unreachable=True, accumulate_grad=True)


# Writes to tensors


def version(tensor: Tensor) -> int:
    """A number that rises when the tensor is written to, other than through `.data`."""
    return tensor._version


def writes_to(operator: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that an operator of `torch.ops` writes to."""
    arguments = enumerate(operator._schema.arguments)
    return [(place, x.name) for place, x in arguments if x.alias_info and x.alias_info.is_write]


def storage_identity(tensor: Tensor) -> int:
    """A number that views of one storage share. Asking for its address would end a lazy copy's sharing."""
    return tensor.untyped_storage()._cdata


def is_shared(tensor: Tensor) -> bool:
    """Whether another tensor is a view of this one's memory."""
    storage = tensor.untyped_storage()
    return _core._storage_Use_Count(storage._cdata) > 2  # The tensor and `storage` count too.


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until a kernel asks to write to either."""
    return torch._lazy_clone(tensor)


def still_shares(copy: Tensor, source: Tensor) -> bool:
    """Whether a `lazy_clone` is still in its source's memory. Some kernels end that by reading."""
    return _core._is_cow_tensor(copy) and _core._data_address(copy) == _core._data_address(source)


# torch.func. Each transform that is running has a level, from 1 for the outermost, and wraps its tensors.


def in_transform() -> bool:
    """Whether a `torch.func` transform is running, or forward-mode differentiation."""
    return _core._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_forward_mode() -> bool:
    """Whether derivatives are being carried forward, as by `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def transforms() -> list[str]:
    """The kinds of the running transforms, outermost first: "Grad", "Jvp" or "Vmap"."""
    return [interpreter.key().name for interpreter in _functorch.get_interpreter_stack() or ()]


def current_level() -> int:
    """The level of the innermost transform, or 0."""
    return _functorch.maybe_current_level() or 0


def outside_transforms() -> Any:
    """A context, or decorator, in which no transform is running. It takes tensors that are `underlying`."""
    return temporarily_clear_interpreter_stack()


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each transform sees it, from the innermost to plain autograd."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def underlying(tensor: Tensor) -> Tensor:
    """The plain tensor inside all wrappers. Under `vmap` it has the values of every member."""
    *_, plain = layers(tensor)
    return plain


def below_level(tensor: Tensor, level: int) -> Tensor | None:
    """The tensor without its wrappers from `level` inwards, or None if one of those is a `vmap`'s."""
    for layer in layers(tensor):
        if _functorch.maybe_get_level(layer) < level and not _functorch.is_dead_tensor_wrapper(layer):
            return layer
        if _functorch.is_batchedtensor(layer):
            break
    return None


def at_level(tensor: Tensor, level: int) -> Tensor:
    """An outer tensor as a constant of the gradient transform at `level`, which may write to it."""
    return _functorch._wrap_for_grad(tensor, level)


def empty_for_every_member(like: Tensor) -> Tensor:
    """An empty tensor, of which each member of every running `vmap` has its own."""
    marker = torch.zeros((), device=like.device)
    for interpreter in _functorch.get_interpreter_stack() or ():
        if interpreter.key().name == "Vmap":
            members = _functorch.CVmapInterpreterPtr(interpreter).batchSize()
            with outside_transforms():
                zeros = torch.zeros(members, device=like.device)
            marker = marker + _functorch._add_batch_dim(zeros, 0, interpreter.level())
    return marker.new_empty(like.shape, dtype=like.dtype)


# The compiler and dispatch modes


def never_compiled(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable`, without importing the compiler at start-up."""
    return torch._disable_dynamo(function)


def with_graph_limit(compiled: Callable[..., Any], graphs: int) -> Any:
    """A compiled function that may have so many graphs before it falls back to eager."""
    return torch._dynamo.config.patch(recompile_limit=graphs)(compiled)


def compiled_graph(graph: Any, inputs: list[Tensor], backend: Any) -> Any:
    """What a backend of `torch.compile` makes of a recorded graph. Its calls check no guards."""
    return torch._dynamo.lookup_backend(backend)(graph, inputs)


def is_recording() -> bool:
    """Whether `make_fx` is recording the operators that run."""
    return bool(_core._len_torch_dispatch_stack()) and _core._get_dispatch_mode(_PROXY) is not None
