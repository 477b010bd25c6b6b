"""The loss φ that is attributed: the validation split's, or that of some inputs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from core import metrics, rng, tree
from core.data import ArraySource, Batch, Source, Subset, evaluation_batches, name_of
from core.errors import UserError
from core.inference import Runner, cast_floats
from core.isolation import isolated
from core.launch.config_choice import absolute
from core.launch.modes.attribute.reversing import varying
from core.launch.modes.evaluate import as_variables
from core.launch.replaying import Replay
from core.metrics import Term
from core.model import Skeleton, Variables
from core.model.transformed import Transformed
from core.state import State, device_of
from core.train import inference_variables, objective
from core.tree import Params


@dataclasses.dataclass(frozen=True)
class Target:
    """The mean loss of a run's inference weights on some examples.

    That is the task's `example_loss` or, without one, its training loss in evaluation mode.
    """

    run: Replay
    source: Source
    description: str

    def value(self, state: State) -> float:
        try:
            with torch.no_grad():
                terms = list(self._terms(state))
        except KeyError as error:  # A split may have a form of its own, such as pairs of faces.
            first = np.arange(1)
            trained_on = self.run.data.splits["train"].read(first, None)
            if not (trained_on.keys() - self.source.read(first, None).keys()).intersection(error.args):
                raise
            raise UserError(
                f"The task's loss needs a batch's {error}, which {self.description} lacks. Name a target "
                "that has the form of the training examples, such as --input=train:0."
            ) from error
        return float(sum(term.total.double() for term in terms) / sum(term.size.double() for term in terms))

    def gradient(self, state: State) -> Params:
        """∂φ/∂state, by the paths of `varying`."""
        leaves = {path: x.detach().requires_grad_() for path, x in varying(self.run.task, state).items()}
        size = 0.0
        for term in self._terms(tree.with_leaves(state, leaves)):
            term.total.backward()
            size += float(term.size)
        return {path: torch.zeros_like(x) if x.grad is None else x.grad / size for path, x in leaves.items()}

    def _terms(self, state: State) -> Iterator[Term]:
        task = self.run.task
        skeleton = Skeleton(task.blueprint, training=False)
        size = min(self.run.job.config.eval.batch_size, task.recipe.batch_size)  # Its graph must fit too.
        device = device_of(state)

        def term(model: Any, batch: Batch) -> Term:
            if task.example_loss:
                each = task.example_loss(model, cast_floats(batch, state["params"]))
                return metrics.weighted(each.double(), batch["weight"])
            batch, context = objective.prepare(task, state, batch)
            return objective.split_result(task.loss(model, batch, context), context.extras)[0]["loss"]

        with contextlib.closing(evaluation_batches(self.source, size, device=device)) as batches:
            for number, batch in enumerate(batches):
                with (
                    isolated(rng.key(0, "target", number), device, task.blueprint.default_dtype),
                    # What the loss detaches, such as a teacher's output, still changes with the weights.
                    Transformed(differentiated=True) if torch.is_grad_enabled() else contextlib.nullcontext(),
                ):
                    found, _ = skeleton.apply(inference_variables(task, state), term, batch)
                yield found


def weights_file(run: Replay) -> Path:
    """That of the weights whose loss is attributed: the last ones, unless --weights names others."""
    home = run.workdir
    if not home.last_file.exists():
        raise UserError(f"{home.path} has no {home.last_file.name}. Attribution is for a run that has ended.")
    return home.weights(run.job.request.weights or "last")


def saved_variables(run: Replay) -> Variables:
    """Those in the `weights_file`."""
    weights = run.job.read_weights(str(weights_file(run)))
    return as_variables(run.task, run.job.fit_weights(run.task, weights, to_train=False), run.job.device)


def target_of(run: Replay, given: str) -> Target:
    """From --input: nothing, SPLIT or SPLIT:INDEX, or a file or folder in the data or outside it."""
    splits = run.data.splits
    split, number = re.fullmatch(r"(.*?)(?::(\d+))?", given or "val", re.DOTALL).groups()  # type: ignore[union-attr]
    if not given and "val" not in splits:
        raise UserError(
            "The run has no validation split. Name a target with --input, such as --input=test:0."
        )
    if split in splits and not (given and os.path.exists(given)):
        source = splits[split]
        if number is None:
            return Target(run, source, f"the {split} split")
        if int(number) >= len(source):
            raise UserError(f"--input is {given}, but that split has {len(source)} examples.")
        example = Subset(source, np.array([int(number)]))
        return Target(run, example, f"{split}'s {name_of(example, 0)}")

    path = Path(absolute(given))
    for name in sorted(splits, key=lambda name: name == "train"):  # That one is the longest to search.
        names = (name_of(splits[name], index) for index in range(len(splits[name])))
        rows = np.flatnonzero([f"{each}/".startswith(f"{path}/") for each in names])
        if len(rows):
            return Target(run, Subset(splits[name], rows), f"{path} ({len(rows)} of the {name} split)")
    if run.task.read_input is None or not path.exists():
        reason = "the task has no `read_input`" if path.exists() else "does not exist"
        raise UserError(
            f"--input={given} is not in the run's data, and {reason}. Name a file of its data, or an example "
            "such as test:0."
        )
    batch, labelled = run.task.read_input(Runner(run.task.blueprint, saved_variables(run)), path)
    columns = {name: x.cpu().numpy() for name, x in batch.items()}
    return Target(run, ArraySource(**columns), f"{path}, {labelled}")
