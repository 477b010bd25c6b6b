"""Finds a folder's image files, with their splits and labels.

Labels come from the names of class folders (`folders`) or from tables (`table_splits`). This module decides
which. Nothing here decodes an image.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from core.data import Screen
from core.data.folders import find_splits, split_in_name, subfolders
from core.data.images import IMAGE_SUFFIXES
from core.data.lookup import FileIndex
from core.errors import UserError
from projects.classification.layouts.class_names import are_numbered_parts
from projects.classification.layouts.columns import has_usual_label_column
from projects.classification.layouts.folders import has_inner_splits, read_folders
from projects.classification.layouts.listing import (
    LAYOUT,
    LabelledFiles,
    LayoutOptions,
    Listing,
    TableOptions,
)
from projects.classification.layouts.table_splits import read_listed
from projects.classification.layouts.tables import find_tables, read_tables, split_of
from projects.classification.spec import ImageSpec
from third_party import imagenet

__all__ = ["LAYOUT", "LabelledFiles", "LayoutOptions", "Listing", "TableOptions", "is_root", "read_layout"]

_log = logging.getLogger(__name__)


def is_root(options: LayoutOptions, top: Path, folder: Path) -> bool:
    """Whether `folder`, which is `top` or lies below it, holds a whole data set."""
    if find_splits(folder) or imagenet.images_folder(folder) != folder:
        return True
    # A table marks the root only in a lone folder, since each class folder may have one of its own.
    is_alone = folder == top or subfolders(folder.parent) == [folder.name]
    return is_alone and bool(find_tables(options.tables, folder) or has_inner_splits(options, folder))


def read_layout(options: LayoutOptions, root: Path, spec: ImageSpec | None, screen: Screen) -> Listing:
    """Lists the data set in `root`.

    Args:
        spec: That of the weights which are to be scored, or None for training. Its classes number the labels.
        screen: Is told of the layout, and of every file that is not used.
    """
    root = imagenet.images_folder(root)
    tables = find_tables(options.tables, root)
    if options.tables.table and not tables:
        raise UserError(f"data.table: {root} has no {options.tables.table}.")
    if tables:
        index = FileIndex(root, IMAGE_SUFFIXES, "image")
        if _tables_have_the_labels(options, tables, index):
            return read_listed(options.tables, tables, index, spec, screen)
    return read_folders(options, root, spec, screen)


def _tables_have_the_labels(options: LayoutOptions, tables: Sequence[Path], index: FileIndex) -> bool:
    """Chooses between the tables and the folders' names, where the training images lie in several folders."""
    folders = _training_folders(index.paths)
    if options.tables.table or len(folders) < 2:
        return True
    by_split = {split_of(index.root, path): path for path in tables}
    table = by_split.get("train") or by_split.get("")
    if table is None:  # They label a flat val/ or test/ beside the class folders.
        return False
    if options.tables.names_columns:
        return True
    if options.class_folders.label_level:
        return False
    if are_numbered_parts(folders):
        return True
    name = table.relative_to(index.root)
    if _contradicts_the_folders(options.tables, table, index):
        raise UserError(
            f"The labels in {table} do not agree with the folders that the images are in.\n"
            f"For the table's labels, set data.table={name}. For the folders' names, set data.label_level=1."
        )
    _log.warning("The folders of %s name the classes. To use %s instead, set data.table.", index.root, name)
    return False


def _training_folders(paths: Sequence[str]) -> set[str]:
    """The folders that hold images, other than those in a val or test split."""
    folders = set()
    for folder in {path.rpartition("/")[0] for path in paths}:
        splits = {split_in_name(part) for part in folder.split("/")}
        if splits.isdisjoint({"val", "test"}):
            folders.add(folder)
    return folders


def _contradicts_the_folders(options: TableOptions, table: Path, index: FileIndex) -> bool:
    """Whether the table clearly has labels, and no level of folders divides the images as those do."""
    if not has_usual_label_column(options, table):
        return False
    pairs = set()
    try:
        for row in read_tables(options, index.root, [table]).rows:
            file = index.find(row.origin, row.file, split=row.split or "train")
            if row.labels:
                pairs.add((tuple(file.split("/")[:-1]), frozenset(row.labels)))
    except UserError:  # A table that does not fit these images is no evidence.
        return False
    if not pairs:
        return False
    label_count = len({labels for _, labels in pairs})
    for level in range(min(len(folders) for folders, _ in pairs)):
        at_level = {(folders[level], labels) for folders, labels in pairs}
        folder_count = len({folder for folder, _ in at_level})
        if len(at_level) == folder_count == label_count:
            return False
    return True
