"""Starting a classifier from another one's weights."""

from collections.abc import Sequence

from core.storage import Weights
from core.tree import Params


def without_foreign_head(weights: Weights, classes: Sequence[str], head: str) -> Params:
    """The tensors, less the module `head` if it was trained for other classes, even as many."""
    same = weights.spec.get("classes", classes) == classes
    return {name: x for name, x in weights.tensors.items() if same or not name.startswith(f"{head}.")}
