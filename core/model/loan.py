"""Lends the state's tensors to a module for one call, and sorts out what the call did to them."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from core import rng, tree
from core import torch_internals as internals
from core.errors import UnsupportedModule, abridge
from core.model import lazy_copies
from core.model.attributes import Place
from core.model.blueprint import Blueprint, Variables
from core.model.lazy_copies import copies_on_write, copy_on_write, is_wrapper
from core.torch_internals import pytree
from core.tree import Params

REGISTER_IT = "The state holds parameters and buffers only. Keep the value in a buffer, with register_buffer."


class _OutOfDate:
    """Stands in for an attribute that the constructor computed from a parameter or buffer.

    Any use of it as a tensor raises `UnsupportedModule`.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any) -> Any:
        raise UnsupportedModule(
            f"The model's {self._name} was computed from a parameter or buffer when the model was built, and "
            "cannot follow it.\nCompute it in forward or, for a fixed copy, use .detach().clone()."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_in = next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))
        return stand_in._refuse()

    def __getattr__(self, name: str) -> Any:
        if hasattr(Tensor, name) and not name.startswith("_"):
            self._refuse()
        return object.__getattribute__(self, name)

    __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


class _Redirected(TorchFunctionMode):
    """Gives an operator the lent tensor where a closure passes it the module's own, which has no values."""

    def __init__(self, lent_by_id: dict[int, Tensor]) -> None:
        super().__init__()
        self._lent_by_id = lent_by_id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(lambda x: self._lent_by_id.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


class Loan:
    """One use of a blueprint's module. Afterwards the module is as it was, and so are the lent tensors.

    There are two ways to lend. *Filling* points the module's own `Parameter` objects at the state's memory,
    so hooks, ties and references to them work as in plain torch. *Binding* puts copies of the given tensors
    in their places, which is what `torch.func` transforms and a caller's own autograd graph need.

    Args:
        training: In evaluation mode, whatever the call changes is discarded without a check.

    Attributes:
        params: The objects that the module computes with, which collect the gradients of a `trainable` one.
        buffers: Afterwards, the buffers as the call left them.
        written: Afterwards, the parameters that the call wrote to, with their new values.
        changed_attributes: Afterwards, the Python attributes that the call set, with the values it gave them.
    """

    def __init__(self, blueprint: Blueprint, variables: Variables, *, training: bool) -> None:
        self.module = blueprint.module
        self.params: Params = {}
        self.buffers: Params = variables["buffers"]
        self.written: Params = {}
        self.changed_attributes: dict[Place, Any] = {}
        self._blueprint = blueprint
        self._variables = variables
        self._training = training
        self._lent: Params = {}  # The parameters and buffers that the module holds during the call.

    @contextlib.contextmanager
    def filled(self, settings: Mapping[Place, Any], trainable: Collection[str] = ()) -> Iterator["Loan"]:
        """Lends by filling.

        Args:
            settings: Attributes that the module has during the call only.
            trainable: The parameters that require gradients.
        """
        own = self._blueprint.params | self._blueprint.buffers
        with rng.lock:
            with torch.no_grad():
                copies = self._copies()
            self._lent = {name: own[name] for name in copies}
            self.params = self._blueprint.params
            before = [(x, x.data, x.requires_grad, x.grad) for x in self._lent.values()]
            try:
                for name, tensor in self._lent.items():
                    _point_at(tensor, copies.pop(name), requires_grad=name in trainable, grad=None)
                with self._arranged(settings):
                    yield self
                if self._training:
                    self._collect_written(self.params)
            finally:
                for tensor, data, requires_grad, grad in before:
                    _point_at(tensor, data, requires_grad, grad)

    @contextlib.contextmanager
    def bound(
        self, settings: Mapping[Place, Any], trainable: Collection[str] | None = None
    ) -> Iterator["Loan"]:
        """Lends by binding. `settings` are attributes that the module has during the call only.

        With `trainable`, it is in place of filling: the copies are new parameters, outside any graph.
        """
        own = self._blueprint.params | self._blueprint.buffers
        with rng.lock:
            with contextlib.nullcontext() if trainable is None else torch.no_grad():
                self._lent = self._copies()
            self.params = {name: self._lent[name] for name in self._blueprint.params}
            writable: Params = {}
            if trainable is not None:
                self.params = {
                    name: torch.nn.Parameter(x, name in trainable) for name, x in self.params.items()
                }
                self._lent |= self.params
                writable = {name: x for name, x in self.params.items() if not (x.is_meta or is_wrapper(x))}
            versions = {
                name: lazy_copies.versions(x) for name, x in self.params.items() if name not in writable
            }
            bindings = dict(settings)
            for name, tensor in self._lent.items():
                bindings |= dict.fromkeys(self._blueprint.places[name], tensor)
            with self._arranged(bindings), _Redirected({id(own[name]): x for name, x in self._lent.items()}):
                yield self
            if self._training and writable:
                self._collect_written(writable)
            written = [name for name, x in versions.items() if lazy_copies.versions(self.params[name]) != x]
            if written and (self._training or is_wrapper(self.params[written[0]])):
                raise UnsupportedModule(
                    f"The model's forward changes {abridge(written)}, which cannot be differentiated, "
                    "vmapped, traced or sharded."
                )

    @contextlib.contextmanager
    def _arranged(self, settings: Mapping[Place, Any]) -> Iterator[None]:
        """Sets the mode, the plain tensors and `settings`, and afterwards undoes changes to attributes."""
        blueprint = self._blueprint
        attributes = blueprint.attributes
        plain_tensors = self._plain_tensors()
        placed = {place: pytree.tree_map_only(Tensor, copy_on_write, x) for place, x in plain_tensors.items()}
        placed |= {place: _OutOfDate(place.name) for place in blueprint.derived}
        placed |= settings
        # Anything outside may have changed a borrowed module, and a call may be inside another.
        outer_changes = attributes.changes() if blueprint.borrowed or blueprint.loans else {}
        attributes.undo(outer_changes)
        blueprint.loans += 1
        try:
            attributes.assign(placed)
            if not self._training:
                self.module.eval()
            yield
        finally:
            blueprint.loans -= 1
            if not self._training:
                self.module.train()  # Scripted layers keep their mode where attributes do not show it.
            changes = attributes.changes()
            attributes.undo(changes)
            attributes.assign(outer_changes)
            for layer, layer_class in blueprint.lazy_layers.items():
                layer.__class__ = layer_class  # A lazy layer changes its class on its first call.
            used_generators = attributes.rewind_generators()
        if not self._training:
            return
        if used_generators:
            raise UnsupportedModule(
                f"The model draws from its own generator, {used_generators[0]}, which a checkpoint would "
                "miss.\nDraw from torch's default generator, which the step seeds."
            )
        self._collect_changes({at: x for at, x in changes.items() if at not in placed or x is not placed[at]})
        for place, source in plain_tensors.items():
            if lazy_copies.written(_tensors_in(placed[place]), _tensors_in(source)):
                raise UnsupportedModule(f"The model's forward changes {place.name} in place. {REGISTER_IT}")

    def _copies(self) -> Params:
        """The parameters and buffers to lend, such that the call cannot change the caller's."""
        blueprint = self._blueprint
        params = self._variables["params"]
        buffers = self._variables["buffers"]
        _check_names(params, blueprint.params.keys())
        _check_names(buffers, set(blueprint.buffer_names))
        if blueprint.lazy_layers:
            blueprint.take_sizes(self._variables)
        buffers = {name: x for name, x in buffers.items() if name not in blueprint.drawn}
        if not (self._training and buffers):
            copies = copies_on_write(buffers)
        elif tree.is_vmapped():  # Members that share a buffer may each write their own values to it.
            copies = {
                name: internals.empty_for_every_member(x).copy_(x) if x.is_floating_point() else x.clone()
                for name, x in buffers.items()
            }
        else:  # Nearly every buffer is written to, some by kernels that a lazy copy might not notice.
            copies = tree.clone(buffers)
        return copies_on_write(params) | copies

    def _plain_tensors(self) -> dict[Place, Any]:
        """The constants, on the parameters' device, and the state's values of the randomly drawn tensors."""
        blueprint = self._blueprint
        tensors: dict[Place, Any] = {}
        if blueprint.constants:
            tensors |= blueprint.constants_for(next(iter(self._variables["params"].values()), torch.empty(0)))
        for name in blueprint.drawn:
            tensors |= dict.fromkeys(blueprint.places[name], self._variables["buffers"][name])
        return tensors

    def _collect_changes(self, changes: dict[Place, Any]) -> None:
        """Takes the new buffers from a training call's changes. Other changes are refused or reported."""
        self.buffers = {name: self._new_buffer(name, changes) for name in self._variables["buffers"]}
        for place, value in changes.items():
            if place.name in self._blueprint.params or _is_new_layer(value, self._blueprint):
                raise UnsupportedModule(
                    f"The model's forward assigns {place.name}, a parameter or layer that no optimiser would "
                    "know.\nCreate it in the constructor, and change it in place if need be."
                )
        self.changed_attributes = changes

    def _new_buffer(self, name: str, changes: dict[Place, Any]) -> Tensor:
        """A buffer after the call. If the call reassigned it, that is removed from `changes`."""
        old = self._variables["buffers"][name]
        lent = self._lent.get(name)
        if lent is None:
            return old
        places = self._blueprint.places[name]
        values = [changes.get(place, lent) for place in places] or [lent]
        new = values[0]
        if any(value is not new for value in values):
            raise UnsupportedModule(
                f"The model's forward reassigns the buffer {name}, which it also holds as "
                f"{places[-1].name}. Give each name a clone of its own."
            )
        same_kind = isinstance(new, Tensor) and new.is_floating_point() == old.is_floating_point()
        if not (same_kind and new.shape == old.shape):
            if name in self._blueprint.unsaved and new is not lent:
                return old  # A cache that has grown, perhaps. It stays among the changed attributes.
            now = f"{new.dtype} {list(new.shape)}" if isinstance(new, Tensor) else "something else"
            raise UnsupportedModule(
                f"The model's forward turns the buffer {name} from {old.dtype} {list(old.shape)} into "
                f"{now}.\nA state's shapes are fixed. Register it with the shape and type that it will have."
            )
        for place in places:
            changes.pop(place, None)
        if new is not lent:  # It may be a view of anything, the batch included.
            return new.detach().to(old.dtype).clone(memory_format=torch.contiguous_format)
        # `.data` is a new object, which keeps the values when the module's own is emptied again.
        detached = new.data if new is self._blueprint.buffers[name] else new.detach()
        return detached.to(old.dtype).contiguous()

    def _collect_written(self, params: Params) -> None:
        old = self._variables["params"]
        for name in lazy_copies.written(params, old):
            if self.params[name].shape != old[name].shape:
                raise UnsupportedModule(f"The model's forward changes the shape of the parameter {name}.")
            self.written[name] = self.params[name].data.to(old[name].dtype).contiguous()

    def detached(self, result: Any) -> Any:
        """A filled call's result, in which the module's own tensors keep their values after the loan."""
        own = set(map(id, (self._blueprint.params | self._blueprint.buffers).values()))
        if not any(id(leaf) in own for leaf in pytree.tree_leaves(result)):
            return result
        return pytree.tree_map(lambda leaf: leaf.data if id(leaf) in own else leaf, result)


def _tensors_in(value: Any) -> dict[int, Tensor]:
    return {place: x for place, x in enumerate(pytree.tree_leaves(value)) if isinstance(x, Tensor)}


def _point_at(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    """Gives a tensor object other memory. Its gradient goes first, or torch would refuse another dtype."""
    tensor.grad = None
    tensor.data = data
    tensor.requires_grad = requires_grad
    if grad is not None:
        tensor.grad = grad


def _check_names(given: Params, expected: Set[str]) -> None:
    if given.keys() != expected:
        raise ValueError(f"The variables do not fit the model: {sorted(given.keys() ^ expected)} differ.")


def _is_new_layer(value: Any, blueprint: Blueprint) -> bool:
    """Whether the value is a parameter, or a layer with one, that the constructor did not make."""
    if not isinstance(value, torch.nn.Module | torch.nn.Parameter):
        return False
    params = [value] if isinstance(value, torch.nn.Parameter) else value.parameters()
    known = set(map(id, blueprint.params.values()))
    return any(id(param) not in known for param in params)
