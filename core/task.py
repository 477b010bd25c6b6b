"""What a project gives the core: a `Task`, and the small records around it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from core import rng
from core.data import Batch, Data, batch_key, example_keys
from core.data.sampling import DRAW, draw_numbers
from core.features import Features
from core.inference import PredictionRow, Runner, cast_floats
from core.model import Variables
from core.model.blueprint import Blueprint
from core.optim import Clock, Transform
from core.optim.transforms import check_transform
from core.recipe import Average, Recipe
from core.state import State
from core.tree import Params, Tree

if TYPE_CHECKING:
    from core.reporting import Html, Tile
    from core.storage import Weights

__all__ = [
    "Average",
    "Best",
    "Context",
    "EpochEnd",
    "Evaluation",
    "Export",
    "Inference",
    "Recipe",
    "Sampled",
    "Sharded",
    "Task",
]


class Context(NamedTuple):
    """What augmentation and the loss may know besides the batch.

    Attributes:
        key: This micro-batch's key, the same on every process.
        keys: [B] each example's key, from (seed, epoch, index).
        clock: How far training has come, for a loss weight that has a schedule.
        extras: The project's own part of the state.
        ema: The EMA of the variables, if the recipe keeps one. The step does not train it.
        sampled: For each `Sampled` parameter, the indices [S] of the slices that the module has in this step.
    """

    key: Tensor
    keys: Tensor
    clock: Clock
    extras: Tree
    ema: Variables
    sampled: Mapping[str, Tensor] = {}


Loss: TypeAlias = Callable[[Any, Batch, Context], Any]
"""(module, batch, context) → terms, or (terms, extras)."""

TrainStep: TypeAlias = Callable[[State, Any], tuple[State, dict[str, Tensor]]]
"""(state, a batch or a sequence of micro-batches) → (state, metrics)."""


class EpochEnd(NamedTuple):
    """What a hook between epochs sees.

    Attributes:
        epoch: The 0-based epoch that has just ended.
        metrics: "train/epoch_loss", and the evaluation's results if there was one.
        data: The run's splits.
        runner: Applies the current weights (never their EMA) in evaluation mode.
        scratch: A folder that all processes share, emptied before and after the hook.
        clock: What the schedules' clock shows now. With `Recipe.steps`, its epoch is not `epoch + 1`.
    """

    epoch: int
    metrics: Mapping[str, float]
    data: Data
    runner: Runner
    scratch: Path
    clock: Clock | None = None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What an evaluator found on a split. Only the final evaluation saves and draws.

    Attributes:
        metrics: Numbers, which are logged as `<split>/<name>`.
        arrays: Saved together, as `<split>.npz`.
        files: Text, or bytes such as a PNG's, each saved as `<split>_<name>`. Those named *.png, *.txt and
            *.md also go to the run's writers, from every evaluation.
        figures: Functions that draw for the report. Rank 0 calls those of the last split that has each name.
    """

    metrics: Mapping[str, float | Tensor]
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    files: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)
    figures: Mapping[str, Callable[[], list["Html"]]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(results: "Evaluation | Mapping[str, Any]") -> "Evaluation":
        """Sorts the entries of a plain mapping by their types."""
        if isinstance(results, Evaluation):
            return results
        arrays = {name: x for name, x in results.items() if isinstance(x, np.ndarray)}
        files = {name: x for name, x in results.items() if isinstance(x, str | bytes)}
        figures = {name: x for name, x in results.items() if callable(x)}
        others = arrays.keys() | files.keys() | figures.keys()
        metrics = {name: x for name, x in results.items() if name not in others}
        return Evaluation(metrics, arrays, files, figures)


class Best(NamedTuple):
    """Keeps the weights that score best on the "val" split's `metric` as `<name>.safetensors`."""

    metric: str
    higher_is_better: bool = True
    name: str = "best"


class Sharded(NamedTuple):
    """Parameters that are sharded across the processes along `axis`, as `distributed.own_range` has it.

    The constructor makes them whole. Afterwards each process's module holds its own shard, and can tell so by
    the shape. A shard's gradient is not summed over processes, so the loss must apply it to the examples of
    all processes.

    Attributes:
        pattern: Matches the parameters' names.
        initial: (whole shape, this process's range) → the shard's values, from torch's generator as the
            constructor left it. With it, a constructor on several processes may leave the tensor `empty`.
    """

    pattern: str
    axis: int = 0
    initial: Callable[[torch.Size, range], Tensor] | None = None


class Sampled(NamedTuple):
    """A parameter of which a step reads and updates only some slices, and their optimiser state.

    Attributes:
        choose: (key, the update's micro-batches) → distinct rising indices [S] along `axis`, the same on all
            processes. The module holds those slices alone or, if sharded, those in this process's shard.
    """

    name: str
    axis: int
    choose: Callable[[Tensor, Sequence[Batch]], Tensor]


class Inference(NamedTuple):
    """How the launcher finds two training environments, from a first model that it trains briefly.

    Attributes:
        method: "mistakes" sets apart what that model gets wrong (Liu et al., 2021). "eiil" sets apart what
            maximises its IRM penalty (Creager et al., 2021).
        judge: (module, evaluation batch) → "is_wrong" [B], and the `losses.loss_slopes` as "slope".
        reference: The values, by dotted key, that turn the run's config into that model's.
        share: Its length, as a share of the run's.
    """

    method: str
    judge: Callable[[Any, Batch], Batch]
    reference: Mapping[str, Any]
    share: float


class Export(NamedTuple):
    """The graph that `--mode=export` writes: `function(module, *inputs)`, giving a tensor or a tuple.

    Attributes:
        inputs: (key, batch size) → sample inputs by name.
        outputs: The names of the results.
        metadata: Stored in the file as JSON values, for whoever has to feed it.
    """

    function: Callable[..., Tensor | tuple[Tensor, ...]]
    inputs: Callable[[Tensor, int], Batch]
    outputs: Sequence[str]
    metadata: Mapping[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Task:
    """A training problem, as a bundle of functions. Building one reads no data.

    The first five fields are all that training needs. "Patterns" are shell globs over tensor names.

    Attributes:
        model: Builds the module, with its initial weights.
        loss: (module, batch, context) → named `metrics.Term`s. The mean of "loss" is minimised, and the
            others are logged. It may return (terms, new values for some of the extras) instead.
        optimizer: Such as `optim.adamw(...)`, with its learning-rate schedule.
        recipe: The length of training, the batch size, the precision and the like.
        example: (key, batch size) → a random batch, as the training source would read it.

        augment: (batch, context) → batch. It runs inside the step, in full precision and before the model.
        extras: key → the initial value of `state["extras"]`, the method's own state. Its structure and
            shapes must never change.
        after_epoch: A hook between epochs: (state, `EpochEnd`) → state.
        make_step: `core.train.StepParts` → a step of the task's own: (state, batches) → (state, metrics).
        sharded, sampled: Parameters that are too large to hold, or to update, whole.
        features: A frozen part of the model, whose outputs the launcher caches before it trains.
        unit: What the size of the "loss" term counts, such as "tokens". Throughput is then given in that too.
        whole_batches: Whether the loss is no sum over examples, so that gradient accumulation is refused.
        environments: "needed" if every training example must have one; "balanced" if the launcher is also to
            draw all groups equally often. `core.robust.Robust.task_fields` sets these three.
        inference: Finds them, in place of any that the training split has.

        evaluate: (runner, data, split name) → an `Evaluation`, or a mapping for `Evaluation.of`.
        best: Which validation metrics to keep the best weights for.
        predict: (runner, input path or None, the project's own flags) → one JSON object per input. If
            the flags have "embed", each should have an "embedding", a list of numbers. Their "weights"
            says where the runner's weights came from.
        export: The graph for --mode=export.
        example_loss: (module, batch as read for evaluation) → each example's own loss [B], for an audit.
        read_input: (runner, a file or folder) → such a batch of its inputs, and a few words on where their
            labels are from. With it, --mode=attribute takes inputs from outside the data.
        show: A batch as read for evaluation → a picture and caption for each example.
        show_augmented: The same for a batch that `augment` has made, for --mode=inspect.
        figures: (final state, data) → more figures for the report.

        initial: Reads tensors that a new run starts with, such as word vectors, before `init.weights`.
        adapt: The file of `init.weights` → the tensors to load from it, under the model's names.
        fresh: Patterns of the missing keys that such weights may have: tensors of the model that keep their
            initial values if the file lacks them, typically the head's.
        spare: Patterns of the unexpected keys that weights may have: tensors that the model has no use for.
    """

    model: Callable[[], nn.Module]
    loss: Loss
    optimizer: Transform
    recipe: Recipe
    example: Callable[[Tensor, int], Batch]
    augment: Callable[[Batch, Context], Batch] | None = None
    extras: Callable[[Tensor], Tree] | None = None
    evaluate: Callable[[Runner, Data, str], Evaluation | Mapping[str, Any]] | None = None
    best: tuple[Best, ...] = ()
    after_epoch: Callable[[State, EpochEnd], State] | None = None
    predict: Callable[[Runner, Path | None, Mapping[str, str]], Iterator[PredictionRow]] | None = None
    export: Export | None = None
    example_loss: Callable[[Any, Batch], Tensor] | None = None
    show: Callable[[Batch], list["Tile"]] | None = None
    figures: Callable[[State, Data], list["Html"]] | None = None
    initial: Callable[[], Params] | None = None
    adapt: "Callable[[Weights], Params] | None" = None
    fresh: tuple[str, ...] = ()
    spare: tuple[str, ...] = ()
    make_step: Callable[[Any], TrainStep] | None = None
    sharded: tuple[Sharded, ...] = ()
    sampled: tuple[Sampled, ...] = ()
    features: Features | None = None
    show_augmented: Callable[[Batch], list["Tile"]] | None = None
    read_input: Callable[[Runner, Path], tuple[Batch, str]] | None = None
    whole_batches: bool = False
    environments: str = ""
    inference: Inference | None = None
    unit: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise TypeError("Task.model takes a function that builds the module, such as `lambda: Net()`.")
        check_transform(self.optimizer)
        if isinstance(self.best, Best):
            raise TypeError("Task.best takes a tuple, such as `(Best('top1'),)`.")

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        """The core's one instance of the model, which all of this task's steps and runners share."""
        # With a copy of the task there is no reference cycle, so the blueprint is freed with the task.
        first_pass = functools.partial(_first_pass, dataclasses.replace(self))
        return Blueprint(self.model, first_pass)

    def example_batch(self, seed: int = 0, size: int | None = None) -> Batch:
        """A random batch for the train step, of the recipe's batch size unless `size` is given.

        Each seed gives other examples, which have other keys in a step's context.
        """
        if not size:
            size = self.recipe.batch_size
        key = rng.key(seed, "example batch")
        with rng.seeded(key), rng.seeded_libraries(key):
            batch = self.example(key, size)
        rows = torch.arange(size)
        defaults = {"index": rows, "weight": torch.ones(size), DRAW: draw_numbers(seed, rows)}
        if self.environments:
            defaults["environment"] = rows % 2
        if self.environments == "balanced":
            defaults["group_size"] = torch.full_like(rows, size)
        return defaults | batch


def _first_pass(task: Task, module: nn.Module) -> None:
    """Computes the loss on the example batch, from which lazy layers take their sizes."""
    batch = task.example_batch()
    context = Context(
        key=batch_key(0, 0),
        keys=example_keys(0, 0, batch["index"]),
        clock=task.recipe.clock(0, 0),
        extras=task.extras(rng.key(0, "extras")) if task.extras else {},
        ema={"params": {}, "buffers": {}},
    )
    if task.augment:
        batch = task.augment(batch, context)
    task.loss(module, cast_floats(batch, dict(module.named_parameters())), context)
