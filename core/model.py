"""Models as weightless skeletons, applied to explicit variables."""

import functools
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from core import rng
from core.errors import UserError
from core.nn import BatchNorm, Block
from core.tree import Params

__all__ = ["Skeleton", "Variables", "call", "initialize", "materialize"]

# Buffers that carry a step's inputs to the layers that need them. They are no part of the state.
_KEYS, _WEIGHT = "example_keys", "example_weight"


class Variables(TypedDict):
    """All of a model's tensors, by their names in the module."""

    params: Params
    buffers: Params


def _variables_of(module: nn.Module) -> Variables:
    return {
        "params": {name: param.detach().contiguous() for name, param in module.named_parameters()},
        "buffers": {
            name: buffer for name, buffer in module.named_buffers() if not name.endswith((_KEYS, _WEIGHT))
        },
    }


def initialize(make: Callable[[], nn.Module], key: Tensor) -> Variables:
    """The variables of a new module, whose own initialisers draw from `key`."""
    with rng.seeded(key):
        return _variables_of(make())


def materialize(make: Callable[[], nn.Module], variables: Variables) -> nn.Module:
    """An ordinary module in evaluation mode, holding a copy of `variables`."""
    with rng.seeded(rng.key(0)):
        module = make()
    own = _variables_of(module)
    module.load_state_dict(variables["params"], strict=False)
    for name, buffer in own["buffers"].items():
        buffer.copy_(variables["buffers"][name])
    return module.eval()


class _Caller(nn.Module):
    """Lets `functional_call` run any function of a module, where it would only run `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.module, *args)


def _run(caller: _Caller, tensors: Params, function: Callable[..., Any], *args: Any) -> Any:
    named = {f"module.{name}": tensor for name, tensor in tensors.items()}
    return functional_call(caller, named, (function, *args), strict=True)


def call(module: nn.Module, tensors: Params, *args: Any) -> Any:
    """`module(*args)` in evaluation mode with some tensors replaced: how a teacher runs inside a loss."""
    training = module.training
    try:
        return functional_call(module.eval(), tensors, args)
    finally:
        module.train(training)


def _recomputed(caller: _Caller, *args: Any) -> Any:
    """A block's forward pass, repeated during the backward pass instead of being stored."""
    block = caller.module
    params, buffers = dict(block.named_parameters()), dict(block.named_buffers())

    # By the time of the second run the block is weightless again, so its tensors go in as arguments.
    # Each run gets its own buffers, so that running statistics advance once.
    def run(params: Params, before: Params, *args: Any) -> Any:
        after = {name: buffer.clone() for name, buffer in before.items()}
        return _run(caller, params | after, type(block).forward, *args), after

    before = {name: buffer.clone() for name, buffer in buffers.items()}
    output, after = checkpoint(run, params, before, *args, use_reentrant=False)
    for name, buffer in buffers.items():
        if not name.endswith((_KEYS, _WEIGHT)):
            buffer.copy_(after[name])
    return output


class _SkipInitializers(TorchFunctionMode):
    """Random fills of meta tensors do nothing, but cost over a second of imports."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


class Skeleton:
    """A module's structure on the meta device, fixed in training or evaluation mode.

    Args:
        make: Builds the module. Every tensor that it holds must be a parameter or a buffer.
        training: The mode.
        sync_bn: In training, batch norm takes its statistics over all processes.
        recompute: In training, each `core.nn.Block` recomputes its activations.
    """

    def __init__(
        self,
        make: Callable[[], nn.Module],
        *,
        training: bool,
        sync_bn: bool = False,
        recompute: bool = False,
    ) -> None:
        with torch.device("meta"), _SkipInitializers():
            self.module = make()
            if training:
                BatchNorm.replace_in(self.module, synchronized=sync_bn)
        self.module.train(training)
        self.training = training
        self._caller = _Caller(self.module)
        names = [name for name, _ in self.module.named_buffers()]
        self._key_slots = [name for name in names if name.endswith(_KEYS)]
        self._weight_slots = [name for name in names if name.endswith(_WEIGHT)]
        if recompute:
            blocks = [module for module in self.module.modules() if isinstance(module, Block)]
            if not blocks:
                raise UserError("train.recompute is on, but this model has no core.nn.Block to recompute.")
            for block in blocks:
                block.forward = functools.partial(_recomputed, _Caller(block))

    def shapes(self) -> Variables:
        """The variables as meta tensors."""
        return _variables_of(self.module)

    def apply(
        self,
        variables: Variables,
        function: Callable[..., Any],
        *args: Any,
        keys: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> tuple[Any, Params]:
        """Runs `function(module, *args)` while the module holds `variables`.

        Args:
            keys: [B] per-example keys, which drop-path needs in training.
            weight: [B] example weights, which synchronised batch norm needs in training.

        Returns:
            The function's result, and the buffers as it left them. `variables` is unchanged.
        """
        buffers = variables["buffers"]
        if self.training:
            buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        slots = {name: torch.empty(0) if keys is None else rng.fold(keys, name) for name in self._key_slots}
        slots |= {name: torch.empty(0) if weight is None else weight for name in self._weight_slots}
        return _run(self._caller, variables["params"] | buffers | slots, function, *args), buffers
