"""From gradients to new parameters: clipping, then the optimiser."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core import tree
from core.distributed import shards
from core.optim import Clock, apply_gradients, fused
from core.optim.transforms import clip_factor
from core.state import State, device_of, replace
from core.task import Task
from core.train.initial import own_parts
from core.train.layout import Layout
from core.tree import Params, Tree


class Updater:
    """Applies a task's optimiser to its state, with torch's fused kernels where they compute the same.

    Args:
        trainable: The names of the parameters that train.
    """

    def __init__(self, task: Task, trainable: Sequence[str], layout: Layout) -> None:
        self._task = task
        self._trainable = trainable
        self._layout = layout

    def clip(self, grads: Params, opt_state: Tree) -> None:
        """Replaces the dict's gradients by clipped ones, if the recipe clips."""
        if not self._task.recipe.clip_norm:
            return
        names = [name for name in opt_state["clip"]["mask"] if name in grads]
        if names:
            norm = shards.global_norm({name: grads[name] for name in names}, self._layout.params)
            tree.rescale(grads, clip_factor(norm, opt_state), names)

    def can_fuse(self, state: State, unused: tuple[str, ...]) -> bool:
        """Whether `apply` will use a fused kernel. Only those can update in place."""
        if unused:
            return False
        trainable = {name: state["params"][name] for name in self._trainable}
        return fused.can_fuse(self._task.optimizer, state["opt"], trainable)

    def apply(
        self,
        state: State,
        grads: Params,
        unused: tuple[str, ...],
        clock: Clock,
        in_place_if: Tensor | None = None,
    ) -> State:
        """The state with new parameters and optimiser state.

        Args:
            grads: Emptied on the way, to free their memory.
            unused: Parameters that had no gradient, and stay as they are.
            in_place_if: A boolean scalar, for an update that `can_fuse`. The state's own tensors are
                overwritten if it is true, and keep their values if it is false.
        """
        self.clip(grads, state["opt"])

        # With `Recipe.shard_optimizer`, each process updates only its own shard of these parameters.
        cuts = {name: cut for name, cut in self._layout.moments.items() if name in grads}
        grads.update(own_parts(grads, cuts))
        params = own_parts(state["params"], cuts)

        optimizer = self._task.optimizer
        if self.can_fuse(state, unused):
            params, opt_state = fused.apply(optimizer, grads, state["opt"], params, clock, finite=in_place_if)
        else:
            clock = clock.to(device_of(state))
            params, opt_state = apply_gradients(optimizer, grads, state["opt"], params, clock, unused)

        if cuts:  # Every process needs the whole parameters again.
            gathered = {name: state["params"][name] for name in cuts}
            if in_place_if is None:
                gathered = tree.map_leaves(torch.empty_like, gathered)
            shards.all_gather_into({name: params[name] for name in cuts}, gathered, cuts)
            params |= gathered
        return replace(state, params=params, opt=opt_state)
