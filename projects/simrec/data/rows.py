"""One row of a user's table: the names that its columns may have, and what its cells mean."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from core.data import tables
from core.data.folders import named
from core.errors import UserError
from projects.simrec.box_formats import as_xywh, four_numbers
from projects.simrec.data.referents import UNKNOWN_SIZE
from third_party import refer

Cells = Mapping[str, Any]
"""A row's non-empty cells by column: text from a CSV file, and any JSON value from the others."""

# Of the names for one thing, the first that a row has counts.
IMAGE_COLUMNS = ("image", "file_name", "filename", "file", "path", "image_path", "img_path", "image_name")
EXPRESSION_COLUMNS = (
    "expression",
    "text",
    "sentence",
    "caption",
    "phrase",
    "sent",
    "query",
    "expressions",
    "sentences",
    "captions",
)
_IMAGE_WIDTH_COLUMNS = ("orig_width", "img_width", "image_width", "original_width")
_IMAGE_HEIGHT_COLUMNS = ("orig_height", "img_height", "image_height", "original_height")
_CORNER_COLUMNS = (
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)
_CENTRE_COLUMNS = (("cx", "cy"), ("xc", "yc"), ("x_center", "y_center"), ("center_x", "center_y"))
_LEFT_COLUMNS = ("x", "x1", "x0", "xmin", "x_min", "left")
_TOP_COLUMNS = ("y", "y1", "y0", "ymin", "y_min", "top")

# A list of sentences in one cell, as JSON, Python and numpy print it. numpy's has no commas.
_SINGLE_QUOTED = r"'(?:[^'\\\n]|\\.)*'"
_DOUBLE_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_QUOTED = f"{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}"
_LIST_OF_QUOTED = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)*\]")


@contextlib.contextmanager
def naming_errors(origin: str) -> Iterator[None]:
    """Turns whatever is wrong with a row's cells into a `UserError` that names the row."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{origin} has no {error}. A row needs image, expression, and x, y, w, h.") from error
    except (ValueError, TypeError, SyntaxError, RecursionError) as error:
        raise UserError(f"{origin}: {error}.") from error


def _first(cells: Cells, columns: Sequence[str]) -> Any:
    """The cell of the first of these columns that the row has. Raises KeyError if it has none."""
    for column in columns:
        if column in cells:
            return cells[column]
    raise KeyError(columns[0])


def _stored_box(cells: Cells) -> tuple[Sequence[object], str]:
    """A box's four cells, and the format that their names give. A plain list gives none."""
    in_one_cell = cells.get("bbox") or cells.get("box")
    if isinstance(in_one_cell, dict):
        return _stored_box(in_one_cell)
    if in_one_cell:
        return in_one_cell, ""
    for left, top, right, bottom in _CORNER_COLUMNS:
        if left in cells and right in cells:
            return [cells[left], cells[top], cells[right], cells[bottom]], "xyxy"
    width = _first(cells, ("w", "width"))
    height = _first(cells, ("h", "height"))
    for centre_x, centre_y in _CENTRE_COLUMNS:
        if centre_x in cells:
            return [cells[centre_x], cells[centre_y], width, height], "cxcywh"
    return [_first(cells, _LEFT_COLUMNS), _first(cells, _TOP_COLUMNS), width, height], "xywh"


def _sentence(value: object) -> str:
    """The text of a sentence, which RefCOCO's own records keep in a dict under "sent" and "raw"."""
    if isinstance(value, dict):
        value = value.get("sent", value.get("raw"))
    if not isinstance(value, str | int | float):
        raise ValueError("an expression should be text, or a list of texts")
    return str(value)


class Row(NamedTuple):
    """A row. Its methods raise what `naming_errors` catches.

    Attributes:
        origin: Its file and line, for messages.
        numbers: Its box's four numbers, as they are stored.
        named_format: The box format that their columns' names give; empty for a list in one cell.
    """

    origin: str
    cells: Cells
    numbers: list[float]
    named_format: str

    def image(self) -> str:
        """The name or path of its image."""
        return str(_first(self.cells, IMAGE_COLUMNS))

    def box(self, box_format: str) -> list[float]:
        """(x, y, w, h). A `box_format` that is not empty overrules the columns' names."""
        return as_xywh(self.numbers, box_format or self.named_format)

    def sentences(self) -> list[str]:
        """Its one expression, or its list of them."""
        cell = _first(self.cells, EXPRESSION_COLUMNS)
        if isinstance(cell, list):
            return [_sentence(value) for value in cell]
        if isinstance(cell, str) and _LIST_OF_QUOTED.fullmatch(cell):
            return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, cell)]
        if isinstance(cell, str) and cell.startswith("[{"):
            raise ValueError("the expression is a printed list of records. Save the table as JSON Lines")
        return [_sentence(cell)]

    def mask(self, folder: Path) -> Path | refer.Segmentation | None:
        """Its COCO segmentation, or its mask's file, which is named relative to `folder`."""
        cell = self.cells.get("mask")
        if not isinstance(cell, str):
            return cell
        if cell.startswith(("[", "{")):
            return json.loads(cell)
        return named(folder, cell)

    def has_other_width_than_box(self, box_format: str) -> bool:
        """Whether it has columns named width and height that differ from its box's size."""
        if "width" not in self.cells or "height" not in self.cells:
            return False
        width = tables.number(self.cells["width"])
        height = tables.number(self.cells["height"])
        if [width, height] == self.numbers[2:]:
            return False
        # Some tools count both end pixels of a side.
        _, _, box_width, box_height = self.box(box_format)
        return abs(width - box_width) > 1 or abs(height - box_height) > 1

    def image_size(self, width_is_the_images: bool) -> tuple[int, int]:
        """The (height, width) that its box refers to, or `UNKNOWN_SIZE` if it states none."""
        if any(column in self.cells for column in _IMAGE_WIDTH_COLUMNS + _IMAGE_HEIGHT_COLUMNS):
            height = _first(self.cells, _IMAGE_HEIGHT_COLUMNS)
            width = _first(self.cells, _IMAGE_WIDTH_COLUMNS)
        elif width_is_the_images and "width" in self.cells:
            height = self.cells["height"]
            width = self.cells["width"]
        else:
            return UNKNOWN_SIZE
        return round(tables.number(height)), round(tables.number(width))


def read_rows(path: Path) -> list[Row]:
    """The rows of a CSV, TSV, JSON or JSON Lines file."""
    rows = []
    for origin, cells in tables.records(path, EXPRESSION_COLUMNS):
        with naming_errors(origin):
            box_cells, named_format = _stored_box(cells)
            rows.append(Row(origin, cells, four_numbers(box_cells), named_format))
    return rows
