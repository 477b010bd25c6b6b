"""New extras from a loss: a queue, class centres or group weights that advance with each update."""

from typing import Any

import torch
from torch import Tensor

from core import tree
from core.errors import InvalidArgument, abridge, suggest
from core.torch_internals import version
from core.tree import Tree


def split_result(result: Any, extras: Tree) -> tuple[Any, Tree]:
    """From what a loss returned: its terms, and `extras` with any new values that came beside them."""
    if type(result) is tuple and len(result) == 2:
        terms, new_values = result
        return terms, _merged(extras, new_values, "extras")
    return result, extras


def _merged(old: Tree, new: Tree, path: str) -> Tree:
    """`old` with the leaves of `new`, which must fit them. `path` is for error messages."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in new:
            if name not in old:
                raise InvalidArgument(
                    f"The loss returns {path}/{name}, which Task.extras has not made.{suggest(name, old)}"
                )
        return old | {name: _merged(old[name], value, f"{path}/{name}") for name, value in new.items()}
    if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape):
        raise InvalidArgument(
            f"The loss returns {_describe(new)} as {path}, which is {_describe(old)}. A state's shapes are "
            "fixed, so Task.extras makes each tensor at its full size."
        )
    if new is old:
        return old
    if new.is_floating_point() and not old.is_floating_point():
        raise InvalidArgument(f"The loss returns fractions as {path}, which Task.extras made {old.dtype}.")
    # A copy, since it may be a view of anything: the batch, or a parameter that is about to change.
    return new.detach().to(old.dtype).clone(memory_format=torch.contiguous_format)


def _describe(value: Any) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def versions(extras: Tree) -> dict[str, int]:
    """Numbers that change when a tensor of `extras` is written to."""
    return {name: version(x) for name, x in tree.flatten({"extras": extras}).items()}


def check_unwritten(extras: Tree, before: dict[str, int]) -> None:
    """Refuses a loss that changed the caller's state, which a skipped step could not undo."""
    written = [name for name, version in versions(extras).items() if version != before[name]]
    if written:
        raise InvalidArgument(
            f"The loss changes {abridge(written)} in place. Return new values instead: (terms, extras)."
        )
