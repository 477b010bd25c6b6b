"""The names that a table's columns may have, and what the cells of a row mean."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from core.data.folders import named
from core.datasets.cells import text_of
from core.datasets.columns import CLASS_ORDER
from core.datasets.tables import Table
from core.errors import UserError
from projects.simrec.data.box_formats import four_numbers
from projects.simrec.data.referents import OTHER_LAYOUTS, UNKNOWN_SIZE
from third_party import refer

# Of the names for one thing, the first that a table has counts.
IMAGE_COLUMNS = "image file_name filename file path image_path img_path image_name".split()
EXPRESSION_COLUMNS = (
    "expression text sentence caption phrase sent query expressions sentences captions".split()
)
_SIZE_COLUMNS = [(f"{x}_height", f"{x}_width") for x in ("orig", "img", "image", "original")]
_CORNER_COLUMNS = (
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)
_CENTRE_COLUMNS = (("cx", "cy"), ("xc", "yc"), ("x_center", "y_center"), ("center_x", "center_y"))
_TOP_LEFT_COLUMNS = (("x", "y"), *(corners[:2] for corners in _CORNER_COLUMNS))

# A list of sentences in one cell, as JSON, Python and numpy print it. numpy's has no commas.
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_LIST_OF_QUOTED = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)*\]")


@contextlib.contextmanager
def _naming_errors(table: Table, row: int, key: str) -> Iterator[None]:
    """Turns whatever is wrong with a cell into a `UserError` that names it."""
    try:
        yield
    except (ValueError, TypeError, SyntaxError, RecursionError) as error:
        raise UserError(f"{table.where(row, key)}: {error}. {OTHER_LAYOUTS}") from error


def filled(table: Table, row: int, keys: Sequence[str]) -> str:
    """The first of these columns in which the row has a cell, or ""."""
    return next((key for key in keys if key in table.names and table.column(key)[row] is not None), "")


def _box_columns(names: Collection[str]) -> tuple[Sequence[str], str]:
    """Which four of the names are a box's, and the format that they give."""
    size = ("w" if "w" in names else "width", "h" if "h" in names else "height")
    candidates = {
        "xyxy": _CORNER_COLUMNS,
        "cxcywh": [(*centre, *size) for centre in _CENTRE_COLUMNS],
        "xywh": [(*corner, *size) for corner in _TOP_LEFT_COLUMNS],
    }
    for box_format, choices in candidates.items():
        for keys in choices:
            if all(key in names for key in keys):
                return keys, box_format
    raise ValueError("there is no box, as x, y, w, h, as x1, y1, x2, y2, as cx, cy, w, h, or as bbox")


def stored_box(table: Table, row: int) -> tuple[list[float], Sequence[str], str]:
    """A box's four numbers, their names, and the format that those give. A plain list has neither."""
    key = filled(table, row, ("bbox", "box"))
    cell = table.column(key)[row] if key else None
    with _naming_errors(table, row, key):
        if cell is None:
            keys, box_format = _box_columns(table.names)
            return [table.number(row, name) for name in keys], keys, box_format
        if isinstance(cell, dict):
            keys, box_format = _box_columns(cell)
            return four_numbers([cell[name] for name in keys]), keys, box_format
        return four_numbers(cell), (), ""


def _sentence(value: object) -> str:
    """The text of a sentence, which RefCOCO's own records keep in a dict under "sent" and "raw"."""
    if isinstance(value, dict):
        value = value.get("sent", value.get("raw"))
    if not isinstance(value, str | int | float):
        raise ValueError("an expression should be text, or a list of texts")
    return str(value)


def sentences(table: Table, row: int, keys: Sequence[str]) -> list[str]:
    """The one expression, or the list of them, in the first of these columns that the row has filled."""
    key = filled(table, row, keys) or keys[0]
    cell = table.column(key)[row]
    with _naming_errors(table, row, key):
        if isinstance(cell, list):
            return [_sentence(value) for value in cell]
        if isinstance(cell, str) and _LIST_OF_QUOTED.fullmatch(cell):
            return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, cell)]
        if isinstance(cell, str) and cell.startswith("[{"):
            raise ValueError("the expression is a printed list of records. Save the table as JSON Lines")
        return [text_of(cell) if cell and CLASS_ORDER in table.names else _sentence(cell)]


def mask(table: Table, row: int, folder: Path) -> Path | refer.Segmentation | None:
    """A COCO segmentation, or else a file, which is named relative to `folder`. Only MCN opens either."""
    cell = table.peek("mask")[row] if "mask" in table.names else None
    if not isinstance(cell, str):
        return cell
    if cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return named(folder, text_of(cell))


def image_sizes(
    table: Table, numbers: Sequence[list[float]], boxes: Sequence[list[float]]
) -> list[tuple[int, int]]:
    """The (height, width) that each row's box refers to, or `UNKNOWN_SIZE` where it states none.

    Args:
        numbers, boxes: Each row's box as it is stored, and as (x, y, w, h).
    """

    def stated(row: int, keys: Sequence[str]) -> list[float]:
        return [table.number(row, key) for key in keys] if filled(table, row, keys) else []

    def is_the_boxes(row: int) -> bool:
        size = stated(row, ("width", "height"))
        # Some tools count both end pixels of a side.
        is_near = all(abs(side - own) <= 1 for side, own in zip(size, boxes[row][2:], strict=False))
        return is_near or size == numbers[row][2:]

    rows = range(len(table))
    keys = next((keys for keys in _SIZE_COLUMNS if not table.names.keys().isdisjoint(keys)), None)
    if keys is None and {"width", "height"} <= table.names.keys() and not all(map(is_the_boxes, rows)):
        keys = ("height", "width")
    sizes = (stated(row, keys or ()) or UNKNOWN_SIZE for row in rows)
    return [(round(height), round(width)) for height, width in sizes]
