"""What the loop makes of an evaluation: the best scores so far, and early stopping."""

import torch

from core.data import Data
from core.errors import UserError
from core.state import State, replace
from core.task import Recipe, Task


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
