"""What the loop makes of an evaluation: the best scores so far, and whether to go on."""

import torch

from core.data import Data
from core.errors import UserError
from core.state import State, replace
from core.task import Recipe, Task


def record(task: Task, state: State, results: dict[str, float]) -> tuple[State, list[str]]:
    """The state with an evaluation counted, and the names of its new best scores.

    Only validation data counts. The later of two equal scores gives the best weights, but is no gain for
    patience. A step that is scored again, as after resuming, counts once.
    """
    scored = {name.removeprefix("val/"): x for name, x in results.items() if name.startswith("val/")}
    if not scored:
        return state, []
    improved, gained = {}, set()
    for best in task.best:
        if best.metric not in scored:
            raise ValueError(f"Task.best names {best.metric!r}, but the metrics are {', '.join(scored)}.")
        if (value := scored[best.metric]) is not None:
            score, earlier = value if best.higher_is_better else -value, float(state["best"][best.name])
            if score >= earlier:
                improved[best.name] = torch.tensor(score, dtype=torch.float64)
            if score > earlier:
                gained.add(best.name)
    if task.recipe.patience and state["patience"]["step"] != state["step"]:
        waited = torch.tensor(0) if task.best[0].name in gained else state["patience"]["waited"] + 1
        state = replace(state, patience={"step": state["step"].clone(), "waited": waited})
    return replace(state, best=state["best"] | improved), list(improved)


def is_out_of_patience(recipe: Recipe, state: State) -> bool:
    """Whether the run has gone `Recipe.patience` evaluations without a gain."""
    return recipe.patience > 0 and int(state["patience"]["waited"]) >= recipe.patience


def is_over(recipe: Recipe, state: State) -> bool:
    """Whether the run has no update left to make."""
    return int(state["batches"]) >= recipe.total_batches or is_out_of_patience(recipe, state)


def check_patience(task: Task, data: Data, *, evaluates: bool) -> None:
    """Refuses a patience that could never run out."""
    if task.recipe.patience and not (evaluates and task.evaluate and task.best and "val" in data.splits):
        raise UserError(
            "train.patience needs validation scores: a val split (see data.holdout), "
            "eval.every or eval.every_steps above 0, and a task with an evaluator and a `best`."
        )
