"""Nested dicts of tensors, and the arithmetic that optimisers do on flat ones.

Nothing here changes its arguments. Arithmetic covers the keys of its first argument, through
`torch._foreach_*`, or leaf by leaf under `torch.func.vmap`, which has no rules for those.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

__all__ = [
    "Params",
    "Tree",
    "add",
    "add_scaled",
    "divide",
    "flatten",
    "global_norm",
    "is_traced",
    "lerp",
    "map_leaves",
    "multiply",
    "select",
    "sqrt",
    "unflatten",
]

Tree: TypeAlias = Any
"""A tensor, or a dict of trees."""
Params: TypeAlias = dict[str, Tensor]
"""A flat tree, keyed as a module's state dict is."""


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the corresponding leaves of trees of one structure."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *[other[key] for other in others]) for key in tree}
    return function(tree, *others)


def flatten(tree: Tree, prefix: str = "") -> Params:
    """The leaves by path: `{"a": {"b": x}}` gives `{"a/b": x}`."""
    flat: Params = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value})
    return flat


def unflatten(flat: Mapping[str, Tensor], like: Tree, prefix: str = "") -> Tree:
    """Undoes `flatten`, taking the structure (empty dicts included) from `like`."""
    return {
        key: unflatten(flat, value, f"{prefix}{key}/") if isinstance(value, dict) else flat[prefix + key]
        for key, value in like.items()
    }


def is_traced() -> bool:
    """Whether this code runs inside `torch.compile` or a `torch.func` transform."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def select(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the scalar `condition` holds, else `old`, without waiting for a device."""
    if condition.is_cpu and not is_traced():
        # The value is on the host already, so choosing there saves a pass over every tensor.
        chosen = bool(condition)
        return map_leaves(lambda a, b: a if chosen else b, new, old)
    return map_leaves(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)


def _each(operation: str, first: Params, *others: Params | Tensor, **options: float) -> Params:
    if not first:
        return {}
    leaves = list(first.values())
    operands = [
        [other[key] for key in first] if isinstance(other, dict) else other.to(leaves[0].dtype)
        for other in others
    ]
    if torch._C._are_functorch_transforms_active():
        results = [
            getattr(torch, operation)(leaf, *[x[i] if isinstance(x, list) else x for x in operands])
            for i, leaf in enumerate(leaves)
        ]
    else:
        results = getattr(torch, f"_foreach_{operation}")(leaves, *operands, **options)
    return dict(zip(first, results, strict=True))


def _on_cpu(tree: Params) -> bool:
    return len(tree) > 0 and next(iter(tree.values())).is_cpu


def _repeat(scalar: Tensor, like: Params) -> Params:
    scalar = scalar.to(next(iter(like.values())).dtype)
    return {key: scalar for key in like}  # noqa: C420


def add(a: Params, b: Params | Tensor) -> Params:
    """a + b."""
    # Without `alpha`, torch takes a scalar tensor for a number, and reads it on the host.
    return _each("add", a, b, alpha=1)


def multiply(a: Params, b: Params | Tensor) -> Params:
    """a · b."""
    return _each("mul", a, b)


def divide(a: Params, b: Params | Tensor) -> Params:
    """a / b."""
    return _each("div", a, b)


def sqrt(a: Params) -> Params:
    """√a."""
    return _each("sqrt", a)


def add_scaled(a: Params, b: Params, scale: Tensor) -> Params:
    """a + scale · b."""
    # A CPU gains from one pass over memory; CUDA's fused kernels need operands of equal shapes.
    if _on_cpu(a):
        return _each("addcmul", a, b, _repeat(scale, a))
    return add(a, multiply({key: b[key] for key in a}, scale))


def lerp(a: Params, b: Params, weight: Tensor) -> Params:
    """a + weight · (b − a)."""
    if _on_cpu(a):
        return _each("lerp", a, b, _repeat(weight, a))
    return add_scaled(a, _each("sub", {key: b[key] for key in a}, a), weight)


def global_norm(tree: Params) -> Tensor:
    """The L2 norm of all leaves taken as one vector."""
    return torch.linalg.vector_norm(torch.stack(list(_each("norm", tree).values())))
