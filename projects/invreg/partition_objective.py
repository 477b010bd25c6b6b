"""What partition learning minimises: it seeks environments in which identities are hard to tell apart."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from core import distributed, losses
from core.losses import Comparison

CONSTRAINTS = ("balance", "relaxed", "confident", "none")
_ENTROPY_OF_ONE_TO_TWO = 0.6365
_TINY = 1e-12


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
        """The objective of `logits` [C, E], for projected `features` [B, D] that carry no gradient."""
        pairs = losses.compare(features.detach(), labels, weight)
        real = distributed.all_gather(weight)[:, None]
        shares = logits[distributed.all_gather(labels)].softmax(1) * real
        own = shares[distributed.own_rows(len(labels), labels.device)]
        partners = pairs.positives.sum(1, keepdim=True)
        anchors = (partners > 0) * weight[:, None]
        mass = anchors * own if self.loss_mode == "v2" else anchors
        divisor = distributed.all_reduce((mass if self.normalize else anchors).sum(0)).clamp(min=_TINY)

        def own_part(cosines: Tensor, temperature: float) -> Tensor:
            """This process's contribution to each L_e."""
            if self.loss_mode == "v1":
                scaled = cosines * (shares.T[:, None] / temperature)
                contrasts = losses.contrast(scaled, pairs.others, pairs.positives).T
            else:
                contrasts = _reweighted(
                    pairs._replace(cosines=cosines), temperature, shares, own, partners, real.sum()
                )
            return (mass * contrasts).sum(0) / divisor

        by_environment = distributed.all_reduce(own_part(pairs.cosines, self.temperature))
        if self.penalty_mode == "v2":
            penalty = by_environment.var()
        else:
            slopes = torch.func.jacrev(lambda v: own_part(pairs.cosines * v, self.penalty_temperature))
            penalty = distributed.all_reduce(slopes(torch.ones_like(real[:, 0]))).square().sum(1).mean()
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


def _reweighted(
    pairs: Comparison, temperature: float, shares: Tensor, own: Tensor, partners: Tensor, count: Tensor
) -> Tensor:
    """Each row's contrast [B, E] when its negatives are weighted by their `shares` [N, E], to a mean of 1.

    The weights of a row differ from the shares by one factor, so all environments take one product.
    """
    # Cosines are at most 1, so this shift is all that exp needs.
    powers = ((pairs.cosines - 1) / temperature).exp()
    positive = torch.where(pairs.positives, powers, 0).sum(1, keepdim=True)
    pulled = torch.where(pairs.positives, pairs.cosines, 0).sum(1, keepdim=True) / partners.clamp(min=1)
    negative = torch.where(pairs.others ^ pairs.positives, powers, 0) @ shares
    # Positives have the row's own shares. In float64, since the difference may be small.
    rest = (shares.double().sum(0) - (partners + 1) * own.double()).to(shares.dtype)
    total = positive + (count - partners - 1).clamp(min=0) * negative / rest.clamp(min=_TINY)
    return total.clamp(min=1e-35).log() + (1 - pulled) / temperature
