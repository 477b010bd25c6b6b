"""Refuses a module that carries state from step to step in Python attributes, where no checkpoint sees it.

Every pass starts from the attributes that the constructor left. That is harmless for a cache, or for an
output that is kept for the loss to read, but wrong for a counter or a running value. To tell them apart, the
forward pass is repeated with and without the changed attributes.
"""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from core import tree
from core.errors import UnsupportedModule, abridge
from core.model.attributes import Place
from core.model.loan import REGISTER_IT, Loan
from core.torch_internals import outside_transforms, pytree, underlying

_CHECKS_PER_ATTRIBUTE = 3


class HiddenStateCheck:
    """Checks each attribute the first few times that a forward pass changes it."""

    def __init__(self) -> None:
        self._checks: collections.Counter[str] = collections.Counter()
        self._previous_changes: Mapping[Place, Any] = {}

    def run(self, forward: Callable[..., tuple[list[Tensor], Loan]], changes: Mapping[Place, Any]) -> None:
        """Raises `UnsupportedModule` if keeping the changes would alter a later pass.

        Args:
            forward: Repeats the pass that was just made: `Pass._repeat_forward`, on its batch.
            changes: The attributes that the pass changed, with their new values.
        """
        names = [place.name for place in changes]
        if all(self._checks[name] >= _CHECKS_PER_ATTRIBUTE for name in names):
            self._previous_changes = {}
            return

        # Values from another batch are the better test, so they are used once there are any.
        carried = self._previous_changes or changes
        if tree.is_traced():  # Those of an earlier transform ended with it.
            carried = forward(other_values=True)[1].changed_attributes
        outputs_without, loan_without = forward()
        outputs_with, loan_with = forward(carried=carried)
        drifting = []
        for place, value in loan_with.changed_attributes.items():
            was_set_again = value is not carried.get(place)
            if was_set_again and not _are_close(value, loan_without.changed_attributes.get(place)):
                drifting.append(place.name)
        if drifting or not _are_close(outputs_without, outputs_with):
            culprits = abridge(drifting or [place.name for place in carried])
            raise UnsupportedModule(f"The model's forward keeps {culprits} for the next step. {REGISTER_IT}")
        self._checks.update(names)
        self._previous_changes = {} if tree.is_traced() else changes


def _are_close(first: Any, second: Any) -> bool:
    """Whether two nests of tensors and numbers agree up to rounding. Other objects are not compared."""
    first_leaves, first_structure = pytree.tree_flatten(first)
    second_leaves, second_structure = pytree.tree_flatten(second)
    return first_structure == second_structure and all(map(_is_close, first_leaves, second_leaves))


def _is_close(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        with outside_transforms():
            a, b = (underlying(x).to_dense() for x in (a, b))
            return a.is_meta or torch.allclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=True)
    if isinstance(a, float):
        return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-8) or (math.isnan(a) and math.isnan(b))
    if isinstance(a, int | str):
        return a == b
    return True
