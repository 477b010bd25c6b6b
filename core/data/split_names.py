"""Which names of files and folders stand for the splits, and for groups such as patients."""

import re
from collections.abc import Iterable

SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}
GROUP_FOLDER = re.compile(r"(patient|subject|participant|person|case|video)[ _-]*(id)?[ _-]*\w?\d.*", re.I)


def split_named(name: str) -> str | None:
    """Which of "train", "val" and "test" a whole name such as "Validation" stands for, if any."""
    for split, aliases in SPLIT_ALIASES.items():
        if name.lower() in aliases:
            return split
    return None


def words_of(name: str) -> list[str]:
    """A name's runs of letters, in lower case."""
    return re.findall(r"[a-z]+", name.lower())


def split_in_name(name: str) -> str | None:
    """The one split that a word in a name stands for, as in seg_train, testset or train-0001.tar."""
    splits = {split_named(word.removesuffix("set")) for word in words_of(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def splits_among(folders: Iterable[str]) -> dict[str, str]:
    """The names that stand for splits, each with its split.

    A name that only mentions a split, such as seg_train, counts if no exact name has that split, and if
    there is then both a training split and another.
    """
    exact = {}
    mentions = {}
    for name in folders:
        named = split_named(name)
        mentioned = split_in_name(name)
        if named:
            exact[name] = named
        elif mentioned:
            mentions[name] = mentioned
    combined = {name: split for name, split in mentions.items() if split not in exact.values()} | exact
    splits = set(combined.values())
    return combined if "train" in splits and len(splits) > 1 else exact
