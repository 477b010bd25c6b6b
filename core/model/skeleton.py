"""A model without weights, applied to explicit variables."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from core import rng, tree
from core.model.attributes import Place
from core.model.batch_norm import TrainingBatchNorm, norm_layers
from core.model.blueprint import Blueprint, Variables
from core.model.building import Make
from core.model.lazy_copies import is_wrapper
from core.model.loan import Loan
from core.model.recompute import Caller, chosen_blocks, recomputed
from core.tree import Params

Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A decorator such as `torch.compile`."""


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `Wrapper` that does nothing."""
    return function


class Skeleton:
    """A module without weights of its own, fixed in training or evaluation mode.

    The module is the one that `make` builds, with its own layers, hooks and plain attributes. It is lent
    the variables for one call, and whatever the call changes in it is undone afterwards.

    Args:
        make: Builds the module.
        training: The mode.
        sync_bn: In training, batch norm takes its statistics over all processes.
        recompute: In training, these layers recompute their activations: each `core.nn.Block` if True, or
            those whose names match some patterns.
        settled: The names of layers that stay in evaluation mode during training.
        wrap: Applied to each recomputed layer's forward, in order to compile it.
    """

    def __init__(
        self,
        make: Make | Blueprint,
        *,
        training: bool,
        sync_bn: bool = False,
        recompute: bool | Sequence[str] = False,
        settled: Collection[str] = (),
        wrap: Wrapper = unwrapped,
    ) -> None:
        self.blueprint = Blueprint.of(make)
        self.training = training
        self._sync_bn = sync_bn
        module = self.blueprint.module
        attributes = self.blueprint.attributes
        self._caller = Caller(module)
        self._norms = norm_layers(module)
        self._example_weight: Tensor | None = None

        # Attributes that layers have during a call only.
        self._settings: dict[Place, Any] = {
            attributes.place(vars(module.get_submodule(name)), "training"): False for name in settled
        }
        for layer in self._norms:
            if isinstance(layer, nn.SyncBatchNorm) and type(layer).forward is nn.SyncBatchNorm.forward:
                # Its own synchronisation refuses a CPU, and would count padding.
                plain = functools.partial(nn.modules.batchnorm._BatchNorm.forward, layer)
                self._settings[attributes.place(vars(layer), "forward")] = plain
        if recompute and training:
            patterns = () if recompute is True else recompute
            for block in chosen_blocks(module, patterns):
                place = attributes.place(vars(block), "forward")
                forward = wrap(self._settings.get(place, block.forward))
                self._settings[place] = recomputed(block, forward, self._batch_norm)

    @functools.cached_property
    def module(self) -> nn.Module:
        """An instance to inspect, whose parameters and buffers have shapes but no values."""
        return self.blueprint.new_weightless_module().train(self.training)

    def shapes(self) -> Variables:
        """The variables as meta tensors."""
        return self.blueprint.shapes()

    def model_keys(self, example_keys: Tensor) -> Tensor | None:
        """The `keys` [B] for a training call, if any layer draws from them."""
        return rng.fold(example_keys, "model") if self.blueprint.key_slots else None

    def apply(
        self,
        variables: Variables,
        function: Callable[..., Any],
        *args: Any,
        keys: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> tuple[Any, Params]:
        """Runs `function(module, *args)` while the module holds `variables`.

        The result is differentiable in `variables`, by autograd or by `torch.func`.

        Args:
            keys: [B] per-example keys, which drop-path needs in training.
            weight: [B] example weights, which synchronised batch norm needs in training.

        Returns:
            The function's result, and the buffers as it left them. `variables` is unchanged.
        """
        if torch.compiler.is_compiling():
            return self._apply_in_graph(variables, function, args, keys, weight)
        with self.lend(variables, keys=keys, weight=weight, bind=torch.is_grad_enabled()) as loan:
            result = loan.detached(function(loan.module, *args))
        return result, loan.buffers

    @contextlib.contextmanager
    def lend(
        self,
        variables: Variables,
        *,
        keys: Tensor | None = None,
        weight: Tensor | None = None,
        trainable: Collection[str] = (),
        bind: bool = False,
        carried: Mapping[Place, Any] | None = None,
    ) -> Iterator[Loan]:
        """The module with `variables` in it, for a forward pass and its backward pass.

        Args:
            trainable: The parameters that collect gradients, in `loan.params`.
            bind: Makes the module compute with the given tensors themselves. See `Loan`.
            carried: Attributes to set for this call: another's `changed_attributes`.
        """
        any_param = next(iter(variables["params"].values()), torch.empty(0))
        if any_param.is_meta or is_wrapper(any_param):  # The module's parameters cannot be pointed at those.
            leaves = {name: variables["params"][name].detach().requires_grad_() for name in trainable}
            variables = {"params": variables["params"] | leaves, "buffers": variables["buffers"]}
            bind = True
        loan = Loan(self.blueprint, variables, self.blueprint.slots(keys, weight), training=self.training)
        if bind or tree.is_traced():
            lent = loan.bound(self._settings)
        else:
            lent = loan.filled(self._settings, trainable)
        with lent:
            self.blueprint.attributes.assign(carried or {})
            self._example_weight = torch.empty(0) if weight is None else weight
            with self._batch_norm():
                yield loan

    def around_graph(self, variables: Variables) -> contextlib.AbstractContextManager:
        """What `apply` cannot do for itself inside a compiled graph. Enter it around the compiled call."""
        return Loan(self.blueprint, variables, {}, training=self.training).arranged(self._settings)

    def _batch_norm(self) -> contextlib.AbstractContextManager:
        """Intercepts batch norm where that may be needed, since a function mode slows every operator."""
        if not self.training or not (self._norms or self._sync_bn):
            return contextlib.nullcontext()
        return TrainingBatchNorm(self._norms, self._example_weight if self._sync_bn else None)

    def _apply_in_graph(
        self,
        variables: Variables,
        function: Callable[..., Any],
        args: Sequence[Any],
        keys: Tensor | None,
        weight: Tensor | None,
    ) -> tuple[Any, Params]:
        """`apply` in the few statements that a compiler can follow."""
        module = self.blueprint.module
        drawn = self.blueprint.drawn
        buffers = {name: x.clone() for name, x in variables["buffers"].items() if name not in drawn}
        is_batch_of_one = self.training and weight is not None and weight.shape[0] == 1

        def run() -> Any:  # The compiler cannot follow a subscripted annotation here.
            with TrainingBatchNorm(self._norms, None) if is_batch_of_one else contextlib.nullcontext():
                result = function(module, *args)
            after = dict(module.named_buffers(remove_duplicate=False))
            return result, {name: after[name].to(x.dtype) for name, x in buffers.items()}

        if not self.training:
            module.eval()
        tensors = variables["params"] | buffers | self.blueprint.slots(keys, weight)
        result, new_buffers = self._caller.run(tensors, run)
        if not self.training:
            module.train()
        return result, variables["buffers"] | new_buffers
