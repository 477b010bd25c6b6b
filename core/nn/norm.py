"""Batch normalisation with statistics over all processes."""

import dataclasses

import torch
from torch import Tensor, nn

from core import distributed
from core.errors import UnsupportedModule
from core.nn.layers import per_row

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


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
    """[N, 1, 1]: which rows of `values` [N, C, L] are not padding."""
    if len(example_weight) and len(values) % len(example_weight) == 0:
        return per_row(example_weight > 0, values)
    if not bool((example_weight > 0).all()):
        raise UnsupportedModule(
            f"train.sync_bn cannot tell which of a batch norm's {len(values)} rows belong to the padding of "
            f"{len(example_weight)} examples.\nUse whole batches that divide by the number of processes."
        )
    return torch.ones(len(values), 1, 1, dtype=torch.bool, device=values.device)


def synchronized_batch_norm(call: NormArguments, example_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Normalises by the mean and variance of all processes' rows, and advances the running statistics.

    Args:
        example_weight: [B], 0 for padding. N is a multiple of B, with each example's rows together.

    Returns:
        The output [N, C, ...], and whether there was more than one value per channel. If not, the running
        statistics were used and stay as they are.
    """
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


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm over axis 1 of [N, C, ...] as a layer, optionally with statistics over all processes.

    A task's model does not need it: the train step treats torch's own layers this way. Synchronisation works
    on any device and leaves out padding. A batch with one value per channel is normalised with the running
    statistics, where torch raises an error.
    """

    example_weight: Tensor

    def __init__(self, like: nn.modules.batchnorm._BatchNorm, synchronized: bool) -> None:
        super().__init__(like.num_features, like.eps, like.momentum, like.affine)
        self.synchronized = synchronized
        if synchronized:
            self.register_buffer("example_weight", torch.empty(0), persistent=False)

    @classmethod
    def replace_in(cls, module: nn.Module, *, synchronized: bool) -> None:
        """Swaps torch's batch norm layers in a new module for this one. Tensor names stay the same."""
        for name, child in module.named_children():
            if (
                isinstance(child, _TORCH_LAYERS)
                and type(child) in _TORCH_LAYERS
                and child.track_running_stats
            ):
                setattr(module, name, cls(child, synchronized))
            else:
                cls.replace_in(child, synchronized=synchronized)

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(f"Batch norm needs an input of shape [N, C, ...], not {list(x.shape)}.")

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.synchronized:
            assert self.num_batches_tracked is not None
            momentum = 1 / (self.num_batches_tracked + 1) if self.momentum is None else self.momentum
            statistics = (self.running_mean, self.running_var)
            call = NormArguments(x, *statistics, self.weight, self.bias, True, momentum, self.eps)
            output, counted = synchronized_batch_norm(call, self.example_weight)
            self.num_batches_tracked += counted
            return output
        if x.numel() == self.num_features:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)
