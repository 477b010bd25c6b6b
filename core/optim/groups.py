"""A transform for each group of parameters, as optax's `partition` has."""

from collections.abc import Callable, Mapping

import torch

from core.errors import InvalidArgument, abridge
from core.optim.rules import Rule
from core.optim.schedules import Clock
from core.optim.transforms import Transform
from core.tree import Params, Tree


def partition(groups: Mapping[str, tuple[Rule, Transform]]) -> Transform:
    """Updates the parameters that each rule picks with that rule's transform, which has its own state.

    Each trainable parameter must be in exactly one group. A step reports each group's rate as "lr_<name>". An
    update that has no gradient of a group leaves that group's state alone.

    Args:
        groups: (rule, transform) by the group's name.
    """
    for name in groups:
        if not name.isidentifier():
            raise InvalidArgument(f"A group's name is made of letters, digits and _, unlike {name!r}.")

    def init(params: Params) -> Tree:
        members = {name: rule(params) for name, (rule, _) in groups.items()}
        _check_members(members, params)
        states = {
            name: {
                "mask": {member: torch.tensor(True) for member in members[name]},
                "state": transform.init({member: params[member] for member in members[name]}),
            }
            for name, (_, transform) in groups.items()
        }
        return {"groups": states}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        results: Params = {}
        changed: Tree = {}
        for name, (_, transform) in groups.items():
            own = state["groups"][name]
            chosen = {member: x for member, x in updates.items() if member in own["mask"]}
            if chosen:
                chosen, inner = transform.update(chosen, own["state"], params, clock)
                results |= chosen
                changed[name] = own | {"state": inner}
        return results, state | {"groups": changed}

    vars(update)["groups"] = {name: transform for name, (_, transform) in groups.items()}
    transforms = [transform for _, transform in groups.values()]
    return Transform(
        init, update, all(x.leafwise for x in transforms), all(x.elementwise for x in transforms)
    )


def _check_members(members: Mapping[str, list[str]], params: Params) -> None:
    owners: dict[str, list[str]] = {name: [] for name in params}
    for group, names in members.items():
        if not names:
            raise InvalidArgument(f"The optimiser's group {group!r} has no trainable parameter.")
        for name in dict.fromkeys(names):
            owners[name].append(group)
    if orphans := [name for name, found in owners.items() if not found]:
        raise InvalidArgument(
            f"No group of the optimiser has {abridge(orphans)}. Add a group for what is left, whose rule is "
            "optim.other_than(...), or freeze it."
        )
    if shared := [f"{name} (in {' and '.join(found)})" for name, found in owners.items() if len(found) > 1]:
        raise InvalidArgument(f"A parameter belongs in one group of the optimiser, unlike {abridge(shared)}.")


def members(state: Tree) -> dict[str, list[str]]:
    """The parameters of each group of a partition's state."""
    return {name: list(group["mask"]) for name, group in state.get("groups", {}).items()}


def elementwise_names(optimizer: Transform, params: Params) -> list[str]:
    """The parameters that the optimiser could be given any slice of."""
    if optimizer.elementwise:
        return list(params)
    groups = getattr(optimizer.update, "groups", {})
    found = members(optimizer.init(params)) if groups else {}
    own = {name: {member: params[member] for member in found[name]} for name in groups}
    return [
        member for name, transform in groups.items() for member in elementwise_names(transform, own[name])
    ]


def current_rates(state: Tree, label: str = "lr") -> Params:
    """The rates last used: "lr" for an optimiser's own, and "lr_<name>" for each group's."""
    rates = {label: state["rate"]["current"]} if "rate" in state else {}
    for name, group in state.get("groups", {}).items():
        rates |= current_rates(group["state"], f"{label}_{name}")
    return rates


def with_rates(state: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """The state with `change` applied to the entry of its rate or, if it has none, to each group's."""
    if "rate" in state:
        return state | {"rate": change(state["rate"])}
    if "groups" not in state:
        return state
    groups = {name: x | {"state": with_rates(x["state"], change)} for name, x in state["groups"].items()}
    return state | {"groups": groups}
