"""`partition.method=spread`: our own split of the identities, by how scattered their embeddings are.

Early in training, the people whom the model's easiest cue does not identify have the most scattered ones.
"""

import numpy as np

from core.data.cache import take_rows

_ROWS_AT_ONCE = 8192


def spreads(embeddings: np.ndarray, labels: np.ndarray, identities: int) -> np.ndarray:
    """Each identity's spread [C]: 1 − the mean cosine between two of its images, or NaN without a pair.

    That is 1 − (‖Σ e‖² − n) / (n · (n − 1)) for n unit embeddings e. Unlike the length of their mean, it does
    not depend on n. One pass takes the identities in turn, so memory does not grow with C · D.

    Args:
        embeddings, labels: Every image's embedding [N, D], which may be mapped from a file, and identity [N].
    """
    order = np.argsort(labels, kind="stable")
    counts = np.bincount(labels, minlength=identities)
    squared_sums = np.zeros(identities)
    last_identity, last_sum = -1, np.zeros(embeddings.shape[1])
    for rows in np.split(order, range(_ROWS_AT_ONCE, len(order), _ROWS_AT_ONCE)):
        vectors = take_rows(embeddings, rows).astype(np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        present, starts = np.unique(labels[rows], return_index=True)
        sums = np.add.reduceat(vectors, starts)
        if present[0] == last_identity:  # Its images began in the chunk before.
            sums[0] += last_sum
        squared_sums[present] = np.square(sums).sum(1)
        last_identity, last_sum = present[-1], sums[-1]
    pairs = np.where(counts > 1, counts * (counts - 1.0), np.nan)
    return 1 - (squared_sums - counts) / pairs


def two_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """0 for the lower and 1 for the upper of the two clusters [C] that have the least weighted variance.

    A value that is NaN joins the larger cluster.
    """
    known = np.flatnonzero(~np.isnan(values))
    clusters = np.zeros(len(values), np.int64)
    if len(known) < 2:
        return clusters
    order = known[np.argsort(values[known], kind="stable")]
    sizes = weights[order].cumsum(dtype=np.float64)
    sums = (weights[order] * (values[order] - np.average(values[order], weights=weights[order]))).cumsum()
    between = np.square(sums[:-1]) / (sizes[:-1] * (sizes[-1] - sizes[:-1]))
    lower = 1 + int(between.argmax())
    clusters[:] = 2 * lower < len(order)
    clusters[order] = np.arange(len(order)) >= lower
    return clusters


def spread_partition(embeddings: np.ndarray, labels: np.ndarray, identities: int) -> np.ndarray:
    """Each identity's environment [C]. The spread of one with more images counts for more, being surer."""
    return two_means(spreads(embeddings, labels, identities), np.bincount(labels, minlength=identities) - 1)
