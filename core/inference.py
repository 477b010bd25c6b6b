"""Runs a model in evaluation mode over sources, sharded across processes."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import distributed, metrics, signals, tree
from core.data import Batch, Source, evaluation_batches, read_each
from core.data.cache import mapped
from core.data.packed import origin
from core.errors import InvalidArgument, UserError
from core.files import writing
from core.isolation import torch_defaults
from core.metrics import Terms
from core.model import Skeleton, Variables
from core.model.blueprint import Blueprint
from core.model.building import Make
from core.tree import Params

__all__ = ["Runner", "predict_files"]

PredictionRow: TypeAlias = dict[str, Any]
"""What prediction says of one input, as a JSON object. A project chooses its keys, such as "label"."""

T = TypeVar("T")
U = TypeVar("U")
_BYTES_AT_ONCE = 2**26


def cast_floats(batch: Batch, params: Params) -> Batch:
    """The batch with its floating tensors in the model's dtype, since numpy's default is float64."""
    dtypes = (param.dtype for param in params.values() if param.is_floating_point())
    dtype = next(dtypes, torch.float32)
    return {
        name: x.to(dtype) if x.dtype != dtype and x.is_floating_point() else x for name, x in batch.items()
    }


class Runner:
    """A model with fixed weights. It computes in float32, whatever precision training used.

    Its methods take a `function(module, batch)`. Every process must call them together, and each
    example counts once, however many processes there are.

    Args:
        model: Builds the module.
        variables: Its parameters and buffers, on the device to compute on. A whole state will do.
        batch_size: Examples in a batch.
        workers: Processes that read data; 0 reads in this one.
    """

    def __init__(
        self, model: Make | Blueprint, variables: Variables, batch_size: int = 256, workers: int = 0
    ) -> None:
        self._skeleton = Skeleton(model, training=False)
        self._variables = variables
        self.batch_size = batch_size
        self.workers = workers
        self.device = next(iter(variables["params"].values())).device

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(module, *args)` without gradients. It needs no batch, so it can call `generate`.

        It runs on this process alone. Under `train.shard_parameters`, all must make the same call.
        """
        if tree.is_traced() and tree.is_differentiated():
            raise InvalidArgument("A Runner has no derivative. Use core.model.call under torch.func.")
        blueprint = self._skeleton.blueprint

        def to_its_end(module: nn.Module) -> Any:  # Afterwards the module's weights read as NaN.
            result = function(module, *args)
            if isinstance(result, nn.Module) and result in blueprint.module.modules():
                raise InvalidArgument("The module has its weights only during the call. Return a deep copy.")
            return list(result) if isinstance(result, Generator) else result

        with torch_defaults(blueprint.default_dtype), torch.no_grad():
            return self._skeleton.apply(self._variables, to_its_end)[0]

    def map(self, function: Callable[[Any, Batch], Any], source: Source) -> Iterator[tuple[Batch, Any]]:
        """This process's batches, each with its result. Rows of weight zero are padding."""
        batches = evaluation_batches(source, self.batch_size, workers=self.workers, device=self.device)
        with contextlib.closing(batches):
            for batch in batches:
                yield batch, self(function, cast_floats(batch, self._variables["params"]))
                signals.check()

    def means(self, function: Callable[[Any, Batch], Terms], source: Source) -> dict[str, float]:
        """The mean of each term over the source, and the number of examples as "count"."""
        running: Terms = {}
        for batch, terms in self.map(function, source):
            counter = metrics.weighted(batch["weight"], batch["weight"])  # Only its size is used.
            running = metrics.add_terms(running, terms | {"count": counter})
        running = metrics.sum_terms_over_ranks(running)
        count = int(running.pop("count").size)
        return {name: float(term.mean()) for name, term in running.items()} | {"count": count}

    def collect(
        self, function: Callable[[Any, Batch], dict[str, Tensor]], source: Source, *, everywhere: bool = True
    ) -> dict[str, Tensor]:
        """Per-example outputs [B, ...] joined in the source's order, on the CPU.

        Args:
            everywhere: False keeps them on rank 0 alone, and gives the others an empty dict. An evaluator
                may then return nothing there, since rank 0's metrics are the ones that count.
        """
        joined: dict[str, Tensor] = {}
        filled: dict[str, int] = {}
        keeps_outputs = everywhere or distributed.is_main()
        for part in self._gathered(function, source):
            if not keeps_outputs:
                continue  # It must still take part in every collective.
            for name, rows in part.items():
                if name not in joined:
                    joined[name] = rows.new_empty((len(source), *rows.shape[1:]))
                    filled[name] = 0
                start = filled[name]
                rows = rows[: len(source) - start]  # Only the last batch has padding, at its end.
                joined[name][start : start + len(rows)] = rows
                filled[name] = start + len(rows)
        return {name: rows[: filled[name]] for name, rows in joined.items()}

    def _gathered(self, function: Callable[[Any, Batch], Params], source: Source) -> Iterator[Params]:
        """All processes' outputs in order, on the CPU. A copy waits for a GPU, so it takes many batches."""
        waiting: list[Params] = []
        size = 0
        for _, outputs in self.map(function, source):
            waiting.append({name: distributed.all_gather(value) for name, value in outputs.items()})
            size += sum(value.untyped_storage().nbytes() for value in waiting[-1].values())
            if size >= _BYTES_AT_ONCE or self.device.type == "cpu":
                yield _joined_on_host(waiting)
                waiting = []
                size = 0
        if waiting:
            yield _joined_on_host(waiting)

    def store(self, function: Callable[[Any, Batch], Tensor], source: Source, path: Path) -> np.ndarray:
        """Like `collect` for one output, but mapped from a file that all processes must be able to read.

        Rank 0 alone writes it, since network file systems do not merge several writers' pages.
        """
        parts = self._gathered(lambda module, batch: {"rows": function(module, batch)}, source)
        for number, part in enumerate(parts):
            rows = part["rows"].numpy()
            if distributed.is_main():
                mode = "wb" if number == 0 else "ab"
                with writing(path), path.open(mode) as file:
                    file.write(rows.tobytes())
        distributed.barrier()
        return mapped(path, rows.dtype, (len(source), *rows.shape[1:]))


def _joined_on_host(parts: list[Params]) -> Params:
    return tree.map_leaves(lambda *values: torch.cat(values).cpu(), *parts)


@contextlib.contextmanager
def inputs_of(model: nn.Module, layer: str) -> Iterator[list[Tensor]]:
    """Collects the first input of each call of a named layer: the features under a classifier's head, say."""
    if layer not in dict(model.named_modules()):
        raise UserError(f"The embedding is the input of the layer {layer!r}, which this model does not have.")
    inputs: list[Tensor] = []
    with model.get_submodule(layer).register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        yield inputs


def predict_files(
    config: ConfigDict,
    runner: Runner,
    files: Iterable[Path],
    read: Callable[[Path], Tensor],
    describe: Callable[[Any, Tensor], Sequence[Mapping[str, Any]]],
) -> Iterator[PredictionRow]:
    """A JSON object for each file, in order: its name as "input", and what `describe` says of it.

    Args:
        config: For `core.data.read_each`, which decides what becomes of a file that cannot be read.
        read: Gives a file's tensor, of one shape for all files.
        describe: (module, those tensors stacked [B, ...]) → B JSON objects.
    """

    def predict(chunk: list[Path]) -> list[PredictionRow]:
        inputs = list(read_each(config, chunk, read))
        if not inputs:
            return []
        names, tensors = zip(*inputs, strict=True)
        rows = runner(describe, torch.stack(tensors).to(runner.device))
        return [{"input": origin(name), **row} for name, row in zip(names, rows, strict=True)]

    return shared_out(files, runner.batch_size, predict)


def shared_out(items: Iterable[T], size: int, work: Callable[[list[T]], Iterable[U]]) -> Iterator[U]:
    """Splits `items` into chunks of `size`, which the processes take in turn, and calls `work` on each.

    Every process gets all the results, in the items' order. All must iterate together.
    """
    remaining = iter(items)
    start = size * distributed.rank()
    while round_of_items := list(itertools.islice(remaining, size * distributed.world_size())):
        own_items = round_of_items[start : start + size]
        own_results = list(work(own_items)) if own_items else []
        for results in distributed.gather_objects(own_results):
            yield from results
