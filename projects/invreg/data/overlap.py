"""Keeps the people and pictures that are scored apart from those that are trained on.

This is `core.datasets.leaks` for splits whose examples are pairs. A .bin file, a RecordIO file and a list of
numbered images name nobody. There, a picture on both sides shows that its person is on both sides.
"""

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, Source, Subset, history
from core.datasets import leaks
from core.errors import UserError, abridge
from projects.invreg.data.faces import Faces, Files, PairList, PairLists, person

_ADVICE = "If the protocol means that, or they are other people of the same names, set data.overlap=groups."
_ANY = "To score them all the same, set data.overlap=any."


def separated(
    train: Faces | None, pair_lists: PairLists, options: ConfigDict, screen: Screen
) -> tuple[Source | None, PairLists]:
    """The faces without copies of scored pictures, and the pairs without pictures that loaded weights saw.

    A person on both sides is refused, and so is a pair in both val and test, unless `data.overlap` allows it.
    `options` are the config's `data`.
    """
    if options.overlap == "any" or not pair_lists:
        return train, pair_lists
    training_hashes = train.store.hashes(options.cache_dir) if train else np.zeros(0, np.uint64)
    is_copy = np.zeros(len(training_hashes), bool)
    kept: PairLists = {split: {} for split in pair_lists}
    pairs_of: dict[str, set[frozenset[int]]] = {"val": set(), "test": set()}
    for split, by_group in pair_lists.items():
        for group, pair_list in by_group.items():
            hashes = pair_list.store.hashes(options.cache_dir)[pair_list.pairs]
            pairs_of[split].update(map(frozenset, hashes.tolist()))
            copies = np.isin(training_hashes, hashes)
            is_seen = history.current().was_trained_on(hashes.ravel()).reshape(-1, 2)
            if options.overlap == "none":
                _check_people(train, split, pair_list, copies, is_seen)
            kept[split][group] = _unseen(pair_list, is_seen, f"{split}/{group}", screen)
            is_copy |= copies
    if shared := pairs_of["val"] & pairs_of["test"]:
        history.refuse(
            f"{len(shared)} test pairs are also validation pairs, which choose the best epoch. Give each "
            f"pair file or fold to only one of data.val_pairs and data.test_pairs. {_ANY}"
        )
    if train is None or not is_copy.any() or history.current().is_legacy:
        return train, kept
    if is_copy.all():
        raise UserError(f"The train split has nothing but copies of scored pictures. {_ANY}")
    screen.pass_over("training copies of scored examples", map(train.name, np.flatnonzero(is_copy).tolist()))
    return Subset(train, np.flatnonzero(~is_copy)), kept


def _check_people(
    train: Faces | None, split: str, pair_list: PairList, copies: np.ndarray, is_seen: np.ndarray
) -> None:
    """`copies` [N] marks the training pictures that are in the pairs, and `is_seen` [n, 2] the weights'."""
    is_named = pair_list.shown is not None
    people = set() if pair_list.shown is None else set(map(person, pair_list.shown))
    names = {"train": train.groups() if train else None, split: np.array(list(people), object)}
    leaks.check_groups(names, "people", _ADVICE)
    shared = [] if is_named else list(map(pair_list.store.name, np.unique(pair_list.pairs[is_seen])))
    if train and not (is_named and isinstance(train.store, Files)):
        shared += map(train.name, np.flatnonzero(copies).tolist())
    if shared:
        history.refuse(
            f"Pictures of {split} are trained on, and so are their people: {abridge(shared)}.\n"
            "If the protocol means to share people, set data.overlap=groups."
        )


def _unseen(pair_list: PairList, is_seen: np.ndarray, name: str, screen: Screen) -> PairList:
    if history.current().is_legacy:
        return pair_list
    is_leaked = is_seen[:, 0] | is_seen[:, 1]
    if len(set(pair_list.same[~is_leaked].tolist())) < 2:
        raise UserError(f"The weights were trained on a picture of nearly every pair of {name}. {_ANY}")
    numbers = (f"{name}, pair {row + 1}" for row in np.flatnonzero(is_leaked))
    screen.pass_over("pairs with a picture that the weights were trained on", numbers)
    return pair_list.where(~is_leaked)
