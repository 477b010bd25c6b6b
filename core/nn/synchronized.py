"""Batch normalisation (Ioffe and Szegedy, 2015) with statistics over all processes, leaving out padding.

`_by_definition` is the plain formula. The rest computes the same with torch's own batch norm kernels, in
fewer operators and less memory.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from core import distributed, host_copies, tree
from core.distributed.collectives import all_reduce_in_place
from core.errors import UnsupportedModule
from core.nn.definitions import NormArguments
from core.nn.layers import per_row
from core.torch_internals import foreach

_ZERO = torch.tensor(0.0, device="cpu")


def _real_rows(example_weight: Tensor, values: Tensor) -> Tensor:
    """A boolean mask [N, 1, ...] of which rows of `values` [N, C, ...] are not padding."""
    if len(example_weight) and len(values) % len(example_weight) == 0:
        return per_row(example_weight > 0, values)
    if not bool((example_weight > 0).all()):
        raise UnsupportedModule(
            f"train.sync_bn cannot tell which of a batch norm's {len(values)} rows belong to the padding of "
            f"{len(example_weight)} examples.\nUse whole batches that divide by the number of processes."
        )
    trailing_axes = [1] * (values.ndim - 1)
    return torch.ones([len(values), *trailing_axes], dtype=torch.bool, device=values.device)


def synchronized_batch_norm(call: NormArguments, example_weight: Tensor) -> tuple[Tensor, Tensor | bool]:
    """Normalises by the mean and variance of all processes' rows, and advances the running statistics.

    Args:
        example_weight: [B], 0 for padding. N is a multiple of B, with each example's rows together.

    Returns:
        The output [N, C, ...], and whether there was more than one value per channel. If not, the running
        statistics were used and stay as they are.
    """
    if tree.is_traced() or call.input.is_meta:
        return _by_definition(call, example_weight)
    x = call.input
    host_weights = host_copies.known(example_weight)
    # What the host knows of the weights usually shows that there is no padding to mask.
    has_no_padding = host_weights is not None and bool((host_weights.numpy() > 0).all())
    real = None if has_no_padding else _real_rows(example_weight, x)
    with torch.no_grad():
        mean, variance, count = _statistics(x, real)
        # Some process has an example, so only a layer with one value in each can be left with one in all.
        has_several = True if x.shape[2:].numel() > 1 else count[0] > 1
        mean, variance = _update_running_statistics(call, mean, variance, count, has_several)
    if isinstance(has_several, Tensor) and call.running_mean is not None:
        count = count.masked_fill(~has_several, math.inf)  # No gradient flows through running statistics.
    output = _Normalized.apply(x, call.weight, call.bias, mean, variance, count, real, call.eps)
    return output, has_several


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _statistics(x: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the count, [C] each, of all processes' real rows."""
    channels = x.shape[1]
    values_per_channel = x.numel() // channels
    # Its rows become the count, Σx and Σx². In float64, E[x²] − E[x]² cancels none of a float32's digits.
    sums = x.new_empty((3, channels), dtype=torch.float64)
    # The kernel's results have the type of the running statistics that it is given, which are thrown away.
    discarded = x.new_empty((2, channels), dtype=torch.promote_types(x.dtype, torch.float32))
    masked = x if real is None else torch.where(real, x, _ZERO)
    # Moments over all of this process's rows, with zeros for the padding, which add nothing to either sum.
    mean, variance = torch.batch_norm_update_stats(masked, discarded[0], discarded[1], 0.0)
    real_fraction = _one(x.device) if real is None else torch.mean(real, dtype=torch.float64)
    torch.stack([real_fraction.expand_as(mean), mean, variance], out=sums)
    sums[2].addcmul_(sums[1], sums[1])  # E[x²] = variance + mean².
    sums = all_reduce_in_place(sums.mul_(values_per_channel))

    # And back, in place: the last two rows become the global mean and variance.
    moments = sums[1:].div_(sums[0])
    moments[1].addcmul_(moments[0], moments[0], value=-1).clamp_(min=0)
    count, mean, variance = sums.to(mean.dtype)
    return mean, variance, count


def _update_running_statistics(
    call: NormArguments, mean: Tensor, variance: Tensor, count: Tensor, has_several: Tensor | bool
) -> tuple[Tensor, Tensor]:
    """Updates them in place, and returns the mean and variance to normalise by.

    Args:
        has_several: Whether the batch has more than one value per channel. If not, it has no variance, so
            the running statistics stay as they are and are returned.
    """
    if call.running_mean is None or call.running_var is None:
        return mean, variance
    running = [call.running_mean, call.running_var]
    unbiased = torch.addcdiv(variance, variance, count - 1)  # variance · count / (count − 1)
    if isinstance(has_several, Tensor):
        mean = torch.where(has_several, mean, call.running_mean)
        variance = torch.where(has_several, variance, call.running_var)
        unbiased = torch.where(has_several, unbiased, call.running_var)
    targets = [mean.to(call.running_mean.dtype), unbiased.to(call.running_var.dtype)]
    if isinstance(call.momentum, Tensor):
        momentum = call.momentum.to(call.running_mean.dtype)
        foreach("lerp_")(running, targets, [momentum, momentum])
    else:
        foreach("lerp_")(running, targets, call.momentum)
    return mean, variance


class _Normalized(torch.autograd.Function):
    """y = γ · x̂ + β with x̂ = (x − mean) / √(variance + ε). x is the only large tensor that it saves.

    With g the gradient of y, that of x is γ / √(variance + ε) · (g − E[g] − x̂ · E[g · x̂]), where E is the
    mean over all processes' real rows. Torch's kernels for fixed statistics compute each part.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        real: Tensor | None,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, mean, variance, count, real)
        ctx.eps = eps
        return _normalize(x, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance, count, real = ctx.saved_tensors
        no_grads = (None, None, None, None, None)  # For mean, variance, count, real and eps.
        if torch.is_grad_enabled():  # A gradient that will be differentiated in turn.
            return _differentiable_gradients(gradient, x, weight, bias, real, ctx.eps) + no_grads

        def fixed_backward(grad_y: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
            """Those `wanted` of the gradients of x, γ and β, with the statistics taken as constants."""
            scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
            unused = mean.new_empty(0)
            backward = torch.ops.aten.native_batch_norm_backward
            return backward(grad_y, x, scale, mean, variance, unused, unused, False, ctx.eps, wanted)

        # These are Σ g·x̂ and Σ g, which the gradient of x needs too.
        _, grad_weight, grad_bias = fixed_backward(gradient, [False, True, True])
        grad_x = None
        if ctx.needs_input_grad[0]:
            slope, offset = all_reduce_in_place(torch.stack([grad_weight, grad_bias])).div_(count)
            correction = _normalize(x, slope, offset, mean, variance, ctx.eps)  # x̂ · E[g · x̂] + E[g].
            if real is None:
                corrected = torch.sub(gradient, correction, out=correction)
            else:
                corrected = torch.addcmul(gradient, correction, real, value=-1, out=correction)
            grad_x = fixed_backward(corrected, [True, False, False])[0]
        grads = (grad_x, None if weight is None else grad_weight, None if bias is None else grad_bias)
        return grads + no_grads


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """weight · (x − mean) / √(variance + ε) + bias, in one kernel."""
    if weight is not None:
        weight = weight.to(mean.dtype)
    if bias is not None:
        bias = bias.to(mean.dtype)
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def _differentiable_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, real: Tensor | None, eps: float
) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight and bias, by autograd through `_by_definition`."""
    row_weight = x.new_ones(len(x)) if real is None else real.flatten().to(x.dtype)
    output, _ = _by_definition(NormArguments(x, None, None, weight, bias, training=True, eps=eps), row_weight)
    inputs = (x, weight, bias)
    wanted = [each for each in inputs if each is not None and each.requires_grad]
    grads = torch.autograd.grad(output, wanted, gradient, create_graph=True)
    grad_of = dict(zip(wanted, grads, strict=True))
    return tuple(None if each is None else grad_of.get(each) for each in inputs)


def _by_definition(call: NormArguments, example_weight: Tensor) -> tuple[Tensor, Tensor]:
    """`synchronized_batch_norm` in operators that can be differentiated again, and by `torch.func`."""
    x = call.input
    dtype = torch.promote_types(x.dtype, torch.float32)
    if call.running_mean is not None:
        dtype = call.running_mean.dtype
    values = x.to(dtype).reshape(x.shape[0], x.shape[1], x.shape[2:].numel())
    real = _real_rows(example_weight, values)
    count = real.sum().to(values.dtype) * values.shape[2]
    mean = torch.where(real, values, 0).sum((0, 2)) / count.clamp(min=1)
    squares = torch.where(real, values - mean[:, None], 0).square().sum((0, 2))

    # Merging centred moments takes one collective, and avoids the cancellation in E[x²] − E[x]².
    local = torch.stack([count.expand_as(mean), mean, squares])
    counts, means, squares = distributed.all_gather(local[None]).unbind(1)
    count = counts[:, 0].sum().detach()
    mean = (counts * means).sum(0) / count
    squares = (squares + counts * (means - mean).square()).sum(0)

    has_several = count > 1
    variance = squares / count
    if call.running_mean is not None and call.running_var is not None:
        variance = torch.where(has_several, variance, call.running_var)
        mean = torch.where(has_several, mean, call.running_mean)
        with torch.no_grad():
            momentum = has_several.to(mean.dtype) * call.momentum
            call.running_mean.lerp_(mean, momentum)
            call.running_var.lerp_(squares / (count - 1).clamp(min=1), momentum)

    scale = torch.rsqrt(variance + call.eps)
    if call.weight is not None:
        scale = scale * call.weight
    shift = torch.zeros_like(mean) if call.bias is None else call.bias
    channels = [-1] + [1] * (x.ndim - 2)  # The shape in which [C] broadcasts against x.
    output = torch.addcmul(shift.view(channels), x - mean.view(channels), scale.view(channels))
    return output.to(x.dtype), has_several
