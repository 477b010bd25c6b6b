"""Epochs that draw some examples more often than others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data.source import Source, Subset, Wrapper
from core.errors import InvalidArgument

DRAW = "draw_number"
"""The entry of a sampled batch that numbers its draws. RNG keys follow it, so a repeat is augmented anew."""
_RANDOM_BITS = 52  # float32's 24 could not tell the examples of a large set apart.


def draw_numbers(batch_number: int | Tensor, rows: Tensor) -> Tensor:
    """`DRAW` [B] for examples that are in no data set: a number of its own for each row of each batch."""
    return rows + batch_number % 2**31 * 2**32


class Weighted(Wrapper):
    """A source whose training epoch is `len(source)` independent draws, in proportion to `weights` [N].

    The draws follow from the seed and the epoch alone. Evaluation still reads each example once.
    """

    def __init__(self, source: Source, weights: np.ndarray | Tensor) -> None:
        self.weights = np.asarray(weights, np.float64)
        if self.weights.shape != (len(source),):
            raise InvalidArgument(f"The {len(source)} examples have weights {list(self.weights.shape)}.")
        if not (np.isfinite(self.weights).all() and (self.weights >= 0).all() and self.weights.any()):
            raise InvalidArgument("Sampling weights must be finite, not negative, and not all zero.")
        super().__init__(source, self.weights)


def class_balanced(source: Source, labels: np.ndarray | Tensor) -> Weighted:
    """A source that draws each class of `labels` [N] equally often, on average."""
    _, classes, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    return Weighted(source, 1 / counts[classes])


def weights_of(source: Source) -> np.ndarray | None:
    """The weights [N] of a `Weighted` source, or of a wrapper of one."""
    if isinstance(source, Weighted):
        return source.weights
    whole = weights_of(source.source) if isinstance(source, Wrapper) else None
    return whole[source.indices] if whole is not None and isinstance(source, Subset) else whole


def base_rows(source: Source) -> tuple[Any, np.ndarray]:
    """The source under any `Wrapper`s, and each example's index [N] in it."""
    if not isinstance(source, Wrapper):
        return source, np.arange(len(source))
    base, rows = base_rows(source.source)
    return base, rows[source.indices] if isinstance(source, Subset) else rows


def labels_of(source: Source) -> np.ndarray:
    """The labels, [N] or [N, C], of a source that has `class_labels()`, or of a subset of one."""
    base, rows = base_rows(source)
    return base.class_labels()[rows]


def epoch_order(source: Source, seed: int, epoch: int) -> np.ndarray:
    """The example indices [N] of a training epoch: a permutation, or a weighted source's draws."""
    key = rng.key(seed, "order", epoch)
    weights = weights_of(source)
    if weights is None:
        return rng.permutation(key, len(source)).numpy()
    cumulative = weights.cumsum()
    if cumulative[-1] == 0:
        raise InvalidArgument("Every example that is left for training has a sampling weight of zero.")
    integers = rng.randint(key, 2**_RANDOM_BITS, (len(source),))
    uniform = integers.to(torch.float64).numpy() / 2**_RANDOM_BITS
    return np.searchsorted(cumulative / cumulative[-1], uniform, side="right")
