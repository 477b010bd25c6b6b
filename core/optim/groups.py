"""A transform for each group of parameters, as optax's `partition` has."""

from collections.abc import Callable, Mapping

import torch

from core.errors import InvalidArgument, abridge
from core.optim.rules import Rule
from core.optim.schedules import Clock
from core.optim.transforms import Stage, Transform, chain, link, stages_of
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
    transforms = {name: chain(transform) for name, (_, transform) in groups.items()}

    def init(params: Params) -> Tree:
        members_by_group = {name: rule(params) for name, (rule, _) in groups.items()}
        _check_members(members_by_group, params)
        states = {}
        for name, transform in transforms.items():
            names = members_by_group[name]
            mask = {member: torch.tensor(True) for member in names}
            states[name] = {
                "mask": mask,
                "state": transform.init({member: params[member] for member in names}),
            }
        return {"groups": states}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        new_updates: Params = {}
        new_groups: Tree = {}
        for name, transform in transforms.items():
            group = state["groups"][name]
            group_updates = {member: x for member, x in updates.items() if member in group["mask"]}
            if group_updates:
                group_updates, group_state = transform.update(group_updates, group["state"], params, clock)
                new_updates |= group_updates
                new_groups[name] = group | {"state": group_state}
        return new_updates, state | {"groups": new_groups}

    return link(
        init,
        update,
        Stage("groups", groups=transforms),
        leafwise=all(transform.leafwise for transform in transforms.values()),
        elementwise=all(transform.elementwise for transform in transforms.values()),
    )


def groups_of(optimizer: Transform) -> Mapping[str, Transform]:
    """Each group's transform, if the optimiser is a `partition`. Otherwise it is empty."""
    stages = stages_of(optimizer)
    return stages[0].groups if len(stages) == 1 else {}


def _check_members(members_by_group: Mapping[str, list[str]], params: Params) -> None:
    owners: dict[str, list[str]] = {name: [] for name in params}
    for group, names in members_by_group.items():
        if not names:
            raise InvalidArgument(f"The optimiser's group {group!r} has no trainable parameter.")
        for name in dict.fromkeys(names):
            owners[name].append(group)
    orphans = [name for name, groups in owners.items() if not groups]
    if orphans:
        raise InvalidArgument(
            f"No group of the optimiser has {abridge(orphans)}. Add a group for what is left, whose rule is "
            "optim.other_than(...), or freeze it."
        )
    shared = [f"{name} (in {' and '.join(groups)})" for name, groups in owners.items() if len(groups) > 1]
    if shared:
        raise InvalidArgument(f"A parameter belongs in one group of the optimiser, unlike {abridge(shared)}.")


def members(state: Tree) -> dict[str, list[str]]:
    """The parameters of each group of a partition's state."""
    return {name: list(group["mask"]) for name, group in state.get("groups", {}).items()}


def elementwise_names(optimizer: Transform, params: Params) -> list[str]:
    """The parameters that the optimiser could be given any slice of."""
    if optimizer.elementwise:
        return list(params)
    groups = groups_of(optimizer)
    if not groups:
        return []
    members_by_group = members(optimizer.init(params))
    names = []
    for group, transform in groups.items():
        names += elementwise_names(transform, {name: params[name] for name in members_by_group[group]})
    return names


def current_rates(state: Tree, label: str = "lr") -> Params:
    """The learning rates last used: "lr" for an optimiser's own, and "lr_<name>" for each group's."""
    rates = {label: state["rate"]["current"]} if "rate" in state else {}
    for name, group in state.get("groups", {}).items():
        rates |= current_rates(group["state"], f"{label}_{name}")
    return rates


def with_rates(state: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """The state with `change` applied to its learning rate's entry or, if it has none, to each group's."""
    if "rate" in state:
        return state | {"rate": change(state["rate"])}
    if "groups" not in state:
        return state
    groups = {}
    for name, group in state["groups"].items():
        groups[name] = group | {"state": with_rates(group["state"], change)}
    return state | {"groups": groups}
