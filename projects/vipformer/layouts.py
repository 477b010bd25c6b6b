"""Finds the shapes of each data layout. Every reader gives them by split, with the class names."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, Spec, class_folders
from core.data.cache import cached_arrays
from core.data.folders import FileList, files_in, numbered, split_named, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.data.packed import is_file, is_folder
from core.data.tables import number, records
from core.errors import UserError
from projects.vipformer import listing, stored
from projects.vipformer.clouds import SHAPE_SUFFIXES, parse_cloud
from projects.vipformer.shapes import Renderings, Shapes
from third_party import shape_sets

_log = logging.getLogger(__name__)
EXAMPLE_SUFFIXES = SHAPE_SUFFIXES | IMAGE_SUFFIXES
LAYOUTS = {
    "shapenet": """\
  FOLDER/ShapeNet/<category>/<model>.ply
  FOLDER/ShapeNetRendering/<category>/<model>/rendering/*.png
  FOLDER/modelnet40_ply_hdf5_2048/ or FOLDER/ScanObjectNN/, as data.probe says""",
    "modelnet40": "  FOLDER/modelnet40_ply_hdf5_2048/ply_data_{train,test}*.h5\n"
    "  or FOLDER/modelnet40_normal_resampled/",
    "scanobjectnn": "  FOLDER/ScanObjectNN/main_split/{train,test}.h5, or the official h5_files/",
    "hdf5": "  FOLDER/train*.h5 and FOLDER/test*.h5; for images also index.csv, with split, row and model",
    "folder": """\
  FOLDER/[train/ val/ test/][<class>/]<name>.ply (or .off, .obj, .stl, .glb, .pcd, .npy, .txt, ...)
with any images beside a shape, as <name>.png, <name>_*.png or <name>/*.png.""",
}


class Collection(NamedTuple):
    """Shapes by split, and the names of their labels, which is empty if they have none.

    Attributes:
        stored: For HDF5 files, what `stored.describe` says of them.
    """

    splits: dict[str, Shapes]
    classes: list[str]
    stored: Spec | None = None


def _resampled_modelnet(root: Path) -> Path | None:
    homes = (root, root / "modelnet40_normal_resampled")
    return next((home for home in homes if is_file(home / "modelnet40_train.txt")), None)


def fits(config: ConfigDict, folder: Path) -> bool:
    """Whether the data of the config lies in this folder. That of "folder" may be at any depth."""
    kinds = (
        {config.data.dataset, config.data.probe}
        if config.train.stage == "pretrain"
        else {config.data.dataset}
    )
    if config.data.dataset == "folder" or ("shapenet" in kinds and is_folder(folder / "ShapeNet")):
        return True
    if "modelnet40" in kinds and _resampled_modelnet(folder):
        return True
    return any(
        shape_sets.is_in(folder, layout) for kind, layout in shape_sets.LAYOUTS.items() if kind in kinds
    )


def read(
    config: ConfigDict, root: Path, layout: str, screen: Screen, classes: Sequence[str] = ()
) -> Collection:
    """The collection under `root`. Class folders are numbered as in `classes`, if that is given."""
    screen.layout = "; ".join(filter(None, [screen.layout, f"{layout} in {root}"]))
    if layout == "shapenet":
        return _shapenet(config, root, screen)
    if layout == "folder":
        return _folder(config, root, screen, classes)
    has_hdf5 = shape_sets.is_in(root, shape_sets.LAYOUTS[layout])
    if layout == "modelnet40" and not has_hdf5 and (home := _resampled_modelnet(root)):
        found = _folder(config, home, screen, classes)
    else:
        found = _hdf5(config, root, screen, layout)
    if layout == "modelnet40" and config.data.root and len(found.classes) != 40:
        _log.warning(
            "%s has %d classes, so it is not ModelNet40. See data.dataset.", root, len(found.classes)
        )
    return found


def _parsed(config: ConfigDict, folder: Path, screen: Screen, layout: str) -> tuple[list[str], np.ndarray]:
    """The shape files under a folder, and their clouds from the cache."""
    names = listing.shape_files(folder, screen)
    if not names:
        raise UserError(f"{folder} holds no shapes. data.root should be laid out as\n{LAYOUTS[layout]}")
    kind = f"shapes-{config.data.channels}"
    intact = screen.files(kind, FileList(folder, names), lambda file: parse_cloud(file, config))
    names = list(itertools.compress(names, intact))
    files = FileList(folder, names)

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Parsing %s shapes, once.", f"{len(files):,}")
        for file in files:
            yield {name: np.asarray(x)[None] for name, x in parse_cloud(file, config)._asdict().items()}

    sizes = f"{config.data.stored_points}x{config.data.channels}-{config.eval.points}"
    arrays = cached_arrays(config.data.cache_dir, f"clouds-{sizes}-{config.data.normalize}", files, chunks)
    with_channels, with_gaps = (
        files.where(arrays[name] > 0) for name in ("unused_channels", "missing_points")
    )
    stored.pass_over_channels(screen, list(with_channels))
    stored.check_normals(config, arrays["points"], folder)
    screen.pass_over("files' points that were not measured", map(str, with_gaps))
    return names, arrays["points"]


def _renderings(
    config: ConfigDict, root: Path, screen: Screen, by_shape: Iterable[Sequence[str]]
) -> Renderings | None:
    """Those that can be read, if the run uses any."""
    if config.train.stage != "pretrain" or config.loss.mode == "imc-only":
        return None
    found = Renderings(*FileList.grouped(root, by_shape))
    return found.where(screen.files("renderings", found.files, decode_image))


def _shapenet(config: ConfigDict, root: Path, screen: Screen) -> Collection:
    names, points = _parsed(config, root / "ShapeNet", screen, "shapenet")

    def images(name: str) -> list[str]:
        folder = f"ShapeNetRendering/{PurePosixPath(name).with_suffix('')}/rendering"
        return [f"{folder}/{file.name}" for file in files_in(root / folder, "*.png")]

    renderings = _renderings(config, root, screen, map(images, names))
    files = FileList(root / "ShapeNet", names)
    shapes = Shapes(points, np.full(len(names), -1), np.arange(len(names)), renderings, files=files)
    return Collection({"train": shapes}, [])


def _images_by_owner(
    files: Iterator[str], owners: Sequence[str], *, anywhere: bool = False
) -> list[list[str]]:
    """Gives each image to the longest owner that its path starts with, up to a "/", "_", "-" or ".".

    Args:
        anywhere: Owners are bare names, which may begin at any folder of the path.
    """
    found: dict[str, list[str]] = {owner: [] for owner in owners}
    for file in files:
        starts = [0, *(match.end() for match in re.finditer("/", file) if anywhere)]
        ends = [match.start() for match in re.finditer(r"[/_.-]", file)]
        if matches := [file[start:end] for start in starts for end in ends if file[start:end] in found]:
            found[max(matches, key=len)].append(file)
    return [found[owner] for owner in owners]


def _folder(config: ConfigDict, root: Path, screen: Screen, known: Sequence[str]) -> Collection:
    names, points = _parsed(config, root, screen, "folder")
    lists = listing.split_lists(config, root)
    if lists and not any(split_named(part) for name in names for part in name.split("/")[:-1]):
        screen.layout += f", split by {' and '.join(path.name for path in lists.values())}"
        splits = listing.listed_rows(lists, names, screen)
        # Only listed shapes make classes: ModelNet10's lists lie among ModelNet40's folders.
        listed = np.unique(np.concatenate(list(splits.values())))
        labels = np.full(len(names), -1)
        _, labels[listed], classes = class_folders.labelled(config, root, [names[x] for x in listed], known)
    else:
        splits, labels, classes = class_folders.labelled(config, root, names, known)
        screen.pass_over("split lists beside split folders", map(str, lists.values()))
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    renderings = _renderings(config, root, screen, _images_by_owner(walk(root, IMAGE_SUFFIXES), stems))
    shapes = functools.partial(Shapes, points, labels, renderings=renderings, files=FileList(root, names))
    return Collection({split: shapes(rows) for split, rows in splits.items()}, classes)


def _models(index: Path) -> dict[tuple[str | None, float], str]:
    """index.csv's model name for each (split, row)."""
    models = {}
    for origin, row in records(index, ["model"]):
        try:
            models[split_named(row["split"]), number(row["row"])] = row["model"].replace("\\", "/")
        except (ValueError, KeyError) as error:
            raise UserError(f"{origin} needs a split, a row (a number) and a model.") from error
    return models


def _hdf5(config: ConfigDict, root: Path, screen: Screen, name: str) -> Collection:
    layout = shape_sets.LAYOUTS[name]
    files = shape_sets.find_files(root, layout)
    folder = files["train"][0].parent
    classes = shape_sets.class_names(folder, layout)
    models = _models(folder / "index.csv") if (folder / "index.csv").exists() else None
    splits = {}
    for split, paths in files.items():
        arrays = stored.read_hdf5(config, paths, screen)
        labels, renderings = np.array(arrays["label"]), None
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= (len(classes) or 2**16)))):
            raise UserError(
                f"Shape {wrong[0]} of the {split} split in {folder} "
                f"has the label {labels[wrong[0]]}, which names no class."
            )
        if models:
            owners = [models.get((split, row), "/") for row in range(len(labels))]
            by_shape = _images_by_owner(walk(folder, IMAGE_SUFFIXES), owners, anywhere=True)
            renderings = _renderings(config, folder, screen, by_shape)
        splits[split] = Shapes(arrays["points"], labels, np.arange(len(labels)), renderings)
    count = 1 + max(int(shapes.labels.max()) for shapes in splits.values())
    storage = stored.describe(config, splits["test"].points, folder, published=name != "hdf5")
    return Collection(splits, classes or numbered(count), storage)
