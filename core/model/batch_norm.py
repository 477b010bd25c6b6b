"""Gives a user's batch norm layers the core's behaviour in training, without touching the layers.

Every such layer, of whatever class, ends in a call of `batch_norm`. A torch function mode intercepts it.
"""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from core.nn.definitions import BATCH_NORMS, NormArguments
from core.nn.synchronized import synchronized_batch_norm
from core.torch_internals import BatchNormBase, never_compiled, own_buffers


def norm_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that are batch norm by their class, or that keep running statistics under torch's name."""
    return [x for x in module.modules() if isinstance(x, BatchNormBase) or "running_mean" in own_buffers(x)]


class TrainingBatchNorm(TorchFunctionMode):
    """Intercepts `batch_norm` in two cases, and leaves every other call to torch.

    - Given example weights, it takes the batch statistics over all processes.
    - A batch with one value per channel, such as an epoch's last example, uses the running statistics. Torch
      would refuse it.

    Args:
        layers: The module's `norm_layers`.
        example_weight: [B], 0 for padding. None turns synchronisation off.
    """

    def __init__(self, layers: list[nn.Module], example_weight: Tensor | None) -> None:
        super().__init__()
        self._layers = layers
        self._example_weight = example_weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in BATCH_NORMS:
            return func(*args, **kwargs)
        call = NormArguments.of(func, args, kwargs)
        if call.training and self._example_weight is not None and self._is_over_examples(call):
            return self._synchronized(call, self._example_weight)
        if call.training and call.running_mean is not None and call.input.numel() == call.input.shape[1]:
            self._undo_count(call, 1)
            return nn.functional.batch_norm(
                call.input, call.running_mean, call.running_var, call.weight, call.bias, eps=call.eps
            )
        return func(*args, **kwargs)

    def _is_over_examples(self, call: NormArguments) -> bool:
        """Weight standardisation and instance norm use the same function, on one row and no statistics."""
        if call.running_mean is not None or call.input.shape[0] != 1:
            return True
        # It could still be a batch of one, in a layer with track_running_stats=False.
        return any(
            getattr(layer, "num_features", 0) == call.input.shape[1] and layer.running_mean is None
            for layer in self._layers
        )

    @never_compiled
    def _synchronized(self, call: NormArguments, example_weight: Tensor) -> Tensor:
        output, has_updated = synchronized_batch_norm(call, example_weight)
        if call.running_mean is not None and isinstance(has_updated, Tensor):
            self._undo_count(call, (~has_updated).long())
        return output

    def _undo_count(self, call: NormArguments, batches: int | Tensor) -> None:
        """The layer has already counted a batch that turns out to leave its statistics alone."""
        for layer in self._layers:
            buffers = own_buffers(layer)
            if "num_batches_tracked" in buffers and buffers["running_mean"] is call.running_mean:
                counter = buffers["num_batches_tracked"]
                if counter is not None:
                    counter.sub_(batches)
                return
