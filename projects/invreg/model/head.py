"""The margin head: ArcFace (Deng et al., 2019) or CosFace (Wang et al., 2018), optionally with CIFP.

B is the batch, D the embedding size and C the number of identities. c_ij is the cosine between embedding i
and column j of the kernel, and t_i is the cosine with the example's own identity, its target.

`MarginHead.by_definition` is the loss as the papers write it, and the place to start reading.
`MarginHead.in_closed_form` gives the same values and gradients faster.
"""

import math
from typing import NamedTuple

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from core import distributed, losses, metrics, tree
from core.nn import no_autocast
from projects.invreg.model.cifp import FalsePositives, find_false_positives
from projects.invreg.model.negatives import Negatives, NegativeSoftmax, cosines_and_norms

MARGINS = ("arcface", "cosface")
INITIAL_STD = 0.01
_LEAST_SQUARED_SINE = 1e-12  # The square root's slope is infinite at 0.
_SOFTPLUS_LINEAR_ABOVE = 50  # torch's 20 is not exact in float64.


class Scores(NamedTuple):
    """What the head gives for each example.

    Attributes:
        loss: [B], the cross-entropy ℓ_i of the logits z_i.
        slope: [B], dℓ_i(w · z_i)/dw at w = 1, which IRM's penalty is made of.
        accuracy: [B], 100 where t_i is the largest cosine, and 0 elsewhere.
    """

    loss: Tensor
    slope: Tensor
    accuracy: Tensor


def closed_form_scores(negatives: Negatives, target_logit: Tensor, plain_logit: Tensor) -> Scores:
    """The scores from the negatives' summary, and the target's logit [B] with and without the margin."""
    loss = softplus(negatives.log_sum - target_logit, threshold=_SOFTPLUS_LINEAR_ABOVE)
    # The slope is Σ_j softmax(z)_j · (z_j − z_target), in which the target's own term is 0.
    negatives_probability = (negatives.log_sum - target_logit).sigmoid()
    slope = negatives_probability * (negatives.mean - target_logit)
    return Scores(loss, slope, torch.where(plain_logit > negatives.largest, 100.0, 0.0))


def _paired_cosines(first: Tensor, second: Tensor) -> Tensor:
    """[N], between matching rows of two matrices [N, D] of unit vectors."""
    return (first * second).sum(1).clamp(-1, 1)


class MarginHead(nn.Module):
    """A cosine classifier whose logits are s · c_ij, except s · [φ(t_i) − (1 + t_i) · r_i] for the target.

    φ applies the margin. With CIFP, r_i is the mean c_ij² of the example's false positives (see `cifp`).
    Without it, r_i is 0. The `options` are `config.head`: s is its scale, and m its margin, in radians for
    ArcFace. With `sharded`, the processes divide the kernel's columns among them: see `partial_fc`.
    """

    def __init__(self, embedding_size: int, identities: int, options: ConfigDict) -> None:
        super().__init__()
        self.identities = identities
        self.margin_type = options.margin_type
        self.scale = options.scale
        self.margin = options.margin
        self.cifp = options.cifp
        self.sharded = options.sharded
        self.kernel = nn.Parameter(torch.empty(embedding_size, identities))
        if not (self.sharded and distributed.world_size() > 1):  # Otherwise each draws its own columns.
            nn.init.normal_(self.kernel, std=INITIAL_STD)

    def forward(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> Scores:
        """Scores a batch, in full precision.

        Args:
            embeddings: [B, D], not normalised.
            labels: [B], each example's identity.
            weight: [B], 0 for padding, which takes no part in CIFP.
        """
        with no_autocast(embeddings):
            if tree.is_traced():  # torch.compile and vmap cannot use the hand-written backward pass.
                return self.by_definition(embeddings, labels, weight)
            return self.in_closed_form(embeddings, labels, weight)

    def by_definition(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> Scores:
        """`forward` from the whole matrix of logits, with the slope from `torch.func`."""
        logits, cosines = self.logits(embeddings, labels, weight)
        slope = losses.loss_slopes(losses.cross_entropy, logits, labels)
        return Scores(losses.cross_entropy(logits, labels), slope, metrics.accuracy(cosines, labels))

    def in_closed_form(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> Scores:
        """`forward` from one matrix product, and without a normalised copy of the kernel."""
        unit = normalize(embeddings)
        cosines, norms = cosines_and_norms(unit, self.kernel)
        columns, false_positives = self._columns_in_target_logit(cosines, labels, weight)
        is_left_out = torch.ones_like(labels, dtype=torch.bool)
        *summary, picked = NegativeSoftmax.apply(
            unit, self.kernel, cosines, norms, columns, is_left_out, self.scale
        )
        target_logit = self._target_logit(unit, picked, false_positives)
        target_cosine = cosines.gather(1, labels[:, None])[:, 0]
        return closed_form_scores(Negatives(*summary), target_logit, self.scale * target_cosine)

    def logits(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The logits [B, C] and the cosines [B, C], for the arguments of `forward`."""
        unit = normalize(embeddings)
        cosines = self._cosines(unit)
        columns, false_positives = self._columns_in_target_logit(cosines, labels, weight)
        target_logit = self._target_logit(unit, self.kernel[:, columns], false_positives)
        logits = (self.scale * cosines).scatter(1, labels[:, None], target_logit[:, None])
        return logits, cosines

    def margin_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy [B] without CIFP, so that no example's loss depends on the rest of its batch."""
        cosines = self._cosines(normalize(embeddings))
        margined = self.with_margin(cosines.gather(1, labels[:, None]))
        logits = self.scale * cosines.scatter(1, labels[:, None], margined)
        return losses.cross_entropy(logits, labels)

    def with_margin(self, t: Tensor) -> Tensor:
        """φ(t): t − m for CosFace; cos(acos t + m) for ArcFace, or t − m · sin m once that would pass π."""
        m = self.margin
        if self.margin_type == "cosface":
            return t - m
        sine = (1 - t * t).clamp(min=_LEAST_SQUARED_SINE).sqrt()
        is_below_pi = t > -math.cos(m)
        return torch.where(is_below_pi, t * math.cos(m) - sine * math.sin(m), t - m * math.sin(m))

    def false_positive_sums(
        self, unit: Tensor, margined: Tensor, rivals: Tensor, found: FalsePositives
    ) -> tuple[Tensor, Tensor]:
        """Each example's sum of c_ij² over its false positives [B], and their number [B].

        Args:
            unit: [B, D], embeddings of length 1.
            margined: [B], φ(t_i).
            rivals: [M, D], the kernel's columns `found.columns`, normalised.
        """
        cosines = _paired_cosines(unit[found.rows], rivals)
        # A negative class that beats φ(t) is pushed away through the embedding alone.
        with_fixed_kernel = _paired_cosines(unit[found.rows], rivals.detach())
        squares = torch.where(cosines < margined[found.rows], cosines, with_fixed_kernel).square()
        return (found.members * squares).sum(1), found.members.sum(1)

    def _cosines(self, unit: Tensor) -> Tensor:
        return (unit @ normalize(self.kernel, dim=0)).clamp(-1, 1)

    def _columns_in_target_logit(
        self, cosines: Tensor, labels: Tensor, weight: Tensor
    ) -> tuple[Tensor, FalsePositives | None]:
        """The columns [B + M] of the targets and then of any false positives; and those false positives."""
        if not self.cifp:
            return labels, None
        false_positives = find_false_positives(cosines.detach(), labels, weight)
        return torch.cat([labels, false_positives.columns]), false_positives

    def _target_logit(self, unit: Tensor, picked: Tensor, false_positives: FalsePositives | None) -> Tensor:
        """[B], from the kernel's values [D, B + M] in the `_columns_in_target_logit`."""
        targets, rivals = normalize(picked.T).tensor_split([len(unit)])
        margined = self.with_margin(_paired_cosines(unit, targets))
        if false_positives is None:
            return self.scale * margined
        # CIFP's factor 1 + t passes its gradient to the embedding, but not to the kernel.
        factor = 1 + _paired_cosines(unit, targets.detach())
        total, count = self.false_positive_sums(unit, margined, rivals, false_positives)
        return self.scale * (margined - factor * (total / count.clamp(min=1)))
