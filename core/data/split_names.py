"""Which names of files and folders stand for the splits, and for groups such as patients."""

import re
from collections.abc import Iterable

SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLIT_OF_ALIAS = {alias: split for split, aliases in SPLIT_ALIASES.items() for alias in aliases}
GROUP_FOLDER = re.compile(
    r"(patient|sub(ject)?|participant|person|case|video)[ _-]*(id)?[ _-]*\w?\d.*|group=.+", re.I
)
# From the widest to the narrowest: a patient's studies stay together if the patient's images do.
_GROUPS = "patient pid subject subj participant person group case video lesion study slide".split()
_ID = "(?:id|uid|uuid|instance_?uid|identifier|idx|index|no|nr|nbr|num|number|name|code|key|file|path|#)"
# After another word, as in age_group or has_lesion, it takes a word such as id to name one.
_GROUP_FIELD = re.compile(
    rf"(?:id_|source_|.+_(?=[a-z]+_id$)(?!group))?({'|'.join(_GROUPS)})s?[ _.-]*{_ID}?\.?", re.I
)


def group_fields(names: Iterable[str]) -> list[str]:
    """The names of columns or JSON fields that stand for groups, as patient_id does, widest first."""
    matches = filter(None, map(_GROUP_FIELD.fullmatch, names))
    ranked = sorted((_GROUPS.index(match[1].lower()), match.start(1) > 0, match[0]) for match in matches)
    return [name for _, _, name in ranked]


def split_named(name: str) -> str | None:
    """Which of "train", "val" and "test" a whole name such as "Validation" stands for, if any."""
    return _SPLIT_OF_ALIAS.get(name.lower())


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
