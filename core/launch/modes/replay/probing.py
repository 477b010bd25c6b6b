"""Takes a step while it measures what enters and leaves each layer, forward and backward, by example."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from core import tree
from core.data import Batch
from core.launch.modes.train.watching import signals_of
from core.state import State, replace
from core.task import Context, Task
from core.torch_internals import pytree
from core.train import make_train_step

MODEL = "(model)"
LOSS = "(loss)"


class Place(NamedTuple):
    """A tensor that a step computes, and the layer whose code computed it.

    Attributes:
        kind: "batch" for an entry as read or as augmented; "output"; "value" for what a layer passes to one
            inside it; or "gradient".
        detail: What tells apart the places of one layer and kind.
    """

    layer: str
    kind: str
    detail: str = ""


@dataclasses.dataclass
class Measurement:
    """One step. A row is an example's place in the micro-batches, taken together.

    Attributes:
        signals: By the names of `core.reporting.events.SIGNALS`.
        largest: The largest magnitude at each place, with ∞ for NaN, in the order of the forward pass.
        by_row: The same for each row [R], at the places whose first axis is a multiple of the batch's.
        losses: [R], each row's part of the loss, up to a common factor.
        augmented: Each micro-batch as the loss was given it.
    """

    signals: dict[str, float] = dataclasses.field(default_factory=dict)
    is_withheld: bool = False
    largest: dict[Place, float] = dataclasses.field(default_factory=dict)
    by_row: dict[Place, Tensor] = dataclasses.field(default_factory=dict)
    losses: Tensor = dataclasses.field(default_factory=lambda: torch.empty(0))
    augmented: dict[int, Batch] = dataclasses.field(default_factory=dict)


class Probe:
    """Measures steps of a task."""

    def __init__(self, task: Task) -> None:
        self._augment = task.augment
        recipe = dataclasses.replace(task.recipe, compile=False, recompute=False)
        task = dataclasses.replace(task, recipe=recipe, augment=self._begin_pass)
        self._has_own_step = task.make_step is not None
        self._names = {layer: name or MODEL for name, layer in task.blueprint.module.named_modules()}
        self._step = make_train_step(task)
        self._found: Measurement | None = None
        self._batches: Sequence[Batch] = ()
        self._first_batch = 0  # The state's count of micro-batches.
        self._rows = slice(0)  # Those of the micro-batch that is running.
        self._running: list[str] = []

    def __call__(self, state: State, batches: Sequence[Batch]) -> Measurement:
        self._found = found = Measurement(losses=torch.zeros(sum(len(batch["index"]) for batch in batches)))
        self._batches = batches
        self._first_batch = int(state["batches"])
        state = replace(state, bad_steps=torch.zeros_like(state["bad_steps"]))
        # These are torch's global hooks, since a hook on a layer would count as a change to the model.
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave):
            after, metrics = self._step(state, batches)
        found.signals = {name: float(x) for name, x in signals_of(after, metrics).items()}
        found.is_withheld = bool(after["bad_steps"])
        self._found = None
        return found

    def _begin_pass(self, batch: Batch, context: Context) -> Batch:
        augmented = self._augment(batch, context) if self._augment else batch
        if self._found is None or tree.is_traced():
            return augmented
        number = int(context.clock.batch) - self._first_batch
        start = sum(len(earlier["index"]) for earlier in self._batches[:number])
        self._rows = slice(start, start + len(batch["index"]))
        self._running = [LOSS]
        for stage, entries in (("as read", batch), ("augmented", augmented)):
            for name, x in entries.items():
                self._note(Place(name, "batch", stage), self._rows, x)
        self._found.augmented[number] = augmented
        if self._has_own_step or "weight" not in augmented:
            return augmented
        # The slope of a weighted sum in an example's weight is that example's loss.
        weight = augmented["weight"].detach().requires_grad_()
        weight.register_hook(functools.partial(self._note_losses, self._rows))
        return augmented | {"weight": weight}

    def _note_losses(self, rows: slice, slopes: Tensor) -> None:
        assert self._found is not None
        if len(slopes) == rows.stop - rows.start:
            self._found.losses[rows] = slopes.nan_to_num(math.inf, math.inf, math.inf).cpu()

    def _enter(self, layer: nn.Module, inputs: Any) -> None:
        if layer in self._names and self._running:
            name = self._names[layer]
            self._watch(inputs, Place(self._running[-1], "value", name), Place(name, "gradient"))
            self._running.append(name)

    def _leave(self, layer: nn.Module, inputs: Any, outputs: Any) -> None:
        if layer in self._names and len(self._running) > 1:
            name = self._running.pop()
            self._watch(outputs, Place(name, "output"), Place(self._running[-1], "gradient", name))

    def _watch(self, nest: Any, forward: Place, backward: Place) -> None:
        """Notes some tensors now, and their gradients when those come."""
        assert self._found is not None
        for x in [] if tree.is_traced() else pytree.tree_leaves(nest):
            if isinstance(x, Tensor):
                self._note(forward, self._rows, x)
                if x.requires_grad:
                    self._found.largest.setdefault(backward, 0)
                    x.register_hook(functools.partial(self._note, backward, self._rows))

    def _note(self, place: Place, rows: slice, x: Tensor | None) -> None:
        found = self._found
        is_measurable = x is not None and x.is_floating_point() and x.numel() and x.layout == torch.strided
        if found is None or x is None or not is_measurable:
            return
        sizes = x.detach().abs().float().nan_to_num(math.inf, math.inf)
        found.largest[place] = max(found.largest.get(place, 0), float(sizes.max()))
        count = rows.stop - rows.start
        if x.ndim and len(x) % count == 0:
            by_row = found.by_row.setdefault(place, torch.zeros_like(found.losses))
            by_row[rows] = by_row[rows].maximum(sizes.reshape(count, -1).amax(1).cpu())
