"""The margin head: ArcFace or CosFace logits over all identities, optionally with CIFP (Xu et al., 2021).

B is the batch, D the embedding and C the number of identities. c_ij is the cosine between embedding i and
column j of the kernel, and t_i is that of the example's own identity.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from core import distributed, losses, metrics, tree
from core.nn import no_autocast

MARGINS = ("arcface", "cosface")
INITIAL_DEVIATION = 0.01


class Scores(NamedTuple):
    """[B] each: the cross-entropy, its slope in a multiplier of the logits, and 100 if t_i is the largest."""

    loss: Tensor
    slope: Tensor
    accuracy: Tensor


def scores_against(log_sum: Tensor, mean: Tensor, own: Tensor, correct: Tensor) -> Scores:
    """The scores from the `own` logit [B], and the other identities' log Σ exp z and mean z."""
    # The rivals hold sigmoid(log_sum − own) of the softmax, and the slope is its mean logit less `own`.
    return Scores(
        softplus(log_sum - own, threshold=50), (log_sum - own).sigmoid() * (mean - own), 100.0 * correct
    )


class Confusions(NamedTuple):
    """The pairs that CIFP penalises, as a list of fixed length M.

    Attributes:
        members: [B, M], true where entry m is such a pair and belongs to that row.
        rows: [M] each entry's example.
        columns: [M] each entry's identity.
        rank: K, the number of eligible pairs over C − 1, rounded up.
        threshold: The K-th largest eligible cosine, which the members exceed.
    """

    members: Tensor
    rows: Tensor
    columns: Tensor
    rank: Tensor
    threshold: Tensor


def find_confusions(cosines: Tensor, labels: Tensor, weight: Tensor) -> Confusions:
    """Ranks, over all processes, the other identities' `cosines` [B, C] that do not exceed t_i."""
    batch, classes = cosines.shape
    limit = torch.where(weight[:, None] > 0, cosines.gather(1, labels[:, None]), -math.inf)
    beyond = cosines > limit
    eligible = cosines.masked_fill(beyond, -math.inf)
    eligible[torch.arange(batch, device=labels.device), labels] = eligible.new_full((), -math.inf)
    count = distributed.all_reduce(batch * classes - beyond.count_nonzero() - (weight > 0).sum())
    # K is at most the global batch size, so no process needs a longer list than that.
    return ranked_confusions(eligible, count, classes, batch * min(distributed.world_size(), classes))


def ranked_confusions(eligible: Tensor, count: Tensor, classes: int, length: int) -> Confusions:
    """This process's `length` largest `eligible` cosines, of which all processes have `count` above −∞."""
    rank = (count + classes - 2) // (classes - 1)
    # The largest entries lie in the columns with the largest maxima, which are far fewer to rank.
    shortlist = eligible.amax(0).topk(min(length, eligible.shape[1])).indices
    values, places = eligible[:, shortlist].flatten().topk(length)
    ranked = distributed.all_gather(values).sort(descending=True).values
    threshold = ranked.gather(0, (rank - 1).clamp(min=0)[None])[0]
    rows, columns = places // len(shortlist), shortlist[places % len(shortlist)]
    members = (rows == torch.arange(len(eligible), device=rows.device)[:, None]) & (values > threshold)
    return Confusions(members, rows, columns, rank, threshold)


class Rivals(torch.autograd.Function):
    """All that the loss needs of the C − 1 other identities, with a backward pass of two products.

    It gives log Σ_j exp z_ij, the mean of z_ij under their own softmax, the largest z_ij, and some columns
    of the kernel. The columns pass through here so that their gradient joins the dense one in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        unit: Tensor,
        kernel: Tensor,
        norms: Tensor,
        cosines: Tensor,
        columns: Tensor,
        has_own: Tensor,
        scale: float,
    ) -> tuple[Tensor, ...]:
        """`cosines` and `norms` are those of `unit` and `kernel`; `columns` starts with the B labels.

        A label counts only where `has_own` [B, 1] holds, since a shard of the kernel has few of them.
        """
        own, shares = columns[: len(unit), None], cosines * scale
        shares.scatter_(1, own, shares.gather(1, own).masked_fill_(has_own, -math.inf))
        top = shares.amax(1).clamp_(min=-2 * scale)  # A shard may have no other identity.
        # The floor keeps exp from slow subnormal results, which are far below the sum's rounding anyway.
        shares = shares.sub_(top[:, None]).clamp_(min=-60).exp_()
        shares.scatter_(1, own, shares.gather(1, own).masked_fill_(has_own, 0))
        total = shares.sum(1).clamp_(min=1e-30)
        mean = scale * torch.linalg.vecdot(shares, cosines) / total
        ctx.save_for_backward(unit, kernel, norms, cosines, columns, shares, total, mean)
        ctx.scale = scale
        ctx.mark_non_differentiable(top)
        return top + total.log(), mean, top, kernel[:, columns]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_sum: Tensor, by_mean: Tensor, _: Tensor, by_columns: Tensor) -> Any:
        unit, kernel, norms, cosines, columns, shares, total, mean = ctx.saved_tensors
        # With p the softmax: ∂sum/∂z = p, and ∂mean/∂z = p · (1 + z − mean).
        factor = ctx.scale / total
        constant, linear = factor * (by_sum + by_mean * (1 - mean)), factor * by_mean * ctx.scale
        by_product = torch.addcmul(constant[:, None], linear[:, None], cosines).mul_(shares).div_(norms)
        by_product = nn.functional.hardshrink(by_product, 1e-30)  # Subnormals would slow the products.
        # Normalising a column removes the part of its gradient that lies along it.
        along = torch.linalg.vecdot(by_product, cosines, dim=0) / norms
        by_kernel = (kernel * -along).addmm_(unit.T, by_product).index_add_(1, columns, by_columns)
        return by_product @ kernel.T, by_kernel, None, None, None, None, None


class MarginHead(nn.Module):
    """Logits s · c_ij, except s · [φ(t_i) − (1 + t_i) · r_i] for the example's own identity.

    φ applies the margin. With `cifp`, r_i is the mean c_ij² of the row's `Confusions`; otherwise it is 0.
    """

    def __init__(
        self,
        embedding_size: int,
        identities: int,
        *,
        margin_type: str,
        scale: float,
        margin: float,
        cifp: bool,
        sharded: bool = False,
    ) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.empty(embedding_size, identities))
        if not (sharded and distributed.world_size() > 1):  # Otherwise each process draws its own part.
            nn.init.normal_(self.kernel, std=INITIAL_DEVIATION)
        self.identities, self.sharded = identities, sharded
        self.margin_type, self.scale, self.margin, self.cifp = margin_type, scale, margin, cifp

    def with_margin(self, t: Tensor) -> Tensor:
        """φ: t − m for CosFace; cos(acos t + m) for ArcFace, or t − m · sin m once that would pass π."""
        m = self.margin
        if self.margin_type == "cosface":
            return t - m
        sine = (1 - t * t).clamp(min=1e-12).sqrt()
        return torch.where(t > -math.cos(m), t * math.cos(m) - sine * math.sin(m), t - m * math.sin(m))

    def confusion(self, unit: Tensor, margined: Tensor, rivals: Tensor, found: Confusions) -> Tensor:
        """r [B], from unit embeddings, φ(t) [B], and the unit kernel columns [M, D] of `found`."""
        total, count = self.confusion_sums(unit, margined, rivals, found)
        return total / count.clamp(min=1)

    def confusion_sums(
        self, unit: Tensor, margined: Tensor, rivals: Tensor, found: Confusions
    ) -> tuple[Tensor, Tensor]:
        """Each row's sum of c_ij² over its confusions, and their number."""
        live, held = ((unit[found.rows] * x).sum(1).clamp(-1, 1) for x in (rivals, rivals.detach()))
        # A rival that beats the margin is pushed away through the embedding alone.
        squares = torch.where(live < margined[found.rows], live, held).square()
        return (found.members * squares).sum(1), found.members.sum(1)

    def _own_logit(self, unit: Tensor, columns: Tensor, found: Confusions | None) -> Tensor:
        """[B], from the kernel columns [D, B + M] of the labels and then of the confusions."""
        own, rivals = normalize(columns.T).tensor_split([len(unit)])
        margined = self.with_margin((unit * own).sum(1).clamp(-1, 1))
        if found is None:
            return self.scale * margined
        held = (unit * own.detach()).sum(1).clamp(-1, 1)
        return self.scale * (margined - (1 + held) * self.confusion(unit, margined, rivals, found))

    def _choose(self, cosines: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Confusions | None]:
        found = find_confusions(cosines.detach(), labels, weight) if self.cifp else None
        return labels if found is None else torch.cat([labels, found.columns]), found

    def logits(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the cosines, [B, C] each."""
        unit = normalize(embeddings)
        cosines = (unit @ normalize(self.kernel, dim=0)).clamp(-1, 1)
        columns, found = self._choose(cosines, labels, weight)
        own = self._own_logit(unit, self.kernel[:, columns], found)
        return (self.scale * cosines).scatter(1, labels[:, None], own[:, None]), cosines

    def margin_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """[B]: the cross-entropy without CIFP, which depends on the rest of the batch."""
        cosines = (normalize(embeddings) @ normalize(self.kernel, dim=0)).clamp(-1, 1)
        own = self.with_margin(cosines.gather(1, labels[:, None]))
        return losses.cross_entropy(self.scale * cosines.scatter(1, labels[:, None], own), labels)

    def by_definition(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> Scores:
        """The scores from the whole matrix of logits, with the slope from `torch.func`."""
        logits, cosines = self.logits(embeddings, labels, weight)
        slope = losses.loss_slopes(losses.cross_entropy, logits, labels)
        return Scores(losses.cross_entropy(logits, labels), slope, metrics.accuracy(cosines, labels))

    def in_closed_form(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> Scores:
        """The same scores, from one product and without a normalised copy of the kernel."""
        unit = normalize(embeddings)
        with torch.no_grad():
            norms = column_norms(self.kernel).clamp_(min=1e-12)
            cosines = (unit @ self.kernel).div_(norms)
        columns, found = self._choose(cosines, labels, weight)
        has_own = torch.ones_like(labels[:, None], dtype=torch.bool)
        log_sum, mean, top, picked = Rivals.apply(
            unit, self.kernel, norms, cosines, columns, has_own, self.scale
        )
        own = self._own_logit(unit, picked, found)
        correct = self.scale * cosines.gather(1, labels[:, None])[:, 0] > top
        return scores_against(log_sum, mean, own, correct)

    def forward(self, embeddings: Tensor, labels: Tensor, weight: Tensor) -> Scores:
        """The scores of raw embeddings [B, D]. Rows of `weight` [B] zero take no part in CIFP."""
        with no_autocast(embeddings):
            return (self.by_definition if tree.is_traced() else self.in_closed_form)(
                embeddings, labels, weight
            )


def column_norms(matrix: Tensor) -> Tensor:
    """On a CPU, in slices that stay in its cache: torch's own norm down the columns is slow there."""
    if not matrix.is_cpu or matrix.stride(0) == 1:
        return torch.linalg.vector_norm(matrix, dim=0)
    return torch.stack([rows.square().sum(0) for rows in matrix.split(16)]).sum(0).sqrt()
