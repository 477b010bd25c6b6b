"""What a project gives the core: a `Task`, and the small records around it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import rng
from core.data import Batch, Data, batch_key, example_keys
from core.errors import UserError
from core.inference import Runner, cast_floats
from core.metrics import Terms
from core.model import Variables
from core.model.blueprint import Blueprint
from core.optim import Clock, Rule, Schedule, Transform, everything, schedules
from core.reporting.figures import Tile
from core.reporting.markup import Html
from core.state import State
from core.storage import Weights
from core.tree import Params, Tree

__all__ = ["Average", "Best", "Context", "EpochEnd", "Export", "Recipe", "Task"]


@dataclasses.dataclass(frozen=True)
class Average:
    """An exponential moving average of the model: e ← d·e + (1 − d)·θ after each update.

    Attributes:
        decay: d, before the schedule. The schedule's `clock.step` counts updates that were applied.
        rule: Which parameters and buffers to average. Frozen parameters and integer buffers never are.
        for_inference: Whether evaluation and saved weights use it. A teacher sets this to False.
    """

    decay: float
    schedule: Schedule = schedules.constant
    rule: Rule = everything
    for_inference: bool = True


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a task trains, apart from its loss and optimiser.

    Attributes:
        examples: The size of the training set.
        batch_size: Examples in a micro-batch, over all processes.
        drop_last: Whether an epoch leaves out its last, short batch.
        accumulate: Micro-batches in an update, or a function of the 0-based micro-batch count.
        clip_norm: The largest L2 norm of the gradients that `clipped` picks; 0 is no limit.
        freeze: Patterns of parameters that get no gradient and no optimiser state.
        precision: float32, bfloat16, float16, or auto: float32 on a CPU, else the GPU's best half type.
        scale_growth_interval: Steps without overflow after which float16's loss scale doubles.
        recompute: Whether each `core.nn.Block` recomputes its activations, or patterns of layers that do.
        freeze_statistics: Whether the norm layers that `freeze` covers stay in evaluation mode.
    """

    examples: int
    epochs: int
    batch_size: int
    drop_last: bool = False
    accumulate: int | Callable[[int], int] = 1
    clip_norm: float = 0.0
    clipped: Rule = everything
    freeze: tuple[str, ...] = ()
    average: Average | None = None
    precision: str = "float32"
    scale_growth_interval: int = 2000
    sync_bn: bool = False
    recompute: bool | tuple[str, ...] = False
    compile: bool = False
    freeze_statistics: bool = False

    def __post_init__(self) -> None:
        if self.batches_per_epoch == 0:
            raise UserError(
                f"The {self.examples} training examples do not fill one batch of {self.batch_size}. "
                "Lower train.batch_size."
            )

    @classmethod
    def from_config(cls, config: ConfigDict, examples: int, **changes: Any) -> "Recipe":
        """Takes each field that `config.train` has a key for, then `changes`."""
        names = [field.name for field in dataclasses.fields(cls) if field.name in config.train]
        values = {name: config.train[name] for name in names}
        if config.train.get("recompute_blocks"):
            values["recompute"] = tuple(config.train.recompute_blocks)
        return cls(examples=examples, **values | changes)

    @property
    def batches_per_epoch(self) -> int:
        whole, rest = divmod(self.examples, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)


class Context(NamedTuple):
    """What augmentation and the loss may know besides the batch.

    Attributes:
        key: This micro-batch's key, the same on every process.
        keys: [B] each example's key, from (seed, epoch, index).
        extras: The project's own part of the state.
        ema: The averaged variables, if any. They carry no gradient.
    """

    key: Tensor
    keys: Tensor
    clock: Clock
    extras: Tree
    ema: Variables


class EpochEnd(NamedTuple):
    """What a hook between epochs sees.

    Attributes:
        epoch: The 0-based epoch that has just ended.
        metrics: "train/epoch_loss", and the evaluation's results if there was one.
        runner: Applies the current (never the averaged) weights in evaluation mode.
        scratch: A folder that all processes share, emptied before and after the hook.
    """

    epoch: int
    metrics: Mapping[str, float]
    data: Data
    runner: Runner
    scratch: Path


class Best(NamedTuple):
    """Keeps the weights that score best on the "val" split's `metric` as `<name>.safetensors`."""

    metric: str
    higher_is_better: bool = True
    name: str = "best"


class Export(NamedTuple):
    """The graph that `--mode=export` writes: `function(module, *inputs)`, giving a tensor or a tuple.

    Attributes:
        inputs: (key, batch size) → sample inputs by name.
        metadata: Stored in the file as JSON values, for whoever has to feed it.
    """

    function: Callable[..., Tensor | tuple[Tensor, ...]]
    inputs: Callable[[Tensor, int], Batch]
    outputs: Sequence[str]
    metadata: Mapping[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Task:
    """A training problem, as a bundle of functions. Building one reads no data.

    Attributes:
        model: Builds the module, with its initial weights.
        loss: (module, batch, context) → named terms. The mean of "loss" is minimised; others are logged.
        example: (key, batch size) → a random batch, as the training source would read it.
        augment: (batch, context) → batch. It runs inside the step, in full precision and without
            gradients.
        extras: key → the initial value of `state["extras"]`. Its structure must never change.
        evaluate: (runner, data, split name) → metrics. The final evaluation also saves any entries that
            are numpy arrays, or strings or PNG bytes under a file's name; and on rank 0 it calls any that are
            functions, for a list of the report's figures.
        best: Which validation metrics to keep weights for.
        after_epoch: (state, what the epoch ended with) → state.
        predict: (runner, input path or None, the project's own flags) → one JSON object per input. If
            the flags have "embed", each should have an "embedding", a list of numbers.
        example_loss: (module, batch as read for evaluation) → each example's own loss [B], for an audit.
        show: Such a batch → a picture and caption for each example.
        figures: (final state, data) → more figures for the report.
        initial: Reads tensors that a new run starts with, such as word vectors, before `init.weights`.
        adapt: Picks the tensors to start from when training begins with `init.weights`.
        fresh: Patterns of the tensors that such weights need not supply, typically the head's.
        spare: Patterns of tensors that weights may hold although the model has no use for them.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Batch, Context], Terms]
    optimizer: Transform
    recipe: Recipe
    example: Callable[[Tensor, int], Batch]
    augment: Callable[[Batch, Context], Batch] | None = None
    extras: Callable[[Tensor], Tree] | None = None
    evaluate: Callable[[Runner, Data, str], Mapping[str, Any]] | None = None
    best: tuple[Best, ...] = ()
    after_epoch: Callable[[State, EpochEnd], State] | None = None
    predict: Callable[[Runner, Path | None, Mapping[str, str]], Iterator[dict[str, Any]]] | None = None
    export: Export | None = None
    example_loss: Callable[[Any, Batch], Tensor] | None = None
    show: Callable[[Batch], list[Tile]] | None = None
    figures: Callable[[State, Data], list[Html]] | None = None
    initial: Callable[[], Params] | None = None
    adapt: Callable[[Weights], Params] | None = None
    fresh: tuple[str, ...] = ()
    spare: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise TypeError("Task.model takes a function that builds the module, such as `lambda: Net()`.")
        if isinstance(self.best, Best):
            raise TypeError("Task.best takes a tuple, such as `(Best('top1'),)`.")

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        """The core's one instance of the model, which all of this task's steps and runners share."""
        return Blueprint(self.model, functools.partial(_first_pass, dataclasses.replace(self)))

    def example_batch(self, seed: int = 0, size: int | None = None) -> Batch:
        """A random batch for the train step, of the recipe's batch size unless `size` is given."""
        size = size or self.recipe.batch_size
        batch = self.example(rng.key(seed, "example batch"), size)
        return {"index": torch.arange(size), "weight": torch.ones(size)} | batch


def _first_pass(task: Task, module: nn.Module) -> None:
    """Computes the loss on the example batch, from which lazy layers take their sizes."""
    batch = task.example_batch()
    context = Context(
        key=batch_key(0, 0),
        keys=example_keys(0, 0, batch["index"]),
        clock=Clock.at(0, task.recipe.batches_per_epoch),
        extras=task.extras(rng.key(0, "extras")) if task.extras else {},
        ema={"params": {}, "buffers": {}},
    )
    if task.augment:
        batch = task.augment(batch, context)
    task.loss(module, cast_floats(batch, dict(module.named_parameters())), context)
