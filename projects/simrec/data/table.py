"""Reads a user's own table of expressions, or one table for each split, as referents by split."""

import collections
import contextlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from core.data import Screen, tables
from core.data.folders import files_in, named, split_in_name, split_named
from core.errors import UserError, abridge
from projects.simrec.data import doubts
from projects.simrec.data.referents import ImageIndex, Referent, Splits

LAYOUT = """\
  FOLDER/expressions.csv (or .jsonl), with image, expression, x, y, w, h, and optionally mask and split
  FOLDER/**/*.jpg"""
_log = logging.getLogger(__name__)
_IMAGE = ("image", "file_name", "filename", "file", "path", "image_path")
_EXPRESSION = ("expression", "text", "sentence", "caption", "phrase")
_IMAGE_WIDTH = ("orig_width", "img_width", "image_width", "original_width")
_IMAGE_HEIGHT = ("orig_height", "img_height", "image_height", "original_height")
_CORNERS = (
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)
_CENTRES = (("cx", "cy"), ("xc", "yc"), ("x_center", "y_center"), ("center_x", "center_y"))


class _Row(NamedTuple):
    """A row, with its box's numbers as stored and the format that their columns' names give, if any."""

    origin: str
    cells: dict[str, Any]
    numbers: list[float]
    named_format: str


def tables_in(config: ConfigDict, folder: Path) -> list[Path]:
    """`data.table` if it is there; without that key, all the tables."""
    if config.data.table:
        return [path for path in [folder / config.data.table] if path.is_file()]
    return files_in(folder, "*.csv", "*.tsv", "*.jsonl", "*.ndjson") or files_in(folder, "*.json")


def _chosen_tables(config: ConfigDict, root: Path) -> list[Path]:
    """The only table, or those that are each named for another split, with the training one first."""
    found = tables_in(config, root)
    if not found:
        raise UserError(
            f"{root} has no {config.data.table or 'table of expressions'}. Lay it out as\n{LAYOUT}"
        )
    splits = {_split_of_file(path) for path in found} - {None}
    if len(found) > 1 and len(splits) < len(found):
        raise UserError(
            f"{root} has {' and '.join(path.name for path in found)}. Choose one with data.table."
        )
    return sorted(found, key=lambda path: _split_of_file(path) != "train")


def _split_of_cell(name: str) -> str | None:
    """train, val or a name that starts with test, if the text stands for one of them."""
    if split := split_named(name):
        return split
    return f"test{name[4:]}" if name.lower().startswith("test") else None


def _split_of_file(path: Path) -> str | None:
    """The split in a name such as train.csv, refcoco_val.jsonl or refcoco_testA.json."""
    last_word = path.stem.rpartition("_")[2]
    return last_word if last_word in ("testA", "testB") else split_in_name(path.stem)


def _first(cells: dict[str, Any], names: Sequence[str]) -> Any:
    """The cell of the first of these columns that the row has."""
    return cells[next((name for name in names if name in cells), names[0])]


def _stored_box(cells: dict[str, Any]) -> tuple[list[Any], str]:
    """A row's four numbers, and the format that their columns' names give; "" for a list in one cell."""
    if listed := cells.get("bbox") or cells.get("box"):
        return tables.fields(listed.strip("[]() ")) if isinstance(listed, str) else listed, ""
    for names in _CORNERS:
        if names[2] in cells and names[0] in cells:
            return [cells[name] for name in names], "xyxy"
    sides = [_first(cells, ("w", "width")), _first(cells, ("h", "height"))]
    for across, down in _CENTRES:
        if across in cells:
            return [cells[across], cells[down], *sides], "cxcywh"
    left = _first(cells, ("x", *(names[0] for names in _CORNERS)))
    top = _first(cells, ("y", *(names[1] for names in _CORNERS)))
    return [left, top, *sides], "xywh"


def _box(row: _Row, box_format: str) -> list[float]:
    """(x, y, w, h)."""
    a, b, c, d = row.numbers
    readings = {"xyxy": [a, b, c - a, d - b], "cxcywh": [a - c / 2, b - d / 2, c, d]}
    return readings.get(box_format or row.named_format, row.numbers)


@contextlib.contextmanager
def _reading(origin: str) -> Iterator[None]:
    """Names the row in whatever is wrong with its cells."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{origin} has no {error}. A row needs image, expression, and x, y, w, h.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{origin}: {error}.") from error


def _rows(path: Path) -> list[_Row]:
    rows = []
    for origin, cells in tables.records(path, _EXPRESSION):
        with _reading(origin):
            stored, named_format = _stored_box(cells)
            if len(stored) != 4:
                raise ValueError(f"the box has {len(stored)} entries, and should have four numbers")
            rows.append(_Row(origin, cells, [tables.number(cell) for cell in stored], named_format))
    return rows


def _has_image_sides(rows: Sequence[_Row], box_format: str) -> bool:
    """Whether columns named width and height are the image's. They are the box's if they always equal it."""
    for row in rows:
        if "width" in row.cells and "height" in row.cells:
            with _reading(row.origin):
                sides = [tables.number(row.cells[name]) for name in ("width", "height")]
            # Some tools count both end pixels of a side.
            fits = all(
                abs(side - own) <= 1 for side, own in zip(sides, _box(row, box_format)[2:], strict=True)
            )
            if not fits and sides != row.numbers[2:]:
                return True
    return False


def _image_size(cells: dict[str, Any], has_image_sides: bool) -> tuple[int, int]:
    """The (height, width) that the row's box refers to, or zeros if it states none."""
    if any(name in cells for name in (*_IMAGE_WIDTH, *_IMAGE_HEIGHT)):
        height, width = _first(cells, _IMAGE_HEIGHT), _first(cells, _IMAGE_WIDTH)
    elif has_image_sides and "width" in cells:
        height, width = cells["height"], cells["width"]
    else:
        return 0, 0
    return round(tables.number(height)), round(tables.number(width))


def _split_column(path: Path, rows: Sequence[_Row]) -> str:
    """The column named split or, without one, a column such as "set" that holds only names of splits."""
    columns = dict.fromkeys(name for row in rows for name in row.cells)
    if "split" in columns:
        return "split"
    for column in (name for name in columns if name not in (*_IMAGE, *_EXPRESSION, "mask")):
        splits = {_split_of_cell(str(row.cells[column])) for row in rows if column in row.cells}
        if None not in splits and "train" in splits and len(splits) > 1:
            _log.info("%s has no column named split. Taking its column %s for that.", path, column)
            return column
    return ""


def _stated_split(row: _Row, column: str) -> str | None:
    if column not in row.cells:
        return None
    name = str(row.cells[column])
    if split := _split_of_cell(name):
        return split
    raise UserError(
        f"{row.origin}: the split {name!r} is neither train, val, nor a name that starts with test."
    )


def _referent(row: _Row, image: str, root: Path, box_format: str, has_image_sides: bool) -> Referent:
    mask, said = row.cells.get("mask"), _first(row.cells, _EXPRESSION)
    if isinstance(mask, str):
        mask = json.loads(mask) if mask[0] in "[{" else named(root, mask)
    sentences = [str(sentence) for sentence in (said if isinstance(said, list) else [said])]
    size = _image_size(row.cells, has_image_sides)
    return Referent(image, _box(row, box_format), size, sentences, mask, row.origin)


def _read_one(
    path: Path, images: ImageIndex, box_format: str, named_split: str | None
) -> list[tuple[str | None, Referent]]:
    """Each row's referent, with the split that the row states or, without such a column, `named_split`."""
    rows = _rows(path)
    column = _split_column(path, rows)
    has_image_sides = _has_image_sides(rows, box_format)
    if has_image_sides:
        _log.info("The width and height in %s are not the boxes', so they are taken for the images'.", path)
    if not box_format:
        doubts.warn_of_box_format(path, [(row.numbers, row.named_format) for row in rows])
    entries = []
    for row in rows:
        split = _stated_split(row, column) if column else named_split
        with _reading(row.origin):
            image = images.find(row.origin, str(_first(row.cells, _IMAGE)), split=split or "")
            entries.append((split, _referent(row, image, images.root, box_format, has_image_sides)))
    if column and (unstated := [referent.origin for split, referent in entries if not split]):
        _log.warning(
            "%d rows leave %s empty, and are trained on: %s.", len(unstated), column, abridge(unstated)
        )
    return entries


def _splits_of_folders(referents: Sequence[Referent]) -> list[str | None]:
    """The split that each image's folder is named for, if there is both a training folder and another."""
    splits = [next(filter(None, map(split_named, Path(x.image).parts[-2::-1])), None) for x in referents]
    if not {"train"} < set(splits) - {None}:
        return [None] * len(referents)
    _log.info("The table has no split column, so the images' folders give the splits.")
    return splits


def _pass_over_other_images(images: ImageIndex, referents: Sequence[Referent], screen: Screen) -> None:
    used = {os.path.normpath(images.root / referent.image) for referent in referents}
    used |= {os.path.normpath(referent.mask) for referent in referents if isinstance(referent.mask, Path)}
    others = (name for name in images.paths if os.path.normpath(images.root / name) not in used)
    screen.pass_over("images that no row names", others)


def read_table(config: ConfigDict, root: Path, screen: Screen) -> Splits:
    """Each row is an example. A row whose split nothing states is for training."""
    paths, images = _chosen_tables(config, root), ImageIndex(root)
    screen.layout = f"the table {', '.join(path.name for path in paths)} in {root}"
    entries = []
    for path in paths:
        # A lone table may have a word such as "test" in its name for any reason.
        named_split = _split_of_file(path) if len(paths) > 1 else split_named(path.stem)
        entries += _read_one(path, images, config.data.box_format, named_split)
    names = [split for split, _ in entries]
    referents = [referent for _, referent in entries]
    if not any(names):
        names = _splits_of_folders(referents)
    _pass_over_other_images(images, referents, screen)
    splits = collections.defaultdict(list)
    for name, referent in zip(names, referents, strict=True):
        splits[name or "train"].append(referent)
    return dict(splits)
