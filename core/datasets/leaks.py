"""Keeps the splits that the data came with apart, so that nothing is scored that was also trained on.

A source takes part through its optional `inputs()` and `groups()`.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from core.data import history, identity
from core.data.environments import UNKNOWN, environments_of
from core.data.file_list import FileList
from core.data.sampling import base_rows
from core.data.source import Data, Source, Subset, is_scored, name_of
from core.datasets.cells import plain
from core.errors import UserError, abridge

_MOST_RECORDED = 8_000_000  # That is 75 MB, and a safetensors header takes 100.
_ANY = "To score them all the same, set data.overlap=any."
_GROUPS = (
    "If the protocol means that, set data.overlap=groups. If they are no groups, data.group_column=none."
)


def separated(
    splits: Mapping[str, Source], overlap: str, cache_dir: str, pass_over: Callable[[str, list[str]], None]
) -> dict[str, Source]:
    """The splits without scored examples that loaded weights have seen, or training copies of scored ones.

    Args:
        overlap: `data.overlap`. Unless it allows that, a group in two splits is refused.
        pass_over: Is told what was left out, and the examples' names.
    """
    splits = dict(splits)
    if overlap == "any":
        return splits
    past = history.current()
    identities = {}
    for name, source in splits.items():
        found = identity.of_source(source, cache_dir) if hasattr(base_rows(source)[0], "inputs") else None
        if found is not None:
            identities[name] = found

    def leave_out(name: str, is_leaked: np.ndarray, what: str) -> None:
        if is_leaked.all():
            raise UserError(f"The {name} split has nothing but {what}. {_ANY}")
        if is_leaked.any():
            pass_over(what, [name_of(splits[name], row) for row in np.flatnonzero(is_leaked).tolist()])
            splits[name] = Subset(splits[name], np.flatnonzero(~is_leaked))
            identities[name] = identities[name][~is_leaked]

    scored = [name for name in identities if is_scored(name)]
    for name in scored:
        leave_out(name, past.was_trained_on(identities[name]), "examples that the weights were trained on")
    # "val" counts as fitted too, since it chooses the best epoch.
    fitted_splits = [name for name in identities if name == "val" or name not in scored]
    for fitted, name in itertools.product(fitted_splits, scored):
        if fitted == name:
            continue
        is_copy = np.isin(identities[fitted], identities[name])
        role = "validation" if fitted == "val" else "training"
        if not past.is_legacy:
            leave_out(fitted, is_copy, f"{role} copies of scored examples")
        elif is_copy.any():
            history.refuse(f"{is_copy.sum():,} {role} examples have a copy in the {name} split.")
    if overlap == "none":
        check_groups({name: identity.groups_of(source) for name, source in splits.items()})
    return splits


def check_groups(
    groups: Mapping[str, np.ndarray | None], kind: str = "groups", advice: str = _GROUPS
) -> None:
    """Refuses a group that is in a scored split and in another, or that loaded weights were trained on.

    Args:
        groups: Each split's group names.
        kind, advice: What messages call the groups, and the sentence that names the key.
    """
    names = {split: set(map(str, found)) - {""} for split, found in groups.items() if found is not None}
    for first, second in itertools.combinations(names, 2):
        shared = sorted(names[first] & names[second])
        if shared and (is_scored(first) or is_scored(second)):
            history.refuse(f"{first} and {second} share {len(shared)} {kind}: {abridge(shared)}.\n{advice}")
    past = history.current()
    for split in filter(is_scored, names):
        ordered = sorted(names[split])
        seen = list(itertools.compress(ordered, past.was_trained_on_groups(identity.of_names(ordered))))
        if seen:
            history.refuse(
                f"The weights were trained on {len(seen)} {kind} of {split}: {abridge(seen)}.\n{advice}"
            )


def as_recorded(environment: str) -> str:
    """An environment's name in a record, where it must not be taken for a group's."""
    return f"environment {plain(environment)}"


def record_of(data: Data, earlier: str, cache_dir: str = "") -> str | None:
    """An `earlier` record with the training split added: its examples, groups and environments.

    None says that this is not known, since the examples have no identities.
    """
    if data.generated or data.self_supervised:
        return earlier
    train = data.splits["train"]
    base, _ = base_rows(train)
    # A benchmark's files are many, and its splits are fixed.
    is_costly = data.benchmark and hasattr(base, "inputs") and isinstance(base.inputs(), FileList)
    found = [None if is_costly or len(train) > _MOST_RECORDED else identity.of_source(train, cache_dir)]
    groups = identity.groups_of(train)
    if groups is not None:
        found.append(identity.of_names(set(map(str, groups)) - {""}))
    numbers = environments_of(train) if "environments" in data.spec else None
    if numbers is not None:
        names = [data.spec["environments"][number] for number in np.unique(numbers) if number != UNKNOWN]
        found.append(identity.of_names(map(as_recorded, names)))
    known = [each for each in found if each is not None]
    return history.encode_record(np.concatenate(known), earlier) if known else None
