"""Finds a data set from `data.root`, which may be packed, or lie a little above it."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path

from ml_collections import ConfigDict

from core.data.folders import descend
from core.datasets.archives import is_archive, unpacked
from core.errors import UserError
from core.paths import user_path

_log = logging.getLogger(__name__)


def open_root(
    config: ConfigDict,
    layout: str,
    fits: Callable[[Path], object] = bool,
    *,
    unpack: bool = True,
    in_place: Collection[str] = (),
) -> Path:
    """The folder of the data, or else `data.root` itself, so that the caller can say what it lacks.

    Args:
        config: Has `data.root` and `data.cache_dir`.
        layout: What belongs in the folder, for errors.
        fits: Whether a folder is the data set's own. If the root is not, its folders are tried.
        unpack: False leaves archives to a reader that takes them as they are.
        in_place: The suffixes of examples that need not be unpacked, since the caller lists them with
            `core.data.folders` and reads them with `core.data.packed` or `core.data.images`.
    """
    given = user_path(config.data.root)
    advice = f"Give --config.data.root=FOLDER, laid out as\n{layout}"
    if not config.data.root:
        raise UserError(f"data.root is not set. {advice}")
    if not given.exists():
        raise UserError(f"data.root: {given} does not exist. {advice}")
    if not given.is_dir() and not (unpack and is_archive(given)):
        raise UserError(f"data.root: {given} is not a folder. {advice}")
    top = unpacked(given, config.data.cache_dir, in_place) if unpack else given
    root = descend(top, fits)
    if root == top:
        return root
    if top == given:
        _log.info("Found the data in %s.", root)
    # The folder that was found may hold archives in its turn.
    return unpacked(root, config.data.cache_dir, in_place) if unpack else root
