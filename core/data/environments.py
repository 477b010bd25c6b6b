"""Environments: where each example is from, such as its hospital, or which shortcut it shows.

A *group* is a pair of a class and an environment. A batch has the environments as "environment" [B].
"""

import dataclasses
import hashlib

import numpy as np
import torch

from core.data.sampling import Weighted, base_rows, labels_of
from core.data.source import ArraySource, Batch, Content, Draw, Source, Subset, Wrapper, contents_of, name_of
from core.errors import InvalidArgument

ENVIRONMENT = "environment"
UNKNOWN = -1


@dataclasses.dataclass
class WithEnvironments(Wrapper):
    """A source whose batches also have each example's "environment", of `environments` [N]."""

    source: Source
    environments: np.ndarray

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return self.source.read(indices, draw) | {ENVIRONMENT: torch.from_numpy(self.environments[indices])}

    def identity(self) -> bytes:
        return hashlib.sha256(self.source.identity() + self.environments.tobytes()).digest()

    def contents(self) -> list[Content]:
        return [*contents_of(self.source), self.environments]

    def name(self, index: int) -> str:
        return name_of(self.source, index)


def environments_of(source: Source) -> np.ndarray | None:
    """Each example's environment [N], from a `WithEnvironments` or an `ArraySource`'s column, or None."""
    if isinstance(source, WithEnvironments):
        return source.environments
    if isinstance(source, Wrapper):
        inner = environments_of(source.source)
        return inner[source.indices] if inner is not None and isinstance(source, Subset) else inner
    return source.columns.get(ENVIRONMENT) if isinstance(source, ArraySource) else None


def group_balanced(source: Source) -> Weighted:
    """A source that draws each of its groups equally often, on average.

    The source needs environments, and labels: its `class_labels()`, or an `ArraySource`'s column "label".
    """
    base, rows = base_rows(source)
    labels = base.columns["label"][rows] if isinstance(base, ArraySource) else labels_of(source)
    environments = environments_of(source)
    if environments is None or environments.min() < 0:
        raise InvalidArgument("To balance groups, every training example needs an environment.")
    pairs = labels.astype(np.int64) * (1 + int(environments.max())) + environments
    _, groups, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    return Weighted(source, 1 / counts[groups])
