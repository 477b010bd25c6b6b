"""From the clips that were found to each stage's splits, with nothing both trained on and scored."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from core.data import Screen, Source, history, identity
from core.data.folders import FileList
from core.data.sampling import base_rows
from projects.parallelformer.data.source import Clips, sample_ids

_SUBJECT = re.compile(
    r"""S\d{3}C\d{3}P(\d{3})R\d{3}A\d{3}  # NTU RGB+D
    | (?<![a-z])a\d+_s(\d+)_[et]\d  # UTD-MHAD, Northwestern-UCLA and MSR Action3D
    | (?<![a-z])(?:subject|subj|participant|performer|person|patient|actor)[ _-]*(\d+)""",
    re.IGNORECASE | re.VERBOSE,
)


def subject_in(name: str) -> str:
    """The subject that a clip's name mentions, such as "subject 3", or ""."""
    match = _SUBJECT.search(name)
    return f"subject {int(next(filter(None, match.groups())))}" if match else ""


def with_subjects(splits: dict[str, Clips]) -> dict[str, Clips]:
    """Groups the clips by the subjects in their names, unless they have groups, or are all of one subject."""
    if any(clips.group_names is not None for clips in splits.values()):
        return splits
    grouped = {}
    subjects: set[str] = set()
    for split, clips in splits.items():
        names = np.full(len(clips.labels), "", object)
        names[clips.rows] = [subject_in(sample_id) for sample_id in sample_ids(clips)]
        subjects.update(names)
        grouped[split] = dataclasses.replace(clips, group_names=names)
    return grouped if len(subjects - {""}) > 1 else splits


def separated(splits: dict[str, Clips], screen: Screen, *, pretraining: bool) -> dict[str, Clips]:
    """The splits without leaks between them. Only pretraining's "train" keeps clips that have no label."""
    usable = {}
    for split, clips in splits.items():
        is_usable = (clips.class_labels() >= 0) | (pretraining and split == "train")
        screen.pass_over("clips without a class", map(clips.name, np.flatnonzero(~is_usable).tolist()))
        if is_usable.any():
            usable[split] = clips.only(is_usable)
    return {split: usable[split].only(base_rows(kept)[1]) for split, kept in screen.separate(usable).items()}


def is_training_set(clips: Clips, cache_dir: str) -> bool:
    """Whether a set without splits may be what the loaded weights were trained on."""
    past = history.current()
    if past.recognises:  # Such weights have nothing to tell their clips by.
        return past.overlap != "any"
    names = FileList(Path(), sample_ids(clips))
    return past.is_training_set(names, lambda: identity.of_inputs(clips.inputs(), cache_dir))


def for_pretraining(splits: dict[str, Clips]) -> dict[str, Source]:
    """All training clips, and the splits of the nearest-neighbour evaluation if there are labels for it.

    That looks up each validation or test clip among "neighbours", the labelled training clips.
    """
    if "train" not in splits:
        return {}
    train = splits["train"]
    neighbours = train.only(train.class_labels() >= 0)
    return {**splits, "neighbours": neighbours} if len(neighbours) and len(splits) > 1 else {"train": train}
