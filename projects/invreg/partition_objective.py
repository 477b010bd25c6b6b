"""What partition learning minimises: it seeks environments in which identities are hard to tell apart."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from core import distributed, losses, tree

CONSTRAINTS = ("balance", "relaxed", "confident", "none")
_ENTROPY_OF_ONE_TO_TWO = 0.6365
_TINY = 1e-12
_TILE = 512


class Parts(NamedTuple):
    """J = −(mean of `losses` [E] + penalty_weight · `penalty`) + `constraint`, the same on every process."""

    objective: Tensor
    losses: Tensor
    penalty: Tensor
    constraint: Tensor


def _entropy(p: Tensor) -> Tensor:
    return -(p * p.clamp(min=1e-30).log()).sum(-1)


@dataclasses.dataclass(frozen=True)
class PartitionObjective:
    """With p_ie the share of example i in environment e, and L_e a supervised contrastive loss within e.

    Attributes:
        loss_mode: "v2" weighs negatives and anchors by p; "v1" multiplies each column of logits by p.
        penalty_mode: "v2" is the variance of L_e; "v1" is the mean squared norm of its gradient in a
            multiplier of each column, at `penalty_temperature`.
        constraint: With p̄ the batch's mean and H the entropy: "balance" is −H(p̄), "relaxed" is
            max(0, 0.6365 − H(p̄)), and "confident" is 0.2 · (mean H(p_i) − H(p̄)).
        normalize: Under "v2", divides L_e by the anchors' total share instead of their number.
    """

    loss_mode: str = "v2"
    penalty_mode: str = "v2"
    constraint: str = "balance"
    normalize: bool = True
    temperature: float = 0.3
    penalty_temperature: float = 0.5
    penalty_weight: float = 0.2

    def __call__(self, logits: Tensor, features: Tensor, labels: Tensor, weight: Tensor) -> Parts:
        """The objective of `logits` [C, E], for projected `features` [B, D] that carry no gradient.

        Every process computes it for the global batch, which costs less than communicating its parts.
        """
        features, labels, weight = map(distributed.all_gather, (features.detach(), labels, weight))
        unit, real = normalize(losses.full_precision(features)), weight[:, None]
        shares = logits.index_select(0, labels).softmax(1) * real
        partners = _identity_totals(real, labels) - real
        anchors = (partners > 0) * real
        mass = anchors * shares if self.loss_mode == "v2" else anchors
        mass = mass / (mass if self.normalize else anchors).sum(0).clamp(min=_TINY)

        def from_cosines(multipliers: Tensor, temperature: float) -> Tensor:
            """L_e, with each column of the whole matrix multiplied."""
            cosines, others, positives = losses.compare(unit, labels, weight, gather=False)
            scores = cosines * multipliers / temperature
            if self.loss_mode == "v1":
                return (mass * losses.contrast(scores * shares.T[:, None], others, positives).T).sum(0)
            powers = scores.exp()
            pulled, positive = ((positives * x).sum(1, keepdim=True) for x in (scores, powers))
            negative = ((others ^ positives) * powers) @ shares
            return (mass * _reweighted(pulled, positive, negative, shares, partners, real.sum())).sum(0)

        if self.loss_mode == "v1":
            by_environment = from_cosines(torch.ones_like(weight), self.temperature)
        else:
            sums = _pair_sums(unit / self.temperature**0.5, labels, real, shares)
            by_environment = (mass * _reweighted(*sums, shares, partners, real.sum())).sum(0)
        if self.penalty_mode == "v2":
            penalty = by_environment.var()
        else:
            slopes = torch.func.jacrev(from_cosines)(torch.ones_like(weight), self.penalty_temperature)
            penalty = slopes.square().sum(1).mean()
        constraint = self._constraint(shares, real.sum())
        objective = constraint - by_environment.mean() - self.penalty_weight * penalty
        return Parts(objective, by_environment, penalty, constraint)

    def _constraint(self, shares: Tensor, count: Tensor) -> Tensor:
        balance = _entropy(shares.sum(0) / count)
        if self.constraint == "relaxed":
            return (_ENTROPY_OF_ONE_TO_TWO - balance).clamp(min=0)
        if self.constraint == "confident":
            return 0.2 * (_entropy(shares).sum() / count - balance)
        return -balance if self.constraint == "balance" else torch.zeros_like(balance)


def _slots(labels: Tensor) -> Tensor:
    """[B]: labels renumbered to below B. As floats they stay distinct, which those past 2²⁴ would not."""
    return torch.searchsorted(labels.sort().values, labels)


def _identity_totals(values: Tensor, labels: Tensor) -> Tensor:
    """For each row of `values` [B, ·], the sum of those that have its label."""
    slots = _slots(labels)
    return torch.zeros_like(values).index_add(0, slots, values).index_select(0, slots)


def _pair_sums(x: Tensor, labels: Tensor, real: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With a_ij = x_i · x_j: Σ a_ij and Σ exp a_ij over positives [B, 1], and Σ p_je exp a_ij over negatives.

    The matrix is symmetric, so only the tiles on and above its diagonal are made. Each fits a CPU's cache.
    """
    pulled = (x * (_identity_totals(x * real, labels) - x)).sum(1, keepdim=True)
    # Powers of two are quicker, and so is comparing floats. As NaN, padding is nobody's positive.
    x = x * math.log2(math.e) ** 0.5
    names = torch.where(real > 0, _slots(labels)[:, None].to(x.dtype), math.nan)
    size = _TILE if tree.on_host(x) else len(x)
    rows, labelled, parts = x.split(size), names.split(size), shares.T.contiguous().split(size, 1)
    positive, negative = [torch.zeros_like(row[:, 0]) for row in rows], [0 * part for part in parts]
    for i, j in itertools.combinations_with_replacement(range(len(rows)), 2):
        powers = (rows[i] @ rows[j].T).exp2_()
        if i == j:
            powers.diagonal().zero_()
        same = torch.eq(labelled[i], labelled[j].T, out=torch.empty_like(powers)).mul_(powers)
        powers -= same
        positive[i] += same.sum(1)
        negative[i] = negative[i].addmm(parts[j], powers.T)
        if i != j:
            positive[j] += same.sum(0)
            negative[j] = negative[j].addmm(parts[i], powers)
    return pulled, torch.cat(positive)[:, None], torch.cat(negative, 1).T


def _reweighted(
    pulled: Tensor, positive: Tensor, negative: Tensor, shares: Tensor, partners: Tensor, count: Tensor
) -> Tensor:
    """Each row's contrast [B, E] from its `_pair_sums`, with its negatives' shares scaled to a mean of 1."""
    # Positives have the row's own shares. In float64, since the difference may be small.
    rest = (shares.double().sum(0) - (partners + 1) * shares.double()).to(shares.dtype)
    total = positive + (count - partners - 1).clamp(min=0) * negative / rest.clamp(min=_TINY)
    return total.clamp(min=1e-30).log() - pulled / partners.clamp(min=1)
