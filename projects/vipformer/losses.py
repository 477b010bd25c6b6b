"""The contrastive objective of pretraining, and the loss of part segmentation."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.losses import full_precision, nt_xent
from core.metrics import Term, Terms


def contrastive_terms(
    options: ConfigDict, first: Tensor, second: Tensor, image: Tensor | None, weight: Tensor
) -> Terms:
    """CrossPoint's objective (Afham et al., 2022): loss = intra + λ · cross.

    intra = NT-Xent(z₁, z₂), and cross = NT-Xent((z₁ + z₂) / 2, z_image). The mode "imc-only" has only the
    first term, and "cmc-only" only the second.

    Args:
        options: The config's `loss` section.
        first, second: z₁ and z₂ [B, D], the projections of two views of each cloud.
        image: z_image [B, D], that of its rendering. None in the mode "imc-only".
        weight: [B], 0 for the rows that pad a batch and 1 for the others.
    """
    contrast = functools.partial(
        nt_xent, weight=weight, temperature=options.temperature, gather=options.gather
    )
    terms: Terms = {}
    totals = []
    if options.mode != "cmc-only":
        terms["intra"] = contrast(first, second)
        totals.append(terms["intra"].total)
    if options.mode != "imc-only":
        assert image is not None
        terms["cross"] = contrast((first + second) / 2, image)
        totals.append(terms["cross"].total * options.cross_weight)
    anchors = 2 * weight.sum()  # NT-Xent averages over both halves of each pair.
    return {"loss": Term(torch.stack(totals).sum(), anchors)} | terms


def point_losses(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The cross-entropy [B, N] of logits [B, N, P] with part labels [B, N], smoothed over all P parts."""
    log_probabilities = full_precision(logits).log_softmax(2)
    of_true_part = log_probabilities.gather(2, labels[..., None])[..., 0]
    return -(1 - smoothing) * of_true_part - smoothing * log_probabilities.mean(2)
