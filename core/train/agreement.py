"""Keeps every process's state the same, whatever their forward passes did to buffers and parameters."""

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


class Agreement:
    """Averages running statistics, takes other buffers from rank 0 as DistributedDataParallel does, and
    merges what the passes wrote to parameters. All processes call it together.
    """

    def __init__(self, task: Task) -> None:
        module, self._sync_bn = task.blueprint.module, task.recipe.sync_bn
        self._batch_norm = _buffers_of(module, nn.modules.batchnorm._BatchNorm)
        self._instance_norm = _buffers_of(module, nn.modules.instancenorm._InstanceNorm)
        self._drawn = task.blueprint.drawn.keys()
        self._writable: list[str] | None = None

    def __call__(self, params: Params, written: Params, buffers: Params) -> tuple[Params, Params]:
        """The shared values of `written`, which were `params` before the passes, and of `buffers`."""
        if self._writable is None:
            self._writable = sorted({n for names in distributed.gather_objects([*written]) for n in names})
            if self._sync_bn:
                self._check_synchronized(buffers)
        if late := [name for name in written if name not in self._writable]:
            raise UnsupportedModule(
                f"The model's forward writes to {abridge(late)} on some steps only, which several processes "
                "cannot follow. Train it in one process, or keep the value in a buffer."
            )
        merged = {
            name: _merged(name, params[name], written.get(name, params[name])) for name in self._writable
        }

        running = running_statistics(buffers)
        apart = {n: x for n, x in running.items() if not (self._sync_bn and n in self._batch_norm)}
        settled = {
            *running,
            *self._drawn,
            *(n for n in self._batch_norm if n.endswith("num_batches_tracked")),
        }
        others = {name: x for name, x in buffers.items() if name not in settled}
        return merged, buffers | _averaged(apart) | _from_main(others)

    def _check_synchronized(self, buffers: Params) -> None:
        running = {n: x for n, x in running_statistics(buffers).items() if n not in self._instance_norm}
        digests = {n: hashlib.sha256(_as_bytes(x).cpu().numpy().data).digest() for n, x in running.items()}
        everyone = distributed.gather_objects(digests)
        if differing := [name for name in digests if any(x[name] != digests[name] for x in everyone)]:
            raise UnsupportedModule(
                f"train.sync_bn cannot synchronise {abridge(differing)}: the layer computes its statistics "
                "by itself.\nHave it call torch.nn.functional.batch_norm, or turn train.sync_bn off."
            )


def _buffers_of(module: nn.Module, kind: type[nn.Module]) -> set[str]:
    layers = ((path, layer) for path, layer in module.named_modules() if isinstance(layer, kind))
    return {name for path, layer in layers for name, _ in layer.named_buffers(path, recurse=False)}


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def _averaged(buffers: Params) -> Params:
    if not buffers:
        return {}
    flat = distributed.all_reduce(torch.cat([x.reshape(-1) for x in buffers.values()]))
    parts = (flat / distributed.world_size()).split([x.numel() for x in buffers.values()])
    return {name: part.view_as(x).to(x.dtype) for (name, x), part in zip(buffers.items(), parts, strict=True)}


def _from_main(buffers: Params) -> Params:
    if not buffers:
        return {}
    flat = broadcast(torch.cat([_as_bytes(x) for x in buffers.values()]))
    parts = flat.split([x.nbytes for x in buffers.values()])
    # A clone starts at an address that any dtype can view.
    return {
        n: part.clone().view(x.dtype).view_as(x) for (n, x), part in zip(buffers.items(), parts, strict=True)
    }


def _merged(name: str, old: Tensor, new: Tensor) -> Tensor:
    """Each value that any process changed, as when each renormalises the embeddings that it looked up."""
    merged = old
    for proposed in distributed.all_gather(new[None]):
        changed = (proposed != old) & ~old.isnan()
        if (changed & (merged != old) & ~torch.isclose(merged, proposed, equal_nan=True)).any():
            raise UnsupportedModule(
                f"The model's forward wrote different values to the parameter {name} in different processes."
                "\nCompute them from all processes' examples, with core.distributed.all_reduce."
            )
        merged = torch.where(changed, proposed, merged)
    return merged
