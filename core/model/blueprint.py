"""What the core knows about a user's module: one instance without weights, and where its tensors go."""

import copy
import math
import weakref
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from core import host_copies, rng, tree
from core.errors import UnsupportedModule
from core.model.attributes import Attributes, Place
from core.model.building import FirstPass, Make, build, lazy_names, overlapping, tensors_of
from core.model.lazy_copies import same_values
from core.nn import DropPath
from core.torch_internals import has_backward_hooks, outside_transforms, pytree
from core.tree import Params

_KEY = rng.key(0, "init")
_OTHER_KEY = rng.key(1, "init")


class Variables(TypedDict):
    """All of a model's tensors, by their names in the module."""

    params: Params
    buffers: Params


def is_tensor_like(value: Any) -> bool:
    """Whether a value is a tensor, or a tuple with a tensor in it."""
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(is_tensor_like, value)))


def _plain_tensors(module: nn.Module) -> Params:
    """The dense tensors that are neither parameters nor buffers, and are not computed from parameters."""
    registered = tensors_of(module)
    registered_ids = set(map(id, registered.values()))
    plain = {}
    for place, value in Attributes(module).recorded():
        is_unregistered = isinstance(value, Tensor) and id(value) not in registered_ids
        if is_unregistered and value.layout == torch.strided and value.grad_fn is None:
            plain[place.name] = value
    views: set[str] = set()
    for pair in overlapping(registered | plain):
        if registered.keys() & pair:
            views.update(pair)
    return {name: tensor for name, tensor in plain.items() if name not in views}


def _non_persistent_buffers(module: nn.Module) -> Params:
    saved = module.state_dict(keep_vars=True)
    return {name: x for name, x in module.named_buffers() if name not in saved and not is_lazy(x)}


class Blueprint:
    """A module that was built for real, and then gave up the memory of its parameters and buffers.

    Its tensors are sorted into:

    - variables, which the state holds: the parameters, the buffers, and the `drawn` tensors;
    - `constants`, the other plain tensor attributes, which stay in the module;
    - `derived` attributes, which were computed from variables or are views of them, and so go out of date;
    - `key_slots`, the buffers through which a step passes the examples' keys to each `core.nn.DropPath`.

    Attributes:
        module: In training mode. Its variables have their shapes, and read as NaN.
        params, buffers: The module's own tensor objects, by name.
        trainable: The names of the parameters that require gradients.
        drawn: The plain tensor attributes that the constructor draws at random. They count as buffers, since
            they must follow the seed and be saved.
        buffer_names: The names in a state's "buffers".
        attributes: A snapshot of the module's Python attributes.
        places: Every place that holds each variable or slot, so a tied tensor has several.
        names: A variable's own name for each of its aliases, in the module or in `state_dict()`.
        saved_names: The variables that are in `state_dict()`.
        extra_keys: The keys of `state_dict()` that are not variables, such as extra state.
        unsaved: The initial values of the buffers that `state_dict()` leaves out.
        default_dtype: Torch's default when the module was built. Its code runs with that, whatever it is now.
        has_gradient_hooks: Whether the constructor registered a backward hook on any parameter or layer.
        loans: How many loans of the module are open.
        lazy_layers: The layers, with their classes, that no first pass has sized.
        borrowed: Whether `make` returns layers that it did not build, such as a backbone that was loaded
            once. Those keep their values.
    """

    @outside_transforms()
    def __init__(self, make: Make, first_pass: FirstPass | None = None) -> None:
        self.make = make
        self.default_dtype = torch.get_default_dtype()
        self.first_pass = first_pass

        # A throwaway instance from another seed shows which tensors are random, and which outlive it.
        other = build(make, _OTHER_KEY, self.default_dtype, first_pass)
        other_refs = [weakref.ref(tensor) for tensor in tensors_of(other).values()]
        other_values = _plain_tensors(other) | _non_persistent_buffers(other)
        del other

        self.module = build(make, _KEY, self.default_dtype, first_pass)
        surviving_ids = {id(ref()) for ref in other_refs}
        self._borrowed_ids = surviving_ids & set(map(id, tensors_of(self.module).values()))
        self.borrowed = bool(self._borrowed_ids)
        self.has_gradient_hooks = has_backward_hooks(self.module)
        self.has_scripted_layers = any(isinstance(x, torch.jit.ScriptModule) for x in self.module.modules())
        paths = [path for path, x in self.module.named_modules() if isinstance(x, DropPath) and x.rate > 0]
        self.key_slots = [f"{path}.example_keys" if path else "example_keys" for path in paths]
        self.params: Params = dict(self.module.named_parameters())
        self.trainable = [name for name, param in self.params.items() if param.requires_grad]
        self._dtype = next((param.dtype for param in self.params.values()), None)
        # Sparse buffers, such as a graph's adjacency, cannot be saved. They count as constants.
        self.buffers = {name: x for name, x in self.module.named_buffers() if x.layout == torch.strided}
        self._check_tensors()
        self.lazy_layers = {
            layer: type(layer)
            for layer in self.module.modules()
            if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params()
        }

        plain = _plain_tensors(self.module)
        self.drawn = {
            name: x
            for name, x in plain.items()
            if name in other_values and not same_values(x, other_values[name])
        }
        self._locate_tensors(plain)
        self._name_variables()
        self._independent_of_seed = {
            name
            for name, x in self.unsaved.items()
            if name in other_values and same_values(x, other_values[name])
        }
        self._free_weights()
        self.loans = 0
        self._converted_constants: dict[tuple[torch.device, torch.dtype], dict[Place, Any]] = {}

    @staticmethod
    def of(make: "Make | Blueprint") -> "Blueprint":
        """A model function's blueprint. That builds the model twice, so pass a task's if there is one."""
        return make if isinstance(make, Blueprint) else Blueprint(make)

    def _check_tensors(self) -> None:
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

    def _locate_tensors(self, plain: Params) -> None:
        """Sorts the places that hold tensors into `places`, `derived` and `constants`."""
        self.attributes = Attributes(self.module)
        name_by_id = {id(tensor): name for name, tensor in (self.params | self.buffers | self.drawn).items()}
        self.places: dict[str, list[Place]] = {name: [] for name in name_by_id.values()}
        self.constants: dict[Place, Any] = {}
        self.derived: list[Place] = []
        for place, value in self.attributes.recorded():
            if id(value) in name_by_id:
                self.places[name_by_id[id(value)]].append(place)
            elif isinstance(value, Tensor) and value.layout == torch.strided and place.name not in plain:
                self.derived.append(place)
            elif is_tensor_like(value) and not any(id(x) in name_by_id for x in pytree.tree_leaves(value)):
                self.constants[place] = value

    def _name_variables(self) -> None:
        """Relates the variables' names to their aliases, and to the keys of `state_dict()`."""
        tensors = self.params | self.buffers | self.drawn
        variables = {name: x for name, x in tensors.items() if name not in self.key_slots}
        name_by_id = {id(tensor): name for name, tensor in variables.items()}
        saved = self.module.state_dict(keep_vars=True)
        aliases = {
            **dict(self.module.named_parameters(remove_duplicate=False)),
            **dict(self.module.named_buffers(remove_duplicate=False)),
            **self.drawn,
            **saved,
        }
        self.names = {alias: name_by_id[id(x)] for alias, x in aliases.items() if id(x) in name_by_id}
        self.extra_keys = [key for key, value in saved.items() if id(value) not in name_by_id]
        self.saved_names = {self.names[key] for key in saved if key in self.names}
        self.buffer_names = [name for name in variables if name not in self.params]
        self.unsaved = {
            name: variables[name].detach().clone()
            for name in self.buffer_names
            if name not in self.saved_names and not is_lazy(variables[name])
        }

    def _free_weights(self) -> None:
        for tensor in tensors_of(self.module).values():
            is_dense = not is_lazy(tensor) and tensor.layout == torch.strided
            if is_dense and id(tensor) not in self._borrowed_ids:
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
        module = build(self.make, key, self.default_dtype, self.first_pass)
        return copy.deepcopy(module) if self.borrowed else module

    def shapes(self) -> Variables:
        """The variables as meta tensors."""
        unsized = lazy_names(self.module)
        if unsized:
            raise UnsupportedModule(
                f"The model's {unsized[0]} is lazy, and takes its size from a task's example batch. "
                "Use init_state(task), or give the layer its input size."
            )
        buffers = self.buffers | self.drawn
        variables = {"params": self.params, "buffers": {name: buffers[name] for name in self.buffer_names}}
        return tree.map_leaves(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), variables)

    def slots(self, example_keys: Tensor | None) -> Params:
        """The keys [B] of each of `key_slots`, from the examples' keys [B]."""
        if example_keys is None or not self.key_slots:
            return {}
        by_layer = rng.fold_each(rng.fold(example_keys, "model"), self.key_slots)
        return dict(zip(self.key_slots, host_copies.unbind(by_layer), strict=True))

    def rebuilds(self, name: str, tensor: Tensor) -> bool:
        """Whether every new instance has this value for a buffer that `state_dict()` leaves out."""
        if name not in self._independent_of_seed:
            return False
        return bool(same_values(tensor.cpu(), self.unsaved[name].to(tensor.dtype)))

    def constants_for(self, like: Tensor) -> dict[Place, Any]:
        """The constants on the device of a parameter, and in its dtype if that is not the constructor's."""

        def convert(tensor: Tensor) -> Tensor:
            are_floats = tensor.is_floating_point() and like.is_floating_point()
            dtype = like.dtype if are_floats and tensor.dtype == self._dtype else None
            return tensor.detach().to(like.device, dtype)

        target = (like.device, like.dtype)
        if target not in self._converted_constants:
            with outside_transforms():
                self._converted_constants[target] = pytree.tree_map_only(Tensor, convert, self.constants)
        return self._converted_constants[target]
