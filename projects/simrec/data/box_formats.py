"""The conventions in which tools write a box's four numbers."""

from collections.abc import Sequence
from pathlib import Path

from core.data import history
from core.datasets import tables

FEWEST_TO_JUDGE = 4
"""Fewer boxes fit most patterns by chance."""
_NEARLY_ALL = 0.9  # Real tables have a few faulty rows.
_NEARLY_HALF = 0.45  # Real boxes stick out of their images a little.


def four_numbers(cells: Sequence[object]) -> list[float]:
    """A box's stored numbers. Raises ValueError unless there are four, and all are finite."""
    if isinstance(cells, str):
        cells = tables.fields(cells.strip("[]() "))
    if len(cells) != 4:
        raise ValueError(f"the box has {len(cells)} entries, and should have four numbers")
    return [tables.number(cell) for cell in cells]


def as_xywh(numbers: Sequence[float], box_format: str) -> list[float]:
    """A top left corner and a size, from numbers in a `data.box_format`. An empty format is "xywh"."""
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


def check_format(
    path: Path, listed: Sequence[Sequence[float]], at_xy: Sequence[Sequence[float]] = ()
) -> None:
    """Refuses boxes that would be read as (x, y, w, h), but fit another format too.

    Args:
        listed: Boxes that are stored as a list of four numbers, which says nothing of their meaning.
        at_xy: Boxes with columns named x and y, which some tools use for the centre.
    """
    other_readings = []
    # Corners have x1 < x2 and y1 < y2. Of many (x, y, w, h), some have x > w or y > h.
    if listed and sum(x1 < x2 and y1 < y2 for x1, y1, x2, y2 in listed) >= _NEARLY_ALL * len(listed):
        other_readings.append("corners (data.box_format=xyxy, or yxyx if y comes first)")
    # A centre is at least half its box from the image's edges. Of many top left corners, some are nearer.
    are_inset = [x >= _NEARLY_HALF * w and y >= _NEARLY_HALF * h for x, y, w, h in (*listed, *at_xy)]
    if len(are_inset) >= FEWEST_TO_JUDGE and all(are_inset):
        other_readings.append("a centre and a size (data.box_format=cxcywh)")
    if other_readings:
        history.refuse(
            f"The boxes of {path} may be a top left corner and a size (data.box_format=xywh), or "
            f"{' or '.join(other_readings)}. Set that key; --mode=inspect then draws them."
        )
