"""Runs a task's evaluator over splits, and counts its results: the best scores, and early stopping."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from core import distributed, rng
from core.data import Data
from core.distributed.gathered import in_order
from core.errors import InvalidArgument, UserError
from core.files import replacing
from core.inference import Runner
from core.isolation import isolated
from core.state import State, replace
from core.task import Evaluation, Recipe, Task

if TYPE_CHECKING:
    from core.reporting import Html


def evaluate(
    task: Task,
    runner: Runner,
    data: Data,
    splits: Sequence[str],
    outputs: Path | None = None,
    figures: "list[Html] | None" = None,
    files: dict[str, str | bytes] | None = None,
) -> dict[str, float]:
    """The task's metrics on some splits, with keys like "test/top1". All processes get rank 0's.

    The global generators are seeded from the split's name, so equal weights get equal scores.

    Args:
        outputs: A folder for the evaluator's arrays, as `<split>.npz`, and its files, as `<split>_<name>`.
        figures: A list that the evaluator's figures are appended to, on rank 0. Of figures with one name,
            the last split's is drawn.
        files: A dict that the evaluator's files are added to, as "<split>/<name>".
    """
    metrics: dict[str, Any] = {}
    drawings: dict[str, Callable[[], list[Html]]] = {}
    device = runner.device if runner else None
    is_sharded = task.recipe.shard_parameters and distributed.world_size() > 1
    for split in splits:
        with (
            isolated(rng.key(0, "evaluate", split), device, task.blueprint.default_dtype),
            in_order(is_sharded),
        ):
            returned = task.evaluate(runner, data, split) if task.evaluate else {}
        results = Evaluation.of(returned)
        for name, value in results.metrics.items():
            metrics[f"{split}/{name}"] = _as_number(name, value)
        drawings |= results.figures
        if files is not None:
            files |= {f"{split}/{name}": content for name, content in results.files.items()}
        if outputs and distributed.is_main():
            _save(results, outputs, split)
    with in_order(is_sharded):
        if figures is not None and distributed.is_main():
            for draw in drawings.values():
                figures.extend(draw())
    return distributed.from_main(lambda: metrics)


def _as_number(name: str, value: Any) -> float | None:
    if isinstance(value, Tensor | np.generic | np.ndarray) and math.prod(value.shape) == 1:
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    raise InvalidArgument(
        f"The metric {name!r} is a {type(value).__name__}, and not one number. An Evaluation's `arrays` and "
        "`files` take other results."
    )


def _save(results: Evaluation, folder: Path, split: str) -> None:
    if results.arrays:
        arrays: dict[str, Any] = dict(results.arrays)
        with replacing(folder / f"{split}.npz") as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
    for name, content in results.files.items():
        encoded = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        with replacing(folder / f"{split}_{name}") as draft:
            draft.write_bytes(encoded)


def record(task: Task, state: State, results: dict[str, float]) -> tuple[State, list[str]]:
    """The state with an evaluation counted, and the names of the `Task.best` whose weights to keep.

    Only validation data counts. The later of two equal scores gives the best weights, but does not reset
    the patience. A step that is evaluated again, as after resuming, counts once.
    """
    validation = {name.removeprefix("val/"): x for name, x in results.items() if name.startswith("val/")}
    if not validation:
        return state, []
    new_bests = {}
    strictly_better = set()
    for best in task.best:
        if best.metric not in validation:
            raise ValueError(f"Task.best names {best.metric!r}, but the metrics are {', '.join(validation)}.")
        value = validation[best.metric]
        if value is None:
            continue
        score = value if best.higher_is_better else -value
        previous = float(state["best"][best.name])
        if score >= previous:
            new_bests[best.name] = torch.tensor(score, dtype=torch.float64)
        if score > previous:
            strictly_better.add(best.name)
    if task.recipe.patience and state["patience"]["step"] != state["step"]:
        has_improved = task.best[0].name in strictly_better
        waited = torch.tensor(0) if has_improved else state["patience"]["waited"] + 1
        state = replace(state, patience={"step": state["step"].clone(), "waited": waited})
    return replace(state, best=state["best"] | new_bests), list(new_bests)


def is_out_of_patience(recipe: Recipe, state: State) -> bool:
    """Whether the run has gone `Recipe.patience` evaluations without a better score."""
    return recipe.patience > 0 and int(state["patience"]["waited"]) >= recipe.patience


def is_over(recipe: Recipe, state: State) -> bool:
    """Whether the run has no update left to make."""
    return recipe.has_ended(int(state["step"]), int(state["batches"])) or is_out_of_patience(recipe, state)


def check_patience(task: Task, data: Data, *, evaluates: bool) -> None:
    """Refuses a patience that could never run out."""
    has_validation_scores = evaluates and task.evaluate and task.best and "val" in data.monitored
    if task.recipe.patience and not has_validation_scores:
        raise UserError(
            "train.patience needs validation scores: a val split that is no fold (see data.holdout), "
            "eval.every or eval.every_steps above 0, and a task with an evaluator and a `best`."
        )
