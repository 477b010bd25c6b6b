"""Exact metrics: a sum and a count, added over batches and processes and divided once."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from core import distributed

__all__ = ["Term", "Terms", "accuracy", "add_terms", "sum_terms_over_ranks", "weighted"]


class Term(NamedTuple):
    """A scalar sum over some items, and how many there were."""

    total: Tensor
    size: Tensor

    def mean(self) -> Tensor:
        """total / size, or 0 for no items."""
        return self.total / self.size.masked_fill(self.size <= 0, 1)


Terms: TypeAlias = dict[str, Term]


def weighted(values: Tensor, weight: Tensor) -> Term:
    """The term of per-example `values` [B]. Rows of `weight` [B] zero are padding, whatever they hold.

    A scalar counts as every example's value.
    """
    if values.ndim > weight.ndim:
        raise ValueError(f"A term takes one value for each example, [B], and not {list(values.shape)}.")
    return Term(torch.where(weight > 0, values * weight, 0).sum(), weight.sum())


def accuracy(logits: Tensor, labels: Tensor, k: int = 1) -> Tensor:
    """[B]: 100 where the label [B] is among the k largest of `logits` [B, C], else 0.

    Ties go to the lower class, as in `argmax`, and a row with a NaN is a miss.
    """
    own = logits.gather(1, labels[:, None])
    lower = torch.arange(logits.shape[1], device=logits.device) < labels[:, None]
    ahead = ((logits > own) | ((logits == own) & lower)).sum(1)
    return 100.0 * ((ahead < k) & ~logits.isnan().any(1))


def add_terms(running: Mapping[str, Term], new: Mapping[str, Term]) -> Terms:
    """Adds terms by name, in float64 and without gradients. `running` may be empty."""
    added = {}
    for name, term in new.items():
        total, size = term.total.detach().double(), term.size.detach().double()
        if name in running:
            total, size = total + running[name].total, size + running[name].size
        added[name] = Term(total, size)
    return added


def sum_terms_over_ranks(terms: Terms) -> Terms:
    """Adds every process's terms, in one collective."""
    if distributed.world_size() == 1:
        return terms
    table = distributed.all_reduce(torch.stack([torch.stack(tuple(term)) for term in terms.values()]))
    return {name: Term(row[0], row[1]) for name, row in zip(terms, table, strict=True)}
