"""Reads RefCOCO and its kin: as they are released, or as upstream's script prepares them."""

import collections
import os
import re
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core.data import Screen, history
from core.data.folders import files_in
from core.data.images import IMAGE_SUFFIXES
from core.data.source import is_scored
from core.datasets.scanning import Scan, scan
from core.errors import UserError
from core.storage import read_json
from projects.simrec.data.box_formats import as_xywh, check_format, four_numbers
from projects.simrec.data.referents import UNKNOWN_SIZE, Annotations, ImageIndex, Referent, Splits
from third_party import refer

SCHEMES = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "refclef": "berkeley"}
"""Each release, with the usual way to split it."""
LAYOUT = """\
  FOLDER/<data.dataset>/refs(<scheme>).p and instances.json; or, as upstream prepares them,
  FOLDER/anns/<data.dataset>.json and FOLDER/masks/<data.dataset>/*.npy
  FOLDER/**/COCO_train2014_*.jpg, or the same photographs under COCO 2017's names"""

_COCO_NAME = re.compile(r"\d{12}\.jpg$")
# The sets whose images are not COCO's, each with upstream's folder for those.
_OWN_IMAGE_FOLDERS = {"refclef": "refclef", "referit": "refclef", "flickr": "flickr", "vg": "VG"}
_BENCHMARKS = {*SCHEMES, *_OWN_IMAGE_FOLDERS, "merge"}


class _NumberedImages(ImageIndex):
    """Images that are named by their ids.

    ReferIt, Visual Genome and COCO each count their photographs from 1, and are often kept under one root. So
    9.jpg and COCO_train2014_000000000009.jpg are different pictures, and neither may stand in for the other.
    """

    def __init__(self, found: Scan) -> None:
        super().__init__(found)
        self._file_names = {path.rpartition("/")[2] for path in self.rows}
        self._has_coco_names = any(map(_COCO_NAME.search, self._file_names))

    def coco_names(self, image_id: str) -> list[str]:
        """COCO 2014's and COCO 2017's names for a photograph; the bare id if no file has such a name."""
        bare_name = f"{image_id}.jpg"
        if not image_id.isdecimal():
            return [bare_name]
        names = [f"COCO_train2014_{int(image_id):012d}.jpg", f"{int(image_id):012d}.jpg"]
        return names if self._has_coco_names else [*names, bare_name]

    def names_in_any_set(self, origin: str, image_id: str) -> list[str]:
        """The names of an image that may be COCO's or not. It refuses an id that names both kinds."""
        bare_name = f"{image_id}.jpg"
        coco_names = [name for name in self.coco_names(image_id) if name != bare_name]
        for name in coco_names:
            if name in self._file_names and bare_name in self._file_names:
                raise UserError(
                    f"{origin}: the image {image_id} could be {name} or {bare_name}. Give the file's name as "
                    "iid, or keep only one set of images under data.root."
                )
        return [*coco_names, bare_name]


def releases_in(root: Path) -> list[str]:
    """The names of the raw and the prepared data sets that lie under `root`."""
    names = {path.stem for path in files_in(root / "anns", "*.json")}
    for folder in ("", "*/", "refer/*/", "data/*/"):
        names.update(path.parent.name for path in root.glob(f"{folder}refs(*).p"))
    return sorted(names)


def _find_refs_file(root: Path, dataset: str, scheme: str) -> Path | None:
    """The refs(<scheme>).p of a raw release, if there is one. An empty `scheme` is the usual one."""
    for folder in (root / dataset, root / "refer" / dataset, root / "data" / dataset, root):
        files = files_in(folder, "refs(*).p")
        if files:
            break
    else:
        return None

    folder_name = folder.name.lower()
    if dataset in SCHEMES and folder_name in SCHEMES and folder_name != dataset:
        raise UserError(f"{folder} is named for another set than {dataset}. Set data.dataset={folder_name}.")

    by_scheme = {path.name[len("refs(") : -len(").p")]: path for path in files}
    schemes = ", ".join(by_scheme)
    scheme = scheme or SCHEMES.get(dataset, "")
    if not scheme:
        scheme = next(iter(by_scheme))
        if len(by_scheme) > 1:
            history.refuse(f"{folder} is split in several ways. Set data.scheme to one of {schemes}.")
    if scheme not in by_scheme:
        raise UserError(f"{folder} has no refs({scheme}).p. data.scheme may be {schemes}.")
    return by_scheme[scheme]


def _read_raw(path: Path, images: _NumberedImages, screen: Screen) -> Splits:
    instances = refer.read_instances(path.with_name("instances.json"))
    is_referit = "refclef" in path.parent.name
    splits = collections.defaultdict(list)
    omitted: list[str] = []
    for ref in refer.read_refs(path):
        if is_referit and ref.image in refer.UNREADABLE_REFERIT_IMAGES:
            omitted.append(f"annotation {ref.annotation} of image {ref.image}")
            continue
        origin = f"{path}, annotation {ref.annotation}"
        if ref.annotation not in instances:
            raise UserError(f"{origin} is not in instances.json.")
        instance = instances[ref.annotation]
        other_names = [f"{ref.image}.jpg"] if is_referit else images.coco_names(ref.image)
        image = images.find(origin, instance.file_name, *other_names)
        mask = instance.segmentation or None
        referent = Referent(image, instance.box, instance.size, ref.sentences, mask, origin)
        for split in ref.splits:
            splits[split].append(referent)
    screen.layout = f"the release {path}"
    screen.pass_over("objects on the images that upstream leaves out of ReferIt", omitted)
    # The vocabulary of upstream's checkpoints depends on this order: train, val, and the rest by name.
    return {name: splits[name] for name in sorted(splits, key=lambda x: (x != "train", x != "val", x))}


def _prepared_image(origin: str, record: dict[str, Any], dataset: str, images: _NumberedImages) -> str:
    """By the id or name "iid", a merged set's folder "data_source", or Visual Genome's path "url"."""
    name = str(record["iid"])
    image_id = Path(name).stem
    source = record.get("data_source")
    if source and source != "coco":
        candidates = [f"{source}/{name}", name]
    elif dataset == "vg" and "url" in record:
        candidates = [str(record["url"])]
    elif not image_id.isdecimal():
        candidates = [name]
    elif dataset in _OWN_IMAGE_FOLDERS:
        candidates = [f"{_OWN_IMAGE_FOLDERS[dataset]}/{image_id}.jpg", f"{image_id}.jpg", name]
    elif source or dataset.startswith("refcoco"):
        candidates = images.coco_names(image_id)
    elif name != image_id:  # It has a suffix or a folder, so it is a file's own name.
        candidates = [name, *images.coco_names(image_id)]
    else:
        candidates = [*images.names_in_any_set(origin, image_id), name]
    return images.find(origin, *candidates)


def _read_prepared(path: Path, images: _NumberedImages, box_format: str) -> Splits:
    """Upstream's anns/<dataset>.json. An object's mask is the file masks/<dataset>/<mask_id>.npy."""

    def referent(origin: str, record: dict[str, Any]) -> Referent:
        sentences = record["refs"]
        if not isinstance(sentences, list) or not all(isinstance(sentence, str) for sentence in sentences):
            raise UserError(f"{origin}: refs should be a list of sentences.")
        image = _prepared_image(origin, record, path.stem, images)
        box = as_xywh(four_numbers(record["bbox"]), box_format)
        mask = images.root / "masks" / path.stem / f"{record.get('mask_id')}.npy"
        return Referent(image, box, UNKNOWN_SIZE, sentences, mask if os.path.exists(mask) else None, origin)

    try:
        splits = {
            split: [referent(f"{path}, {split} record {row}", record) for row, record in enumerate(records)]
            for split, records in read_json(path).items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} should list records with iid, bbox and refs for each split ({error})."
        ) from error
    if not box_format:
        check_format(path, [x.box for referents in splits.values() for x in referents])
    return splits


def read(root: Path, options: ConfigDict, screen: Screen) -> Annotations:
    """Reads the raw release `data.dataset` if there is one, and otherwise upstream's prepared form."""
    dataset = options.dataset
    has_grefs = any(root.glob("grefs(*")) or any(root.glob("*/grefs(*"))
    if dataset == "grefcoco" or (has_grefs and not releases_in(root)):
        raise UserError(
            "gRefCOCO has expressions with no target or several, which are not supported: these models give "
            "one box for each expression."
        )
    refs_file = _find_refs_file(root, dataset, options.scheme)
    prepared_file = root / "anns" / f"{dataset}.json"
    images = _NumberedImages(scan(root, IMAGE_SUFFIXES, options.ignore))
    if refs_file:
        splits = _read_raw(refs_file, images, screen)
    elif prepared_file.is_file():
        screen.layout = f"the prepared {prepared_file}"
        splits = _read_prepared(prepared_file, images, options.box_format)
    elif present := ", ".join(releases_in(root)):
        raise UserError(f"{root} has no data set {dataset!r}. data.dataset may be {present}.")
    else:
        layouts = f"{LAYOUT}\nor, for a table, set data.dataset=table."
        raise images.unknown_layout(f"data set {dataset!r}", layouts)

    screen.benchmark = dataset in _BENCHMARKS
    for name, referents in splits.items():
        if name != "train" and not is_scored(name):
            advice = f"Their split {name!r} is neither train, val, nor a name that starts with test."
            screen.pass_over("objects of splits with other names", (x.origin for x in referents), advice)
    return Annotations(root, splits, is_coco_format=bool(refs_file))
