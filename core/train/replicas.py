"""Keeps every process's copy of the model the same, whatever the forward passes did to its tensors."""

import hashlib

import torch
from torch import Tensor, nn

from core import distributed
from core.distributed.collectives import broadcast
from core.errors import UnsupportedModule, abridge
from core.task import Task
from core.tree import Params


def running_statistics(buffers: Params) -> Params:
    """The buffers that normalisation layers estimate from the data."""
    return {name: x for name, x in buffers.items() if name.endswith(("running_mean", "running_var"))}


class ReplicaSync:
    """Synchronises the processes' buffers and parameters after the forward passes of an update.

    Running statistics are averaged. Other buffers are rank 0's, as under DistributedDataParallel. Writes to
    parameters are merged. All processes call it together.
    """

    def __init__(self, task: Task) -> None:
        module = task.blueprint.module
        self._sync_bn = task.recipe.sync_bn
        self._batch_norm_buffers = _buffer_names(module, nn.modules.batchnorm._BatchNorm)
        self._instance_norm_buffers = _buffer_names(module, nn.modules.instancenorm._InstanceNorm)
        batch_counts = {name for name in self._batch_norm_buffers if name.endswith("num_batches_tracked")}
        self._always_equal = batch_counts | task.blueprint.drawn.keys()
        # The parameters that any process wrote to in the first update. Each costs a collective per step.
        self._writable: list[str] | None = None

    def __call__(self, params: Params, written: Params, buffers: Params) -> tuple[Params, Params]:
        """The written parameters and the buffers, with the same values on every process.

        Args:
            params: The parameters before the passes.
            written: This process's new values of those that its passes wrote to.
            buffers: This process's buffers after the passes.
        """
        if self._writable is None:
            names_by_rank = distributed.gather_objects(list(written))
            self._writable = sorted(set().union(*names_by_rank))
            if self._sync_bn:
                self._check_statistics_agree(buffers)
        unexpected = [name for name in written if name not in self._writable]
        if unexpected:
            raise UnsupportedModule(
                f"The model's forward writes to {abridge(unexpected)} on some steps only, which several "
                "processes cannot follow. Train it in one process, or keep the value in a buffer."
            )
        merged = {}
        for name in self._writable:
            merged[name] = _merge_writes(name, params[name], written.get(name, params[name]))
        return merged, self._synchronized_buffers(buffers)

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
        digests = {}
        for name, x in running_statistics(buffers).items():
            if name not in self._instance_norm_buffers:
                digests[name] = hashlib.sha256(_as_bytes(x).cpu().numpy().data).digest()
        digests_by_rank = distributed.gather_objects(digests)
        differing = [name for name in digests if any(each[name] != digests[name] for each in digests_by_rank)]
        if differing:
            raise UnsupportedModule(
                f"train.sync_bn cannot synchronise {abridge(differing)}: the layer computes its statistics "
                "by itself.\nHave it call torch.nn.functional.batch_norm, or turn train.sync_bn off."
            )


def _buffer_names(module: nn.Module, layer_class: type[nn.Module]) -> set[str]:
    names: set[str] = set()
    for path, layer in module.named_modules():
        if isinstance(layer, layer_class):
            names.update(name for name, _ in layer.named_buffers(path, recurse=False))
    return names


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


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
    received = broadcast(torch.cat([_as_bytes(x) for x in buffers.values()]))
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
