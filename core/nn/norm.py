"""The batch norm that training skeletons use in place of torch's."""

import torch
from torch import Tensor, nn

from core import distributed
from core.nn.layers import per_row

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm over axis 1 of [N, C, ...], optionally with statistics over all processes.

    It differs from torch's in two ways. Synchronisation works on any device and leaves out padding.
    A batch with one value per channel (an epoch's last example) is normalised with the running
    statistics, where torch's raises an error.
    """

    example_weight: Tensor

    def __init__(self, like: nn.modules.batchnorm._BatchNorm, synchronized: bool) -> None:
        super().__init__(like.num_features, like.eps, like.momentum, like.affine)
        self.synchronized = synchronized
        if synchronized:
            self.register_buffer("example_weight", torch.empty(0), persistent=False)

    @classmethod
    def replace_in(cls, module: nn.Module, *, synchronized: bool) -> None:
        """Swaps torch's batch norm layers in a skeleton for this one. Tensor names stay the same."""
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
            return self._synchronized(x)
        if x.numel() == self.num_features:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)

    def _synchronized(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        values = x.to(self.running_mean.dtype).reshape(*x.shape[:2], -1)
        real = per_row(self.example_weight > 0, values)
        count = real.sum().to(values.dtype) * values.shape[2]
        mean = torch.where(real, values, 0).sum((0, 2)) / count.clamp(min=1)
        squares = torch.where(real, values - mean[:, None], 0).square().sum((0, 2))

        # Merging centred moments takes one collective, and avoids the cancellation in E[x²] − E[x]².
        local = torch.stack([count.expand_as(mean), mean, squares])
        counts, means, squares = distributed.all_gather(local[None]).unbind(1)
        count = counts[:, 0].sum().detach()
        mean = (counts * means).sum(0) / count
        squares = (squares + counts * (means - mean).square()).sum(0)

        enough = count > 1
        variance = torch.where(enough, squares / count, self.running_var)
        mean = torch.where(enough, mean, self.running_mean)
        with torch.no_grad():
            self.num_batches_tracked += enough
            rate = enough.to(mean.dtype) * (
                1 / self.num_batches_tracked.clamp(min=1) if self.momentum is None else self.momentum
            )
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(squares / (count - 1).clamp(min=1), rate)

        scale, shift = torch.rsqrt(variance + self.eps), torch.zeros_like(mean)
        if self.affine:
            scale, shift = scale * self.weight, self.bias
        channels = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(channels), x - mean.view(channels), scale.view(channels)).to(x.dtype)
