"""What partition learning minimises: it seeks environments within which identities are hard to tell apart.

B is the global batch, D the size of a projected feature, C the number of identities and E that of the
environments. An example's membership p_i [E] is the softmax of its identity's row of the partition's logits.
Its positives are the other examples of its identity, and its negatives those of other identities. An anchor
is an example that has a positive.

With logits a_ij = cosine / temperature, anchor i has the supervised contrastive loss (Khosla et al., 2020)

    d_i = log Σ_{j ≠ i} w_ij · exp a_ij − mean_{j positive} a_ij,

and environment e has the loss L_e, a mean of d_i in which p_e enters as `partition.loss_mode` says.
"""

import itertools
import math
from typing import NamedTuple

import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn.functional import normalize

from core import distributed, losses, tree

CONSTRAINTS = ("balance", "relaxed", "confident", "none")
_ENTROPY_OF_ONE_TO_TWO = 0.6365  # Of the probabilities (1/3, 2/3), in nats.
_CONFIDENT_WEIGHT = 0.2
_LEAST_DIVISOR = 1e-12
_LEAST_LOG_ARGUMENT = 1e-30
_TILE = 512


class Parts(NamedTuple):
    """The objective and its terms, the same on every process.

    Attributes:
        objective: constraint − (mean of losses + penalty_weight · penalty).
        losses: [E], each environment's L_e.
        penalty: How much the environments differ.
        constraint: The cost of their sizes.
    """

    objective: Tensor
    losses: Tensor
    penalty: Tensor
    constraint: Tensor


class _Examples(NamedTuple):
    """The global batch.

    Attributes:
        unit: [B, D], features of length 1.
        labels: [B].
        weight: [B], 0 for padding and otherwise 1.
        membership: [B, E], p, with zeros for padding.
        positives: [B, 1], how many each example has.
        anchor_weights: [B, E] or [B, 1], the weight of d_i in L_e.
    """

    unit: Tensor
    labels: Tensor
    weight: Tensor
    membership: Tensor
    positives: Tensor
    anchor_weights: Tensor


def partition_objective(
    options: ConfigDict, logits: Tensor, features: Tensor, labels: Tensor, weight: Tensor
) -> Parts:
    """The objective of InvReg's partition learning (Ma et al., 2023).

    Every process computes that of the global batch, which costs less than exchanging its parts.

    Args:
        options: `config.partition`, of which these keys count.
            loss_mode: Under "v2", a negative's w_ij is p_je, scaled to a mean of 1 over i's negatives, and
                L_e weighs anchor i by p_ie. Under "v1", w is 1, a_ij is multiplied by p_je, and L_e is a
                plain mean.
            penalty_mode: "v2" is the variance of L_e over environments. "v1" is the mean of ‖∂L_e/∂v‖² at
                v = 1 and at `penalty_temperature`, where v_j multiplies column j of the logits.
            constraint: With p̄ the batch's mean membership and H the entropy: "balance" is −H(p̄), "relaxed"
                is max(0, 0.6365 − H(p̄)), "confident" is 0.2 · (mean H(p_i) − H(p̄)), and "none" is 0.
            normalize: Under "v2", divides L_e by the anchors' total membership instead of their number.
        logits: [C, E], the partition. Only these get a gradient.
        features, labels, weight: This process's projected features [b, D], their identities [b], and 0 for
            padding and otherwise 1 [b].
    """
    unit = normalize(losses.full_precision(distributed.all_gather(features.detach())))
    labels = distributed.all_gather(labels)
    weight = distributed.all_gather(weight)
    column = weight[:, None]
    membership = logits.index_select(0, labels).softmax(1) * column
    positives = _sums_by_identity(column, labels) - column

    anchors = torch.where(positives > 0, column, 0)
    anchor_weights = anchors * membership if options.loss_mode == "v2" else anchors
    divisor = anchor_weights.sum(0) if options.normalize else anchors.sum(0)
    anchor_weights = anchor_weights / divisor.clamp(min=_LEAST_DIVISOR)
    examples = _Examples(unit, labels, weight, membership, positives, anchor_weights)

    ones = torch.ones_like(weight)
    if options.loss_mode == "v1":
        environment_losses = _dense_losses(ones, examples, "v1", options.temperature)
    else:
        environment_losses = _tiled_losses(examples, options.temperature)

    if options.penalty_mode == "v2":
        penalty = environment_losses.var()
    else:
        jacobian_of = torch.func.jacrev(_dense_losses)
        jacobian = jacobian_of(ones, examples, options.loss_mode, options.penalty_temperature)
        penalty = jacobian.square().sum(1).mean()

    constraint = _constraint(options.constraint, membership, weight.sum())
    objective = constraint - environment_losses.mean() - options.penalty_weight * penalty
    return Parts(objective, environment_losses, penalty, constraint)


def _dense_losses(multipliers: Tensor, examples: _Examples, loss_mode: str, temperature: float) -> Tensor:
    """L_e [E] from the whole matrix of logits [B, B], with its columns times `multipliers` [B]."""
    unit, labels, weight, *_ = examples
    cosines, is_other, is_positive = losses.compare(unit, labels, weight, gather=False)
    logits = cosines * multipliers / temperature
    if loss_mode == "v1":
        by_environment = logits * examples.membership.T[:, None]  # [E, B, B]
        anchor_losses = losses.contrast(by_environment, is_other, is_positive).T
        return (examples.anchor_weights * anchor_losses).sum(0)
    exps = logits.exp()
    positive_logits = (is_positive * logits).sum(1, keepdim=True)
    positive_exps = (is_positive * exps).sum(1, keepdim=True)
    negative_exps = ((is_other & ~is_positive) * exps) @ examples.membership
    return _reweighted_losses(examples, positive_logits, positive_exps, negative_exps)


def _constraint(kind: str, membership: Tensor, count: Tensor) -> Tensor:
    balance = _entropy(membership.sum(0) / count)
    if kind == "balance":
        return -balance
    if kind == "relaxed":
        return (_ENTROPY_OF_ONE_TO_TWO - balance).clamp(min=0)
    if kind == "confident":
        return _CONFIDENT_WEIGHT * (_entropy(membership).sum() / count - balance)
    return torch.zeros_like(balance)


def _entropy(p: Tensor) -> Tensor:
    """In nats, over the last axis, with 0 · log 0 = 0."""
    return -(p * p.clamp(min=_LEAST_LOG_ARGUMENT).log()).sum(-1)


def _renumbered(labels: Tensor) -> Tensor:
    """The labels [B] renumbered to below B. As floats they stay distinct, which those past 2²⁴ would not."""
    return torch.searchsorted(labels.sort().values, labels)


def _sums_by_identity(values: Tensor, labels: Tensor) -> Tensor:
    """For each row of `values` [B, ·], the sum of all rows that have its label."""
    numbers = _renumbered(labels)
    return torch.zeros_like(values).index_add(0, numbers, values).index_select(0, numbers)


def _tiled_losses(examples: _Examples, temperature: float) -> Tensor:
    """L_e [E] under the loss mode "v2", without the whole matrix [B, B].

    It is symmetric, so only the tiles on and above its diagonal are made. Each fits a CPU's cache.
    """
    weight = examples.weight[:, None]
    x = examples.unit / temperature**0.5  # Then a_ij = x_i · x_j.
    sum_of_positives = _sums_by_identity(x * weight, examples.labels) - x
    positive_logits = (x * sum_of_positives).sum(1, keepdim=True)

    # Powers of two are quicker than exp, and floats compare quicker than integers.
    x = x * math.log2(math.e) ** 0.5
    labels = _renumbered(examples.labels)[:, None].to(x.dtype)
    labels = torch.where(weight > 0, labels, math.nan)  # NaN equals nothing, so padding is never a positive.

    size = _TILE if tree.on_host(x) else len(x)
    x_tiles = x.split(size)
    label_tiles = labels.split(size)
    membership_tiles = examples.membership.T.contiguous().split(size, 1)  # [E, size] each.
    positive_exps = [torch.zeros_like(tile[:, 0]) for tile in x_tiles]
    negative_exps = [0 * tile for tile in membership_tiles]
    for i, j in itertools.combinations_with_replacement(range(len(x_tiles)), 2):
        exps = (x_tiles[i] @ x_tiles[j].T).exp2_()
        if i == j:
            exps.diagonal().zero_()
        same_label = torch.eq(label_tiles[i], label_tiles[j].T, out=torch.empty_like(exps))
        of_positives = same_label.mul_(exps)
        of_negatives = exps.sub_(of_positives)
        positive_exps[i] += of_positives.sum(1)
        negative_exps[i] = negative_exps[i].addmm(membership_tiles[j], of_negatives.T)
        if i != j:  # The mirrored tile, below the diagonal.
            positive_exps[j] += of_positives.sum(0)
            negative_exps[j] = negative_exps[j].addmm(membership_tiles[i], of_negatives)
    sums_of_exps = torch.cat(positive_exps)[:, None], torch.cat(negative_exps, 1).T
    return _reweighted_losses(examples, positive_logits, *sums_of_exps)


def _reweighted_losses(
    examples: _Examples, positive_logits: Tensor, positive_exps: Tensor, negative_exps: Tensor
) -> Tensor:
    """L_e [E] under the loss mode "v2", from the sums over j that each d_i is made of.

    Those are Σ a_ij [B, 1] and Σ exp a_ij [B, 1] over positives, and Σ p_je · exp a_ij [B, E] over negatives.
    """
    membership = examples.membership
    positives = examples.positives
    negatives = (examples.weight.sum() - positives - 1).clamp(min=0)

    # An example's positives have its own membership. In float64, since the difference may be small.
    negatives_membership = membership.double().sum(0) - (positives + 1) * membership.double()
    negatives_membership = negatives_membership.to(membership.dtype).clamp(min=_LEAST_DIVISOR)

    total = positive_exps + negatives * negative_exps / negatives_membership
    anchor_losses = total.clamp(min=_LEAST_LOG_ARGUMENT).log() - positive_logits / positives.clamp(min=1)
    return (examples.anchor_weights * anchor_losses).sum(0)
