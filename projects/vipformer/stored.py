"""Reads HDF5 clouds through the cache, and records how they are stored, so that prediction can match it."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, Spec
from core.data.cache import cached_arrays
from projects.vipformer.augment import has_normals
from projects.vipformer.clouds import in_unit_sphere, normalized
from third_party import shape_sets

_log = logging.getLogger(__name__)
_CLOUDS_AT_ONCE = 256


def pass_over_channels(screen: Screen, files: Sequence[Path]) -> None:
    """Notes the files that have more than `data.channels` values for a point."""
    what = "files' further channels, such as normals or colours"
    screen.pass_over(what, map(str, files), "data.channels says how many are read.")


def check_normals(config: ConfigDict, points: np.ndarray, folder: Path) -> None:
    """Warns if what augmentation would turn as normals in clouds [n, N, C] are not unit vectors."""
    if not has_normals(config):
        return
    sample = points[:: 1 + len(points) // _CLOUDS_AT_ONCE, :, 3:6]
    lengths = np.median(np.linalg.norm(sample, axis=2), 1)
    if (np.abs(lengths - 1) > 0.05).any():
        _log.warning(
            "The three channels after x, y and z in %s are taken for normals, but are not of length 1. "
            "If they are something else, such as colours, set data.normals=false.",
            folder,
        )


def read_hdf5(
    config: ConfigDict, paths: Sequence[Path], screen: Screen, *, with_parts: bool = False
) -> dict[str, np.ndarray]:
    """A split's "points" [n, N, C], "label" [n] and, if asked for, "parts" [n, N]."""

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        for chunk in shape_sets.read_chunks(paths, config.data.channels, with_parts=with_parts):
            if config.data.normalize_hdf5:
                chunk["points"] = normalized(chunk["points"])
            yield chunk

    name = f"{'parts' if with_parts else 'hdf5'}-{config.data.channels}-{config.data.normalize_hdf5}"
    arrays = cached_arrays(config.data.cache_dir, name, paths, chunks)
    if arrays["unused_channels"].any():
        pass_over_channels(screen, paths)
    check_normals(config, arrays["points"], paths[0])
    return arrays


def describe(config: ConfigDict, test: np.ndarray, folder: Path, *, published: bool) -> Spec:
    """The spec's "stored_clouds", from the test clouds [n, N, C].

    It has their number of "points", whether they all lie "in_unit_sphere", and whether they were "normalized"
    here.

    Args:
        published: It is a set that upstream scores as it is, so its units are not worth a warning.
    """
    starts = range(0, len(test), _CLOUDS_AT_ONCE)
    is_unit = all(in_unit_sphere(test[start : start + _CLOUDS_AT_ONCE]) for start in starts)
    if not is_unit and not published and config.data.normalize:
        is_augmented = config.train.stage == "pretrain" or config.augment.in_finetuning
        _log.warning(
            "The clouds of %s do not lie in the unit sphere. They are scored and predicted as they are%s. "
            "data.normalize_hdf5 moves them all there.",
            folder,
            ", although augmentation moves the training ones there" if is_augmented else "",
        )
    return {"points": test.shape[1], "in_unit_sphere": is_unit, "normalized": config.data.normalize_hdf5}
