"""Sharded parameters that a module can use as whole ones (Rajbhandari et al., 2020).

Autograd saves the stand-in, and not what it gathers. So a weight is whole only while an operator reads it,
in the forward pass and again in the backward pass, whichever code calls that operator.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from core import torch_internals as internals
from core.distributed.group import communicating, guarded, rank, world_size
from core.distributed.shards import Cut, own_range
from core.errors import UnsupportedModule
from core.torch_internals import pytree
from core.tree import Params

_block = torch.empty(0, dtype=torch.uint8)
_order = 0  # A checksum of this process's collectives on parameters, since `check_order`.


class Gathered(Tensor):
    """Stands for the whole of a sharded parameter, or for a view or cast of that. It holds only the shard.

    Every process must use the same ones in the same order.
    """

    __torch_function__ = internals.without_torch_function
    shard: Tensor
    cut: Cut
    label: str
    _like: Tensor  # On the meta device.
    _derive: Callable[[Tensor], Tensor]  # From the whole parameter.

    def __new__(
        cls, shard: Tensor, cut: Cut, label: str, like: Tensor, derive: Callable[[Tensor], Tensor]
    ) -> "Gathered":
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        new = internals.wrapper_subclass(cls, like.shape, dtype=like.dtype, device=shard.device, **layout)
        vars(new).update(shard=shard, cut=cut, label=label, _like=like, _derive=derive)
        return new

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Gathered({self.label}, {list(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedModule(
            f"{self.label} is sharded, so one process cannot save it. Clone it on all first."
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        whole = self.whole().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(whole, self.requires_grad)
        return whole

    def numpy(self, *, force: bool = False) -> Any:
        values = self.whole().numpy(force=force)
        values.flags.writeable = False  # A write would not reach the shards.
        return values

    def tolist(self) -> Any:
        return self.whole().tolist()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise self._written()

    def _written(self) -> UnsupportedModule:
        return UnsupportedModule(f"{self.label} is changed in place, which a sharded weight cannot be.")

    def whole(self) -> Tensor:
        """The values. All processes call it together."""
        _note(self.label, self.shard)
        shape = self.cut.whole_shape(self.shard)
        with internals.outside_transforms():
            whole = _scratch(self.shard, shape)
            self.cut.of(whole).copy_(self.shard)
            # Unlike all_gather, this takes shards of unequal lengths, and writes rows where they belong.
            pieces = [self.cut.of(whole, process) for process in range(world_size())]
            dense = [piece.contiguous() for piece in pieces]
            with communicating(is_guarded=False):
                for work in [dist.broadcast(x, process, async_op=True) for process, x in enumerate(dense)]:
                    work.wait()
            for piece, received in zip(pieces, dense, strict=True):
                if received is not piece:
                    piece.copy_(received)
        return self._derive(whole)

    def _deferred(self, operation: Callable[[Tensor], Any]) -> Any:
        """The operation's result, or each of its results, without gathering anything yet."""
        derive = self._derive
        likes = operation(self._like)
        derived = functools.partial(Gathered, self.shard, self.cut, self.label)
        if isinstance(likes, Tensor):
            return derived(likes, lambda whole: operation(derive(whole)))
        return [derived(x, lambda whole, n=n: operation(derive(whole))[n]) for n, x in enumerate(likes)]  # type: ignore[misc]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *others = args
        if isinstance(first, cls):
            # Below this point torch would pass over a pending conjugation, so that is not deferred.
            if func.is_view and func is not internals.conjugate:
                return first._deferred(lambda x: func(x, *others, **kwargs))
            if func is internals.convert and (kwargs.get("device") or first.device) == first.device:
                return first._deferred(lambda x: func(x, **kwargs | {"device": x.device}))
        for place, name in internals.writes_to(func):
            for x in pytree.tree_leaves(args[place] if place < len(args) else kwargs.get(name)):
                if isinstance(x, cls):
                    raise x._written()
        args, kwargs = pytree.tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)


def _scratch(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor for a moment. On a CPU it reuses one block, or such tensors would fragment the heap."""
    global _block
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or internals.is_shared(_block):
        return like.new_empty(shape)
    if len(_block) < size:
        _block = torch.empty(size, dtype=torch.uint8)
    strides = torch.empty(shape, device="meta").stride()
    return like.new_empty(0).set_(_block.untyped_storage(), 0, shape, strides)


def as_wholes(params: Params, cuts: Mapping[str, Cut]) -> Params:
    """The parameters, with a `Gathered` in place of each shard that is named in `cuts`."""
    wholes: Params = {}
    for name in cuts.keys() & params.keys():
        like = torch.empty(cuts[name].whole_shape(params[name]), dtype=params[name].dtype, device="meta")
        wholes[name] = Gathered(params[name], cuts[name], name, like, _itself)
    return params | wholes


def as_shards(params: Params, cuts: Mapping[str, Cut]) -> Params:
    """Undoes `as_wholes`. Of a tensor that has taken a stand-in's place, this process's shard is kept."""
    shards = {}
    for name, x in params.items():
        if name in cuts and isinstance(x, Gathered) and x._derive is _itself:
            shards[name] = x.shard
        elif name in cuts or isinstance(x, Gathered):
            whole = x.whole() if isinstance(x, Gathered) else x
            kept = cuts[name].of(whole) if name in cuts else whole
            shards[name] = kept.clone(memory_format=torch.contiguous_format)
    return params | shards


def _itself(whole: Tensor) -> Tensor:
    return whole


def scatter_gradients(leaves: Params, sums: Params) -> None:
    """Has a backward pass sum each `Gathered` leaf's gradient over the processes, as soon as it is complete.

    This process's shard of that is added to `sums`, and the rest is freed.
    """

    def scatter(name: str, leaf: Any) -> None:
        _note(f"the gradient of {name}", leaf.shard)
        rows = leaf.grad.to_dense().movedim(leaf.cut.axis, 0).contiguous()
        leaf.grad = None
        lengths = [len(own_range(leaf.cut.size, process)) for process in range(world_size())]
        received = _scratch(rows, (world_size(), lengths[rank()], *rows.shape[1:]))
        # A reduce-scatter, which gloo would make from an all-reduce of twice the bytes.
        with communicating(is_guarded=False):
            dist.all_to_all_single(received.flatten(0, 1), rows, [lengths[rank()]] * world_size(), lengths)
        own = received.sum(0).movedim(0, leaf.cut.axis).contiguous()
        sums[name] = sums[name].add_(own) if name in sums else own

    for name, leaf in leaves.items():
        leaf.register_post_accumulate_grad_hook(functools.partial(scatter, name))


def _note(label: str, shard: Tensor) -> None:
    global _order
    _order = zlib.crc32(label.encode(), _order)
    if shard.is_cpu:  # A GPU would have to wait for the hosts, so there only the whole pass is checked.
        check_order(label)


def in_order(is_sharded: bool) -> contextlib.AbstractContextManager[None]:
    """Surrounds code that may gather. A process that did so alone would pair that with another collective."""
    return guarded(check_order) if is_sharded else contextlib.nullcontext()


def check_order(label: str = "none") -> None:
    """Refuses processes that have paired different parameters in a collective, or are about to."""
    global _order
    extremes = torch.tensor([_order, -_order])
    _order = 0
    with communicating(is_guarded=False):
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum():
        raise UnsupportedModule(
            f"The processes use different parameters: this one needs {label} next.\n"
            "Under train.shard_parameters, all must run the same layers in the same order."
        )
