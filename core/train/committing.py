"""The end of a step: keeps an update whose loss and gradient are finite, and skips any other.

The choice is made in tensor operations, because an `if` on a device's value would wait for the device.
"""

import math

import torch
from torch import Tensor

from core import tree
from core.metrics import Term, Terms
from core.optim.groups import current_rates
from core.state import State, replace
from core.task import Recipe
from core.train import precision
from core.train.replicas import running_statistics
from core.tree import Params, Tree

# The entries of the state that keep their old values in a skipped step.
_SKIPPABLE = ("params", "buffers", "opt", "ema", "extras", "epoch_loss")


def is_forward_finite(terms: Terms, buffers: Params) -> Tensor:
    """Whether the loss and the norm layers' running statistics are finite, as a boolean scalar."""
    tensors = [terms["loss"].total, *running_statistics(buffers).values()]
    values = torch.cat([x.flatten() for x in tensors])
    return torch.linalg.vector_norm(values, math.inf) < math.inf  # Fewer kernels than `isfinite` takes.


def commit(
    recipe: Recipe,
    old: State,
    new: State,
    terms: Terms,
    grad_norm: Tensor,
    forward_finite: Tensor,
    finite: Tensor,
) -> tuple[dict[str, Tree], dict[str, Tensor]]:
    """Chooses between the states before and after an update, and advances the loss scale and skip counters.

    Args:
        forward_finite: Whether the forward pass was finite.
        finite: Whether the gradient was too.

    Returns:
        The entries to replace in `old`, and the step's metrics.
    """
    loss = {"total": terms["loss"].total, "size": terms["loss"].size}
    new = replace(new, epoch_loss=tree.add(old["epoch_loss"], loss))
    metrics = _means(terms) | {"grad_norm": grad_norm} | current_rates(new["opt"])

    is_skipped = ~finite
    is_bad = is_skipped  # A streak of bad steps ends the run as diverged.
    if old["loss_scale"]:
        scale = old["loss_scale"]["scale"]
        metrics["loss_scale"] = scale
        # Under float16, a gradient's overflow is routine for as long as a smaller scale might cure it.
        is_incurable = ~forward_finite | (scale <= precision.MIN_SCALE)
        is_bad = is_skipped & is_incurable

    updated = {name: entry for name, entry in new.items() if name in _SKIPPABLE}
    changes = tree.select(finite, updated, old)
    changes["loss_scale"] = precision.update_loss_scale(
        old["loss_scale"], finite, recipe.scale_growth_interval
    )
    # Each flag counts as 0 or 1, so a step that is not skipped resets the streak.
    changes["skipped"] = old["skipped"] + is_skipped
    changes["bad_steps"] = (old["bad_steps"] + is_bad) * is_skipped
    return changes, metrics


def _means(terms: Terms) -> dict[str, Tensor]:
    """Each term's mean in float32. They are stacked, so that one division serves them all."""
    scalars = [scalar for term in terms.values() for scalar in term]
    totals, sizes = torch.stack(scalars).view(-1, 2).unbind(1)
    means = Term(totals, sizes).mean().float()
    return dict(zip(terms, means.unbind(), strict=True))
