"""The manifest, and the config keys that settle how files and tables become one."""

import codecs
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from core.config import Key, at_least, one_of, require
from core.data.file_list import FileList

SPLITS = ("train", "val", "test")
HARMLESS_KEYS = ("data.any_class_name",)
"""For `Project.harmless_keys`."""


def options() -> dict[str, dict[str, Key]]:
    """The keys, as a section for `core.config.extended`."""
    data = {
        "ignore": Key((), "Patterns of files and folders in data.root that are no part of the data."),
        "label_level": Key(0, "Which level of folders has the labels, from 1. 0: the first, with a check."),
        "any_class_name": Key(False, "A name like test, unknown or part_1 is a class like any other."),
        "label_spelling": Key("", "Names like Cat and cat: merge into one class, or keep as two."),
        "class_order": Key((), "For weights that only number their classes: the names in order, or sorted."),
        "table": Key("", "The table of labels, such as a manifest.csv; several with commas. Empty: found."),
        "encoding": Key("", "That of tables, such as cp932. Empty: UTF-8, UTF-16 or Windows-1252."),
        "file_column": Key("", "The table's column of files. Empty: a usual one, such as file or id."),
        "label_columns": Key((), "The column of labels, or a 0/1 column for each class. Empty: found."),
        "label_separator": Key(
            "", "Between a cell's labels: a character, space, comma or none. Empty: found."
        ),
        "multi_label": Key(placeholder(bool), "Whether an example may have several labels. Unset: as found."),
        "uncertain_labels": Key("", "In 0/1 columns, −1 is negative or positive. An empty cell is then 0."),
        "split_column": Key("", "The column of splits, or none. Empty: found."),
        "group_column": Key("", "The column of groups, which stay on one side, or none. Empty: found."),
    }
    return {"data": data}


def check_options(config: ConfigDict) -> None:
    """Raises a `UserError` for an invalid value of any of those keys."""
    at_least(config, 0, "data.label_level")
    if config.data.label_spelling:
        one_of(config, "data.label_spelling", ("merge", "keep"))
    if config.data.uncertain_labels:
        one_of(config, "data.uncertain_labels", ("negative", "positive"))
    try:
        codecs.lookup(config.data.encoding or "utf-8")
    except LookupError:
        require(config, "data.encoding", False, "an encoding that Python knows, such as cp1250")


class Row(NamedTuple):
    """What a layout says of a file, or of all the files in a folder.

    Attributes:
        labels: Their names. None if it has none, which for several labels is not the same as ().
        split: One of `SPLITS`, or "" if the layout does not say.
        group: The name of the patient or video, if any.
        origin: Where a table says so, for errors.
        environment: The name of the hospital or style, if any.
    """

    labels: tuple[str, ...] | None
    split: str
    group: str = ""
    origin: str = ""
    environment: str = ""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """N examples, each a file.

    Attributes:
        labels: Indices [N] of `classes`, or −1 for none; or multi-hot rows [N, C].
        splits: Indices [N] of `SPLITS`.
        groups: Names [N], or None if no example has a group.
        has_splits: Whether the layout names any. If not, every example is in "train".
        tables: Those that list the examples. Without any, the folders do.
    """

    files: FileList
    labels: np.ndarray
    classes: list[str]
    splits: np.ndarray
    groups: np.ndarray | None = None
    has_splits: bool = True
    tables: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.files)

    def rows_by_split(self) -> dict[str, np.ndarray]:
        """The indices of each split's examples, for the splits that have any."""
        rows = {name: np.flatnonzero(self.splits == index) for index, name in enumerate(SPLITS)}
        return {name: found for name, found in rows.items() if len(found)}

    def where(self, kept: np.ndarray) -> "Manifest":
        """The examples for which `kept` [N] is true."""
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        # One run of rows, such as a split's folder, needs no copy.
        is_run = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
        taken = slice(rows[0], rows[-1] + 1) if is_run else rows
        del rows
        files, labels, splits = self.files.where(kept), self.labels[taken], self.splits[taken]
        groups = None if self.groups is None else self.groups[taken]
        return dataclasses.replace(self, files=files, labels=labels, splits=splits, groups=groups)

    def by_split(self) -> dict[str, "Manifest"]:
        """A manifest of each split that has examples."""
        masks = {name: self.splits == index for index, name in enumerate(SPLITS)}
        return {name: self.where(mask) for name, mask in masks.items() if mask.any()}
