"""Runs ordinary torch code so that what is computed around it, by `vmap` or a derivative, comes out right.

A step takes a gradient, so a derivative of the step is a second derivative of the loss. Code that was written
for the first alone can make that wrong in silence. `Transformed` corrects what it can, and refuses the rest.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from core import torch_internals as internals
from core import tree
from core.errors import UnsupportedModule
from core.nn import definitions
from core.nn.definitions import NormArguments
from core.torch_internals import pytree
from core.tree import Params

T = TypeVar("T")

_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_READING = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__float__, torch.tensor)
_COPYING = (torch.as_tensor, torch.asarray, Tensor.new_tensor)
# Torch gives what these draw no derivative in their distribution's parameters.
_SAMPLERS = ("normal", "_standard_gamma", "_sample_dirichlet")
# Under `vmap`, the gradients of these cannot follow autocast.
_CAST_BY_HAND = (nn.functional.scaled_dot_product_attention, torch.einsum)


def at_own_level(function: Callable[[Params], T], params: Params, *, differentiated: bool) -> T:
    """`function(params)` in a gradient transform of its own, in which it may call `gradient` for them.

    Args:
        differentiated: Whether a derivative of the result may be taken in turn.
    """
    results = []

    def run(leaves: Params) -> Tensor:
        level = internals.current_level()
        # Fused attention has no second derivative, and no rule under `vmap`.
        is_plain = differentiated or tree.is_vmapped()
        attention = sdpa_kernel(SDPBackend.MATH) if is_plain else contextlib.nullcontext()
        with attention, Transformed(level, differentiated=differentiated):
            result = function(leaves)
        results.append(pytree.tree_map_only(Tensor, lambda x: internals.below_level(x, level), result))
        return torch.zeros(())

    torch.func.vjp(run, params)
    return results[0]


def depends_on_others(value: Tensor, leaves: Params) -> bool:
    """Whether autograd's graph of `value` has any leaf besides these."""
    own = set(map(id, leaves.values()))
    pending = [value.grad_fn]
    seen = set(pending)
    for node in filter(None, pending):
        if hasattr(node, "variable") and id(node.variable) not in own:
            return True
        following = {each for each, _ in node.next_functions} - seen
        seen |= following
        pending += following
    return False


def gradient(value: Tensor, leaves: Params, *, differentiated: bool) -> Params:
    """The gradient of the scalar `value`, for those of `leaves` that it depends on."""
    grads = torch.autograd.grad(value, list(leaves.values()), create_graph=differentiated, allow_unused=True)
    return {name: grad for name, grad in zip(leaves, grads, strict=True) if grad is not None}


class Transformed(TorchFunctionMode):
    """Intercepts the calls of torch that a transform or an outer derivative would get wrong.

    - Normalisations are computed by their definitions, running statistics included.
    - `detach`, `.data` and `no_grad` stop the gradient of `level`, as their author meant. An outer derivative
      goes through them, since the values that they hold constant still change with its variables.
    - A value that leaves torch, and a hand-written backward pass, are refused.

    Args:
        level: That of the transform in which the gradient is taken, or 0 if none is.
        differentiated: Whether a derivative of that gradient may be taken. If not, nothing needs refusing.
    """

    def __init__(self, level: int = 0, *, differentiated: bool = False) -> None:
        super().__init__()
        self._level = level
        self._differentiated = differentiated

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.is_recording() and _leaves_torch(func, args):
            raise UnsupportedModule(f"The loss reads a tensor's values, with {func.__name__}.")
        if not self._differentiated or internals.current_level() < self._level:
            return self._compute(func, args, kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        varying = list(filter(_has_derivative, tensors))
        if not varying:
            return self._compute(func, args, kwargs)
        if func in _DETACHING:
            return self._constant(args[0])
        _check_differentiable(func, args, kwargs)
        may_become_number = func is not Tensor.__bool__ and any(x.ndim == 0 for x in varying)
        with _NoNumbers() if may_become_number else contextlib.nullcontext():
            if torch.is_grad_enabled():
                return self._compute(func, args, kwargs)
            constants = {id(x): self._constant(x) for x in tensors}
            args, kwargs = pytree.tree_map_only(Tensor, lambda x: constants[id(x)], (args, kwargs))
            with torch.enable_grad():
                result = self._compute(func, args, kwargs)
        # An operator that gives back its argument, as `contiguous` may, stops no gradient.
        return next((x for x in tensors if constants[id(x)] is result), result)

    def _constant(self, x: Tensor) -> Tensor:
        """`x` as a constant of this level's gradient, and of any inside it, but not of those around it."""
        if not self._level:
            with torch.enable_grad():
                return x.view_as(x)
        if not self._differentiated:
            return x.detach()
        outer = internals.below_level(x, self._level)
        if outer is None:
            raise _refusal("stops a gradient inside a vmap of its own", "Stop it outside that vmap.")
        return internals.at_level(outer, self._level)

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        per_example = func is nn.functional.instance_norm
        if per_example or func in definitions.BATCH_NORMS:
            call = NormArguments.of(func, args, kwargs)
            return definitions.channel_norm(call, self._constant, per_example=per_example)
        if func is nn.functional.layer_norm or func is torch.layer_norm:
            return definitions.layer_norm(*args, **kwargs)
        if func is internals.weight_norm:
            return definitions.weight_norm(*args, **kwargs)
        if func is nn.functional.embedding and self._differentiated:
            return self._embedding(*args, **kwargs)
        if func is nn.functional.dropout and tree.has_values():
            return _dropout(*args, **kwargs)
        if func is nn.functional.group_norm and _autocast_dtype(args[0]):
            return func(args[0].float(), *args[1:], **kwargs)  # As autocast does on a GPU.
        if func in _CAST_BY_HAND:
            return _with_autocast_by_hand(func, args, kwargs)
        return func(*args, **kwargs)

    def _embedding(self, indices: Tensor, table: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
        """The padding's row gets no gradient, although the output depends on it."""
        rows = nn.functional.embedding(indices, table, **options | {"sparse": False})
        if padding_idx is None:
            return rows
        return torch.where((indices == padding_idx % len(table))[..., None], self._constant(rows), rows)


def _dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """With the mask that a plain step draws. Under a transform, torch lays its own out otherwise."""
    if not training or p == 0:
        return x
    with internals.outside_transforms():
        mask = nn.functional.dropout(torch.ones_like(internals.underlying(x)), p)
    return x.mul_(mask) if inplace else x * mask


class _NoNumbers(internals.TorchDispatchMode):
    """Refuses a tensor where an operator takes a Python number, as `torch.full` does for its value."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is internals.read_number and args[0].is_floating_point():
            raise _refusal("gives a tensor where torch takes a number", "Multiply by the tensor instead.")
        return func(*args, **(kwargs or {}))


def _leaves_torch(func: Any, args: Any) -> bool:
    """Whether a call takes values out of a tensor, where neither a derivative nor a trace can follow."""
    if func not in _READING and func not in _COPYING:
        return False
    given = args[1:] if func is Tensor.new_tensor else args
    if func in (torch.as_tensor, torch.asarray) and isinstance(given[0], Tensor):
        return False
    return any(isinstance(x, Tensor) for x in pytree.tree_leaves(given))


def _has_derivative(x: Tensor) -> bool:
    if internals.in_forward_mode():
        return x.is_floating_point()
    return any(layer.requires_grad for layer in internals.layers(x))


def _check_differentiable(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if _leaves_torch(func, args):
        raise _refusal(f"takes a value out of torch, with {func.__name__}", "Keep it a tensor.")
    if getattr(func, "__name__", "") in _SAMPLERS:
        raise _refusal("samples from a distribution that it computes", "Use rsample, or add scaled noise.")
    if func is Tensor.register_hook:
        raise _refusal("registers a gradient hook", "Leave it out.")
    if func is torch.autograd.grad and not kwargs.get("create_graph"):
        raise _refusal("takes a gradient of its own", "Give that create_graph=True.")
    if func is internals.apply_custom_function:
        raise _refusal(
            f"uses {args[0].__name__}, whose backward pass is hand-written and need not be its derivative",
            "Write it in torch's operators, with detach where a gradient is to stop.",
        )
    if func is nn.functional.gumbel_softmax and kwargs.get("hard"):
        raise _refusal("uses gumbel_softmax(hard=True)", "Write out its straight-through step with detach.")
    if kwargs.get("scale_grad_by_freq"):
        raise _refusal("scales an embedding's gradient by frequency", "Turn scale_grad_by_freq off.")
    if torch.is_inference_mode_enabled():
        raise _refusal("uses inference_mode", "Use torch.no_grad.")


def _refusal(cause: str, remedy: str) -> UnsupportedModule:
    return UnsupportedModule(f"The step cannot be differentiated, since its code {cause}.\n{remedy}")


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    is_enabled = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_enabled else None


def _with_autocast_by_hand(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    dtype = _autocast_dtype(first)
    if dtype is None:
        return func(*args, **kwargs)

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    args, kwargs = pytree.tree_map_only(Tensor, cast, (args, kwargs))
    with torch.autocast(first.device.type, enabled=False):
        return func(*args, **kwargs)
