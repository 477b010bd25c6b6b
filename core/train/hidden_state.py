"""Refuses a module that carries state from step to step in Python attributes, where no checkpoint sees it.

Every pass starts from the attributes that the constructor left. That is harmless for a cache, or for an
output that is kept for the loss to read, but wrong for a counter or a running value. To tell them apart, the
forward pass is repeated with and without the changed attributes.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from core.errors import UnsupportedModule, abridge
from core.model.attributes import Place
from core.model.loan import REGISTER_IT, Loan

_CHECKS_PER_ATTRIBUTE = 3


class HiddenStateCheck:
    """Checks each attribute the first few times that a forward pass changes it."""

    def __init__(self) -> None:
        self._checks: collections.Counter[str] = collections.Counter()
        self._previous_changes: Mapping[Place, Any] = {}

    def run(self, forward: Callable[..., tuple[list[Tensor], Loan]], changes: Mapping[Place, Any]) -> None:
        """Raises `UnsupportedModule` if keeping the changes would alter a later pass.

        Args:
            forward: Repeats the pass that was just made: `EagerPass.forward_only`, on its batch.
            changes: The attributes that the pass changed, with their new values.
        """
        names = [place.name for place in changes]
        if all(self._checks[name] >= _CHECKS_PER_ATTRIBUTE for name in names):
            self._previous_changes = {}
            return
        self._checks.update(names)

        # Values from another batch are the better test, so they are used once there are any.
        carried = self._previous_changes or changes
        outputs_without, loan_without = forward()
        outputs_with, loan_with = forward(carried=carried)
        drifting = []
        for place, value in loan_with.changed_attributes.items():
            was_set_again = value is not carried.get(place)
            if was_set_again and not are_close(value, loan_without.changed_attributes.get(place)):
                drifting.append(place.name)
        if drifting or not are_close(outputs_without, outputs_with):
            culprits = abridge(drifting or [place.name for place in carried])
            raise UnsupportedModule(f"The model's forward keeps {culprits} for the next step. {REGISTER_IT}")
        self._previous_changes = changes


def are_close(first: Any, second: Any) -> bool:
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
        return a.is_meta or torch.allclose(a.to_dense(), b.to_dense(), rtol=1e-5, atol=1e-8, equal_nan=True)
    if isinstance(a, float):
        return _is_close(torch.tensor(a), torch.tensor(b))
    if isinstance(a, int | str):
        return a == b
    return True
