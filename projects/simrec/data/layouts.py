"""Reads the annotations of each layout, as referents by split."""

import collections
import json
import re
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core.data import tables
from core.errors import UserError
from core.storage.atomic import read_json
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
_COLUMNS = {
    "image": ("image", "file_name", "filename", "file", "path", "image_path"),
    "expression": ("expression", "text", "sentence", "caption", "phrase"),
    "width": ("orig_width", "img_width", "image_width"),
    "height": ("orig_height", "img_height", "image_height"),
}
_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def _coco_names(number: Any) -> tuple[str, ...]:
    return (f"COCO_train2014_{int(number):012d}.jpg", f"{number}.jpg") if str(number).isdecimal() else ()


def read_release(config: ConfigDict, root: Path) -> Splits:
    """A raw release if there is one, else upstream's prepared form."""
    name = config.data.dataset
    for folder in (root / name, root / "refer" / name, root / "data" / name, root):
        if schemes := {
            re.sub(r"refs\((.*)\)\.p", r"\1", path.name): path for path in sorted(folder.glob("refs(*).p"))
        }:
            scheme = config.data.scheme or SCHEMES.get(name, next(iter(schemes)))
            if scheme not in schemes:
                raise UserError(f"{folder} has no refs({scheme}).p. data.scheme may be {', '.join(schemes)}.")
            return _raw(schemes[scheme], ImageIndex(root, upright=False))
    if (path := root / "anns" / f"{name}.json").is_file():
        return _prepared(path, ImageIndex(root, upright=False))
    present = {path.stem for path in root.glob("anns/*.json")} | {
        path.parent.name for path in root.glob("*/refs(*).p")
    }
    hint = (
        f"data.dataset may be {', '.join(sorted(present))}."
        if present
        else f"Lay it out as\n{RELEASE_LAYOUT}"
    )
    raise UserError(f"{root} has no data set {name!r}. {hint}")


def _raw(path: Path, images: ImageIndex) -> Splits:
    instances, splits = refer.read_instances(path.with_name("instances.json")), collections.defaultdict(list)
    for ref in refer.read_refs(path):
        origin = f"{path}, annotation {ref.annotation}"
        if (instance := instances.get(ref.annotation)) is None:
            raise UserError(f"{origin} is not in instances.json.")
        image = images.find(origin, instance.file_name, *_coco_names(ref.image))
        for split in ref.splits:
            splits[split].append(
                Referent(
                    image, instance.box, instance.size, ref.sentences, instance.segmentation or None, origin
                )
            )
    # Upstream's order, on which its vocabulary depends.
    return {
        name: splits[name] for name in sorted(splits, key=lambda name: (name != "train", name != "val", name))
    }


def _prepared(path: Path, images: ImageIndex) -> Splits:
    def referent(origin: str, record: dict[str, Any]) -> Referent:
        name, source = str(record["iid"]), record.get("data_source")
        if source and source != "coco":
            image = images.find(origin, f"{source}/{name}", name)
        else:
            image = images.find(
                origin, *_coco_names(Path(name).stem)[:: -1 if path.stem == "referit" else 1], name
            )
        mask = images.root / "masks" / path.stem / f"{record.get('mask_id')}.npy"
        box, sentences = [*map(tables.number, record["bbox"])], [*map(str, record["refs"])]
        return Referent(image, box, images.size(image), sentences, mask if mask.exists() else None, origin)

    try:
        return {
            split: [referent(f"{path}, {split} record {row}", record) for row, record in enumerate(records)]
            for split, records in read_json(path).items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} should list records with iid, bbox and refs for each split ({error})."
        ) from error


def find_table(config: ConfigDict, root: Path) -> Path:
    """`data.table`, or else the only table in `root`."""
    if config.data.table:
        return root / config.data.table
    found = [
        path
        for path in sorted(root.glob("[!.]*"))
        if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson")
    ]
    if len(found) > 1:
        raise UserError(
            f"{root} has {' and '.join(path.name for path in found)}. Choose one with data.table."
        )
    if not found:
        raise UserError(f"{root} has no table of expressions. Lay it out as\n{TABLE_LAYOUT}")
    return found[0]


def _box(row: dict[str, Any]) -> list[float]:
    if listed := row.get("bbox") or row.get("box"):
        cells = re.split(r"[\s,;]+", listed.strip("[]() ")) if isinstance(listed, str) else listed
        return [tables.number(cell) for cell in cells]
    for names in (("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax")):
        if names[0] in row:
            left, top, right, bottom = (tables.number(row[name]) for name in names)
            return [left, top, right - left, bottom - top]
    sides = ("width", "height") if "width" in row and "w" not in row else ("w", "h")
    return [tables.number(row[name]) for name in ("x", "y", *sides)]


def read_table(path: Path, root: Path) -> Splits:
    """A user's own table. Rows without a split are for training, and each row is an example."""
    images, splits = ImageIndex(root, upright=True), collections.defaultdict(list)
    for line, row in tables.records(path, _COLUMNS["expression"]):
        origin = f"{path}, line {line}"
        cells = {
            name: row[alias]
            for name, aliases in _COLUMNS.items()
            for alias in reversed(aliases)
            if alias in row
        }
        try:
            image = images.find(origin, str(cells["image"]).replace("\\", "/"))
            given = "width" in cells or "height" in cells
            height, width = (
                (round(tables.number(cells[x])) for x in ("height", "width")) if given else images.size(image)
            )
            mask, sentences = row.get("mask"), cells["expression"]
            if isinstance(mask, str):
                mask = json.loads(mask) if mask[0] in "[{" else root / mask.replace("\\", "/")
            referent = Referent(
                image,
                _box(row),
                (height, width),
                [*map(str, sentences if isinstance(sentences, list) else [sentences])],
                mask,
                origin,
            )
        except KeyError as error:
            raise UserError(
                f"{origin} has no {error}. A row needs image, expression, and x, y, w, h."
            ) from error
        except (ValueError, TypeError) as error:
            raise UserError(f"{origin}: {error}.") from error
        split = str(row.get("split", "train"))
        split = _SPLIT_ALIASES.get(
            split.lower(),
            split[:4].lower() + split[4:] if split.lower().startswith("test") else split.lower(),
        )
        if split not in ("train", "val") and not split.startswith("test"):
            raise UserError(
                f"{origin}: the split {split!r} is neither train, val, nor a name that starts with test."
            )
        splits[split].append(referent)
    return dict(splits)
