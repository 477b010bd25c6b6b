"""Reads the annotations of each layout, as referents by split."""

import collections
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core.data import tables
from core.data.folders import files_in, named, split_named
from core.errors import UserError
from core.storage import read_json
from projects.simrec.data.referents import ImageIndex, Referent
from third_party import refer

Splits = dict[str, list[Referent]]
SCHEMES = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "refclef": "berkeley"}
TABLE_LAYOUT = """\
  FOLDER/expressions.csv (or .jsonl), with image, expression, x, y, w, h, and optionally mask and split
  FOLDER/**/*.jpg"""
RELEASE_LAYOUT = """\
  FOLDER/<data.dataset>/refs(<scheme>).p and instances.json; or, as upstream prepares them,
  FOLDER/anns/<data.dataset>.json and FOLDER/masks/<data.dataset>/*.npy
  FOLDER/**/COCO_train2014_*.jpg"""
_log = logging.getLogger(__name__)
_CORNERS = (
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)
_CENTRES = (("cx", "cy"), ("xc", "yc"), ("x_center", "y_center"), ("center_x", "center_y"))
_FEWEST_TO_JUDGE = 8
_COLUMNS = {
    "image": ("image", "file_name", "filename", "file", "path", "image_path"),
    "expression": ("expression", "text", "sentence", "caption", "phrase"),
    "width": ("orig_width", "img_width", "image_width"),
    "height": ("orig_height", "img_height", "image_height"),
}


def _coco_names(number: Any) -> tuple[str, ...]:
    """COCO 2014's name for a photograph, the bare number, and COCO 2017's."""
    if not str(number).isdecimal():
        return ()
    return f"COCO_train2014_{int(number):012d}.jpg", f"{number}.jpg", f"{int(number):012d}.jpg"


def refuse_generalized(config: ConfigDict, root: Path) -> None:
    """gRefCOCO has the layout of the releases, but is another task."""
    files = [path for place in ("", "*/") for path in root.glob(f"{place}grefs(*")]
    if config.data.dataset == "grefcoco" or (files and not releases_in(root)):
        raise UserError(
            "gRefCOCO has expressions with no target or several, which are not supported: these models give "
            "one box for each expression."
        )


def releases_in(root: Path) -> list[str]:
    """The names of the raw and the prepared data sets that lie under `root`."""
    raw = (
        path.parent.name
        for place in ("", "*/", "refer/*/", "data/*/")
        for path in root.glob(f"{place}refs(*).p")
    )
    return sorted({*raw, *(path.stem for path in files_in(root / "anns", "*.json"))})


def read_release(config: ConfigDict, root: Path) -> Splits:
    """A raw release if there is one, else upstream's prepared form."""
    name = config.data.dataset
    for folder in (root / name, root / "refer" / name, root / "data" / name, root):
        if schemes := {path.name[len("refs(") : -len(").p")]: path for path in files_in(folder, "refs(*).p")}:
            if folder == root and root.name.lower() in SCHEMES.keys() - {name} and name in SCHEMES:
                raise UserError(
                    f"{root} is named for another set than {name}. Set data.dataset={root.name.lower()}."
                )
            scheme = config.data.scheme or SCHEMES.get(name, next(iter(schemes)))
            if scheme not in schemes:
                raise UserError(f"{folder} has no refs({scheme}).p. data.scheme may be {', '.join(schemes)}.")
            return _raw(schemes[scheme], ImageIndex(root))
    if (path := root / "anns" / f"{name}.json").is_file():
        return _prepared(path, ImageIndex(root))
    present = ", ".join(releases_in(root))
    hint = f"data.dataset may be {present}." if present else f"Lay it out as\n{RELEASE_LAYOUT}"
    raise UserError(f"{root} has no data set {name!r}. {hint}")


def _raw(path: Path, images: ImageIndex) -> Splits:
    instances, splits = refer.read_instances(path.with_name("instances.json")), collections.defaultdict(list)
    for ref in refer.read_refs(path):
        origin = f"{path}, annotation {ref.annotation}"
        if (instance := instances.get(ref.annotation)) is None:
            raise UserError(f"{origin} is not in instances.json.")
        image = images.find(origin, instance.file_name, *_coco_names(ref.image))
        referent = Referent(
            image, instance.box, instance.size, ref.sentences, instance.segmentation or None, origin
        )
        for split in ref.splits:
            splits[split].append(referent)
    # Upstream's order, on which its vocabulary depends.
    return {
        name: splits[name] for name in sorted(splits, key=lambda name: (name != "train", name != "val", name))
    }


def _prepared(path: Path, images: ImageIndex) -> Splits:
    def referent(origin: str, record: dict[str, Any]) -> Referent:
        name, source = str(record["iid"]), record.get("data_source")
        coco = _coco_names(Path(name).stem)
        coco = coco[1::-1] if path.stem == "referit" else coco
        image = images.find(origin, *([f"{source}/{name}"] if source and source != "coco" else coco), name)
        mask = images.root / "masks" / path.stem / f"{record.get('mask_id')}.npy"
        box, sentences = [*map(tables.number, record["bbox"])], [*map(str, record["refs"])]
        return Referent(image, box, (0, 0), sentences, mask if os.path.exists(mask) else None, origin)

    try:
        return {
            split: [referent(f"{path}, {split} record {row}", record) for row, record in enumerate(records)]
            for split, records in read_json(path).items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} should list records with iid, bbox and refs for each split ({error})."
        ) from error


def tables_in(config: ConfigDict, folder: Path) -> list[Path]:
    """`data.table` if it is there; without that key, all the tables."""
    if config.data.table:
        return [path for path in [folder / config.data.table] if path.is_file()]
    return files_in(folder, "*.csv", "*.tsv", "*.jsonl", "*.ndjson") or files_in(folder, "*.json")


def find_table(config: ConfigDict, root: Path) -> Path:
    """The one table of `tables_in`."""
    if len(found := tables_in(config, root)) > 1:
        raise UserError(
            f"{root} has {' and '.join(path.name for path in found)}. Choose one with data.table."
        )
    if not found:
        raise UserError(
            f"{root} has no {config.data.table or 'table of expressions'}. Lay it out as\n{TABLE_LAYOUT}"
        )
    return found[0]


def _stored_box(row: dict[str, Any]) -> tuple[list[float], str]:
    """A row's four numbers, and the format that their columns' names give; "" for a list in one cell."""
    if listed := row.get("bbox") or row.get("box"):
        cells = tables.fields(listed.strip("[]() ")) if isinstance(listed, str) else listed
        return [tables.number(cell) for cell in cells], ""
    for names in _CORNERS:
        if names[2] in row:
            return [tables.number(row[name]) for name in names], "xyxy"
    sides = ("width", "height") if "width" in row and "w" not in row else ("w", "h")
    for names in _CENTRES:
        if names[0] in row:
            return [tables.number(row[name]) for name in (*names, *sides)], "cxcywh"
    return [tables.number(row[name]) for name in ("x", "y", *sides)], "xywh"


def _box(row: dict[str, Any], box_format: str) -> list[float]:
    """(x, y, w, h)."""
    numbers, named_format = _stored_box(row)
    if len(numbers) != 4:
        return numbers
    a, b, c, d = numbers
    readings = {"xyxy": [a, b, c - a, d - b], "cxcywh": [a - c / 2, b - d / 2, c, d]}
    return readings.get(box_format or named_format, numbers)


def _warn_of_another_reading(path: Path, boxes: Sequence[tuple[list[float], str]]) -> None:
    """Corners always rise, and centres are half a side from the edge.

    Of many (x, y, w, h), some do neither.
    """
    lists = [numbers for numbers, named in boxes if not named and len(numbers) == 4]
    unclear = [numbers for numbers, named in boxes if named in ("", "xywh") and len(numbers) == 4]
    if lists and all(a < c and b < d for a, b, c, d in lists):
        other = "corners (data.box_format=xyxy)"
    elif len(unclear) >= _FEWEST_TO_JUDGE and all(a >= c / 2 and b >= d / 2 for a, b, c, d in unclear):
        other = "a centre and a size (data.box_format=cxcywh)"
    else:
        return
    _log.warning(
        "The boxes of %s are read as a top left corner and a size (data.box_format=xywh), "
        "but every one could "
        "be %s. Set that key; --mode=inspect draws them.",
        path,
        other,
    )


def _referent(origin: str, row: dict[str, Any], images: ImageIndex, box_format: str) -> Referent:
    cells = {
        name: row[alias] for name, aliases in _COLUMNS.items() for alias in reversed(aliases) if alias in row
    }
    image, mask, said = images.find(origin, str(cells["image"])), row.get("mask"), cells["expression"]
    sized = "width" in cells or "height" in cells
    height, width = (round(tables.number(cells[side])) if sized else 0 for side in ("height", "width"))
    if isinstance(mask, str):
        mask = json.loads(mask) if mask[0] in "[{" else named(images.root, mask)
    sentences = [str(sentence) for sentence in (said if isinstance(said, list) else [said])]
    return Referent(image, _box(row, box_format), (height, width), sentences, mask, origin)


def _split(origin: str, name: str) -> str:
    if split := split_named(name) or (name.lower().startswith("test") and f"test{name[4:]}"):
        return split
    raise UserError(f"{origin}: the split {name!r} is neither train, val, nor a name that starts with test.")


def read_table(path: Path, root: Path, box_format: str = "") -> Splits:
    """A user's own table. Rows without a split are for training, and each row is an example."""
    images, splits = ImageIndex(root), collections.defaultdict(list)
    boxes = []
    for origin, row in tables.records(path, _COLUMNS["expression"]):
        try:
            split = _split(origin, str(row.get("split", "train")))
            splits[split].append(_referent(origin, row, images, box_format))
            boxes.append(_stored_box(row))
        except KeyError as error:
            raise UserError(
                f"{origin} has no {error}. A row needs image, expression, and x, y, w, h."
            ) from error
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{origin}: {error}.") from error
    if not box_format:
        _warn_of_another_reading(path, boxes)
    return dict(splits)
