"""Which tensors of a task's state each process holds only a part of."""

import dataclasses
from collections.abc import Collection

from core import distributed, optim, tree
from core.distributed.shards import Cut
from core.errors import InvalidArgument
from core.optim.groups import elementwise_names
from core.state import State
from core.task import Task
from core.tree import Params, Tree

_SETTINGS = ("hyper", "mask", "missed")


@dataclasses.dataclass(frozen=True)
class Layout:
    """On one process it is empty, and false.

    Attributes:
        params: The sharded parameters. Their gradients, optimiser state and averages are cut alike.
        moments: The parameters that are whole, but whose optimiser state and update are divided.
    """

    params: dict[str, Cut] = dataclasses.field(default_factory=dict)
    moments: dict[str, Cut] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.params or self.moments)

    def cuts(self, state: State) -> dict[str, Cut]:
        """By the path in the state, as `tree.flatten` gives it."""
        found = {f"params/{name}": cut for name, cut in self.params.items()}
        found |= {
            f"ema/params/{name}": cut for name, cut in self.params.items() if name in state["ema"]["params"]
        }
        either = self.params | self.moments
        for path in tree.flatten(per_parameter(state["opt"], either), "opt/"):
            found[path] = either[path.rpartition("/")[2]]
        return found


def per_parameter(opt: Tree, names: Collection[str]) -> Tree:
    """The part of an optimiser's state that has a value for each value of these parameters."""
    return {
        key: per_parameter(child, names) if isinstance(child, dict) else child
        for key, child in opt.items()
        if (key not in _SETTINGS if isinstance(child, dict) else key in names and child.ndim > 0)
    }


def sharded_cuts(task: Task) -> dict[str, Cut]:
    """How the task's sharded parameters are cut. The declarations are checked on one process too."""
    shapes, cuts = task.blueprint.shapes()["params"] if task.sharded else {}, {}
    for declared in task.sharded:
        for name in optim.matching(declared.pattern)(shapes):
            shape = shapes[name].shape
            if not 0 <= declared.axis < len(shape) or shape[declared.axis] < distributed.world_size():
                raise InvalidArgument(
                    f"{name} is {list(shape)}, so its axis {declared.axis} cannot be divided among "
                    f"{distributed.world_size()} processes."
                )
            cuts[name] = Cut(declared.axis, shape[declared.axis])
    return cuts if distributed.world_size() > 1 else {}


def layout_of(task: Task, trainable: Collection[str]) -> Layout:
    """The layout on the present processes, given the names of the parameters that train."""
    params = sharded_cuts(task)
    divides = task.recipe.shard_optimizer and distributed.world_size() > 1
    sampled = [each.name for each in task.sampled]
    if not (params or divides or sampled):
        return Layout()
    shapes: Params = {name: x for name, x in task.blueprint.shapes()["params"].items() if name in trainable}
    divisible = elementwise_names(task.optimizer, shapes)
    for name in (*params, *sampled):
        if name in shapes and name not in divisible:
            raise InvalidArgument(
                f"{name} is sharded or sampled, but its optimiser needs whole tensors, as Muon does.\n"
                "Give it SGD, Adam, Lion or another `elementwise` transform, with optim.partition. "
                "train.clip_norm works with any."
            )
    moments = {}
    for name in divisible if divides else ():
        axes = [axis for axis, size in enumerate(shapes[name].shape) if size >= distributed.world_size()]
        if axes and name not in params and name not in sampled:
            moments[name] = Cut(axes[0], shapes[name].shape[axes[0]])
    return Layout(params, moments)
