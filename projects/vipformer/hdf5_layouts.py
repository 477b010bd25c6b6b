"""The layouts that keep many clouds in each HDF5 file: ModelNet40's, ScanObjectNN's, and a user's own."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from core.data import Screen
from core.data.cache import cached_arrays
from core.data.folders import files_in, numbered, split_named, walk
from core.data.images import IMAGE_SUFFIXES
from core.data.tables import number, records
from core.errors import UserError, abridge
from projects.vipformer import clouds, listing, screening
from projects.vipformer.options import ReadOptions
from projects.vipformer.shapes import Collection, Renderings, Shapes
from projects.vipformer.spec import StoredClouds
from third_party import shape_sets

_log = logging.getLogger(__name__)
_CLOUDS_AT_ONCE = 256
_MAX_CLASSES = 2**16


def read_collection(
    root: Path, layout_name: str, options: ReadOptions, screen: Screen, known: Sequence[str] = ()
) -> Collection:
    """The labelled clouds of one of `shape_sets.LAYOUTS`, with any images that an index.csv assigns.

    Args:
        known: The classes of trained weights. The labels are renumbered to fit them.
    """
    layout = shape_sets.LAYOUTS[layout_name]
    files = find_files(root, layout, screen)
    folder = files["train"][0].parent
    names = shape_sets.class_names(folder, layout)
    arrays = {split: read_split(paths, options, screen) for split, paths in files.items()}
    labels = {split: np.array(own["label"]) for split, own in arrays.items()}
    for split, own in labels.items():
        _check_labels(own, len(names or known) or _MAX_CLASSES, f"the {split} split in {folder}")

    if names and list(known) not in ([], numbered(len(known))):
        new_labels = _renumbering(names, known, folder)
        labels = {split: new_labels[own] for split, own in labels.items()}
        classes = list(known)
    else:
        count = 1 + max(int(own.max()) for own in labels.values())
        classes = names or list(known) or numbered(count)

    sizes = {split: len(own) for split, own in labels.items()}
    renderings = _indexed_renderings(folder, sizes, screen) if options.with_images else {}
    splits = {
        split: Shapes(arrays[split]["points"], labels[split], np.arange(size), renderings.get(split))
        for split, size in sizes.items()
    }
    stored = describe_storage(splits["test"].points, folder, options, is_published=layout_name != "hdf5")
    return Collection(splits, classes, stored)


def find_files(root: Path, layout: shape_sets.Layout, screen: Screen) -> dict[str, list[Path]]:
    """Each split's files. It reports the others, and a split whose files look like different sets."""
    files = shape_sets.find_files(root, layout)
    used = set(itertools.chain.from_iterable(files.values()))
    folder = files["train"][0].parent
    unused = [str(path) for path in files_in(folder, "*.h5", "*.hdf5") if path not in used]
    screen.pass_over("HDF5 files that belong to no split", unused)
    for split, paths in files.items():
        if len({re.sub(r"\d+", "", path.stem) for path in paths}) > 1:
            _log.warning(
                "The %s split joins %s. If those are variants of one set, as ScanObjectNN's are, point "
                "data.root at a folder with only one of them.",
                split,
                abridge([path.name for path in paths]),
            )
    return files


def read_split(
    paths: Sequence[Path], options: ReadOptions, screen: Screen, *, with_parts: bool = False
) -> dict[str, np.ndarray]:
    """A split's "points" [n, N, C], "label" [n] and, if asked for, "parts" [n, N], mapped from the cache."""

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        for chunk in shape_sets.read_chunks(paths, options.channels, with_parts=with_parts):
            if options.normalize_hdf5:
                chunk["points"] = clouds.normalized(chunk["points"])
            yield chunk

    kind = "parts" if with_parts else "hdf5"
    name = f"{kind}-{options.channels}-{options.normalize_hdf5}"
    arrays = cached_arrays(options.cache_dir, name, paths, chunks)
    if arrays["unused_channels"].any():
        screening.pass_over_channels(screen, paths)
    if options.has_normals:
        screening.warn_unless_normals(arrays["points"], paths[0])
    return arrays


def describe_storage(
    test: np.ndarray, folder: Path, options: ReadOptions, *, is_published: bool
) -> StoredClouds:
    """What prediction must know of the test clouds [n, N, C]. It warns if they are in units of their own.

    Args:
        is_published: The set is one that upstream scores as it is, so its units are not worth a warning.
    """
    starts = range(0, len(test), _CLOUDS_AT_ONCE)
    in_unit_sphere = all(clouds.in_unit_sphere(test[start : start + _CLOUDS_AT_ONCE]) for start in starts)
    if not in_unit_sphere and not is_published and options.normalize:
        _log.warning(
            "The clouds of %s do not lie in the unit sphere. They are scored and predicted as they are%s. "
            "data.normalize_hdf5 moves them all there.",
            folder,
            ", although augmentation moves the training ones there" if options.is_augmented else "",
        )
    return StoredClouds(
        points=test.shape[1], in_unit_sphere=in_unit_sphere, normalized=options.normalize_hdf5
    )


def _check_labels(labels: np.ndarray, class_count: int, where: str) -> None:
    wrong = np.flatnonzero((labels < 0) | (labels >= class_count))
    if len(wrong):
        row = wrong[0]
        raise UserError(f"Shape {row} of {where} has the label {labels[row]}, which names no class.")


def _renumbering(names: Sequence[str], known: Sequence[str], folder: Path) -> np.ndarray:
    """For each of the data's labels, that of the weights' class with the same name."""
    if list(names) == list(known):  # Even if a name repeats.
        return np.arange(len(names))
    unknown = [name for name in names if name not in known]
    if unknown:
        raise UserError(f"{folder} has classes that the weights were not trained on: {abridge(unknown)}.")
    return np.array([known.index(name) for name in names])


def _indexed_renderings(folder: Path, sizes: dict[str, int], screen: Screen) -> dict[str, Renderings]:
    """By split, the images whose names start with the model that index.csv gives each row."""
    index = folder / "index.csv"
    models = _read_index(index) if index.exists() else {}
    if not models:
        return {}
    images = list(walk(folder, IMAGE_SUFFIXES))
    owned: set[str] = set()
    renderings = {}
    for split, size in sizes.items():
        owners = [models.get((split, row), "/") for row in range(size)]  # No image is named "/".
        by_shape = listing.images_by_owner(images, owners, anywhere=True)
        owned.update(itertools.chain.from_iterable(by_shape))
        renderings[split] = screening.readable_renderings(folder, by_shape, screen)
    screen.pass_over("images that are named for no shape", (x for x in images if x not in owned))
    return renderings


def _read_index(path: Path) -> dict[tuple[str | None, float], str]:
    """The model's name for each (split, row)."""
    models = {}
    for where, record in records(path, ["model"]):
        try:
            models[split_named(record["split"]), number(record["row"])] = record["model"].replace("\\", "/")
        except (ValueError, KeyError) as error:
            raise UserError(f"{where} needs a split, a row (a number) and a model.") from error
    return models
