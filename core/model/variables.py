"""Conversions between a module and its variables: initialising, loading, saving and rebuilding."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from core import tree
from core.errors import InvalidArgument, abridge, suggest
from core.model.attributes import Attributes
from core.model.blueprint import Blueprint, Variables
from core.model.building import Make, build, tensors_of
from core.model.lazy_copies import copy_on_write, is_untouched, same_values
from core.model.loan import Loan
from core.model.transformed import Transformed
from core.tree import Params


def _own_tensors(blueprint: Blueprint, module: nn.Module) -> Params:
    """A new instance's tensors, under the names of the variables."""
    tensors = tensors_of(module)
    if blueprint.drawn:
        for place, value in Attributes(module).recorded():
            if place.name in blueprint.drawn:
                tensors[place.name] = value
    return {name: tensors[name] for name in (*blueprint.params, *blueprint.buffer_names)}


def initialize(
    make: Make | Blueprint, key: Tensor, parts: Mapping[str, Callable[[Tensor], Tensor]] | None = None
) -> Variables:
    """The parameters and buffers of a new module, on the CPU. Its initialisers draw from `key`.

    Args:
        parts: For sharded variables: the module's whole tensor → the part to keep. These functions run while
            torch's generator is still seeded from `key`.
    """
    blueprint = Blueprint.of(make)
    shapes = blueprint.shapes()
    tensors: Params = {}

    def keep(module: nn.Module) -> None:
        tensors.update(_own_tensors(blueprint, module))
        for name, take_part in (parts or {}).items():
            tensors[name] = take_part(tensors[name].detach())

    build(blueprint.make, key, blueprint.default_dtype, blueprint.first_pass, keep)

    def copied(names: Params) -> Params:
        # The module's own memory may be the user's, as with `nn.Embedding.from_pretrained`.
        return {
            name: tensors[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name in names
        }

    return {"params": copied(shapes["params"]), "buffers": copied(shapes["buffers"])}


def materialize(make: Make | Blueprint, variables: Variables) -> nn.Module:
    """An ordinary module in evaluation mode, holding a copy of `variables` in the constructor's dtypes."""
    given = variables["params"] | variables["buffers"]
    if tree.is_traced():
        raise InvalidArgument(
            "A module cannot hold tensors of torch.func. Make it outside, and use core.model.call."
        )
    blueprint = Blueprint.of(make)
    module = blueprint.new_module()
    for name, tensor in _own_tensors(blueprint, module).items():
        if is_lazy(tensor):
            tensor.materialize(given[name].shape)
        if name in given:
            _check_shape(name, given[name], tensor)
            tensor.data = torch.empty_like(tensor).copy_(given[name].detach())
    return module.eval()


def call(module: nn.Module, tensors: Params, /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)` in evaluation mode with some tensors replaced.

    It runs a teacher inside a loss, or a state's weights on validation data. The result is differentiable in
    `tensors`, running statistics included. They stay as they are, and every layer gets its own mode back.
    """
    was_training = module.training
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        copies = {name: copy_on_write(tensor) for name, tensor in tensors.items()}
        # Torch's batch norm has no derivative in its running statistics.
        buffers = [copies[name] for name, _ in module.named_buffers() if name in copies]
        is_transformed = not torch.compiler.is_compiling() and tree.is_differentiated(buffers)
        with Transformed() if is_transformed else contextlib.nullcontext():
            return functional_call(module.eval(), copies, args, kwargs)
    finally:
        module.train(was_training)  # A module may do more in `train` than set its flags.
        for layer, training in modes:
            layer.training = training


def _check_shape(name: str, given: Tensor, own: Tensor) -> None:
    if given.shape != own.shape:
        raise InvalidArgument(f"The weights' {name} is {list(given.shape)}, but should be {list(own.shape)}.")


def under_own_names(blueprint: Blueprint, tensors: Mapping[str, Tensor]) -> Params:
    """Tensors under the variables' names, whichever name of a tied tensor they have. Unknown names stay."""
    renamed: Params = {}
    for alias, tensor in tensors.items():
        name = blueprint.names.get(alias, alias)
        if name in renamed and not same_values(renamed[name], tensor):
            raise InvalidArgument(
                f"The model ties {alias} to {name}, but the weights have two values for them."
            )
        if alias in blueprint.names or alias not in blueprint.extra_keys:
            renamed[name] = tensor
    return renamed


def overwrite(blueprint: Blueprint, variables: Variables, weights: Mapping[str, Tensor]) -> None:
    """Copies `weights` into `variables` in place. Missing keys are allowed, and unexpected ones are not."""
    own = variables["params"] | variables["buffers"]
    given = under_own_names(blueprint, weights)
    unknown = [name for name in given if name not in own]
    if unknown:
        raise InvalidArgument(f"The model has no tensor named {abridge(unknown)}.{suggest(unknown[0], own)}")
    for name, tensor in given.items():
        _check_shape(name, tensor, own[name])
        own[name].copy_(tensor.detach())


def as_saved(blueprint: Blueprint, variables: Variables) -> tuple[Params, Params]:
    """What a weights file holds, on the CPU.

    Returns:
        The tensors of the module's `state_dict()`; and the variables outside it that a new module would not
        rebuild by itself, such as a non-persistent buffer that training has changed.
    """
    # Each gets an object of its own. Two variables are not tied just because a hook gave them one tensor.
    variables = {"params": variables["params"], "buffers": variables["buffers"]}
    variables = tree.map_leaves(lambda x: x.detach().cpu(), variables)
    given = variables["params"] | variables["buffers"]
    loan = Loan(blueprint, variables, training=True)
    with loan.filled({}):
        state_dict = loan.module.state_dict()

    saved = {}
    first_keys: dict[str, str] = {}
    for key, value in state_dict.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            continue
        name = blueprint.names.get(key, "")
        # The variable itself where possible: writing a lazy copy to a file would make it a real one.
        is_variable = name in given and is_untouched(value, given[name])
        saved[key] = given[name] if is_variable else value
        # The names of a tied tensor get one object, which a file then stores once.
        first = first_keys.setdefault(name, key) if name else key
        if first != key and saved[first] is not saved[key] and same_values(saved[first], value):
            saved[key] = saved[first]
    others = {
        name: tensor
        for name, tensor in given.items()
        if name not in blueprint.saved_names and not blueprint.rebuilds(name, tensor)
    }
    return saved, others
