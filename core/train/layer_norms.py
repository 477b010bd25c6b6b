"""Each layer's gradient norm, weight norm and update ratio in one step."""

import collections
from collections.abc import Sequence

from core import tree
from core.distributed.shards import global_norm
from core.train.gradients import Gradients
from core.tree import Params

MEASURES = ("grad_norm/", "weight_norm/", "update_ratio/")


def layer_norms(old: Params, new: Params, found: Sequence[Gradients]) -> Params:
    """‖g‖ before clipping, ‖θ‖ before the update, and ‖Δθ‖ / ‖θ‖, as "<measure>/<layer>".

    A layer is a module that has parameters of its own which train.
    """
    layers: dict[str, Params] = collections.defaultdict(dict)
    for each in found:
        for name, gradient in each.grads.items():
            layers[name.rpartition(".")[0] or name].setdefault(name, gradient)
    norms: Params = {}
    for layer, grads in layers.items():
        weights = {name: old[name] for name in grads}
        changes = tree.map_leaves(lambda a, b: b - a, weights, new)
        gradient, weight, change = (global_norm(x, found[0].cuts) for x in (grads, weights, changes))
        for measure, value in zip(MEASURES, (gradient, weight, change / weight), strict=True):
            norms[measure + layer] = value
    return norms
