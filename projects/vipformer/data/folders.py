"""The layouts that have a file for each shape: ShapeNetRender's, and a user's own folders."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history
from core.data.cache import cached_arrays
from core.data.folders import FileList, files_in
from core.data.images import IMAGE_SUFFIXES
from core.datasets import read_manifest, scanning
from core.datasets.scanning import Scan
from core.errors import UserError, abridge
from projects.vipformer import configs
from projects.vipformer.data import clouds, split_lists
from projects.vipformer.data.formats import SHAPE_SUFFIXES, holds_shape, without_suffix
from projects.vipformer.data.renderings import Renderings, images_by_owner
from projects.vipformer.data.shapes import NO_LABEL, Collection, Shapes

_log = logging.getLogger(__name__)
_MAIN_SUFFIXES = (".ply", ".off", ".obj", ".npy")
"""A file in another format is taken for an export of any shape that has its name."""
_UNREAD_SUFFIXES = (".las", ".laz", ".e57", ".gltf", ".fbx", ".dae", ".step", ".stp", ".vtk", ".npz", ".h5")
_CONVERT = 'Convert them to .npy files, as "Other layouts" in projects/vipformer/README.md shows.'


def read_collection(config: ConfigDict, root: Path, screen: Screen, known: Sequence[str]) -> Collection:
    """The shapes under `root`, with the splits and classes of a table, or else of lists and folders.

    `known` are the classes of any trained weights. The labels are numbered to fit them.
    """
    data = config.data
    is_shapenet = data.dataset == "shapenet"
    is_pretraining = config.train.stage == "pretrain"
    has_labels = not is_pretraining or data.probe == "own"
    scan, images = _scan(data, root / "ShapeNet" if is_shapenet else root, screen)
    folder = scan.files.root
    names = list(scan.files.names())
    lists = {} if data.table else split_lists.find(scan, data.split_lists)
    listed = split_lists.rows_by_split(lists, scan.files, data.encoding, screen)
    if lists or data.split_lists == "none":
        scan = scan._replace(others=[name for name in scan.others if not name.lower().endswith(".txt")])
    if lists:  # Only the listed shapes make classes: ModelNet10's lists lie among ModelNet40's folders.
        scan = scan.where(np.isin(np.arange(len(names)), np.concatenate(list(listed.values()))))
        scan = scan._replace(is_ignored=lambda path: True)
    if not has_labels:  # Then no folder's name has two readings.
        settled = {"label_level": 1, "environment_level": 0, "any_class_name": True, "label_spelling": "keep"}
        data = ConfigDict(data.to_dict() | settled)
    kind = "classes" if has_labels else "identities"
    keep_unlabelled = is_pretraining or history.current().is_legacy
    manifest = read_manifest(
        data, folder, SHAPE_SUFFIXES, screen, known, kind=kind, scan=scan, keep_unlabelled=keep_unlabelled
    )
    if manifest.labels.ndim > 1:
        table = manifest.tables[0]
        raise UserError(f"A shape has one class, but {table} gives several. See data.label_columns.")
    if lists and manifest.has_splits:
        history.refuse(f"Both {lists['train']} and a table give splits. Set data.table or data.ignore.")

    row_of = {name: row for row, name in enumerate(names)}
    rows = np.array([row_of[name] for name in manifest.files.names()], np.int64)
    labels = np.full(len(names), NO_LABEL)
    groups = np.full(len(names), "", object)
    labels[rows] = NO_LABEL if is_shapenet else manifest.labels
    groups[rows] = "" if manifest.groups is None else manifest.groups
    splits = listed or {split: rows[own] for split, own in manifest.rows_by_split().items()}

    # A legacy run's fingerprint covers the shapes that are in no split too.
    is_kept = np.isin(np.arange(len(names)), rows) | history.current().is_legacy
    files = FileList(folder, itertools.compress(names, is_kept))
    is_intact, points = _parse_all(files, config, screen)
    is_kept[is_kept] = is_intact
    renderings = None
    if configs.uses_images(config):
        stems = [without_suffix(name) for name in names]
        by_shape = _shapenet_views(root, stems) if is_shapenet else images_by_owner(images, stems, screen)
        renderings = Renderings(root, itertools.compress(by_shape, is_kept), screen)

    classes = [] if is_shapenet else manifest.classes
    files, all_rows = files.where(is_intact), np.arange(len(points))
    shapes = Shapes(points, labels[is_kept], files, classes, all_rows, renderings, groups[is_kept])
    new_rows = is_kept.cumsum() - 1
    sources = {split: shapes.where(new_rows[own[is_kept[own]]]) for split, own in splits.items()}
    return Collection(sources, classes, has_splits=bool(lists) or manifest.has_splits)


def _scan(data: ConfigDict, folder: Path, screen: Screen) -> tuple[Scan, list[str]]:
    """The shapes, and the relative paths of the images. A .txt file without coordinates is neither."""
    scan = scanning.scan(folder, SHAPE_SUFFIXES, data.ignore)
    is_shape = np.array([holds_shape(file) for file in scan.files], bool)
    images = [name for name in scan.others if Path(name).suffix.lower() in IMAGE_SUFFIXES]
    others = sorted({*scan.others, *scan.files.where(~is_shape).names()} - set(images))
    scan = scan.where(is_shape)
    if not len(scan.files):
        raise UserError(
            f"{folder} has {abridge(others or images) or 'nothing'}, and no shapes in any of the formats "
            f"{', '.join(sorted(SHAPE_SUFFIXES))}.\n{_CONVERT}"
        )
    if not data.table:
        stems = set(map(without_suffix, scan.files.names()))
        unknown_formats = [name for name in others if name.lower().endswith(_UNREAD_SUFFIXES)]
        unread = [name for name in unknown_formats if without_suffix(name) not in stems]
        if unread:
            history.refuse(f"{folder} also has {abridge(unread)}.\n{_CONVERT} Or name them in data.ignore.")
        scan = scan.where(_are_originals(scan.files, screen))
    if history.current().is_legacy:  # It read no tables.
        others = [name for name in others if name.lower().endswith(".txt")]
    return scan._replace(others=others), images


def _are_originals(files: FileList, screen: Screen) -> np.ndarray:
    """A mask [n] without the exports of a shape in further formats, which a hold-out could part from it."""
    names = list(files.names())
    first: dict[str, str] = {}
    for name in sorted(names, key=lambda name: not name.lower().endswith(_MAIN_SUFFIXES)):
        first.setdefault(without_suffix(name), name)
    rivals = {x for x in set(names) - set(first.values()) if x.lower().endswith(_MAIN_SUFFIXES)}
    if rivals:
        history.refuse(
            f"In {files.root}, {abridge(sorted(rivals))} may be copies of shapes in another "
            f"format. If so, set data.ignore='*{Path(min(rivals)).suffix}'. If not, rename them."
        )
    is_original = np.array([name in rivals or first[without_suffix(name)] == name for name in names])
    screen.pass_over("files with the name of a shape in another format", files.where(~is_original).paths())
    return is_original


def _shapenet_views(root: Path, stems: Sequence[str]) -> Iterator[list[str]]:
    for stem in stems:
        views = f"ShapeNetRendering/{stem}/rendering"
        yield [f"{views}/{file.name}" for file in files_in(root / views, "*.png")]


def _parse_all(files: FileList, config: ConfigDict, screen: Screen) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the readable files, and their clouds [n, stored_points, C], which are cached."""
    data = config.data
    channels = f"{data.channels}-{configs.has_normals(config)}"
    is_intact = screen.files(f"shapes-{channels}", files, lambda file: clouds.parse(file, config))
    files = files.where(is_intact)

    def rows() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Parsing %s shapes, once.", f"{len(files):,}")
        for file in files:
            parsed = clouds.parse(file, config)
            yield {
                "points": clouds.as_stored(parsed.points, config)[None],
                "unused_channels": np.array([parsed.unused_channels]),
                "missing_points": np.array([parsed.missing_points]),
            }

    settings = f"{data.stored_points}x{channels}-{config.eval.points}-{data.normalize}"
    arrays = cached_arrays(data.cache_dir, f"clouds-{settings}", files, rows)
    clouds.check_channels(arrays["points"], files.where(arrays["unused_channels"] > 0), config, screen)
    with_gaps = files.where(arrays["missing_points"] > 0)
    screen.pass_over("files' points that were not measured", with_gaps.paths())
    return is_intact, arrays["points"]
