"""Tensors that are sharded across the processes along an axis."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from core import tree
from core.distributed.collectives import all_gather, all_reduce
from core.distributed.group import communicating, is_main, rank, world_size
from core.torch_internals import foreach
from core.tree import Params

_BYTES_AT_ONCE = 2**26


def own_range(size: int, process: int | None = None) -> range:
    """A process's shard of an axis of `size`; by default this one's.

    The shards are consecutive, in rank order. The first size % processes of them are one longer.
    """
    if process is None:
        process = rank()
    base_length, longer_shards = divmod(size, world_size())
    start = process * base_length + min(process, longer_shards)
    length = base_length + 1 if process < longer_shards else base_length
    return range(start, start + length)


class Cut(NamedTuple):
    """How a tensor is sharded: along `axis`, whose whole length is `size`."""

    axis: int
    size: int

    def of(self, whole: Tensor, process: int | None = None) -> Tensor:
        """A view of a process's shard; by default this one's."""
        shard = own_range(self.size, process)
        return whole.narrow(self.axis, shard.start, len(shard))

    def is_whole(self, x: Tensor) -> bool:
        """Whether `x` has the whole length along the axis."""
        return x.ndim > self.axis and x.shape[self.axis] == self.size

    def whole_shape(self, part: Tensor) -> torch.Size:
        """The shape of the tensor that `part` is a shard of."""
        shape = list(part.shape)
        shape[self.axis] = self.size
        return torch.Size(shape)


def global_norm(tensors: Params, cuts: Mapping[str, Cut]) -> Tensor:
    """The L2 norm of all tensors as one vector, with every process's shard of those that are in `cuts`."""
    sharded = {name: x for name, x in tensors.items() if name in cuts}
    if not sharded:
        return tree.global_norm(tensors)
    squared_norm = all_reduce(tree.global_norm(sharded).square())
    replicated = {name: x for name, x in tensors.items() if name not in cuts}
    if replicated:
        squared_norm = squared_norm + tree.global_norm(replicated).square()
    return squared_norm.sqrt()


def gather_on_main(part: Tensor, cut: Cut) -> Tensor:
    """The whole tensor on rank 0's CPU, sent a piece at a time. The others get their own shard back."""
    piece_length = max(1, _BYTES_AT_ONCE * part.shape[cut.axis] // part.nbytes)
    if not is_main():
        for piece in part.split(piece_length, cut.axis):
            with communicating(is_guarded=False):
                dist.send(piece.cpu().contiguous(), 0)
        return part
    whole = torch.empty(cut.whole_shape(part), dtype=part.dtype)
    for process in range(1, world_size()):
        for piece in cut.of(whole, process).split(piece_length, cut.axis):
            received = torch.empty(piece.shape, dtype=piece.dtype)  # `piece` may not be contiguous.
            with communicating(is_guarded=False):
                dist.recv(received, process)
            piece.copy_(received)
    cut.of(whole).copy_(part)
    return whole


def wholes_on_main(tensors: Params, cuts: Mapping[str, Cut]) -> Params:
    """The tensors, with `gather_on_main` of those that are in `cuts`."""
    return tensors | {
        name: gather_on_main(tensors[name], cut) for name, cut in cuts.items() if name in tensors
    }


def all_gather_into(parts: Params, wholes: Params, cuts: Mapping[str, Cut]) -> None:
    """Writes every process's shards, `parts`, into the tensors of `wholes`, with one collective for many."""
    for dtype in sorted({x.dtype for x in parts.values()}, key=str):
        of_dtype = {name: wholes[name] for name, x in parts.items() if x.dtype == dtype}
        for names in tree.chunks_by_size(of_dtype, _BYTES_AT_ONCE):
            _all_gather_chunk(names, parts, wholes, cuts)


def _all_gather_chunk(names: list[str], parts: Params, wholes: Params, cuts: Mapping[str, Cut]) -> None:
    targets_by_rank = []
    for process in range(world_size()):
        targets_by_rank.append([cuts[name].of(wholes[name], process) for name in names])
    # A collective needs one length from all, and rank 0's shards are the longest.
    padded_length = sum(target.numel() for target in targets_by_rank[0])
    own = torch.cat([parts[name].flatten() for name in names])
    padded = torch.nn.functional.pad(own, (0, padded_length - len(own)))
    for row, targets in zip(all_gather(padded[None]), targets_by_rank, strict=True):
        sizes = [target.numel() for target in targets]
        pieces = row[: sum(sizes)].split(sizes)
        sources = [piece.view_as(target) for piece, target in zip(pieces, targets, strict=True)]
        foreach("copy_")(targets, sources)
