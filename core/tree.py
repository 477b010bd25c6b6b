"""Nested dicts of tensors, and the arithmetic that optimisers do on flat ones.

Only `lerp_in_place` changes a tensor. Arithmetic covers the keys of its first argument, through
`torch._foreach_*`, or leaf by leaf under `torch.func.vmap`, which has no rules for those.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
    "on_host",
    "select",
    "sign",
    "sqrt",
    "unflatten",
]

Tree: TypeAlias = Any
"""A tensor, or a dict of trees."""
Params: TypeAlias = dict[str, Tensor]
"""A flat tree, keyed as a module's state dict is."""
_SMALL_BYTES, _FEW, _PARTS = 2**16, 3, 8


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


def on_host(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor: its values cost nothing to read, and no compiler sees it."""
    return x.is_cpu and not is_traced()


def select(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the scalar `condition` holds, else `old`, without waiting for a device."""
    if on_host(condition):
        # The value is on the host already, so choosing there saves a pass over every tensor.
        chosen = bool(condition)
        return map_leaves(lambda a, b: a if chosen else b, new, old)
    if is_traced():
        return map_leaves(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)

    # A kernel for each leaf would cost more than the arithmetic, so small leaves of one type go together.
    small: dict[torch.dtype, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def choose(a: Tensor, b: Tensor) -> Tensor:
        if a is b:
            return a
        if a.nbytes > _SMALL_BYTES or a.dtype != b.dtype:
            return torch.where(condition, a, b)
        small.setdefault(a.dtype, []).append(
            (a, b, torch.empty_like(a, memory_format=torch.contiguous_format))
        )
        return small[a.dtype][-1][2]

    result = map_leaves(choose, new, old)
    for group in small.values():
        _select_into(condition, *zip(*group, strict=True))
    return result


def _select_into(
    condition: Tensor, new: Sequence[Tensor], old: Sequence[Tensor], out: Sequence[Tensor]
) -> None:
    if len(out) <= _FEW:
        for a, b, target in zip(new, old, out, strict=True):
            torch.where(condition, a, b, out=target)
        return
    both = torch.cat([x.reshape(-1) for x in (*new, *old)]).view(2, -1)
    parts = torch.where(condition, both[0], both[1]).split([x.numel() for x in out])
    torch._foreach_copy_([x.view(-1) for x in out], list(parts))


def clone(tensors: Params) -> Params:
    """Copies, in a kernel for a few dozen tensors."""
    if is_traced() or any(x.requires_grad for x in tensors.values()):
        return map_leaves(torch.clone, tensors)
    copies = map_leaves(torch.empty_like, tensors)
    for dtype in {x.dtype for x in tensors.values()}:
        names = [name for name, x in tensors.items() if x.dtype == dtype]
        torch._foreach_copy_([copies[name] for name in names], [tensors[name] for name in names])
    return copies


def laid_out_as(param: Tensor, x: Tensor) -> Tensor:
    """`x` by rows or, if `param` is a matrix stored by columns as a sampled one may be, by columns."""
    by_columns = not param.is_contiguous() and param.stride() == (1, len(param))
    return x.T.contiguous().T if by_columns else x.contiguous()


def in_runs(tensors: Params, size: int) -> Iterator[list[str]]:
    """The names in order, in runs that have just `size` bytes or more, apart from the last."""
    names, total = [], 0
    for name in list(tensors):
        names.append(name)
        total += tensors[name].nbytes
        if total >= size:
            yield names
            names, total = [], 0
    if names:
        yield names


def rescale(tensors: Params, factor: Tensor, names: Sequence[str] | None = None) -> None:
    """Replaces the dict's tensors, or the named ones, by their multiples, a part at a time to save memory."""
    chosen = {name: tensors[name] for name in (tensors if names is None else names)}
    runs = (
        [list(chosen)]
        if is_traced()
        else list(in_runs(chosen, sum(x.nbytes for x in chosen.values()) // _PARTS))
    )
    del chosen
    for run in runs:
        tensors.update(multiply({name: tensors[name] for name in run}, factor))


def _each(operation: str, first: Params, *others: Params | Tensor, **options: float) -> Params:
    if not first:
        return {}
    leaves = list(first.values())
    dtypes = {leaf.dtype for leaf in leaves}
    if len(dtypes) > 1:  # A scalar takes the leaves' dtype, so each dtype goes by itself.
        parts: Params = {}
        for dtype in dtypes:
            parts |= _each(
                operation, {k: x for k, x in first.items() if x.dtype == dtype}, *others, **options
            )
        return {key: parts[key] for key in first}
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


def sign(a: Params) -> Params:
    """−1, 0 or 1."""
    return _each("sign", a)


def add_scaled(a: Params, b: Params, scale: Tensor) -> Params:
    """a + scale · b."""
    # The one-pass kernels take the scale as a number, which only the host can read without waiting.
    if on_host(scale):
        return _each("add", a, b, alpha=float(scale))
    return add(a, multiply({key: b[key] for key in a}, scale))


def lerp(a: Params, b: Params, weight: Tensor) -> Params:
    """a + weight · (b − a)."""
    if on_host(weight):
        return _each("lerp", a, b, weight=float(weight))
    return add_scaled(a, _each("sub", {key: b[key] for key in a}, a), weight)


def lerp_in_place(a: Params, b: Params, weight: Tensor) -> None:
    """Writes `lerp(a, b, weight)`, with the same rounding, into the tensors of `a`."""
    for dtype in {x.dtype for x in a.values()}:
        names = [name for name, x in a.items() if x.dtype == dtype]
        starts, ends = [a[name] for name in names], [b[name] for name in names]
        if on_host(weight):
            torch._foreach_lerp_(starts, ends, float(weight))
        else:
            moves = torch._foreach_sub(ends, starts)
            torch._foreach_mul_(moves, weight.to(dtype))
            torch._foreach_add_(starts, moves)


def global_norm(tree: Params) -> Tensor:
    """The L2 norm of all leaves taken as one vector."""
    return torch.linalg.vector_norm(torch.stack(list(_each("norm", tree).values())))
