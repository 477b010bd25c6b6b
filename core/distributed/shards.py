"""Tensors that are divided among the processes along an axis."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from core import tree
from core.distributed.collectives import all_gather, all_reduce
from core.distributed.group import communicating, is_main, rank, world_size
from core.tree import Params

_BYTES_AT_ONCE = 2**26


def own_range(size: int, process: int | None = None) -> range:
    """This process's part of an axis of `size`. The first size % processes parts are one longer."""
    process = rank() if process is None else process
    least, longer = divmod(size, world_size())
    start = process * least + min(process, longer)
    return range(start, start + least + (process < longer))


class Cut(NamedTuple):
    """How a tensor is divided: along `axis`, whose whole length is `size`."""

    axis: int
    size: int

    def of(self, whole: Tensor, process: int | None = None) -> Tensor:
        """A view of a process's part; by default this one's."""
        part = own_range(self.size, process)
        return whole.narrow(self.axis, part.start, len(part))

    def whole_shape(self, part: Tensor) -> torch.Size:
        """The shape of the tensor that `part` is a part of."""
        return torch.Size([*part.shape[: self.axis], self.size, *part.shape[self.axis + 1 :]])


def global_norm(tensors: Params, cuts: Mapping[str, Cut]) -> Tensor:
    """The L2 norm of all tensors as one vector, with every process's part of those that are in `cuts`."""
    parts = {name: x for name, x in tensors.items() if name in cuts}
    if not parts:
        return tree.global_norm(tensors)
    squares = all_reduce(tree.global_norm(parts).square())
    others = {name: x for name, x in tensors.items() if name not in cuts}
    return (squares + tree.global_norm(others).square() if others else squares).sqrt()


def gather_on_main(part: Tensor, cut: Cut) -> Tensor:
    """The whole tensor on rank 0's CPU, sent a piece at a time. The others get their own part back."""
    whole = torch.empty(cut.whole_shape(part), dtype=part.dtype) if is_main() else part
    step = max(1, _BYTES_AT_ONCE * part.shape[cut.axis] // part.nbytes)
    for process in range(world_size()) if is_main() else [rank()]:
        for piece in (cut.of(whole, process) if is_main() else part).split(step, cut.axis):
            with communicating():
                if not is_main():
                    dist.send(piece.cpu().contiguous(), 0)
                elif process > 0:
                    dist.recv(received := torch.empty(piece.shape, dtype=piece.dtype), process)
                    piece.copy_(received)
    if is_main():
        cut.of(whole).copy_(part)
    return whole


def share_parts(parts: Params, wholes: Params, cuts: Mapping[str, Cut]) -> None:
    """Writes every process's `parts` into the tensors of `wholes`, with a collective for many at once."""
    processes = range(world_size())
    for dtype in sorted({x.dtype for x in parts.values()}, key=str):
        for names in tree.in_runs(
            {n: wholes[n] for n, x in parts.items() if x.dtype == dtype}, _BYTES_AT_ONCE
        ):
            places = [[cuts[name].of(wholes[name], process) for name in names] for process in processes]
            lengths = [[place.numel() for place in each] for each in places]
            own = torch.cat([parts[name].flatten() for name in names])
            rows = all_gather(torch.nn.functional.pad(own, (0, sum(lengths[0]) - len(own)))[None])
            for row, targets, sizes in zip(rows, places, lengths, strict=True):
                pieces = row[: sum(sizes)].split(sizes)
                torch._foreach_copy_(targets, [x.view_as(y) for x, y in zip(pieces, targets, strict=True)])
