"""The conventions in which tools write a box's four numbers."""

from collections.abc import Sequence

from core.data import tables

BOX_FORMATS = ("xywh", "xyxy", "yxyx", "cxcywh")
BOX_UNITS = {"shares": 1, "percent": 100, "thousandths": 1000}
"""The units besides pixels, each with the length of an image's side in it."""


def four_numbers(cells: Sequence[object]) -> list[float]:
    """A box's stored numbers. Raises ValueError unless there are four, and all are finite."""
    if isinstance(cells, str):
        cells = tables.fields(cells.strip("[]() "))
    if len(cells) != 4:
        raise ValueError(f"the box has {len(cells)} entries, and should have four numbers")
    return [tables.number(cell) for cell in cells]


def as_xywh(numbers: Sequence[float], box_format: str) -> list[float]:
    """A top left corner and a size, from numbers in one of `BOX_FORMATS`. An empty format is "xywh"."""
    if box_format == "xyxy":
        left, top, right, bottom = numbers
        return [left, top, right - left, bottom - top]
    if box_format == "yxyx":
        top, left, bottom, right = numbers
        return [left, top, right - left, bottom - top]
    if box_format == "cxcywh":
        centre_x, centre_y, width, height = numbers
        return [centre_x - width / 2, centre_y - height / 2, width, height]
    return list(numbers)
