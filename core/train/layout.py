"""Which tensors of a task's state are sharded across processes, and along which axis."""

import dataclasses
from collections.abc import Callable, Collection

import torch

from core import distributed, optim, tree
from core.distributed.shards import Cut
from core.errors import InvalidArgument
from core.optim.groups import elementwise_names
from core.state import State, replace
from core.task import Task
from core.tree import Params, Tree


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sharding of a state. On one process it is empty, and false.

    Attributes:
        params: The sharded parameters. Their gradients, optimiser state and EMA are sharded alike.
        moments: The parameters that every process holds whole, but whose optimiser state and update are
            sharded, as in ZeRO's first stage (Rajbhandari et al., 2020).
    """

    params: dict[str, Cut] = dataclasses.field(default_factory=dict)
    moments: dict[str, Cut] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.params or self.moments)

    def cuts(self, state: State) -> dict[str, Cut]:
        """Every sharded tensor of the state, by the path that `tree.flatten` gives it."""
        by_path = {f"params/{name}": cut for name, cut in self.params.items()}
        for name, cut in self.params.items():
            if name in state["ema"]["params"]:
                by_path[f"ema/params/{name}"] = cut
        by_name = self.params | self.moments
        for path in tree.flatten(per_parameter(state["opt"], by_name), "opt/"):
            name = path.rpartition("/")[2]
            by_path[path] = by_name[name]
        return by_path


def with_weights(state: State, change: Callable[[Params], Params]) -> State:
    """The state with a change to its parameters, and to their EMA."""
    ema = {"params": change(state["ema"]["params"]), "buffers": state["ema"]["buffers"]}
    return replace(state, params=change(state["params"]), ema=ema)


def per_parameter(opt_state: Tree, names: Collection[str]) -> Tree:
    """The part of an optimiser's state that is shaped like these parameters, such as Adam's moments."""
    selected = {}
    for key, child in opt_state.items():
        if isinstance(child, dict):
            selected[key] = per_parameter(child, names)
        elif key in names and child.ndim > 0:  # A scalar is a setting or a count.
            selected[key] = child
    return selected


def _first_cut(shape: torch.Size) -> Cut | None:
    """Along the first axis that has a slice for every process, if any has."""
    processes = distributed.world_size()
    return next((Cut(axis, size) for axis, size in enumerate(shape) if size >= processes), None)


def gathered_cuts(task: Task) -> dict[str, Cut]:
    """How `Recipe.shard_parameters` splits parameters. Vectors are too small to be worth a collective."""
    if not task.recipe.shard_parameters or distributed.world_size() == 1:
        return {}
    obstacles = {
        "train.compile": task.recipe.compile,
        "train.cache_features": task.features,
        "a step of the task's own, which would see only shards": task.make_step,
        "gradient hooks in the model": task.blueprint.has_gradient_hooks,
        "scripted layers": task.blueprint.has_scripted_layers,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise InvalidArgument(f"train.shard_parameters cannot go with {obstacle}.")
    handled = {*_declared_cuts(task), *(sampled.name for sampled in task.sampled)}
    shapes = task.blueprint.shapes()["params"]
    cuts = {name: _first_cut(x.shape) for name, x in shapes.items() if x.ndim > 1 and name not in handled}
    return {name: cut for name, cut in cuts.items() if cut}


def sharded_cuts(task: Task) -> dict[str, Cut]:
    """How each sharded parameter is split. On one process none is."""
    return _declared_cuts(task) | gathered_cuts(task)


def _declared_cuts(task: Task) -> dict[str, Cut]:
    """Those of `Task.sharded`, which the model sees as shards. They are checked even on one process."""
    if not task.sharded:
        return {}
    shapes = task.blueprint.shapes()["params"]
    processes = distributed.world_size()
    cuts = {}
    for sharded in task.sharded:
        for name in optim.matching(sharded.pattern)(shapes):
            shape = shapes[name].shape
            if not 0 <= sharded.axis < len(shape) or shape[sharded.axis] < processes:
                raise InvalidArgument(
                    f"{name} is {list(shape)}, so its axis {sharded.axis} cannot be divided among "
                    f"{processes} processes."
                )
            cuts[name] = Cut(sharded.axis, shape[sharded.axis])
    return cuts if processes > 1 else {}


def layout_of(task: Task, trainable: Collection[str]) -> Layout:
    """The layout on the present processes, given the names of the parameters that train."""
    sharded = sharded_cuts(task)
    # The optimiser sees only a slice of each of these.
    sliced = [*sharded, *(sampled.name for sampled in task.sampled)]
    shards_optimizer = task.recipe.shard_optimizer and distributed.world_size() > 1
    if not sliced and not shards_optimizer:
        return Layout()

    shapes = {name: x for name, x in task.blueprint.shapes()["params"].items() if name in trainable}
    elementwise = elementwise_names(task.optimizer, shapes)
    for name in sliced:
        if name in shapes and name not in elementwise:
            raise InvalidArgument(
                f"{name} is sharded or sampled, but its optimiser needs whole tensors, as Muon does.\n"
                "Give it SGD, Adam, Lion or another `elementwise` transform, with optim.partition. "
                "train.clip_norm works with any."
            )
    if not shards_optimizer:
        return Layout(sharded)
    moments = {name: _first_cut(shapes[name].shape) for name in elementwise if name not in sliced}
    return Layout(sharded, {name: cut for name, cut in moments.items() if cut})
