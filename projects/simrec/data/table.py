"""Reads a user's table of expressions, one table for each split, or a manifest.csv. A row is an example."""

import collections
import os
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from core.data import Screen, history, open_root
from core.data.folders import files_in, subfolders
from core.data.images import IMAGE_SUFFIXES
from core.data.split_names import split_in_name, split_named
from core.datasets import by_folder, by_table, cells, columns, scanning
from core.datasets.tables import Table, column_key, read_table
from core.errors import UserError, abridge
from projects.simrec.data import rows
from projects.simrec.data.box_formats import as_xywh, check_format
from projects.simrec.data.referents import OTHER_LAYOUTS, Annotations, ImageIndex, Referent

LAYOUT = """\
  FOLDER/expressions.csv (or .jsonl), with image, expression, x, y, w, h, and optionally mask and split
  FOLDER/**/*.jpg"""
_PATTERNS = ("*.csv", "*.tsv", "*.jsonl", "*.ndjson")


def _split_of_word(word: str) -> str:
    """The split that a cell or a folder's name stands for: train, val, a name such as testA, or ""."""
    return split_named(word) or ("test" + word[len("test") :] if word.lower().startswith("test") else "")


def _split_of_file(path: Path) -> str:
    """The split in a name such as train.csv, refcoco_val.jsonl or refcoco_testA.json, or ""."""
    last_word = path.stem.rpartition("_")[2]
    return last_word if last_word in ("testA", "testB") else split_in_name(path.stem) or ""


def _tables_in(root: Path, name: str) -> list[tuple[Path, str, str]]:
    """The tables in `root`, or else those in two or more of its split folders, such as train/metadata.csv.

    Args:
        name: `data.table`.

    Returns:
        For each, its path, the split that it is named for or "", and its split folder or "".
    """

    def files(folder: Path) -> list[Path]:
        if name:
            return by_table.named_tables(folder, name)
        # A .json file is as often something else, so it counts only where there is no other table.
        return files_in(folder, *_PATTERNS) or files_in(folder, "*.json")

    paths = files(root)
    if len(paths) == 1:  # A lone table may have a word such as "test" in its name for any reason.
        return [(paths[0], split_named(paths[0].stem) or "", "")]
    if paths:
        return [(path, _split_of_file(path), "") for path in paths]
    folders = filter(_split_of_word, subfolders(root))
    found = [(path, _split_of_word(folder), folder) for folder in folders for path in files(root / folder)]
    return found if len({folder for _, _, folder in found}) > 1 else []


def _find_columns(table: Table, options: ConfigDict) -> tuple[list[str], columns.Columns]:
    """The columns that may name a row's image, and the others. The "labels" are the expressions."""
    if columns.CLASS_ORDER in table.names:
        return ["file"], columns.find_columns(table, options)
    image_keys = [column_key(options.file_column)] if options.file_column else rows.IMAGE_COLUMNS
    images = [key for key in image_keys if key in table.names]
    given = [column_key(str(name)) for name in options.label_columns]
    phrases = [key for key in given or rows.EXPRESSION_COLUMNS if key in table.names]
    if not (phrases or given) and "label" in table.names:
        phrases = ["label"]
    if not (images and phrases):
        raise UserError(
            f"{table.path} has the columns {abridge(list(table.names.values()), 12)}, and needs image, "
            "expression and a box. data.file_column and data.label_columns name the first two.\n"
            f"{OTHER_LAYOUTS}"
        )
    # A caption beside another column of text is of the whole image.
    rivals = [x for x in phrases[1:] if "caption" not in x and table.peek(x) != table.peek(phrases[0])]
    if rivals and phrases[0] != "expression" and not given:
        history.refuse(
            f"Either {phrases[0]} or {rivals[0]} may have the expressions in {table.path}. "
            "Set data.label_columns to that one."
        )
    found = columns.find_columns(table, ConfigDict(options.to_dict() | {"file_column": images[0]}), phrases)
    if history.current().is_legacy and found.split != "split":
        found = found._replace(split="", split_flags=[])
    if found.split or options.split_column:
        return images, found
    for key in table.names:  # The core knows no names such as testA.
        named = {_split_of_word(str(cell)) for cell in table.peek(key) if cell is not None}
        if key not in (*images, *phrases, "mask") and "" not in named and named > {"train"}:
            return images, found._replace(split=key)
    return images, found


def _stated_split(table: Table, row: int, found: columns.Columns) -> str:
    """The split that a row's cells give, or ""."""
    if not found.split:
        return by_table.split_of_row(table, row, found)
    cell = table.column(found.split)[row]
    if cell is not None and not _split_of_word(str(cell)):
        raise UserError(
            f"{table.where(row, found.split)}: the split {cell!r} is neither train, val, nor a name that "
            "starts with test. If the column has no splits, set data.split_column=none."
        )
    return _split_of_word(str(cell))


def _entries(
    table: Table, table_split: str, folder: str, images: ImageIndex, options: ConfigDict
) -> Iterator[tuple[str, Referent]]:
    """Each row's split, or "" if nothing states that, and its referent."""
    image_keys, found = _find_columns(table, options)
    is_manifest = columns.CLASS_ORDER in table.names
    stored = [rows.stored_box(table, row) for row in range(len(table))]
    given_format = "" if is_manifest else options.box_format
    if not (given_format or is_manifest):
        listed = [numbers for numbers, keys, _ in stored if not keys]
        check_format(table.path, listed, [numbers for numbers, keys, _ in stored if "x" in keys])
    boxes = [as_xywh(numbers, given_format or named_format) for numbers, _, named_format in stored]
    sizes = rows.image_sizes(table, [numbers for numbers, _, _ in stored], boxes)

    for row in range(len(table)):
        origin = table.where(row)
        split = _stated_split(table, row, found) or table_split
        image_key = rows.filled(table, row, image_keys)
        if not image_key:
            raise UserError(f"{table.where(row, found.file)} is empty.")
        name = cells.text_of(table.column(image_key)[row])
        image = images.find(origin, os.path.join(folder, name), name, split=split)  # noqa: PTH118
        group = "" if is_manifest else by_folder.group_in(image.split("/")[:-1], options)
        if found.group and options.group_column != "none":
            group = cells.plain(table.column(found.group)[row])
            if not (group or is_manifest):
                history.refuse(f"{table.where(row, found.group)} is empty. See data.group_column.")
        sentences = rows.sentences(table, row, found.labels)
        mask = rows.mask(table, row, images.root / folder)
        yield split, Referent(image, boxes[row], sizes[row], sentences, mask, origin, group)


def _splits_of_folders(referents: list[Referent]) -> list[str]:
    """The split that the nearest such folder above each image is named for, unless they are all alike."""
    splits = [next(filter(None, map(split_named, x.image.split("/")[-2::-1])), "") for x in referents]
    named = set(splits)
    was_ignored = history.current().is_legacy and "train" not in named
    return splits if len(named) > 1 and named - {"", "train"} and not was_ignored else [""] * len(splits)


def read(config: ConfigDict, screen: Screen) -> Annotations:
    """Reads the tables in the folder at or below `data.root` that has them."""
    options = config.data
    root = open_root(config, LAYOUT, lambda x: _tables_in(x, options.table), in_place=IMAGE_SUFFIXES)
    scan = scanning.scan(root, IMAGE_SUFFIXES, options.ignore)
    images = ImageIndex(scan)
    chosen = [x for x in _tables_in(root, options.table) if not scan.is_ignored(os.path.relpath(x[0], root))]
    if not chosen:
        raise images.unknown_layout(options.table or "table of expressions", LAYOUT)
    chosen.sort(key=lambda found: found[1] != "train")
    names = [os.path.relpath(path, root) for path, _, _ in chosen]
    if len(chosen) > 1 and len({split for _, split, _ in chosen if split}) < len(chosen):
        raise UserError(f"{root} has {' and '.join(names)}. Choose one with data.table.")
    screen.layout = f"the table {', '.join(names)} in {root}"

    landmarks = [*map(column_key, map(str, options.label_columns)), *rows.EXPRESSION_COLUMNS, "label"]
    splits, referents = [], []
    for path, table_split, folder in chosen:
        try:
            table = read_table(path, landmarks, options.encoding)
        except UserError as error:
            raise UserError(f"{error}\n{OTHER_LAYOUTS}") from error
        for split, referent in _entries(table, table_split, folder, images, options):
            splits.append(split)
            referents.append(referent)
    if not any(splits) and options.split_column != "none":
        splits = _splits_of_folders(referents)
    unstated = [referent.origin for referent, split in zip(referents, splits, strict=True) if not split]
    if unstated and any(splits):
        history.refuse(
            f"{len(unstated)} rows have no split, though others have: {abridge(unstated)}. Give each its "
            "split in a column named split or, to hold images out instead, set data.split_column=none."
        )

    others = [name for name in scan.others if name not in names]
    if unstated and not options.table:
        scanning.check_no_lists(scan.files, others)
    used = {os.path.normpath(root / x.image) for x in referents}
    used |= {os.path.normpath(x.mask) for x in referents if isinstance(x.mask, Path)}
    unused = [name for name in images.rows if os.path.normpath(root / name) not in used]
    screen.pass_over("images that no row names", unused)
    beside = files_in(root, *_PATTERNS, "*.json")
    screen.pass_over("other tables", [x.name for x in beside if x.name in others and _split_of_file(x)])

    by_split = collections.defaultdict(list)
    for split, referent in zip(splits, referents, strict=True):
        by_split[split or "train"].append(referent)
    return Annotations(root, dict(by_split), is_manifest=columns.CLASS_ORDER in table.names)
