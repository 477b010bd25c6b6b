"""Finds the data set that a config names, and calls the reader of its layout."""

import functools
from pathlib import Path

from ml_collections import ConfigDict

from core.data import open_root
from core.data.images import IMAGE_SUFFIXES
from projects.simrec.data import releases, synthetic, table
from projects.simrec.data.referents import Annotations, Splits
from projects.simrec.data.releases import releases_in

__all__ = ["is_synthetic", "read_annotations", "read_release", "read_table", "releases_in"]


def is_synthetic(config: ConfigDict) -> bool:
    """Whether the data is generated."""
    return config.data.synthetic_scenes > 0 and not config.data.root


def read_annotations(config: ConfigDict) -> Annotations:
    """The annotations under `data.root`, or else synthetic ones."""
    options = config.data
    if is_synthetic(config):
        root = synthetic.folder(config.data.synthetic_scenes, config.data.cache_dir)
    elif options.dataset == "table":
        has_table = functools.partial(table.tables_in, name=options.table)
        root = open_root(config, table.LAYOUT, has_table, in_place=IMAGE_SUFFIXES)
        return table.read(root, options.table, options.box_format)
    else:
        root = open_root(config, releases.LAYOUT, releases_in, in_place=IMAGE_SUFFIXES)
    return releases.read(root, options.dataset, options.scheme, options.box_format)


def read_release(config: ConfigDict, root: Path) -> Splits:
    """The referents of the release `data.dataset` under `root`, by split."""
    return releases.read(root, config.data.dataset, config.data.scheme, config.data.box_format).splits


def read_table(path: Path, root: Path) -> Splits:
    """The referents of one table, whose images are under `root`, by split."""
    return table.read(root, str(path.absolute())).splits
