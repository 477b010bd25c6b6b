"""Exact metrics: a sum and a count, added over batches and processes and divided once."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from core import distributed, tree

__all__ = ["Term", "accuracy", "weighted"]


class Term(NamedTuple):
    """A mean that has not been divided yet, so that it adds up exactly over batches and processes.

    Attributes:
        total: The scalar sum of some items' values.
        size: How many items there were, or the sum of their weights.
    """

    total: Tensor
    size: Tensor

    def mean(self) -> Tensor:
        """total / size, or 0 for no items."""
        return self.total / nonzero(self.size)


def nonzero(size: Tensor) -> Tensor:
    """A number of items, or 1 in place of none."""
    if tree.on_host(size) and not (size.ndim or size.requires_grad) and size.item() > 0:
        return size
    return size.masked_fill(size <= 0, 1)


Terms: TypeAlias = dict[str, Term]


def weighted(values: Tensor, weight: Tensor) -> Term:
    """The weighted mean of per-example values, as the `Term` (Σ weight · value, Σ weight).

    Args:
        values: [B]. A scalar counts as every example's value.
        weight: [B]. An example of weight 0 is padding, and is left out even if its value is NaN.
    """
    if values.ndim > weight.ndim:
        raise ValueError(f"A term takes one value for each example, [B], and not {list(values.shape)}.")
    counts = weight > 0
    if tree.is_traced():  # The same sum, but with the right slope in a weight that is 0.
        counts = counts | ((weight == 0) & values.isfinite())
    return Term((torch.where(counts, values, 0) * weight).sum(), weight.sum())


def accuracy(logits: Tensor, labels: Tensor, k: int = 1) -> Tensor:
    """Top-k accuracy [B], in percent: 100 where `labels` [B] is among the k largest `logits` [B, C], or 0.

    Ties go to the lower class, as in `argmax`, and a row with a NaN is a miss.
    """
    label_logit = logits.gather(1, labels[:, None])
    is_lower_class = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    beats_label = (logits > label_logit) | ((logits == label_logit) & is_lower_class)
    is_hit = (beats_label.sum(1) < k) & ~logits.isnan().any(1)
    return 100.0 * is_hit


def add_terms(running: Terms, new: Terms) -> Terms:
    """Adds terms by name, in float64. Either may lack some of the other's."""
    sums = {name: Term(total.double(), size.double()) for name, (total, size) in new.items()}
    for name in running.keys() & new.keys():
        sums[name] = Term(sums[name].total + running[name].total, sums[name].size + running[name].size)
    return running | sums


def sum_terms_over_ranks(terms: Terms) -> Terms:
    """Adds every process's terms, in one collective."""
    if distributed.world_size() == 1:
        return terms
    rows = [torch.stack([term.total, term.size]) for term in terms.values()]
    table = distributed.all_reduce(torch.stack(rows))
    return {name: Term(row[0], row[1]) for name, row in zip(terms, table, strict=True)}
