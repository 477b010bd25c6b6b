"""The layouts that keep many clouds in each HDF5 file: ModelNet40's, ScanObjectNN's and others like them."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history, identity
from core.data.cache import cached_arrays
from core.data.folders import files_in, numbered
from core.data.images import IMAGE_SUFFIXES
from core.data.split_names import split_named
from core.datasets import scanning
from core.datasets.tables import read_table
from core.errors import UserError, abridge
from projects.vipformer import configs
from projects.vipformer.data import clouds
from projects.vipformer.data.renderings import Renderings, images_by_owner
from projects.vipformer.data.shapes import Collection, Shapes
from projects.vipformer.data.spec import StoredClouds
from third_party import shape_sets

_CLOUDS_AT_ONCE = 256
_MAX_CLASSES = 2**16
Arrays = dict[str, np.ndarray]


def read_collection(config: ConfigDict, root: Path, screen: Screen, known: Sequence[str]) -> Collection:
    """Clouds with a class each, and with any images that an index.csv assigns.

    `known` are the classes of any trained weights. The labels are renumbered to fit them.
    """
    folder, names, arrays, stored = read_set(config, root, screen)
    for split, own in arrays.items():
        check_labels(own["label"], len(names or known) or _MAX_CLASSES, f"the {split} split in {folder}")
    classes = names or list(known) or numbered(1 + max(int(own["label"].max()) for own in arrays.values()))
    if list(known) not in ([], classes, numbered(len(known))):
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"{folder} has classes that the weights were not trained on: {abridge(unknown)}.")
        classes = list(known)
        for own in arrays.values():
            own["label"] = np.array([classes.index(name) for name in names])[own["label"]]

    splits = {
        split: Shapes(own["points"], own["label"], own["hashes"], classes, np.arange(len(own["label"])))
        for split, own in arrays.items()
    }
    if configs.uses_images(config) and (folder / "index.csv").exists():
        splits = _with_renderings(splits, config.data, folder, screen)
    return Collection(splits, classes, stored)


def read_set(
    config: ConfigDict, root: Path, screen: Screen
) -> tuple[Path, list[str], dict[str, Arrays], StoredClouds]:
    """The files' folder, any class names, each split's arrays, and how the test clouds are stored."""
    is_segmented = config.train.stage == "segment"
    layout = "shapenetpart" if is_segmented else config.data.dataset
    files = _find_files(config.data, root, layout, screen)
    if is_segmented and config.data.train_on_val:
        files["train"] += files.pop("val", [])
    folder = files["train"][0].parent
    arrays = {split: _read_split(config, paths, screen, is_segmented) for split, paths in files.items()}
    names = shape_sets.class_names(folder, layout, config.data.encoding)
    return folder, names, arrays, _describe_storage(config, arrays["test"]["points"], folder)


def _find_files(data: ConfigDict, root: Path, layout: str, screen: Screen) -> dict[str, list[Path]]:
    """Each split's files. Others are refused, unless they are the further variants of a published set."""
    if data.table:
        raise UserError(f"data.table lists shape files, but {root} has HDF5 files. See data.dataset.")
    is_ignored = scanning.ignoring(data.ignore)
    files = shape_sets.find_files(root, layout, is_ignored)
    if not files:
        folders, patterns, _ = shape_sets.LAYOUTS[layout]
        wanted = " and ".join(" or ".join(patterns[split]) for split in ("train", "test"))
        raise UserError(f"data.root: expected the files {wanted} in {root / folders[0]}.")
    for path in files["test"]:
        if path in files["train"] or path in files.get("val", ()):
            raise UserError(f"The name of {path} fits the test split and another one. Rename it.")
    folder = files["train"][0].parent
    used = set(itertools.chain.from_iterable(files.values()))
    unused = [x.name for x in files_in(folder, "*.h5", "*.hdf5") if x not in used and not is_ignored(x.name)]
    if unused and data.dataset == "hdf5":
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


def _read_split(config: ConfigDict, paths: list[Path], screen: Screen, with_parts: bool) -> Arrays:
    """A split's "points" [n, N, C], "label" [n], "hashes" [n, 1] and maybe "parts" [n, N], from the cache."""

    def chunks() -> Iterator[Arrays]:
        for chunk in shape_sets.read_chunks(paths, config.data.channels, with_parts=with_parts):
            # Sorted, so that a copy with its points in another order is known too.
            chunk["hashes"] = identity.of_rows(np.sort(chunk["points"][..., :3], 1))[:, None]
            if config.data.normalize_hdf5:
                chunk["points"] = clouds.normalized(chunk["points"])
            yield chunk

    kind = "parts" if with_parts else "hdf5"
    name = f"{kind}-v2-{config.data.channels}-{config.data.normalize_hdf5}"
    arrays = cached_arrays(config.data.cache_dir, name, paths, chunks)
    clouds.check_channels(arrays["points"], paths if arrays["unused_channels"].any() else (), config, screen)
    return arrays | {"label": np.array(arrays["label"])}


def _describe_storage(config: ConfigDict, test: np.ndarray, folder: Path) -> StoredClouds:
    """What prediction must know of the test clouds [n, N, C]."""
    data = config.data
    starts = range(0, len(test), _CLOUDS_AT_ONCE)
    in_unit_sphere = all(clouds.in_unit_sphere(test[start : start + _CLOUDS_AT_ONCE]) for start in starts)
    is_augmented = config.train.stage == "pretrain" or config.augment.in_finetuning
    is_mismatched = is_augmented and data.normalize and not (in_unit_sphere or data.normalize_hdf5)
    if is_mismatched and data.dataset == "hdf5":  # Upstream scores the published sets in whatever units.
        history.refuse(
            f"The clouds of {folder} do not lie in the unit sphere, but augmentation moves the training ones "
            "there.\nSet data.normalize_hdf5 to move them all or, if that is meant, data.normalize=false."
        )
    return StoredClouds(points=test.shape[1], in_unit_sphere=in_unit_sphere, normalized=data.normalize_hdf5)


def check_labels(labels: np.ndarray, class_count: int, where: str) -> None:
    """Refuses a label that names no class."""
    wrong = np.flatnonzero((labels < 0) | (labels >= class_count))
    if len(wrong):
        row = wrong[0]
        raise UserError(f"Shape {row} of {where} has the label {labels[row]}, which names no class.")


def _with_renderings(
    splits: dict[str, Shapes], data: ConfigDict, folder: Path, screen: Screen
) -> dict[str, Shapes]:
    """Adds the images that are named for each row's model in index.csv, and the models as groups."""
    table = read_table(folder / "index.csv", ["model"], data.encoding)
    places = [(split, row) for split, shapes in splits.items() for row in range(len(shapes))]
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
    bounds = itertools.pairwise(itertools.accumulate(map(len, splits.values()), initial=0))
    rendered = {}
    for (split, shapes), (start, stop) in zip(splits.items(), bounds, strict=True):
        renderings = Renderings(folder, by_shape[start:stop], screen)
        groups = np.array(owners[start:stop], object) if has_groups else None
        rendered[split] = dataclasses.replace(shapes, renderings=renderings, group_names=groups)
    return rendered
