"""The softmax over an example's negative classes, with a hand-written backward pass.

The margin only changes an example's target logit. So the loss needs just a few numbers from the other
C − 1 logits z_ij = scale · c_ij, and autograd need not keep a normalised copy of the kernel [D, C].
B is the batch, D the embedding size and C the number of identities.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

_LEAST_NORM = 1e-12
# Subnormal numbers make exp and matrix products slow. What these two cut off is far below any rounding.
_LEAST_EXPONENT = -60
_TINY = 1e-30
_ROWS_AT_ONCE = 16


class Negatives(NamedTuple):
    """What the loss needs of each example's negative classes.

    Attributes:
        log_sum: [B], log Σ_j exp z_ij.
        mean: [B], Σ_j p_ij · z_ij, where p_i is the softmax over the negative classes alone.
        largest: [B], max_j z_ij. It has no gradient.
    """

    log_sum: Tensor
    mean: Tensor
    largest: Tensor


@torch.no_grad()
def cosines_and_norms(unit: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines [B, C] of unit embeddings [B, D] with the kernel [D, C], and its columns' norms [C]."""
    norms = _column_norms(kernel).clamp_(min=_LEAST_NORM)
    return (unit @ kernel).div_(norms), norms


def _column_norms(matrix: Tensor) -> Tensor:
    if not matrix.is_cpu or matrix.stride(0) == 1:
        return torch.linalg.vector_norm(matrix, dim=0)
    # On a CPU torch's norm down the columns is slow. A few rows at a time stay in the cache.
    sums = [rows.square().sum(0) for rows in matrix.split(_ROWS_AT_ONCE)]
    return torch.stack(sums).sum(0).sqrt()


def _fill_targets(matrix: Tensor, targets: Tensor, where: Tensor, value: float) -> None:
    """Sets matrix[i, targets[i]] to `value` in the rows for which `where` holds. Both are [B]."""
    entries = matrix.gather(1, targets[:, None])
    matrix.scatter_(1, targets[:, None], entries.masked_fill_(where[:, None], value))


class NegativeSoftmax(torch.autograd.Function):
    """Reduces the logits of the negative classes, differentiably in `unit` and `kernel`.

    Args:
        unit: [B, D], embeddings of length 1.
        kernel: [D, C], or this process's columns of it.
        cosines, norms: What `cosines_and_norms` gives for those two.
        columns: [B + M], each example's target column, and then any others that the caller needs.
        is_left_out: [B], whether the example's entry of `columns` is left out of its softmax. It is false
            where another process holds the target.
        scale: Multiplies cosines into logits.

    Returns:
        The fields of `Negatives`, and `kernel[:, columns]`. Taking the columns here lets their gradient be
        added to the dense one in place, where indexing would allocate a second [D, C].
    """

    @staticmethod
    def forward(
        ctx: Any,
        unit: Tensor,
        kernel: Tensor,
        cosines: Tensor,
        norms: Tensor,
        columns: Tensor,
        is_left_out: Tensor,
        scale: float,
    ) -> tuple[Tensor, ...]:
        targets = columns[: len(unit)]
        logits = cosines * scale
        _fill_targets(logits, targets, is_left_out, -math.inf)
        largest = logits.amax(1).clamp_(min=-2 * scale)  # A shard may have no negative class.

        exponentials = logits.sub_(largest[:, None]).clamp_(min=_LEAST_EXPONENT).exp_()
        _fill_targets(exponentials, targets, is_left_out, 0)
        total = exponentials.sum(1).clamp_(min=_TINY)
        mean = scale * torch.linalg.vecdot(exponentials, cosines) / total

        ctx.save_for_backward(unit, kernel, norms, cosines, columns, exponentials, total, mean)
        ctx.scale = scale
        ctx.mark_non_differentiable(largest)
        return largest + total.log(), mean, largest, kernel[:, columns]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_log_sum: Tensor, grad_mean: Tensor, _: Tensor, grad_picked: Tensor) -> Any:
        unit, kernel, norms, cosines, columns, exponentials, total, mean = ctx.saved_tensors

        # With p = exponentials / total: ∂log_sum/∂z = p, and ∂mean/∂z = p · (1 + z − mean).
        # So the gradient in a cosine c is exponentials · (constant + linear · c).
        factor = ctx.scale / total
        constant = factor * (grad_log_sum + grad_mean * (1 - mean))
        linear = factor * grad_mean * ctx.scale
        grad_cosines = torch.addcmul(constant[:, None], linear[:, None], cosines).mul_(exponentials)

        # The product is unit @ kernel, before its division by the norms.
        grad_product = hardshrink(grad_cosines.div_(norms), _TINY)
        del grad_cosines  # It is [B, C], and the kernel's gradient is about to be allocated.

        # Normalising a column removes the part of its gradient that lies along it.
        along_column = torch.linalg.vecdot(grad_product, cosines, dim=0) / norms
        grad_kernel = (kernel * -along_column).addmm_(unit.T, grad_product)
        grad_kernel.index_add_(1, columns, grad_picked)
        grad_unit = grad_product @ kernel.T
        return grad_unit, grad_kernel, None, None, None, None, None
