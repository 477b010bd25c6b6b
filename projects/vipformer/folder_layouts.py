"""The layouts that have a file for each shape: ShapeNetRender's, and a user's own folders."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from core.data import Screen
from core.data.cache import cached_arrays
from core.data.folders import FileList, files_in, walk
from core.data.images import IMAGE_SUFFIXES
from projects.vipformer import clouds, listing, screening
from projects.vipformer.options import ReadOptions
from projects.vipformer.shapes import NO_LABEL, Collection, Renderings, Shapes

_log = logging.getLogger(__name__)

LabelByFolders: TypeAlias = Callable[[Sequence[str]], tuple[dict[str, np.ndarray], np.ndarray, list[str]]]
"""Relative paths → each split's rows, each file's label, and the class names."""


def read_shapenet(root: Path, options: ReadOptions, screen: Screen) -> Collection | None:
    """The unlabelled shapes of ShapeNet/, with their images in ShapeNetRendering/. None if there are none."""
    folder = root / "ShapeNet"
    listed = listing.list_shapes(folder, screen)
    if not listed.shapes:
        return None
    screen.pass_over("files that are no shapes", listed.others)
    names, points = _parse_all(folder, listed.shapes, options, screen)

    def images_of(name: str) -> list[str]:
        views = f"ShapeNetRendering/{listing.without_suffix(name)}/rendering"
        return [f"{views}/{file.name}" for file in files_in(root / views, "*.png")]

    renderings = None
    if options.with_images:
        renderings = screening.readable_renderings(root, map(images_of, names), screen)
    labels = np.full(len(names), NO_LABEL)
    shapes = Shapes(points, labels, np.arange(len(names)), renderings, files=FileList(folder, names))
    return Collection({"train": shapes}, [])


def read_folder(
    root: Path, options: ReadOptions, screen: Screen, label_by_folders: LabelByFolders
) -> Collection | None:
    """All the shapes under `root`, split by folders or else by lists. None if there are none."""
    listed = listing.list_shapes(root, screen)
    if not listed.shapes:
        return None
    names, points = _parse_all(root, listed.shapes, options, screen)

    lists = {} if listing.has_split_folders(names) else listing.find_split_lists(root, options.split_lists)
    used_lists = set(lists.values())
    unused = [path for path in listed.others if Path(path) not in used_lists]
    screen.pass_over("files that are no shapes", unused)
    if lists:
        screen.layout += f", split by {' and '.join(path.name for path in lists.values())}"
        splits = listing.listed_rows(lists, names, screen)
        # Only the listed shapes make classes: ModelNet10's lists lie among ModelNet40's folders.
        rows = np.unique(np.concatenate(list(splits.values())))
        _, listed_labels, classes = label_by_folders([names[row] for row in rows])
        labels = np.full(len(names), NO_LABEL)
        labels[rows] = listed_labels
    else:
        splits, labels, classes = label_by_folders(names)

    renderings = _images_beside(root, names, screen) if options.with_images else None
    files = FileList(root, names)
    sources = {split: Shapes(points, labels, rows, renderings, files=files) for split, rows in splits.items()}
    return Collection(sources, classes)


def _images_beside(root: Path, names: Sequence[str], screen: Screen) -> Renderings:
    images = list(walk(root, IMAGE_SUFFIXES))
    by_shape = listing.images_by_owner(images, [listing.without_suffix(name) for name in names])
    owned = set(itertools.chain.from_iterable(by_shape))
    screen.pass_over("images that are named for no shape", (x for x in images if x not in owned))
    return screening.readable_renderings(root, by_shape, screen)


def _parse_all(
    folder: Path, names: list[str], options: ReadOptions, screen: Screen
) -> tuple[list[str], np.ndarray]:
    """The names of the readable files, and their clouds [n, stored_points, C], which are cached."""
    channels = f"{options.channels}-{options.has_normals}"
    is_intact = screen.files(
        f"shapes-{channels}", FileList(folder, names), lambda file: clouds.parse(file, options)
    )
    names = list(itertools.compress(names, is_intact))
    files = FileList(folder, names)

    def rows() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Parsing %s shapes, once.", f"{len(files):,}")
        for file in files:
            parsed = clouds.parse(file, options)
            yield {
                "points": clouds.as_stored(parsed.points, options)[None],
                "unused_channels": np.array([parsed.unused_channels]),
                "missing_points": np.array([parsed.missing_points]),
            }

    settings = f"{options.stored_points}x{channels}-{options.eval_points}-{options.normalize}"
    arrays = cached_arrays(options.cache_dir, f"clouds-{settings}", files, rows)
    screening.pass_over_channels(screen, files.where(arrays["unused_channels"] > 0))
    with_gaps = files.where(arrays["missing_points"] > 0)
    screen.pass_over("files' points that were not measured", map(str, with_gaps))
    if options.has_normals:
        screening.warn_unless_normals(arrays["points"], folder)
    return names, arrays["points"]
