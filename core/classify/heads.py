"""Starting a classifier from another one's weights."""

from collections.abc import Sequence

from core.storage import Weights
from core.tree import Params


def without_foreign_head(weights: Weights, classes: Sequence[str], head: str) -> Params:
    """The weights' tensors, without the module named `head` if it was trained for other classes.

    Class names are compared, so a head for as many other classes is dropped too, although its shape fits.
    Weights that name no classes keep their head.
    """
    if weights.spec.get("classes", classes) == classes:
        return dict(weights.tensors)
    return {name: tensor for name, tensor in weights.tensors.items() if not name.startswith(f"{head}.")}
