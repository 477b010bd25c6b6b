"""What the modes that single out training examples share: a figure of those, a page, and a list."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from core.data import Source
from core.files import replacing, to_json
from core.reporting import Html, Tile, gallery, table, titled
from core.reporting.markup import page
from core.task import Task

Row = Mapping[str, Any]
"""What is said of one example, as in a line of a .jsonl file. It has the example's "index"."""


def captioned(tiles: Iterable[Tile], rows: Sequence[Row], template: str) -> list[Tile]:
    """The tiles with new captions: the template, filled in from each one's row and its own {caption}."""
    pairs = zip(tiles, rows, strict=True)
    return [Tile(tile.pixels, template.format(caption=tile.caption, **row)) for tile, row in pairs]


def examples_figure(task: Task, source: Source, title: str, rows: Sequence[Row], template: str) -> list[Html]:
    """The examples' `captioned` pictures or, if the task has no `show`, a table. Without rows it is empty."""
    if not rows:
        return []
    if task.show is None:
        return [titled(title, table(list(rows[0]), [list(row.values()) for row in rows]))]
    batch = source.read(np.array([row["index"] for row in rows]), None)
    return [gallery(title, captioned(task.show(batch), rows, template))]


def write_page(path: Path, title: str, sections: Mapping[str, Sequence[Html]]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(page(title, sections))


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """A JSON object a line."""
    with replacing(path) as draft, draft.open("w") as file:
        file.writelines(to_json(row) + "\n" for row in rows)
