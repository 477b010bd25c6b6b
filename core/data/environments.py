"""Environments: where each example is from, such as its hospital, or which shortcut it shows.

A *group* is a pair of a class and an environment. A batch has the environments as "environment" [B].
"""

import numpy as np
import torch

from core.data.sampling import Weighted, base_rows
from core.data.source import ArraySource, Batch, Draw, Source, Subset, Wrapper
from core.errors import InvalidArgument

ENVIRONMENT = "environment"
GROUP_SIZE = "group_size"
UNKNOWN = -1


class WithEnvironments(Wrapper):
    """A source whose batches also have each example's "environment", from the integers `environments` [N].

    With `group_sizes` [N], they have those as "group_size" too.
    """

    def __init__(
        self, source: Source, environments: np.ndarray, group_sizes: np.ndarray | None = None
    ) -> None:
        environments = np.asarray(environments)
        count = len(source)
        if environments.shape != (count,) or environments.dtype.kind not in "iub":
            raise InvalidArgument(f"There must be an integer environment for each of {count:,} examples.")
        self.environments = environments.astype(np.int64)
        self.group_sizes = group_sizes
        super().__init__(source, self.environments)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        columns = {ENVIRONMENT: self.environments, GROUP_SIZE: self.group_sizes}
        own = {name: torch.from_numpy(x[indices]) for name, x in columns.items() if x is not None}
        return self.source.read(indices, draw) | own


def environments_of(source: Source) -> np.ndarray | None:
    """Each example's environment [N], from a `WithEnvironments` or an `ArraySource`'s column, or None."""
    if isinstance(source, WithEnvironments):
        return source.environments
    if isinstance(source, Wrapper):
        inner = environments_of(source.source)
        return inner[source.indices] if inner is not None and isinstance(source, Subset) else inner
    return source.columns.get(ENVIRONMENT) if isinstance(source, ArraySource) else None


def classes_of(source: Source) -> np.ndarray | None:
    """Each example's class [N], from the source's `class_labels()` or an `ArraySource`'s "label", or None."""
    base, rows = base_rows(source)
    if hasattr(base, "class_labels"):
        return base.class_labels()[rows]
    return base.columns["label"][rows] if "label" in getattr(base, "columns", ()) else None


def group_balanced(source: Source) -> Weighted:
    """A source that draws each of its groups equally often, on average. Its batches have "group_size".

    The source needs environments, and labels: its `class_labels()`, or an `ArraySource`'s column "label".
    """
    labels = classes_of(source)
    if labels is None:
        raise InvalidArgument('To balance groups, a source needs `class_labels()`, or a column "label".')
    environments = environments_of(source)
    if environments is None or environments.min() < 0:
        raise InvalidArgument("To balance groups, every training example needs an environment.")
    pairs = labels.astype(np.int64) * (1 + int(environments.max())) + environments
    _, groups, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    return Weighted(WithEnvironments(source, environments, counts[groups]), 1 / counts[groups])
