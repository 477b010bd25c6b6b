"""Reads the annotations of a release, raw or as upstream prepares it, as referents by split."""

import collections
import logging
import os
import re
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core.data import Screen, tables
from core.data.folders import files_in
from core.errors import UserError
from core.storage import read_json
from projects.simrec.data.referents import ImageIndex, Referent, Splits
from third_party import refer

SCHEMES = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "refclef": "berkeley"}
RELEASE_LAYOUT = """\
  FOLDER/<data.dataset>/refs(<scheme>).p and instances.json; or, as upstream prepares them,
  FOLDER/anns/<data.dataset>.json and FOLDER/masks/<data.dataset>/*.npy
  FOLDER/**/COCO_train2014_*.jpg, or the same photographs under COCO 2017's names"""
_log = logging.getLogger(__name__)
_COCO_NAME = re.compile(r"\d{12}\.jpg$")


def _coco_names(number: str) -> list[str]:
    """COCO 2014's name for a photograph, and COCO 2017's."""
    if not number.isdecimal():
        return []
    return [f"COCO_train2014_{int(number):012d}.jpg", f"{int(number):012d}.jpg"]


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


def read_release(config: ConfigDict, root: Path, screen: Screen) -> Splits:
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
            if len(schemes) > 1 and not (config.data.scheme or name in SCHEMES):
                _log.warning("Reading refs(%s).p. data.scheme may be %s.", scheme, ", ".join(schemes))
            screen.layout = f"the release {schemes[scheme]}"
            return _raw(schemes[scheme], ImageIndex(root), screen)
    if (path := root / "anns" / f"{name}.json").is_file():
        screen.layout = f"the prepared {path}"
        return _prepared(path, ImageIndex(root))
    present = ", ".join(releases_in(root))
    hint = f"data.dataset may be {present}." if present else f"Lay it out as\n{RELEASE_LAYOUT}"
    raise UserError(f"{root} has no data set {name!r}. {hint}")


def _raw(path: Path, images: ImageIndex, screen: Screen) -> Splits:
    instances, splits = refer.read_instances(path.with_name("instances.json")), collections.defaultdict(list)
    # ReferIt's photographs have bare numbers, which beside COCO's would name other pictures.
    has_coco_names = any(map(_COCO_NAME.search, images.paths))
    is_on_coco = has_coco_names and "refclef" not in path.parent.name
    omitted: list[str] = []
    for ref in refer.read_refs(path, omitted):
        origin = f"{path}, annotation {ref.annotation}"
        if (instance := instances.get(ref.annotation)) is None:
            raise UserError(f"{origin} is not in instances.json.")
        other_names = _coco_names(ref.image) if is_on_coco else [f"{ref.image}.jpg"]
        image = images.find(origin, instance.file_name, *other_names)
        referent = Referent(
            image, instance.box, instance.size, ref.sentences, instance.segmentation or None, origin
        )
        for split in ref.splits:
            splits[split].append(referent)
    screen.pass_over("objects on the images that upstream leaves out of ReferIt", omitted)
    # Upstream's order, on which its vocabulary depends.
    return {
        name: splits[name] for name in sorted(splits, key=lambda name: (name != "train", name != "val", name))
    }


def _prepared_names(dataset: str, record: dict[str, Any]) -> list[str]:
    """The names that a record's image may have, the likeliest first."""
    name, source = str(record["iid"]), record.get("data_source")
    number = Path(name).stem
    if source and source != "coco":
        return [f"{source}/{name}", name]
    if dataset == "referit" or not number.isdecimal():
        return [f"{number}.jpg", name] if number.isdecimal() else [name]
    in_2014, in_2017 = _coco_names(number)
    if source or dataset.startswith("refcoco"):
        return [in_2014, in_2017, f"{number}.jpg", name]
    return [in_2014, f"{number}.jpg", in_2017, name]


def _prepared(path: Path, images: ImageIndex) -> Splits:
    def referent(origin: str, record: dict[str, Any]) -> Referent:
        image = images.find(origin, *_prepared_names(path.stem, record))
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
