"""Lends the state's tensors to a module for one call, and sorts out what the call did to them."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from core import tree
from core.errors import UnsupportedModule
from core.model.attributes import ABSENT, Place
from core.model.blueprint import Blueprint, Variables, same_values
from core.tree import Params

# A blueprint's one module serves all of a task's steps and runners, and so one thread at a time.
_lock = threading.RLock()
REGISTER_IT = "The state holds parameters and buffers only. Keep the value in a buffer, with register_buffer."


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is of a class that holds its values itself, and so has no memory to point at."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until it is written to."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.requires_grad or tree.is_traced():
        return tensor
    if is_wrapper(tensor):
        return tensor
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Its memory is not torch's own, but numpy's for example.
        return tensor.clone()


def is_untouched(copy: Tensor, source: Tensor) -> bool:
    """Whether what `copy_on_write` gave has certainly not been written to."""
    if copy is source:
        return True
    # Sharing its source's memory still, it cannot have been written to.
    internals: Any = torch._C
    shared = internals._is_cow_tensor(copy) and internals._data_address(copy) == internals._data_address(
        source
    )
    return shared and copy.stride() == source.stride()


class _OutOfDate:
    """Stands in for an attribute that the constructor computed from a parameter or buffer."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any) -> Any:
        raise UnsupportedModule(
            f"The model's {self._name} was computed from a parameter or buffer when the model was built, and "
            "cannot follow it.\nCompute it in forward or, for a fixed copy, use .detach().clone()."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))._refuse()

    def __getattr__(self, name: str) -> Any:
        return (
            self._refuse()
            if hasattr(Tensor, name) and name[0] != "_"
            else object.__getattribute__(self, name)
        )

    __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


class Loan:
    """One use of a blueprint's module. Afterwards the module is as it was, and so are the lent tensors.

    There are two ways to lend. *Filling* points the module's own `Parameter` objects at the state's memory,
    so hooks, ties and references to them work as in plain torch. *Binding* puts the given tensors in their
    places, which is what `torch.func` transforms and a caller's own autograd graph need.

    Attributes:
        params: The objects that the module computes with, which collect gradients when filled.
        buffers: Afterwards, the buffers as the call left them.
        written: Afterwards, the parameters that the call may have written to, with their new values.
        leftovers: Afterwards, the Python attributes that the call had changed.
    """

    def __init__(self, blueprint: Blueprint, variables: Variables, slots: Params, *, training: bool) -> None:
        self.module = blueprint.module
        self.params: Params = {}
        self.buffers: Params = variables["buffers"]
        self.written: Params = {}
        self.leftovers: dict[Place, Any] = {}
        self._blueprint, self._variables, self._slots, self._training = blueprint, variables, slots, training
        self._lent: Params = {}
        self._placed: dict[Place, Any] = {}
        self._sources: dict[Place, Any] = {}

    @contextlib.contextmanager
    def filled(self, settings: Mapping[Place, Any], trainable: Collection[str] = ()) -> Iterator["Loan"]:
        """Lends by filling. Only the `trainable` parameters require gradients."""
        blueprint = self._blueprint
        owners = blueprint.params | blueprint.buffers
        with _lock:
            values = self._copies()
            before = [(x, x.data, x.requires_grad, x.grad) for x in owners.values()]
            try:
                for name, owner in owners.items():
                    owner.requires_grad, owner.grad = False, None
                    owner.data = values[name]
                    owner.requires_grad = name in trainable
                del values
                self._lent, self.params = owners, blueprint.params
                with self.arranged(settings):
                    yield self
                self._find_written()
            finally:
                for owner, data, requires_grad, grad in before:
                    owner.requires_grad, owner.grad = False, None
                    owner.data = data
                    owner.requires_grad, owner.grad = requires_grad, grad

    @contextlib.contextmanager
    def bound(self, settings: Mapping[Place, Any]) -> Iterator["Loan"]:
        """Lends by binding."""
        with _lock:
            self._lent = self._copies()
            versions = {name: x._version for name, x in self._lent.items() if is_wrapper(x)}
            self.params = {name: self._lent[name] for name in self._blueprint.params}
            places = self._blueprint.places
            bindings = {place: tensor for name, tensor in self._lent.items() for place in places[name]}
            with self.arranged({**settings, **bindings}):
                yield self
            for name, param in self.params.items():
                if name in versions and param._version != versions[name]:
                    raise UnsupportedModule(
                        f"The model's forward writes to {name}, a {type(param).__name__}."
                    )

    def _copies(self) -> Params:
        blueprint, params, buffers = self._blueprint, self._variables["params"], self._variables["buffers"]
        for given, names in ((params, blueprint.params.keys()), (buffers, set(blueprint.buffer_names))):
            if given.keys() != names:
                raise ValueError(
                    f"The variables do not fit the model: {sorted(given.keys() ^ names)} differ."
                )
        if blueprint.lazy_layers:
            blueprint.take_sizes(self._variables)
        buffers = {name: x for name, x in buffers.items() if name not in blueprint.drawn}
        # Nearly every buffer is written to in training, some by kernels that a lazy copy might not notice.
        copies = tree.clone(buffers) if self._training else tree.map_leaves(copy_on_write, buffers)
        return tree.map_leaves(copy_on_write, params) | copies | self._slots

    @contextlib.contextmanager
    def arranged(self, settings: Mapping[Place, Any]) -> Iterator["Loan"]:
        """Sets the mode, the plain tensors and `settings`, and afterwards undoes changes to attributes."""
        blueprint, attributes = self._blueprint, self._blueprint.attributes
        with _lock:
            self._sources = dict(blueprint.constants_for(self._like()))
            for name in blueprint.drawn:
                self._sources |= dict.fromkeys(blueprint.places[name], self._variables["buffers"][name])
            self._placed = {
                **{p: pytree.tree_map_only(Tensor, copy_on_write, x) for p, x in self._sources.items()},
                **{place: _OutOfDate(place.name) for place in blueprint.derived},
                **settings,
            }
            # Anything outside may have changed a borrowed module, and a call may be inside another.
            outer = attributes.changes()
            attributes.undo(outer)
            try:
                attributes.assign(self._placed)
                if not self._training:
                    self.module.eval()
                yield self
                changes = attributes.changes()
                if self._training:
                    self._sort(changes)
            finally:
                if not self._training:
                    self.module.train()  # Scripted layers keep their mode where attributes do not show it.
                attributes.undo(attributes.changes())
                attributes.assign(outer)
                for layer, kind in blueprint.lazy_layers.items():
                    layer.__class__ = kind  # A lazy layer changes its class on its first call.
                generators = attributes.rewind_generators()
            if generators and self._training:
                raise UnsupportedModule(
                    f"The model draws from its own generator, {generators[0]}, which a checkpoint would "
                    "miss.\nDraw from torch's default generator, which the step seeds."
                )

    def _like(self) -> Tensor:
        return next(iter(self._variables["params"].values()), torch.empty(0))

    def _sort(self, changes: dict[Place, Any]) -> None:
        """Takes the new buffers from a training call's changes. The rest are refused, or left over."""
        blueprint = self._blueprint
        changes = {p: x for p, x in changes.items() if p not in self._placed or x is not self._placed[p]}
        self.buffers = {name: self._new_buffer(name, changes) for name in self._variables["buffers"]}
        for place, value in changes.items():
            if place.name in blueprint.params or _is_new_layer(value, blueprint):
                raise UnsupportedModule(
                    f"The model's forward assigns {place.name}, a parameter or layer that no optimiser would "
                    "know.\nCreate it in the constructor, and change it in place if need be."
                )
        for place, source in self._sources.items():
            pairs = zip(pytree.tree_leaves(self._placed[place]), pytree.tree_leaves(source), strict=True)
            if not all(is_untouched(copy, x) or same_values(copy, x) for copy, x in pairs):
                raise UnsupportedModule(f"The model's forward changes {place.name} in place. {REGISTER_IT}")
        self.leftovers = changes

    def _new_buffer(self, name: str, changes: dict[Place, Any]) -> Tensor:
        """A buffer after the call. A reassignment that is taken for its new value leaves `changes`."""
        old, lent = self._variables["buffers"][name], self._lent.get(name)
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
                return old  # A cache that has grown, perhaps. It stays among the leftovers, to be tried.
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
        return (new.data if new is self._blueprint.buffers[name] else new.detach()).to(old.dtype).contiguous()

    def _find_written(self) -> None:
        for name, param in self.params.items():
            old = self._variables["params"][name]
            if self._training and not is_untouched(param, old):
                if param.shape != old.shape:
                    raise UnsupportedModule(f"The model's forward changes the shape of the parameter {name}.")
                self.written[name] = param.data.to(old.dtype).contiguous()

    def detached(self, result: Any) -> Any:
        """A filled call's result, in which the module's own tensors keep their values after the loan."""
        own = set(map(id, self._lent.values()))
        if not any(id(leaf) in own for leaf in pytree.tree_leaves(result)):
            return result
        return pytree.tree_map(lambda leaf: leaf.data if id(leaf) in own else leaf, result)


def _is_new_layer(value: Any, blueprint: Blueprint) -> bool:
    if value is ABSENT or not isinstance(value, torch.nn.Module | torch.nn.Parameter):
        return False
    params = [value] if isinstance(value, torch.nn.Parameter) else value.parameters()
    known = set(map(id, blueprint.params.values()))
    return any(id(param) not in known for param in params)
