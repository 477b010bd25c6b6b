"""Contrastive losses, in which each of this process's rows is compared with the rows of all processes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from core import distributed, metrics
from core.losses.classification import full_precision
from core.metrics import Term
from core.nn import no_autocast


class Comparison(NamedTuple):
    """This process's B rows against the global batch's N.

    Attributes:
        cosines: [B, N].
        others: [B, N], true where the column is a real example other than the row's own.
        positives: [B, N], those of `others` that have the row's label.
    """

    cosines: Tensor
    others: Tensor
    positives: Tensor


def compare(features: Tensor, labels: Tensor, weight: Tensor, *, gather: bool = True) -> Comparison:
    """Compares `features` [B, D] with `labels` [B]. Rows of `weight` [B] zero are nobody's column.

    Args:
        gather: False keeps to this process's own rows.
    """
    everyone = distributed.all_gather if gather else lambda x: x
    unit = nn.functional.normalize(full_precision(features), dim=1)
    with no_autocast(unit):
        cosines = unit @ everyone(unit).T
    columns = torch.arange(cosines.shape[1], device=unit.device)
    own = distributed.own_rows(len(unit), unit.device) if gather else columns
    others = (own[:, None] != columns) & (everyone(weight) > 0)
    return Comparison(cosines, others, others & (labels[:, None] == everyone(labels)))


def contrast(logits: Tensor, others: Tensor, positives: Tensor) -> Tensor:
    """log Σ_{j ∈ others} exp(a_ij) − mean_{j ∈ positives} a_ij, [..., B], for logits a [..., B, N]."""
    # Not −∞, which would give a row without others a NaN gradient.
    pushed = torch.where(others, logits, -1e9).logsumexp(-1)
    return pushed - torch.where(positives, logits, 0).sum(-1) / positives.sum(-1).clamp(min=1)


def supervised_contrastive(
    features: Tensor, labels: Tensor, weight: Tensor, temperature: float, *, gather: bool = True
) -> Term:
    """The mean `contrast` of cosine / temperature (Khosla et al., 2020), in nats. See `compare`.

    It is taken over anchors: the rows that have a positive. The rest serve as negatives only.
    """
    cosines, others, positives = compare(features, labels, weight, gather=gather)
    return metrics.weighted(contrast(cosines / temperature, others, positives), weight * positives.any(1))


def nt_xent(a: Tensor, b: Tensor, weight: Tensor, temperature: float, *, gather: bool = True) -> Term:
    """SimCLR's loss (Chen et al., 2020) between two views [B, D] of the same examples, over all 2B rows.

    A row's positive is its other view, and every other row of either view is a negative.
    """
    examples = distributed.own_rows(len(a), a.device).repeat(2)
    return supervised_contrastive(torch.cat([a, b]), examples, weight.repeat(2), temperature, gather=gather)
