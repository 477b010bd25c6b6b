"""Contrastive losses, in which each of this process's rows is compared with the rows of all processes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from core import distributed, metrics
from core.metrics import Term
from core.nn.layers import full_precision, no_autocast

# Not −∞, which would give a NaN gradient to a row whose columns are all masked.
_MASKED_LOGIT = -1e9


class Comparison(NamedTuple):
    """The similarities of this process's B examples (rows) to the global batch's N (columns).

    Attributes:
        cosines: [B, N] cosine similarities.
        others: [B, N] boolean mask of each row's positives and negatives: all but itself and padding.
        positives: [B, N] boolean mask of those of `others` that have the row's label.
    """

    cosines: Tensor
    others: Tensor
    positives: Tensor


def compare(features: Tensor, labels: Tensor, weight: Tensor, *, gather: bool = True) -> Comparison:
    """The pairwise cosine similarities and masks that a contrastive loss needs, in full precision.

    Args:
        features: [B, D]. They need not be normalised.
        labels: [B] integers. Examples with equal labels are positives of each other.
        weight: [B]. An example of weight 0 is padding, and is neither a positive nor a negative of any other.
        gather: Whether the columns are all processes' examples. Otherwise they are this one's, and N is B.
    """

    def as_columns(x: Tensor) -> Tensor:
        return distributed.all_gather(x) if gather else x

    normalized = nn.functional.normalize(full_precision(features), dim=1)
    with no_autocast(normalized):
        cosines = normalized @ as_columns(normalized).T
    columns = torch.arange(cosines.shape[1], device=normalized.device)
    own_columns = distributed.own_rows(len(normalized), normalized.device) if gather else columns
    others = (own_columns[:, None] != columns) & (as_columns(weight) > 0)
    same_label = labels[:, None] == as_columns(labels)
    return Comparison(cosines, others, others & same_label)


def contrast(logits: Tensor, others: Tensor, positives: Tensor) -> Tensor:
    """The InfoNCE loss (van den Oord et al., 2018) of each row, averaged over its positives.

        ℓ_i = log Σ_{j ∈ others(i)} exp(a_ij) − mean_{j ∈ positives(i)} a_ij

    Args:
        logits: a, [..., B, N], such as cosines over a temperature.
        others, positives: Boolean masks that broadcast against the logits. See `Comparison`.

    Returns:
        [..., B], in nats. The value of a row without positives is not a loss, and needs the weight 0.
    """
    log_normalizer = torch.where(others, logits, _MASKED_LOGIT).logsumexp(-1)
    mean_positive = torch.where(positives, logits, 0).sum(-1) / positives.sum(-1).clamp(min=1)
    return log_normalizer - mean_positive


def supervised_contrastive(
    features: Tensor, labels: Tensor, weight: Tensor, temperature: float, *, gather: bool = True
) -> Term:
    """The supervised contrastive loss (Khosla et al., 2020): `contrast` of cosine / temperature.

    Args:
        features, labels, weight, gather: [B, D], [B] and [B], as for `compare`.

    Returns:
        The loss in nats, summed over anchors, and their count. An anchor is an example that has a positive;
        the rest serve as negatives only.
    """
    cosines, others, positives = compare(features, labels, weight, gather=gather)
    values = contrast(cosines / temperature, others, positives)
    is_anchor = positives.any(1)
    return metrics.weighted(values, weight * is_anchor)


def nt_xent(a: Tensor, b: Tensor, weight: Tensor, temperature: float, *, gather: bool = True) -> Term:
    """SimCLR's normalised temperature-scaled cross-entropy (Chen et al., 2020).

    A row's positive is its other view, and every other row of either view is a negative.

    Args:
        a, b: [B, D] features of two views of the same examples.
        weight: [B], 0 for padding.
        gather: Whether all processes' examples are negatives, or only this one's.

    Returns:
        The loss in nats, summed over the 2B rows, and their count.
    """
    example_ids = distributed.own_rows(len(a), a.device).repeat(2)
    features = torch.cat([a, b])
    return supervised_contrastive(features, example_ids, weight.repeat(2), temperature, gather=gather)
