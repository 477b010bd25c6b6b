"""A model without weights, applied to explicit variables."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from core import tree
from core.distributed.gathered import Gathered, in_order
from core.errors import UnsupportedModule
from core.model.attributes import Place
from core.model.batch_norm import TrainingBatchNorm, norm_layers
from core.model.blueprint import Blueprint, Variables
from core.model.building import Make
from core.model.lazy_copies import is_wrapper
from core.model.loan import Loan
from core.model.recompute import chosen_blocks, recomputed
from core.model.transformed import Transformed
from core.torch_internals import BatchNormBase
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
            those whose names match some patterns. Under a transform they do not, since torch cannot.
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
        self._norms = norm_layers(module)
        self._example_weight: Tensor | None = None

        # Attributes that layers have during a call only.
        self._settings: dict[Place, Any] = {
            attributes.place(vars(module.get_submodule(name)), "training"): False for name in settled
        }
        for layer in self._norms:
            if isinstance(layer, nn.SyncBatchNorm) and type(layer).forward is nn.SyncBatchNorm.forward:
                # Its own synchronisation refuses a CPU, and would count padding.
                plain = functools.partial(BatchNormBase.forward, layer)
                self._settings[attributes.place(vars(layer), "forward")] = plain
        self._recomputing: dict[Place, Any] = {}
        if recompute and training:
            patterns = () if recompute is True else recompute
            for block in chosen_blocks(module, patterns):
                place = attributes.place(vars(block), "forward")
                forward = wrap(self._settings.get(place, block.forward))
                self._recomputing[place] = recomputed(block, forward, self._batch_norm)

    def shapes(self) -> Variables:
        """The variables as meta tensors."""
        return self.blueprint.shapes()

    def apply(
        self, variables: Variables, function: Callable[..., Any], *args: Any, keys: Tensor | None = None
    ) -> tuple[Any, Params]:
        """Runs `function(module, *args)` while the module holds `variables`.

        The result is differentiable in `variables`, by autograd or by `torch.func`.

        Args:
            keys: [B] the examples' keys, from which drop-path draws in training.

        Returns:
            The function's result, and the buffers as it left them. `variables` is unchanged.
        """
        is_transformed = tree.is_traced() or tree.is_differentiated(variables["buffers"])
        with (
            Transformed() if is_transformed else contextlib.nullcontext(),
            self.lend(variables, keys=keys, bind=torch.is_grad_enabled()) as loan,
        ):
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
            weight: [B] the examples' weights, which synchronised batch norm needs in training.
            trainable: The parameters that require gradients, in `loan.params`. A transform has its own.
            bind: Keeps the module's results in the graph of the given tensors. See `Loan`.
            carried: Attributes to set for this call: another's `changed_attributes`.
        """
        is_transformed = tree.is_traced() or (bind and tree.is_differentiated(variables["buffers"]))
        settings = self._settings if is_transformed else self._settings | self._recomputing
        for name, layer_keys in self.blueprint.slots(keys).items():
            settings = settings | dict.fromkeys(self.blueprint.places[name], layer_keys)
        any_param = next(iter(variables["params"].values()), None)
        gathers = Gathered in set(map(type, variables["params"].values()))
        # The module's parameters cannot be pointed at those.
        has_no_memory = gathers or (any_param is not None and (any_param.is_meta or is_wrapper(any_param)))
        loan = Loan(self.blueprint, variables, training=self.training)
        lend = loan.bound if has_no_memory else loan.filled
        with loan.bound(settings) if bind or is_transformed else lend(settings, trainable):
            self.blueprint.attributes.assign(carried or {})
            if self._sync_bn:
                self._example_weight = torch.empty(0) if weight is None else weight
            with self._batch_norm(), in_order(gathers):
                yield loan

    def check_transformable(self) -> None:
        """Refuses a module with parts that a transform of its gradient would silently pass over."""
        if self.blueprint.has_gradient_hooks:
            raise UnsupportedModule("The model has gradient hooks, which torch.func would drop.")
        if self.blueprint.has_scripted_layers:
            raise UnsupportedModule("The model has scripted layers, which torch.func cannot see into.")

    def _batch_norm(self) -> contextlib.AbstractContextManager:
        """Intercepts batch norm where that may be needed, since a function mode slows every operator."""
        if not self.training or not (self._norms or self._sync_bn):
            return contextlib.nullcontext()
        return TrainingBatchNorm(self._norms, self._example_weight)
