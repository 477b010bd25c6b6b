"""Keeps every process's copy of the model the same, whatever the forward passes did to its tensors."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from core import distributed, tree
from core.distributed.collectives import broadcast
from core.distributed.group import largest
from core.errors import InvalidArgument, UnsupportedModule, abridge
from core.state import State
from core.task import Task
from core.torch_internals import BatchNormBase, InstanceNormBase
from core.train.passes import PassResult
from core.tree import Params

# The checks wait for a GPU, so they are made only now and then.
_FIRST_CHECKS = 3
_STEPS_BETWEEN_CHECKS = 100


def running_statistics(buffers: Params) -> Params:
    """The buffers that normalisation layers estimate from the data."""
    return {name: x for name, x in buffers.items() if name.endswith(("running_mean", "running_var"))}


class ReplicaSync:
    """Synchronises the processes' buffers and parameters after the forward passes of an update.

    Running statistics are averaged. Other buffers are rank 0's, as under DistributedDataParallel. Writes to
    parameters are merged. All processes call it together.

    Args:
        sharded: The parameters of which each process has its own part.
    """

    def __init__(self, task: Task, sharded: Collection[str]) -> None:
        module = task.blueprint.module
        self._sync_bn = task.recipe.sync_bn
        self._sharded = sharded
        self._batch_norm_buffers = _buffer_names(module, BatchNormBase)
        self._instance_norm_buffers = _buffer_names(module, InstanceNormBase)
        batch_counts = {name for name in self._batch_norm_buffers if name.endswith("num_batches_tracked")}
        self._always_equal = batch_counts | task.blueprint.drawn.keys()
        self._calls = 0

    def __call__(self, state: State, result: PassResult) -> PassResult:
        """The result of an update's passes from `state`, with the same tensors on every process."""
        self._calls += 1
        if self._calls == 1 and self._sync_bn:
            self._check_statistics_agree(result.buffers)
        is_due = self._calls <= _FIRST_CHECKS or int(state["step"]) % _STEPS_BETWEEN_CHECKS == 0
        if is_due and result.extras is not state["extras"]:
            # A GPU may add in any order.
            differing = _differing(tree.flatten({"extras": result.extras}), rtol=1e-4, atol=1e-6)
            if differing:
                raise InvalidArgument(
                    f"The processes' losses return different values of {abridge(differing)}. Compute them "
                    "from all processes' examples, with core.distributed.all_gather or all_reduce."
                )

        written = dict(result.written)
        replicated = [name for name in written if name not in self._sharded]
        if largest(len(replicated)):  # The hosts agree on this without waiting for their devices.
            for name in sorted(set().union(*distributed.gather_objects(replicated))):
                old = state["params"][name]
                written[name] = _merge_writes(name, old, written.get(name, old))
        return result._replace(written=written, buffers=self._synchronized_buffers(result.buffers))

    def _synchronized_buffers(self, buffers: Params) -> Params:
        running = running_statistics(buffers)
        already_synchronized = self._batch_norm_buffers if self._sync_bn else set()
        to_average = {name: x for name, x in running.items() if name not in already_synchronized}
        to_broadcast = {
            name: x for name, x in buffers.items() if name not in running and name not in self._always_equal
        }
        return buffers | _average_over_ranks(to_average) | _broadcast_from_main(to_broadcast)

    def _check_statistics_agree(self, buffers: Params) -> None:
        """Under `sync_bn` they are equal already, unless a layer bypasses torch's `batch_norm`."""
        running = running_statistics(buffers)
        differing = _differing({x: running[x] for x in running if x not in self._instance_norm_buffers})
        if differing:
            raise UnsupportedModule(
                f"train.sync_bn cannot synchronise {abridge(differing)}: the layer computes its statistics "
                "by itself.\nHave it call torch.nn.functional.batch_norm, or turn train.sync_bn off."
            )


def _differing(tensors: Params, rtol: float = 0, atol: float = 0) -> list[str]:
    """The names for which any process's values are not rank 0's. Integers must be exactly equal."""
    close = functools.partial(torch.allclose, rtol=rtol, atol=atol, equal_nan=True)
    here = []
    for name, x in tensors.items():
        if not (close(x, broadcast(x)) if x.is_floating_point() else torch.equal(x, broadcast(x))):
            here.append(name)
    return sorted(set().union(*distributed.gather_objects(here)))


def _buffer_names(module: nn.Module, layer_class: type[nn.Module]) -> set[str]:
    names: set[str] = set()
    for path, layer in module.named_modules():
        if isinstance(layer, layer_class):
            names.update(name for name, _ in layer.named_buffers(path, recurse=False))
    return names


def _average_over_ranks(buffers: Params) -> Params:
    """Each buffer's mean over processes, in one collective."""
    if not buffers:
        return {}
    total = distributed.all_reduce(torch.cat([x.reshape(-1) for x in buffers.values()]))
    means = (total / distributed.world_size()).split([x.numel() for x in buffers.values()])
    return {name: mean.view_as(x).to(x.dtype) for (name, x), mean in zip(buffers.items(), means, strict=True)}


def _broadcast_from_main(buffers: Params) -> Params:
    """Rank 0's buffers, sent as bytes so that one collective carries every dtype."""
    if not buffers:
        return {}
    received = broadcast(torch.cat([x.contiguous().reshape(-1).view(torch.uint8) for x in buffers.values()]))
    pieces = received.split([x.nbytes for x in buffers.values()])
    result = {}
    for (name, x), piece in zip(buffers.items(), pieces, strict=True):
        aligned = piece.clone()  # A clone starts at an address that any dtype can view.
        result[name] = aligned.view(x.dtype).view_as(x)
    return result


def _merge_writes(name: str, old: Tensor, new: Tensor) -> Tensor:
    """Takes each value that any process changed, as when each renormalises the embeddings it looked up."""
    merged = old
    for proposed in distributed.all_gather(new[None]):
        changed = (proposed != old) & ~old.isnan()
        conflicting = changed & (merged != old) & ~torch.isclose(merged, proposed, equal_nan=True)
        if conflicting.any():
            raise UnsupportedModule(
                f"The model's forward wrote different values to the parameter {name} in different processes."
                "\nCompute them from all processes' examples, with core.distributed.all_reduce."
            )
        merged = torch.where(changed, proposed, merged)
    return merged
