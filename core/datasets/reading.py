"""Makes the manifest of a folder, from its tables or from its folders' names.

A layout gives rows, and for each file the index of its row. `_numbered` does the rest for all layouts.
"""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import history
from core.data.file_list import FileList
from core.data.folders import files_in, find_splits, subfolders, walk
from core.data.split_names import split_in_name, split_named, splits_among
from core.datasets import by_folder, by_table, columns, labels, parquet, scanning
from core.datasets.by_table import Listing
from core.datasets.lookup import FileIndex
from core.datasets.manifest import SPLITS, Manifest, Row
from core.datasets.scanning import Scan
from core.datasets.screening import Screen
from core.datasets.tables import Table
from core.errors import UserError, abridge


class _Given(NamedTuple):
    """The arguments of `read_manifest` that all its stages need."""

    options: ConfigDict
    screen: Screen
    known: Sequence[str]
    kind: str


class _Layout(NamedTuple):
    """N files, each with the index [N] of its row. `listing` is empty if no `tables` list them."""

    files: FileList
    row_of: np.ndarray
    rows: list[Row]
    listing: Listing
    tables: tuple[Path, ...] = ()


def is_root(options: ConfigDict, suffixes: Collection[str], top: Path, folder: Path) -> bool:
    """Whether `folder`, which is `top` or lies below it, holds a whole data set. See `open_root`."""
    if find_splits(folder):
        return True
    if options.table and by_table.named_tables(folder, options.table):
        return any(walk(folder, {*suffixes, ".parquet"}))
    # A table marks the root only in a lone folder, since each class folder may have one of its own.
    if folder != top and subfolders(folder.parent) != [folder.name]:
        return False
    has_two_levels = options.label_level > 1 or options.get("environment_level")
    classes_with_splits = 0
    for name in subfolders(folder):
        splits = [folder / name / split for split in splits_among(subfolders(folder / name))]
        is_a_set = (not has_two_levels and any(map(subfolders, splits))) or _has_table(folder / name)
        classes_with_splits += bool(splits) and not is_a_set
    return _has_table(folder) or classes_with_splits > 1


def _has_table(folder: Path) -> bool:
    return bool(files_in(folder, *(f"*{suffix}" for suffix in by_table.SUFFIXES)))


def read_manifest(
    options: ConfigDict,
    root: Path,
    suffixes: Collection[str],
    screen: Screen,
    known: Sequence[str] = (),
    *,
    kind: str = "classes",
    multi_label: bool | None = None,
    ignore: Sequence[str] = (),
    flat_splits: Listing | None = None,
    scan: Scan | None = None,
    keep_unlabelled: bool = False,
) -> Manifest:
    """The examples under `root`. Those without a label are kept, with the label −1, unless they have several.

    Args:
        options: The config's `data`, with the keys of `core.datasets.options`.
        suffixes: Those of the examples, in lower case.
        screen: Is told of the layout, and of every file that is not used.
        known: The class names of trained weights, which then number the labels.
        kind: "classes", or "identities" if each split has labels of its own.
        multi_label: Whether those weights give several labels.
        ignore: Patterns like those of `data.ignore`, for files that the caller knows.
        flat_splits: Labels for a val/ or test/ without class folders, from a list that the caller knows.
        scan: That of `root`, from a caller that must look into files to tell examples from others.
        keep_unlabelled: Keeps a scored split that has no labels, and a table's rows that have none.
    """
    ignore = [*options.ignore, *ignore]
    scan = scan or scanning.scan(root, suffixes, ignore)
    embedded = parquet.with_embedded_files(scan)
    if embedded:
        screen.pass_over("files beside the Parquet files", scan.files.paths())
        if parquet.has_class_names(embedded[0]) and not options.label_separator:
            options = ConfigDict(options.to_dict() | {"label_separator": "none"})
        root = parquet.converted(embedded, root, suffixes, options.cache_dir)
        scan = scanning.scan(root, suffixes, ignore)
    tables = by_table.find_tables(root, scan.others, options)
    lists_examples = bool(embedded) or _lists_the_examples(scan, tables, options)
    if not lists_examples:  # A table of a split that has no folder is a list like any other.
        _check_scored_tables(scan, tables, options)
        splits = {"", "train", *by_folder.take_out_splits([name.split("/") for name in scan.folders])[0]}
        tables = [table for table in tables if by_table.split_of(root, table) in splits]
    unused = [name for name in scan.others if all(table.path != root / name for table in tables)]
    given = _Given(options, screen, known, kind)
    if lists_examples:
        screen.layout = f"files in {root}, listed by {' and '.join(table.path.name for table in tables)}"
        layout = _from_tables(scan, tables, given, multi_label)
        if not (options.table or any(row.split for row in layout.rows)):
            scanning.check_no_lists(layout.files, unused)
    else:
        screen.layout = f"a folder for each of the {kind} in {root}"
        scanning.check_no_lists(scan.files, unused)
        layout = _from_folders(scan, tables, given, flat_splits)
    screen.pass_over("files of other kinds", (f"{root}/{name}" for name in unused))
    return _numbered(layout, given, keep_unlabelled)


def _lists_the_examples(scan: Scan, tables: Sequence[Table], options: ConfigDict) -> bool:
    """Chooses between the tables and the folders' names, where the training files lie in several folders."""
    root = scan.files.root
    folders = [
        name for name in scan.folders if {"val", "test"}.isdisjoint(map(split_in_name, name.split("/")))
    ]
    if not tables or options.table or len(folders) < 2:
        return bool(tables)
    table = next((table for table in tables if by_table.split_of(root, table) in ("train", "")), None)
    if table is None:  # They label a flat val/ or test/ beside the class folders.
        return False
    names_columns = options.file_column or options.label_columns or options.group_column not in ("", "none")
    names_columns = names_columns or options.get("environment_column")
    if names_columns or columns.CLASS_ORDER in table.names:
        return True
    if history.current().is_legacy:
        return not options.label_level and by_folder.are_parts(folders)
    # Without its labels, the table may still give splits and groups.
    plain = columns.find_columns(table, options, columns.usual_label_columns(list(table.names)))
    splits, paths = by_folder.take_out_splits([name.split("/") for name in folders])
    has_table_for_each_split = len(tables) > 1 and not any(splits)
    has_table_for_each_split &= all(by_table.split_of(root, each) for each in tables)
    adds_to_folders = bool(plain.split or plain.split_flags or plain.group or has_table_for_each_split)
    if options.label_level or options.get("environment_level"):
        return adds_to_folders
    if by_folder.are_no_classes(paths):
        return True
    name = table.path.relative_to(root)
    if not plain.labels and columns.has_other_columns(table, plain):
        raise UserError(
            f"Either {table.path} or the folders may have the labels.\n"
            f"For the table's, set data.table={name}. For the folders' names, set data.label_level=1."
        )
    pairs = _folders_and_labels(scan, table, plain) if plain.labels else set()
    if len({folders for folders, _ in pairs}) == 1:  # It lists one folder, and the others hold other things.
        return True
    if plain.labels and not (pairs and _agree(pairs)):
        raise UserError(
            f"The labels in {table.path} do not agree with the folders that the files are in.\n"
            f"For the table's labels, set data.table={name}. For the folders' names, set data.label_level=1."
        )
    return adds_to_folders


def _check_scored_tables(scan: Scan, tables: Sequence[Table], options: ConfigDict) -> None:
    """Refuses a val or test table that gives other labels than that split's class folders."""
    for table in tables:
        split = by_table.split_of(scan.files.root, table)
        keys = columns.usual_label_columns(list(table.names))
        if split not in ("val", "test") or not keys or options.label_level:
            continue
        pairs = _folders_and_labels(scan, table, columns.find_columns(table, options, keys), split)
        folders, names = {folder for folder, _ in pairs}, {name for _, name in pairs}
        is_swapped = any(name != x[-1] and (*x[:-1], name) in folders for x, name in pairs if x)
        if len(folders) > 1 and len(names) > 1 and (is_swapped or not _agree(pairs)):
            history.refuse(
                f"The labels in {table.path} do not agree with the folders that the files are in.\n"
                "For the table's labels, name a table for each split in data.table. For the folders' names, "
                "set data.label_level=1."
            )


def _folders_and_labels(
    scan: Scan, table: Table, found: columns.Columns, split: str = "train"
) -> set[tuple[tuple[str, ...], str]]:
    """The pairs that occur in the table. A first folder that names a split is left out."""
    index = FileIndex(scan.files.root, scan.files.names())
    files, cells = table.column(found.file), table.column(found.labels[0])
    pairs = set()
    for row, (file, label) in enumerate(zip(files, cells, strict=True)):
        with contextlib.suppress(UserError):  # If the table is used, its missing files are named then.
            *folders, _ = index.find(table.where(row), str(file), split=split).split("/")
            if len(folders) > 1 and split_in_name(folders[0]):
                del folders[0]
            if label is not None:
                pairs.add((tuple(folders), labels.cleaned(str(label))))
    return pairs


def _agree(pairs: set[tuple[tuple[str, ...], str]]) -> bool:
    """Whether some level of folders divides the files as their labels do."""
    label_count = len({label for _, label in pairs})
    for level in range(min(len(folders) for folders, _ in pairs)):
        at_level = {(folders[level], label) for folders, label in pairs}
        if len(at_level) == len({folder for folder, _ in at_level}) == label_count:
            return True
    return False


def _from_folders(scan: Scan, tables: Sequence[Table], given: _Given, flat_splits: Listing | None) -> _Layout:
    """The tables agree with the folders, or label a val/ or test/ that has no class folders."""
    root = scan.files.root
    rows = by_folder.read_folders(scan, given.options, given.known, given.kind)
    flat = {"val", "test"} & {row.split for row in rows} - {row.split for row in rows if row.labels}
    of_flat = [table for table in tables if by_table.split_of(root, table) in flat]
    listing = flat_splits or by_table.read_tables(root, of_flat, given.options)
    row_of = scan.folder_of
    if listing.rows:
        row_of = row_of.copy()
        candidates = np.flatnonzero(np.array([row.split in flat for row in rows])[row_of])
        index = FileIndex(root, scan.files.take(candidates).names())
        for file, row in _located(listing, index, multi_label=False).items():
            own = candidates[index.rows[file]]
            rows.append(row._replace(split=rows[row_of[own]].split))
            row_of[own] = len(rows) - 1
    return _Layout(scan.files, row_of, rows, Listing())


def _from_tables(scan: Scan, tables: Sequence[Table], given: _Given, multi_label: bool | None) -> _Layout:
    options, screen, known, kind = given
    root = scan.files.root
    is_legacy = history.current().is_legacy
    is_labelled = bool(options.table or options.label_columns or is_legacy or not options.label_level)
    listing = by_table.read_tables(root, tables, options, labelled=is_labelled)
    if multi_label is not None:
        listing.multi_label = multi_label
    index = FileIndex(root, scan.files.names())
    by_file = _located(listing, index, listing.multi_label, screen)
    if not (options.table or is_legacy or listing.multi_label):
        by_file = _in_unlisted_splits(index.rows, listing) | by_file
    unlisted = (f"{root}/{name}" for name in index.rows if name not in by_file)
    screen.pass_over("files that no table lists", unlisted, "--mode=predict can label them.")

    # What the tables do not say, the folders may.
    paths = [folder.split("/") for folder in scan.folders]
    split_folders = splits_among({name for path in paths for name in path})
    of_folder = []
    for path in paths:
        split = next((split_folders[name] for name in path if name in split_folders), "")
        of_folder.append(Row(None, split, "" if listing.is_manifest else by_folder.group_in(path, options)))
    has_no_labels = all(row.labels is None for row in listing.rows)
    if not listing.is_manifest and (has_no_labels or options.get("environment_level")):
        of_folder = by_folder.read_folders(scan, options, known, kind)
    files = sorted(by_file, key=None if is_legacy else index.rows.__getitem__)
    rows = []
    for file in files:
        own, folder = by_file[file], of_folder[scan.folder_of[index.rows[file]]]
        names = folder.labels if has_no_labels else own.labels
        environment = own.environment or folder.environment
        rows.append(Row(names, own.split or folder.split, own.group or folder.group, own.origin, environment))
    return _Layout(FileList(root, files), np.arange(len(rows)), rows, listing, tuple(x.path for x in tables))


def _in_unlisted_splits(files: Collection[str], listing: Listing) -> dict[str, Row]:
    """The files in `<split>/<class>/`, for a val or test split of which the tables say nothing."""
    listed = {row.split for row in listing.rows}
    if "" in listed:
        return {}
    found = {}
    for file in files:
        first, *below = file.split("/")
        split = split_named(first)
        if split in ("val", "test") and split not in listed and len(below) > 1:
            found[file] = Row((below[0],), split)
    # A folder such as test/images/ is no class.
    return found if labels.names_in(found.values()) & labels.names_in(listing.rows) else {}


def _located(
    listing: Listing, index: FileIndex, multi_label: bool, screen: Screen | None = None
) -> dict[str, Row]:
    """The rows by their files' real paths. A scored split without any label is left out."""
    labelled_splits = {"", "train"} | {row.split for row in listing.rows if row.labels is not None}
    if all(row.labels is None for row in listing.rows) and screen:
        labelled_splits = {"", *SPLITS}
    by_file: dict[str, Row] = {}
    repeated = []
    for name, row in zip(listing.files, listing.rows, strict=True):
        if row.split not in labelled_splits and not listing.is_manifest:
            continue
        if len(row.labels or ()) > 1 and not multi_label:
            raise UserError(f"{row.origin} has several labels. Set data.multi_label.")
        file = index.find(row.origin.partition(", column ")[0], name, split=row.split or "train")
        earlier = by_file.setdefault(file, row)
        if earlier is row:
            continue
        if (earlier.split, earlier.group, earlier.environment) != (row.split, row.group, row.environment):
            raise UserError(
                f"{row.origin}: {file} is in another split, group or environment on {earlier.origin}."
            )
        if earlier.labels == row.labels:
            repeated.append(row.origin)
        elif multi_label:
            by_file[file] = row._replace(labels=(earlier.labels or ()) + (row.labels or ()))
        else:
            raise UserError(
                f"{row.origin}: {file} has another label on {earlier.origin}. If an example has a row "
                "for each of its labels, set data.multi_label."
            )
    if screen:
        screen.pass_over("rows that repeat an earlier one", repeated)
    return by_file


def _numbered(layout: _Layout, given: _Given, keep_unlabelled: bool) -> Manifest:
    options, screen, known, _ = given
    files, row_of, listing = layout.files, layout.row_of, layout.listing
    has_splits = any(row.split for row in layout.rows)
    rows = [row._replace(split=row.split or "train") for row in labels.respelt(layout.rows, options, known)]
    is_kept = np.ones(len(rows), bool)
    if not listing.rows and has_splits and not history.current().is_legacy:
        is_kept = np.array([bool(row.split) for row in layout.rows])
    has_labels = any(row.labels for row in rows)
    for split in ("val", "test"):
        own = [number for number, row in enumerate(rows) if row.split == split]
        scored = [rows[number] for number in own]
        may_be_filled = split == "test" and all(row.origin for row in scored) and not listing.is_manifest
        if has_labels and labels.are_withheld(scored, options, known, may_be_filled=may_be_filled):
            is_kept[own] = keep_unlabelled and not labels.names_in(scored)
    left_out = files.where(~is_kept[row_of]).paths() if not is_kept.all() else ()
    screen.pass_over("files whose labels are missing or withheld", left_out, "--mode=predict can label them.")

    kept = [row for row, keep in zip(rows, is_kept, strict=True) if keep]
    classes = _classes(kept, listing, given, files.root)
    index_of = {name: label for label, name in enumerate(classes)}
    numbers = np.zeros((len(rows), len(classes)), np.uint8) if listing.multi_label else np.full(len(rows), -1)
    for number in np.flatnonzero(is_kept).tolist():
        row = rows[number]
        if listing.multi_label:
            numbers[number, [index_of[name] for name in row.labels or ()]] = 1
        elif row.labels:
            numbers[number] = index_of[row.labels[0]]
        elif has_labels and row.origin and not (listing.is_manifest or keep_unlabelled):
            raise UserError(f"{row.origin} is empty. Give the example a label, or remove its row.")
    splits = np.array([SPLITS.index(row.split) for row in rows], np.int8)
    groups = np.array([row.group for row in rows], object)[row_of] if any(row.group for row in rows) else None
    if any(row.environment for row in rows):
        environments = (rows[number].environment for number in row_of.tolist())
        screen.environments |= {path: x for path, x in zip(files.paths(), environments, strict=True) if x}
    manifest = Manifest(files, numbers[row_of], classes, splits[row_of], groups, has_splits, layout.tables)
    return manifest.where(is_kept[row_of])


def _classes(rows: Sequence[Row], listing: Listing, given: _Given, root: Path) -> list[str]:
    """The class names, in order. Every label of the rows is among them."""
    options, _, known, kind = given
    present = labels.names_in(rows)
    missing = labels.placeholders(present, options, known)
    if missing:
        history.refuse(
            f"The labels in {root} include {abridge(missing)}, which may mean no label.\n"
            "Remove those examples or, if that is a class, set data.any_class_name."
        )
    training = [row for row in rows if row.split == "train"]
    order = [name if name in present else labels.cleaned(name) for name in listing.class_order]
    is_ordered = order and present <= set(order)
    classes = order if is_ordered else labels.in_usual_order(present, by_value=bool(listing.rows))
    if known:
        classes = labels.classes_of_weights(known, classes, options.class_order)
        allowed = set(classes)
    elif training and kind == "classes" and not is_ordered:
        allowed = labels.names_in(training)
        if listing.rows and not listing.is_manifest:
            labels.check_are_classes(training, options)
    else:
        allowed = present
    for row in rows:
        for name in set(row.labels or ()) - allowed:
            listed = abridge(sorted(allowed), 10)
            refusal = f"{row.origin or root}: {name!r} is not among the training classes, {listed}."
            if known:
                raise UserError(refusal)
            history.refuse(refusal)
    return classes
