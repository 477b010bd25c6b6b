"""Batch normalisation with statistics over all processes."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from core import distributed, mirror, tree
from core.distributed.collectives import all_reduce_in_place
from core.errors import UnsupportedModule
from core.nn.layers import per_row

_ZERO = torch.tensor(0.0, device="cpu")


@dataclasses.dataclass
class NormArguments:
    """The arguments of `torch.nn.functional.batch_norm`: an `input` [N, C, ...], and tensors [C]."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float | Tensor = 0.1
    eps: float = 1e-5


def _real_rows(example_weight: Tensor, values: Tensor) -> Tensor:
    """[N, 1, ...]: which rows of `values` [N, C, ...] are not padding."""
    if len(example_weight) and len(values) % len(example_weight) == 0:
        return per_row(example_weight > 0, values)
    if not bool((example_weight > 0).all()):
        raise UnsupportedModule(
            f"train.sync_bn cannot tell which of a batch norm's {len(values)} rows belong to the padding of "
            f"{len(example_weight)} examples.\nUse whole batches that divide by the number of processes."
        )
    return torch.ones(len(values), *[1] * (values.ndim - 1), dtype=torch.bool, device=values.device)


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
    x, weights = call.input, mirror.known(example_weight)
    # What the host knows of the weights usually shows that there is no padding to mask.
    is_whole = weights is not None and bool((weights.numpy() > 0).all())
    real = None if is_whole else _real_rows(example_weight, x)
    with torch.no_grad():
        mean, variance, count = _statistics(x, real)
        # Some process has an example, so only a layer with one value in each can be left with one in all.
        enough = True if x.shape[2:].numel() > 1 else count[0] > 1
        mean, variance = _advance(call, mean, variance, count, enough)
    if isinstance(enough, Tensor) and call.running_mean is not None:
        count = count.masked_fill(~enough, math.inf)  # The running statistics do not depend on the input.
    return _Normalized.apply(x, call.weight, call.bias, mean, variance, count, real, call.eps), enough


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _statistics(x: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the count, [C] each, of all processes' real rows."""
    # The sums are float64, in which E[x²] − E[x]² cancels none of a float32's digits.
    sums, values_each = x.new_empty((3, x.shape[1]), dtype=torch.float64), x.numel() // x.shape[1]
    # The kernel's results have the type of the running statistics that it is given, which are thrown away.
    spare = x.new_empty((2, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))
    masked = x if real is None else torch.where(real, x, _ZERO)
    mean, variance = torch.batch_norm_update_stats(masked, spare[0], spare[1], 0.0)
    share = _one(x.device) if real is None else torch.mean(real, dtype=torch.float64)
    torch.stack([share.expand_as(mean), mean, variance], out=sums)
    sums[2].addcmul_(sums[1], sums[1])
    sums = all_reduce_in_place(sums.mul_(values_each))
    moments = sums[1:].div_(sums[0])
    moments[1].addcmul_(moments[0], moments[0], value=-1).clamp_(min=0)
    count, mean, variance = sums.to(mean.dtype)
    return mean, variance, count


def _advance(
    call: NormArguments, mean: Tensor, variance: Tensor, count: Tensor, enough: Tensor | bool
) -> tuple[Tensor, Tensor]:
    """Moves the running statistics, and returns the mean and variance to normalise by."""
    if call.running_mean is None or call.running_var is None:
        return mean, variance
    running = [call.running_mean, call.running_var]
    unbiased = torch.addcdiv(variance, variance, count - 1)
    if isinstance(enough, Tensor):
        mean, variance = torch.where(enough, mean, running[0]), torch.where(enough, variance, running[1])
        unbiased = torch.where(enough, unbiased, running[1])
    targets = [mean.to(running[0].dtype), unbiased.to(running[1].dtype)]
    if isinstance(call.momentum, Tensor):
        torch._foreach_lerp_(running, targets, [call.momentum.to(running[0].dtype)] * 2)
    else:
        torch._foreach_lerp_(running, targets, call.momentum)
    return mean, variance


class _Normalized(torch.autograd.Function):
    """y = γ · x̂ + β with x̂ = (x − mean) / √(variance + ε). It keeps x alone of its large tensors.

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
        return _with_statistics(x, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, variance, count, real = ctx.saved_tensors
        if torch.is_grad_enabled():  # A gradient that will be differentiated in turn.
            return *_differentiable_gradients(gradient, x, weight, bias, real, ctx.eps), *[None] * 5

        def kernel(given: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
            scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
            unused = mean.new_empty(0)
            backward = torch.ops.aten.native_batch_norm_backward
            return backward(given, x, scale, mean, variance, unused, unused, False, ctx.eps, wanted)

        _, by_weight, by_bias = kernel(gradient, [False, True, True])
        by_x = None
        if ctx.needs_input_grad[0]:
            slope, offset = all_reduce_in_place(torch.stack([by_weight, by_bias])).div_(count)
            shared = _with_statistics(x, slope, offset, mean, variance, ctx.eps)
            if real is None:
                centred = torch.sub(gradient, shared, out=shared)
            else:
                centred = torch.addcmul(gradient, shared, real, value=-1, out=shared)
            by_x = kernel(centred, [True, False, False])[0]
        return by_x, None if weight is None else by_weight, None if bias is None else by_bias, *[None] * 5


def _with_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def _differentiable_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, real: Tensor | None, eps: float
) -> list[Tensor | None]:
    rows = x.new_ones(len(x)) if real is None else real.flatten().to(x.dtype)
    output, _ = _by_definition(NormArguments(x, None, None, weight, bias, True, eps=eps), rows)
    wanted = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
    found = dict(zip(wanted, torch.autograd.grad(output, wanted, gradient, create_graph=True), strict=True))
    return [None if each is None else found.get(each) for each in (x, weight, bias)]


def _by_definition(call: NormArguments, example_weight: Tensor) -> tuple[Tensor, Tensor]:
    """`synchronized_batch_norm` in operators that can be differentiated again, and by `torch.func`."""
    x = call.input
    dtype = (
        torch.promote_types(x.dtype, torch.float32) if call.running_mean is None else call.running_mean.dtype
    )
    values = x.to(dtype).reshape(*x.shape[:2], x.shape[2:].numel())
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

    enough, variance = count > 1, squares / count
    if call.running_mean is not None and call.running_var is not None:
        variance = torch.where(enough, variance, call.running_var)
        mean = torch.where(enough, mean, call.running_mean)
        with torch.no_grad():
            rate = enough.to(mean.dtype) * call.momentum
            call.running_mean.lerp_(mean, rate)
            call.running_var.lerp_(squares / (count - 1).clamp(min=1), rate)

    scale = torch.rsqrt(variance + call.eps)
    if call.weight is not None:
        scale = scale * call.weight
    shift = torch.zeros_like(mean) if call.bias is None else call.bias
    channels = (-1, *[1] * (x.ndim - 2))
    output = torch.addcmul(shift.view(channels), x - mean.view(channels), scale.view(channels))
    return output.to(x.dtype), enough
