"""What the core knows about a user's module: one instance without weights, and where its tensors go."""

import copy
import math
import weakref
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from core import mirror, rng
from core.errors import UnsupportedModule
from core.model.attributes import Attributes, Place
from core.model.building import FirstPass, Make, build, lazy_names, overlapping, tensors_of
from core.nn import BatchNorm, DropPath
from core.tree import Params

_KEY = rng.key(0, "init")
_OTHER_KEY = rng.key(1, "init")
_latest: "weakref.WeakValueDictionary[int, Blueprint]" = weakref.WeakValueDictionary()


class Variables(TypedDict):
    """All of a model's tensors, by their names in the module."""

    params: Params
    buffers: Params


def is_tensor_like(value: Any) -> bool:
    """Whether a value is a tensor, or a tuple with a tensor in it."""
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(is_tensor_like, value)))


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two dense tensors are equal, counting NaN as equal to itself."""
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())


def _plain_tensors(module: nn.Module) -> Params:
    """The dense tensors that are neither parameters nor buffers, and are not computed from parameters."""
    registered = tensors_of(module)
    identities = set(map(id, registered.values()))
    plain = {
        place.name: value
        for place, value in Attributes(module).recorded()
        if isinstance(value, Tensor) and id(value) not in identities
        if value.layout == torch.strided and value.grad_fn is None
    }
    views = {name for pair in overlapping(registered | plain) if registered.keys() & pair for name in pair}
    return {name: tensor for name, tensor in plain.items() if name not in views}


def _unsaved_buffers(module: nn.Module) -> Params:
    saved = module.state_dict(keep_vars=True)
    return {name: x for name, x in module.named_buffers() if name not in saved and not is_lazy(x)}


def _slots(module: nn.Module, kind: type[nn.Module], name: str) -> list[str]:
    layers = module.named_modules()
    paths = [path for path, layer in layers if isinstance(layer, kind) and name in layer._buffers]
    return [f"{path}.{name}" if path else name for path in paths]


class Blueprint:
    """A module that was built for real, and then gave up the memory of its parameters and buffers.

    Its tensors are sorted into:

    - variables, which the state holds: the parameters, the buffers, and any plain tensor attribute that the
      constructor draws at random (`drawn`), which must follow the seed and be saved;
    - `constants`, the other plain tensors, which stay in the module;
    - `derived` attributes, which were computed from variables or are views of them, and so are out of date;
    - slots, through which a step gives the core's own layers the examples' keys and weights.

    Attributes:
        module: In training mode. Its variables have their shapes, and read as NaN.
        params: The module's own objects by name, as are `buffers`.
        places: Every place that holds each of those, so a tied tensor has several.
        names: The variable's name for each of its names, in the module or in `state_dict()`.
        unsaved: The first values of the buffers that `state_dict()` leaves out.
        lazy_layers: The layers, with their classes, that no first pass has sized.
        borrowed: Whether `make` returns layers that outlive the call. Those keep their values.
    """

    def __init__(self, make: Make, first_pass: FirstPass | None = None) -> None:
        self.make, self.first_pass = make, first_pass
        earlier = build(make, _OTHER_KEY, first_pass)
        survivors = [weakref.ref(tensor) for tensor in tensors_of(earlier).values()]
        other_draws = _plain_tensors(earlier) | _unsaved_buffers(earlier)
        del earlier

        self.module = build(make, _KEY, first_pass)
        tensors = tensors_of(self.module)
        self._kept = {id(survivor()) for survivor in survivors} & set(map(id, tensors.values()))
        self.borrowed = bool(self._kept)
        self.key_slots = _slots(self.module, DropPath, "example_keys")
        self.weight_slots = _slots(self.module, BatchNorm, "example_weight")
        self.params: Params = dict(self.module.named_parameters())
        self.trainable = [name for name, param in self.params.items() if param.requires_grad]
        self._dtype = next((param.dtype for param in self.params.values()), None)
        # Sparse buffers, such as a graph's adjacency, cannot be saved. They count as constants.
        self.buffers = {name: x for name, x in self.module.named_buffers() if x.layout == torch.strided}
        self._check()
        lazy = (layer for layer in self.module.modules() if isinstance(layer, LazyModuleMixin))
        self.lazy_layers = {layer: type(layer) for layer in lazy if layer.has_uninitialized_params()}

        plain = _plain_tensors(self.module)
        self.drawn = {
            name: tensor
            for name, tensor in plain.items()
            if name in other_draws and not same_values(tensor, other_draws[name])
        }
        self._record(plain)
        self._name()
        self._fixed = {
            n for n, x in self.unsaved.items() if n in other_draws and same_values(x, other_draws[n])
        }
        self._release(self.module)
        self._converted: dict[tuple[torch.device, torch.dtype], dict[Place, Any]] = {}
        _latest[id(make)] = self

    @staticmethod
    def of(make: "Make | Blueprint") -> "Blueprint":
        """The blueprint that a task or skeleton already has for this function, or else a new one."""
        if isinstance(make, Blueprint):
            return make
        return _latest.get(id(make)) or Blueprint(make)

    def _check(self) -> None:
        for name, tensor in (self.params | self.buffers).items():
            if tensor.is_meta:
                raise UnsupportedModule(f"The model's {name} is on the meta device. Build it with values.")
            if tensor.layout != torch.strided:
                raise UnsupportedModule(f"The parameter {name} is a sparse tensor. Store it densely.")
        for first, second in overlapping(self.params | self.buffers):
            raise UnsupportedModule(
                f"The model's {first} and {second} are two tensors in the same memory.\n"
                "To tie them, assign the one object to both, as in `a.weight = b.weight`. Otherwise clone it."
            )

    def _record(self, plain: Params) -> None:
        self.attributes = Attributes(self.module)
        owned = {id(tensor): name for name, tensor in (self.params | self.buffers | self.drawn).items()}
        self.places: dict[str, list[Place]] = {name: [] for name in owned.values()}
        self.constants: dict[Place, Any] = {}
        self.derived: list[Place] = []
        for place, value in self.attributes.recorded():
            if id(value) in owned:
                self.places[owned[id(value)]].append(place)
            elif isinstance(value, Tensor) and value.layout == torch.strided and place.name not in plain:
                self.derived.append(place)
            elif is_tensor_like(value) and not any(id(x) in owned for x in pytree.tree_leaves(value)):
                self.constants[place] = value

    def _name(self) -> None:
        slots = {*self.key_slots, *self.weight_slots}
        variables = {
            name: x for name, x in (self.params | self.buffers | self.drawn).items() if name not in slots
        }
        by_identity = {id(tensor): name for name, tensor in variables.items()}
        saved = self.module.state_dict(keep_vars=True)
        aliases = {
            **dict(self.module.named_parameters(remove_duplicate=False)),
            **dict(self.module.named_buffers(remove_duplicate=False)),
            **self.drawn,
            **saved,
        }
        self.names = {alias: by_identity[id(x)] for alias, x in aliases.items() if id(x) in by_identity}
        self.extra_keys = [key for key, value in saved.items() if id(value) not in by_identity]
        self.saved_names = {self.names[key] for key in saved if key in self.names}
        self.buffer_names = [name for name in variables if name not in self.params]
        self.unsaved = {
            name: variables[name].detach().clone()
            for name in self.buffer_names
            if name not in self.saved_names and not is_lazy(variables[name])
        }

    def _release(self, module: nn.Module) -> None:
        for tensor in tensors_of(module).values():
            if id(tensor) not in self._kept and not is_lazy(tensor) and tensor.layout == torch.strided:
                # Any use of a tensor that was not lent shows as NaN, rather than as an old value.
                filler = math.nan if tensor.is_floating_point() else 0
                tensor.data = torch.full((), filler, dtype=tensor.dtype).expand(tensor.shape)

    def take_sizes(self, variables: Variables) -> None:
        """Gives any lazy layers the shapes of `variables`, as `load_state_dict` would."""
        given = variables["params"] | variables["buffers"]
        for name, tensor in (self.params | self.buffers).items():
            if is_lazy(tensor):
                tensor.materialize(given[name].shape)

    def new_module(self, key: Tensor = _KEY) -> nn.Module:
        """Another instance in training mode, with its own initial values. The caller may change it."""
        module = build(self.make, key, self.first_pass)
        return copy.deepcopy(module) if self.borrowed else module

    def new_weightless_module(self) -> nn.Module:
        """Another instance in training mode, whose variables take no memory."""
        module = self.new_module()
        self._release(module)
        return module

    def shapes(self) -> Variables:
        """The variables as meta tensors."""
        if unsized := lazy_names(self.module):
            raise UnsupportedModule(
                f"The model's {unsized[0]} is lazy, and takes its size from a task's example batch. "
                "Use init_state(task), or give the layer its input size."
            )
        buffers = self.buffers | self.drawn
        return {
            "params": {name: _on_meta(param) for name, param in self.params.items()},
            "buffers": {name: _on_meta(buffers[name]) for name in self.buffer_names},
        }

    def slots(self, keys: Tensor | None, weight: Tensor | None) -> Params:
        """The slots' tensors, from the examples' keys [B] and weights [B]. Without those they are empty."""
        no_keys, no_weight = torch.empty(0, dtype=torch.int64), torch.empty(0)
        slots = dict.fromkeys(self.key_slots, no_keys)
        if keys is not None and self.key_slots:
            slots = dict(zip(self.key_slots, mirror.unbind(rng.fold_each(keys, self.key_slots)), strict=True))
        return slots | dict.fromkeys(self.weight_slots, no_weight if weight is None else weight)

    def rebuilds(self, name: str, tensor: Tensor) -> bool:
        """Whether every new instance has this value for a buffer that `state_dict()` leaves out."""
        return name in self._fixed and same_values(tensor.cpu(), self.unsaved[name].to(tensor.dtype))

    def constants_for(self, like: Tensor) -> dict[Place, Any]:
        """The constants on the device of a parameter, and in its dtype if that is not the constructor's."""
        if (like.device, like.dtype) not in self._converted:

            def convert(tensor: Tensor) -> Tensor:
                follows = (
                    tensor.is_floating_point() and like.is_floating_point() and tensor.dtype == self._dtype
                )
                return tensor.detach().to(like.device, like.dtype if follows else None)

            self._converted[like.device, like.dtype] = pytree.tree_map_only(Tensor, convert, self.constants)
        return self._converted[like.device, like.dtype]

    def has_gradient_hooks(self) -> bool:
        """Whether the constructor asked to be called during the backward pass."""
        on_params = any(x._backward_hooks or x._post_accumulate_grad_hooks for x in self.params.values())
        return on_params or any(x._backward_hooks or x._backward_pre_hooks for x in self.module.modules())


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
