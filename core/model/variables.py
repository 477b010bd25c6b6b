"""Between a module and its variables: new ones, those under other names, and an ordinary module again."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from core import tree
from core.errors import InvalidArgument, abridge, suggest
from core.model.attributes import Attributes
from core.model.blueprint import Blueprint, Variables, same_values
from core.model.building import Make, build, tensors_of
from core.model.loan import Loan, copy_on_write, is_untouched
from core.tree import Params


def _own_tensors(blueprint: Blueprint, module: nn.Module) -> Params:
    """A new instance's tensors, under the names of the variables."""
    tensors = tensors_of(module)
    if blueprint.drawn:
        tensors |= {p.name: x for p, x in Attributes(module).recorded() if p.name in blueprint.drawn}
    return {name: tensors[name] for name in (*blueprint.params, *blueprint.buffer_names)}


def initialize(
    make: Make | Blueprint, key: Tensor, parts: Mapping[str, Callable[[Tensor], Tensor]] | None = None
) -> Variables:
    """The variables of a new module, whose own initialisers draw from `key`.

    Args:
        parts: For some variables, what to keep of the module's tensor. They may go on drawing from `key`.
    """
    blueprint = Blueprint.of(make)
    shapes, tensors = blueprint.shapes(), {}

    def keep(module: nn.Module) -> None:
        tensors.update(_own_tensors(blueprint, module))
        tensors.update({name: part(tensors[name].detach()) for name, part in (parts or {}).items()})

    build(blueprint.make, key, blueprint.first_pass, keep)

    def copied(names: Params) -> Params:
        # The module's own memory may be the user's, as with `nn.Embedding.from_pretrained`.
        return {
            n: tensors[n].detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for n in names
        }

    return {"params": copied(shapes["params"]), "buffers": copied(shapes["buffers"])}


def materialize(make: Make | Blueprint, variables: Variables) -> nn.Module:
    """An ordinary module in evaluation mode, holding a copy of `variables` in the constructor's dtypes."""
    blueprint = Blueprint.of(make)
    module, given = blueprint.new_module(), variables["params"] | variables["buffers"]
    for name, tensor in _own_tensors(blueprint, module).items():
        if is_lazy(tensor):
            tensor.materialize(given[name].shape)
        if name in given:
            _check_shape(name, given[name], tensor)
            tensor.data = torch.empty_like(tensor).copy_(given[name].detach())
    return module.eval()


def call(module: nn.Module, tensors: Params, /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)` in evaluation mode with some tensors replaced: a teacher inside a loss.

    Every layer gets its own mode back, and `tensors` stay as they are.
    """
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        copies = {name: copy_on_write(tensor) for name, tensor in tensors.items()}
        return functional_call(module.eval(), copies, args, kwargs)
    finally:
        module.train(modes[0][1])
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
    """Copies `weights` into new variables. Each must have the name and shape of one of them."""
    own = variables["params"] | variables["buffers"]
    given = under_own_names(blueprint, weights)
    if unknown := [name for name in given if name not in own]:
        raise InvalidArgument(f"The model has no tensor named {abridge(unknown)}.{suggest(unknown[0], own)}")
    for name, tensor in given.items():
        _check_shape(name, tensor, own[name])
        own[name].copy_(tensor.detach())


def as_saved(blueprint: Blueprint, variables: Variables) -> tuple[Params, Params]:
    """The tensors of the module's `state_dict()`, and the other variables that a new one would lack."""
    variables = tree.map_leaves(Tensor.cpu, {"params": variables["params"], "buffers": variables["buffers"]})
    loan = Loan(blueprint, variables, blueprint.slots(None, None), training=True)
    with loan.filled({}):
        saved = {name: x for name, x in loan.module.state_dict().items() if isinstance(x, Tensor)}
    # The variables themselves where possible: writing a lazy copy to a file would make it a real one.
    given = variables["params"] | variables["buffers"]
    saved = {
        name: given[own] if (own := blueprint.names.get(name)) in given and is_untouched(x, given[own]) else x
        for name, x in saved.items()
        if x.layout == torch.strided
    }
    others = {
        name: tensor
        for name, tensor in (variables["params"] | variables["buffers"]).items()
        if name not in blueprint.saved_names and not blueprint.rebuilds(name, tensor)
    }
    return saved, others
