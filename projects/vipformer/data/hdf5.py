"""The layouts that keep many clouds in each HDF5 file: ModelNet40's, ScanObjectNN's, and a user's own."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history, identity
from core.data.cache import cached_arrays
from core.data.folders import files_in, numbered, split_named
from core.data.images import IMAGE_SUFFIXES
from core.datasets import scanning
from core.datasets.tables import read_table
from core.errors import UserError, abridge
from projects.vipformer.data import clouds
from projects.vipformer.options import ReadOptions
from projects.vipformer.data.renderings import Renderings, images_by_owner
from projects.vipformer.data.shapes import Collection, Shapes
from projects.vipformer.data.spec import StoredClouds
from third_party import shape_sets

_CLOUDS_AT_ONCE = 256
_MAX_CLASSES = 2**16


def read_collection(
    data: ConfigDict, root: Path, options: ReadOptions, screen: Screen, known: Sequence[str], *, layout: str
) -> Collection:
    """The labelled clouds of one of `shape_sets.LAYOUTS`, with any images that an index.csv assigns.

    Args:
        data: The config's section.
        known: The classes of trained weights. The labels are renumbered to fit them.
    """
    files = find_files(data, root, shape_sets.LAYOUTS[layout], screen, is_published=layout != "hdf5")
    folder = files["train"][0].parent
    names = shape_sets.class_names(folder, shape_sets.LAYOUTS[layout], data.encoding)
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

    splits = {}
    sizes = {split: len(own) for split, own in labels.items()}
    indexed = _read_index(data, folder, sizes, screen) if options.with_images else {}
    for split, columns in arrays.items():
        shapes = (columns["points"], labels[split], np.arange(sizes[split]), columns["hashes"])
        splits[split] = Shapes(*shapes, *indexed.get(split, ()))
    stored = describe_storage(splits["test"].points, folder, options, is_published=layout != "hdf5")
    return Collection(splits, classes, stored)


def find_files(
    data: ConfigDict, root: Path, layout: shape_sets.Layout, screen: Screen, *, is_published: bool
) -> dict[str, list[Path]]:
    """Each split's files. Others are refused, unless they are the further variants of a published set."""
    if data.table:
        raise UserError(f"data.table lists shape files, but {root} has HDF5 files. See data.dataset.")
    is_ignored = scanning.ignoring(data.ignore)
    files = shape_sets.find_files(root, layout, is_ignored)
    folder = files["train"][0].parent
    used = set(itertools.chain.from_iterable(files.values()))
    unused = [x.name for x in files_in(folder, "*.h5", "*.hdf5") if x not in used and not is_ignored(x.name)]
    if unused and not is_published:
        history.refuse(f"In {folder}, {abridge(unused)} are in no split. Rename them, or set data.ignore.")
    screen.pass_over("HDF5 files that belong to no split", unused)
    for paths in files.values():
        stems = {re.sub(r"[\d_-]+", "", path.stem): path.name for path in paths}
        for short, long in itertools.permutations(stems, 2):
            if long.startswith(short):
                history.refuse(
                    f"In {folder}, {stems[long]} may be a variant of {stems[short]}. If "
                    "so, leave one out with data.ignore. If they are parts of one split, number them."
                )
    return files


def read_split(
    paths: Sequence[Path], options: ReadOptions, screen: Screen, *, with_parts: bool = False
) -> dict[str, np.ndarray]:
    """A split's "points" [n, N, C], "label" [n], "hashes" [n, 1] and maybe "parts" [n, N], from the cache."""

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        for chunk in shape_sets.read_chunks(paths, options.channels, with_parts=with_parts):
            # Sorted, so that a copy with its points in another order is known too.
            chunk["hashes"] = identity.of_rows(np.sort(chunk["points"][..., :3], 1))[:, None]
            if options.normalize_hdf5:
                chunk["points"] = clouds.normalized(chunk["points"])
            yield chunk

    kind = "parts" if with_parts else "hdf5"
    name = f"{kind}-v2-{options.channels}-{options.normalize_hdf5}"
    arrays = cached_arrays(options.cache_dir, name, paths, chunks)
    clouds.check_channels(arrays["points"], paths if arrays["unused_channels"].any() else (), options, screen)
    return arrays


def describe_storage(
    test: np.ndarray, folder: Path, options: ReadOptions, *, is_published: bool
) -> StoredClouds:
    """What prediction must know of the test clouds [n, N, C].

    Args:
        is_published: The set is one that upstream scores as it is, whatever its units.
    """
    starts = range(0, len(test), _CLOUDS_AT_ONCE)
    in_unit_sphere = all(clouds.in_unit_sphere(test[start : start + _CLOUDS_AT_ONCE]) for start in starts)
    if (
        options.is_augmented
        and options.normalize
        and not (in_unit_sphere or is_published or options.normalize_hdf5)
    ):
        history.refuse(
            f"The clouds of {folder} do not lie in the unit sphere, but augmentation moves the training ones "
            "there.\nSet data.normalize_hdf5 to move them all or, if that is meant, data.normalize=false."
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


def _read_index(
    data: ConfigDict, folder: Path, sizes: dict[str, int], screen: Screen
) -> dict[str, tuple[Renderings, np.ndarray | None]]:
    """By split, the images that are named for each row's model in any index.csv, and the models as groups."""
    if not (folder / "index.csv").exists():
        return {}
    table = read_table(folder / "index.csv", ["model"], data.encoding)
    places = [(split, row) for split, size in sizes.items() for row in range(size)]
    models: dict[tuple[str | None, float], str] = dict.fromkeys(places, "")
    for line, (split, model) in enumerate(zip(table.column("split"), table.column("model"), strict=True)):
        place = (split_named(str(split)), table.number(line, "row"))
        if models.get(place) != "":
            history.refuse(f"{table.where(line)} repeats a split and row, or names one that the files lack.")
        models[place] = (model or "").replace("\\", "/")

    owners = [models[place] for place in places]
    images = scanning.scan(folder, IMAGE_SUFFIXES, data.ignore).files.names()
    by_shape = images_by_owner(images, owners, screen, anywhere=True)
    has_groups = data.group_column != "none" and not history.current().is_legacy
    bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    return {
        split: (
            Renderings.readable(folder, by_shape[start:stop], screen),
            np.array(owners[start:stop], object) if has_groups else None,
        )
        for split, (start, stop) in zip(sizes, bounds, strict=True)
    }
