"""Nested dicts of tensors, and the arithmetic that optimisers do on flat ones.

Only `lerp_in_place` writes to a tensor. Arithmetic covers the keys of its first argument. It uses torch's
kernels for lists of tensors, or goes leaf by leaf where it is vmapped or differentiated.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import torch_internals as internals
from core.errors import InvalidArgument, suggest

__all__ = ["add_scaled", "flatten", "global_norm", "map_leaves", "stack", "with_leaves"]

Tree: TypeAlias = Any
"""A tensor, or a dict of trees."""
Params: TypeAlias = dict[str, Tensor]
"""A flat tree, keyed as a module's state dict is."""

_SMALL_LEAF_BYTES = 2**16
_MAX_SEPARATE_SELECTS = 3
_RESCALE_CHUNKS = 8


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the corresponding leaves of trees of one structure."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *[other[key] for other in others]) for key in tree}
    return function(tree, *others)


def stack(trees: Sequence[Tree]) -> Tree:
    """One tree from several of one structure, whose leaves are stacked along a new first axis."""
    return map_leaves(lambda *leaves: torch.stack(leaves), *trees)


def flatten(tree: Tree, prefix: str = "") -> Params:
    """The leaves by path: `{"a": {"b": x}}` gives `{"a/b": x}`."""
    flat: Params = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[prefix + key] = value
    return flat


def unflatten(flat: Mapping[str, Tensor], like: Tree, prefix: str = "") -> Tree:
    """Undoes `flatten`, taking the structure (empty dicts included) from `like`."""
    return {
        key: unflatten(flat, value, f"{prefix}{key}/") if isinstance(value, dict) else flat[prefix + key]
        for key, value in like.items()
    }


def with_leaves(tree: Tree, leaves: Mapping[str, Tensor | float]) -> Tree:
    """A copy of the tree with other values at some paths, such as `{"opt/rate/hyper/lr": lr}`."""
    flat = flatten(tree)
    for path in leaves:
        if path not in flat:
            raise InvalidArgument(f"The tree has no tensor at {path}.{suggest(path, flat)}")
    tensors = {
        path: x if isinstance(x, Tensor) else torch.full_like(flat[path], x) for path, x in leaves.items()
    }
    return unflatten(flat | tensors, tree)


def is_traced() -> bool:
    """Whether this code runs inside `torch.compile` or a `torch.func` transform, or is being recorded."""
    return torch.compiler.is_compiling() or internals.in_transform() or internals.is_recording()


def is_vmapped() -> bool:
    """Whether this code runs inside `torch.func.vmap`."""
    return "Vmap" in internals.transforms()


def has_values() -> bool:
    """Whether each tensor here has one value for Python to read, as under a derivative but not `vmap`."""
    if torch.compiler.is_compiling() or internals.is_recording():
        return False
    return not (internals.in_transform() and is_vmapped())


def requires_grad(tree: Tree) -> bool:
    """Whether any tensor in a tree, or in a list of trees, requires a gradient."""
    pending = [tree]
    for node in pending:  # Every step asks this of its whole state, and a loop is quicker than recursion.
        if isinstance(node, dict):
            pending += node.values()
        elif isinstance(node, (list, tuple)):
            pending += node
        elif getattr(node, "requires_grad", False):
            return True
    return False


def is_differentiated(*trees: Tree) -> bool:
    """Whether a derivative may be taken of what is computed from these trees, by autograd or `torch.func`."""
    if not internals.in_transform():
        return torch.is_grad_enabled() and requires_grad(trees)
    if internals.in_forward_mode() or "Grad" in internals.transforms():
        return True
    # Under `vmap`, only the tensor inside the wrappers says that it requires a gradient.
    leaves = internals.pytree.tree_leaves(trees)
    return torch.is_grad_enabled() and any(internals.underlying(x).requires_grad for x in leaves)


def on_host(x: Tensor) -> bool:
    """Whether `x` is a plain CPU tensor: its values cost nothing to read, and no compiler sees it."""
    return x.is_cpu and not is_traced()


def select(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the scalar `condition` holds, else `old`. It waits for a device only when differentiated."""
    # On the host, choosing saves a pass over every tensor. It also keeps the NaN of a tree that was not
    # chosen out of the derivative, which `torch.where` would multiply by zero.
    if has_values() and (condition.is_cpu or is_differentiated(new, old)):
        return new if condition else map_leaves(lambda _, kept: kept, new, old)
    if is_traced():
        return map_leaves(lambda a, b: a if a is b else torch.where(condition, a, b), new, old)
    return _select_on_device(condition, new, old)


def _select_on_device(condition: Tensor, new: Tree, old: Tree) -> Tree:
    """A kernel for each leaf would cost more than the arithmetic, so small leaves of one dtype are joined."""
    # The (new, old, output) of each small leaf. The outputs are filled in at the end.
    small: dict[torch.dtype, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def choose(a: Tensor, b: Tensor) -> Tensor:
        if a is b:
            return a
        if a.nbytes > _SMALL_LEAF_BYTES or a.dtype != b.dtype:
            return torch.where(condition, a, b)
        output = torch.empty_like(a, memory_format=torch.contiguous_format)
        small.setdefault(a.dtype, []).append((a, b, output))
        return output

    result = map_leaves(choose, new, old)
    for group in small.values():
        new_leaves, old_leaves, outputs = zip(*group, strict=True)
        _select_into(condition, new_leaves, old_leaves, outputs)
    return result


def _select_into(
    condition: Tensor, new: Sequence[Tensor], old: Sequence[Tensor], out: Sequence[Tensor]
) -> None:
    if len(out) <= _MAX_SEPARATE_SELECTS:
        for a, b, target in zip(new, old, out, strict=True):
            torch.where(condition, a, b, out=target)
        return
    both = torch.cat([x.reshape(-1) for x in (*new, *old)]).view(2, -1)
    parts = torch.where(condition, both[0], both[1]).split([x.numel() for x in out])
    internals.foreach("copy_")([x.view(-1) for x in out], list(parts))


def clone(tensors: Params) -> Params:
    """Copies of the tensors. On a GPU, one kernel copies a few dozen."""
    if is_traced() or requires_grad(tensors):
        return map_leaves(torch.clone, tensors)
    copies = map_leaves(torch.empty_like, tensors)
    for dtype in {x.dtype for x in tensors.values()}:
        names = [name for name, x in tensors.items() if x.dtype == dtype]
        internals.foreach("copy_")([copies[name] for name in names], [tensors[name] for name in names])
    return copies


def laid_out_as(param: Tensor, x: Tensor) -> Tensor:
    """`x` in row-major order, or column-major if `param` is, as a `Sampled` matrix may be."""
    is_column_major = not param.is_contiguous() and param.stride() == (1, len(param))
    return x.T.contiguous().T if is_column_major else x.contiguous()


def chunks_by_size(tensors: Params, size: int) -> Iterator[list[str]]:
    """The names in order, in chunks. A chunk ends with the tensor that brings it to `size` bytes."""
    names: list[str] = []
    total = 0
    for name in list(tensors):  # The caller may remove each chunk from the dict.
        names.append(name)
        total += tensors[name].nbytes
        if total >= size:
            yield names
            names = []
            total = 0
    if names:
        yield names


def rescale(tensors: Params, factor: Tensor, names: Sequence[str] | None = None) -> None:
    """Replaces the dict's tensors, or the named ones, by their products with the scalar `factor`.

    It takes a chunk at a time, so that most old tensors are freed before their successors are allocated.
    """
    names = list(tensors if names is None else names)
    if is_traced():
        chunks = [names]
    else:
        chunk_bytes = sum(tensors[name].nbytes for name in names) // _RESCALE_CHUNKS
        chunks = list(chunks_by_size({name: tensors[name] for name in names}, chunk_bytes))
    for chunk in chunks:
        tensors.update(multiply({name: tensors[name] for name in chunk}, factor))


def _foreach(operation: str, first: Params, *others: Params | Tensor, **options: float) -> Params:
    """`torch.<operation>` of each leaf of `first`, with the same key's leaf, or the scalar, of each other."""
    if not first:
        return {}
    leaves = list(first.values())
    dtypes = {leaf.dtype for leaf in leaves}
    if len(dtypes) > 1:  # A scalar takes the leaves' dtype, so each dtype goes by itself.
        merged: Params = {}
        for dtype in dtypes:
            of_dtype = {key: x for key, x in first.items() if x.dtype == dtype}
            merged |= _foreach(operation, of_dtype, *others, **options)
        return {key: merged[key] for key in first}

    operands: list[list[Tensor] | Tensor] = []
    for other in others:
        if isinstance(other, dict):
            operands.append([other[key] for key in first])
        else:
            operands.append(other.to(leaves[0].dtype))
    if internals.in_transform() or requires_grad(operands) or requires_grad(leaves):
        results = []
        for index, leaf in enumerate(leaves):
            arguments = [x[index] if isinstance(x, list) else x for x in operands]
            results.append(getattr(torch, operation)(leaf, *arguments, **options))
    else:
        results = internals.foreach(operation)(leaves, *operands, **options)
    return dict(zip(first, results, strict=True))


def add(a: Params, b: Params | Tensor) -> Params:
    """a + b for each key of `a`. `b` may be one scalar."""
    # Without `alpha`, torch takes a scalar tensor for a number, and reads it on the host.
    return _foreach("add", a, b, alpha=1)


def multiply(a: Params, b: Params | Tensor) -> Params:
    """a · b for each key of `a`. `b` may be one scalar."""
    return _foreach("mul", a, b)


def divide(a: Params, b: Params | Tensor) -> Params:
    """a / b for each key of `a`. `b` may be one scalar."""
    return _foreach("div", a, b)


def sqrt(a: Params) -> Params:
    """The square root of each leaf. Its slope at 0 counts as 0, so that a chain through it is not 0 · ∞."""
    return map_leaves(_root, a) if is_differentiated(a) else _foreach("sqrt", a)


def _root(x: Tensor) -> Tensor:
    is_zero = x == 0
    return x.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def sign(a: Params) -> Params:
    """The sign of each leaf: −1, 0 or 1."""
    return _foreach("sign", a)


def add_scaled(a: Params, b: Params, scale: Tensor) -> Params:
    """a + scale · b for each key of `a`, with a scalar `scale`."""
    # The one-pass kernels take the scale as a number, which only the host can read without waiting.
    if on_host(scale) and not scale.requires_grad:
        return _foreach("add", a, b, alpha=float(scale))
    return add(a, multiply({key: b[key] for key in a}, scale))


def lerp(a: Params, b: Params, weight: Tensor) -> Params:
    """Linear interpolation, a + weight · (b − a), for each key of `a`, with a scalar `weight`."""
    if on_host(weight) and not weight.requires_grad:
        return _foreach("lerp", a, b, weight=float(weight))
    differences = _foreach("sub", {key: b[key] for key in a}, a)
    return add_scaled(a, differences, weight)


def lerp_in_place(a: Params, b: Params, weight: Tensor) -> None:
    """Writes `lerp(a, b, weight)`, with the same rounding, into the tensors of `a`."""
    for dtype in {x.dtype for x in a.values()}:
        names = [name for name, x in a.items() if x.dtype == dtype]
        starts = [a[name] for name in names]
        ends = [b[name] for name in names]
        if on_host(weight):
            internals.foreach("lerp_")(starts, ends, float(weight))
        else:
            differences = internals.foreach("sub")(ends, starts)
            internals.foreach("mul_")(differences, weight.to(dtype))
            internals.foreach("add_")(starts, differences)


def global_norm(tree: Params) -> Tensor:
    """The L2 norm of all leaves taken as one vector."""
    if is_differentiated(tree):  # The second derivative of torch's norm is NaN where a leaf is all zeros.
        squares = [(x * x.conj()).real.sum() for x in tree.values()]
        return _root(torch.stack(squares).sum())
    leaves = list(tree.values())
    is_listable = len({x.dtype for x in leaves}) == 1 and not internals.in_transform()
    leaf_norms = internals.foreach("norm")(leaves) if is_listable else [x.norm() for x in leaves]
    return torch.linalg.vector_norm(torch.stack(leaf_norms))
