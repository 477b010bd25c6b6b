"""Any optimiser of torch's kind as a pure transform."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import distributed, rng, tree
from core.errors import InvalidArgument, first_line
from core.optim.schedules import Clock, Schedule, constant
from core.optim.transforms import Stage, Transform, link, scale_by_rate, updated
from core.torch_internals import outside_transforms, pytree
from core.tree import Params, Tree

Make: TypeAlias = Callable[[list[Tensor]], torch.optim.Optimizer]
Slots: TypeAlias = dict[str, Params]
"""Each parameter's entries in `Optimizer.state`, by its name."""
_TRIAL_STEPS = 12
_TRIAL_SIDE = 130  # Some optimisers factor their state only from 128 on.
_TRIAL_SHAPES = ((128, 128), (8, 16, 8, 16))  # Some couple the values of a convolution's kernel alone.
_TRIAL_KEY = rng.key(0, "optimiser")


def from_torch(cls: Callable[..., Any], schedule: Schedule = constant, **arguments: Any) -> Transform:
    """The transform that does what `cls(params, **arguments)` does, with a schedule on its learning rate.

    Each update builds the optimiser on copies of the parameters and of its state, and takes one step. That
    waits for a GPU, and cannot be differentiated or vmapped. A few trial steps on a small matrix refuse an
    optimiser that needs a closure, or whose state is not all tensors in `Optimizer.state`.

    >>> rmsprop = from_torch(torch.optim.RMSprop, lr=0.01, momentum=0.9)
    """
    label = getattr(cls, "__name__", "The optimiser")
    if arguments.get("lr"):
        arguments["lr"] = float(arguments["lr"])
    make = functools.partial(cls, **arguments)
    lr, is_elementwise, draws = _examine(make, label)
    rate = scale_by_rate(lr, schedule)

    def init(params: Params) -> Tree:
        if draws and distributed.world_size() > 1:
            raise InvalidArgument(f"{label} draws random numbers, so the processes' weights would differ.")
        # torch makes its state in the first step, and `update` lets it. This step shows the shapes and, on
        # zeros, the initial values, which a `Sampled` parameter needs for the slices that it chooses later.
        real = {name: x for name, x in params.items() if not x.is_meta}
        grads = tree.map_leaves(torch.zeros_like if is_elementwise else torch.ones_like, real)
        start = grads if is_elementwise else real
        with rng.seeded(_TRIAL_KEY):
            slots = _step(make, label, start, grads, {}, lr, lr)[1] if real else {}
        slots = tree.map_leaves(torch.nan_to_num if is_elementwise else torch.zeros_like, slots)
        started = {name: torch.tensor(False) for name in params}
        return {"torch": {"started": started, "slots": _transposed(slots)}} | rate.init(params)

    def update(grads: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        if tree.is_traced() or tree.is_differentiated(grads, params, state):
            raise InvalidArgument(
                f"{label} works in place, so it cannot be differentiated, vmapped or traced."
            )
        _, state = rate.update({}, state, params, clock)
        entry = state["torch"]
        before = _transposed(entry["slots"])
        are_started = torch.stack([entry["started"][name] for name in grads]).tolist()
        given = {name: before.get(name, {}) for name in itertools.compress(grads, are_started)}
        old = {name: params[name] for name in grads}
        new, slots = _step(make, label, old, grads, given, lr, float(state["rate"]["current"]))
        for name, own in slots.items():
            like = before.get(name, {})
            if {key: x.shape for key, x in own.items()} != {key: x.shape for key, x in like.items()}:
                raise InvalidArgument(f"{label}'s state for {name} has changed its entries or their shapes.")
            slots[name] = {key: x.to(like[key]).contiguous() for key, x in own.items()}
        started = {name: torch.ones_like(entry["started"][name]) for name in grads}
        changes = {name: new[name].sub_(x) for name, x in old.items()}
        return changes, updated(state, "torch", started=started, slots=_transposed(slots))

    return link(init, update, Stage(), leafwise=False, elementwise=is_elementwise)


def _transposed(nested: dict[str, Params]) -> dict[str, Params]:
    """Swaps the two levels of keys. A state has the parameters' names last, and torch has them first."""
    swapped: dict[str, Params] = {}
    for outer, entries in nested.items():
        for inner, x in entries.items():
            swapped.setdefault(inner, {})[outer] = x
    return swapped


def _step(
    make: Make, label: str, params: Params, grads: Params, slots: Slots, base: float, lr: float
) -> tuple[Params, Slots]:
    """The parameters and the state after one step of a new optimiser. The arguments stay as they are."""
    leaves = {name: torch.nn.Parameter(x.detach().clone()) for name, x in params.items()}
    try:
        optimizer = make(list(leaves.values()))
    except ValueError as error:
        raise InvalidArgument(
            f"{label}: {first_line(error)}\nGive it only some, with optim.partition."
        ) from error
    counts_on_host = not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
    for name, leaf in leaves.items():
        leaf.grad = grads[name].clone()  # Some optimisers write to it.
        if name in slots:
            optimizer.state[leaf] = {
                key: x.to("cpu" if key == "step" and counts_on_host else x.device, copy=True)
                for key, x in slots[name].items()
            }
    for group in optimizer.param_groups:
        # A group that has a rate of its own keeps its ratio to the first.
        group["lr"] = lr if group["lr"] == base else group["lr"] * lr / base
    settings = _settings(optimizer)
    optimizer.step()

    strays = [name for name, value in _settings(optimizer).items() if settings.get(name) != value]
    strays += [f"state[{key!r}]" for key in optimizer.state if not isinstance(key, Tensor)]
    found: Slots = {}
    for name, leaf in leaves.items():
        found[name] = {key: x for key, x in optimizer.state.get(leaf, {}).items() if x is not None}
        strays += [f"state[p][{key!r}]" for key, x in found[name].items() if not isinstance(x, Tensor)]
    if strays:
        raise InvalidArgument(
            f"{label} keeps state outside its parameters' tensors, in {strays[0]}, which a checkpoint would "
            "miss.\nHave it keep each value as a tensor in `self.state[p]`."
        )
    return tree.map_leaves(Tensor.detach, leaves), tree.map_leaves(Tensor.detach, found)


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """The text of its attributes and its groups' settings, which a step should not change."""
    values = {
        f"self.{name}": x for name, x in vars(optimizer).items() if name not in ("state", "param_groups")
    }
    for group in optimizer.param_groups:
        values |= {f"param_groups[{name!r}]": x for name, x in group.items() if name != "params"}
    # torch's own optimisers note with a private flag that they have checked their arguments.
    values = {name: x for name, x in values.items() if not (name.startswith("self._") and type(x) is bool)}
    return {name: repr(pytree.tree_map_only(Tensor, id, x)) for name, x in values.items()}


@outside_transforms()
def _examine(make: Make, label: str) -> tuple[float, bool, bool]:
    """Its base rate; whether it treats each value of a parameter alone; and whether it draws at random."""
    start, *draws_of_steps = rng.normal(_TRIAL_KEY, (1 + _TRIAL_STEPS, _TRIAL_SIDE, _TRIAL_SIDE)).double()
    # Some are large enough to set off any clipping.
    gradients = [x * 100 ** (number % 3) for number, x in enumerate(draws_of_steps)]

    def rebuilt(part: Callable[[Tensor], Tensor]) -> tuple[Tensor, Params]:
        params: Params = {"": part(start)}
        slots: Slots = {}
        with rng.seeded(_TRIAL_KEY):
            for gradient in gradients:
                params, slots = _step(make, label, params, {"": part(gradient)}, slots, lr, lr)
        return params[""], slots[""]

    leaf = torch.nn.Parameter(start.clone())
    with rng.seeded(_TRIAL_KEY):
        generator = torch.get_rng_state()
        try:
            optimizer = make([leaf])
            lr = float(optimizer.param_groups[0]["lr"])
            for gradient in gradients:
                leaf.grad = gradient.clone()
                optimizer.step()
        except (TypeError, ValueError, RuntimeError, KeyError, AssertionError) as error:
            raise InvalidArgument(
                f"{label} must step on dense gradients, with a number as `lr` and no closure: "
                + first_line(error)
            ) from error
        draws = not torch.get_rng_state().equal(generator)
    whole, slots = rebuilt(lambda x: x)
    if not torch.allclose(whole, leaf, rtol=1e-13, atol=1e-13, equal_nan=True):
        raise InvalidArgument(f"{label} keeps state outside `self.state`, which a checkpoint would miss.")

    def corner_agrees(shape: tuple[int, ...]) -> bool:
        corner, _ = rebuilt(lambda x: x[2:, 2:].reshape(shape))
        return torch.allclose(corner, whole[2:, 2:].reshape(shape), rtol=1e-13, atol=1e-13)

    are_shaped_alike = all(x.shape in (whole.shape, ()) for x in slots.values())
    return lr, are_shaped_alike and all(map(corner_agrees, _TRIAL_SHAPES)), draws
