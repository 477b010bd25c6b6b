"""Batch norm as a layer that can take its statistics over all processes."""

import torch
from torch import Tensor, nn

from core.nn.synchronized import NormArguments, synchronized_batch_norm

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Batch norm over axis 1 of [N, C, ...] as a layer, optionally with statistics over all processes.

    A task's model does not need it: the train step treats torch's own layers this way. Synchronisation works
    on any device and leaves out padding. A batch with one value per channel is normalised with the running
    statistics, where torch raises an error.

    Args:
        like: A layer of torch's, whose size and settings are copied.
        synchronized: Whether training takes its statistics over all processes.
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
            is_torchs_own = type(child) in _TORCH_LAYERS  # A subclass may have another forward.
            if isinstance(child, _TORCH_LAYERS) and is_torchs_own and child.track_running_stats:
                setattr(module, name, cls(child, synchronized))
            else:
                cls.replace_in(child, synchronized=synchronized)

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(f"Batch norm needs an input of shape [N, C, ...], not {list(x.shape)}.")

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.synchronized:
            assert self.num_batches_tracked is not None
            # As in torch, no momentum means a plain average over all batches.
            momentum = 1 / (self.num_batches_tracked + 1) if self.momentum is None else self.momentum
            call = NormArguments(
                input=x,
                running_mean=self.running_mean,
                running_var=self.running_var,
                weight=self.weight,
                bias=self.bias,
                training=True,
                momentum=momentum,
                eps=self.eps,
            )
            output, has_updated = synchronized_batch_norm(call, self.example_weight)
            self.num_batches_tracked += has_updated
            return output
        if x.numel() == self.num_features:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)
