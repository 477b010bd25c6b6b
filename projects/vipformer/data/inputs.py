"""Finds the files to predict on, and treats each as the run's test data was treated."""

import logging
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data.folders import FileList, input_list
from core.data.packed import origin
from core.errors import UserError, abridge
from projects.vipformer.data import clouds
from projects.vipformer.data.formats import SHAPE_SUFFIXES, holds_shape
from projects.vipformer.data.spec import ShapeSpec, StoredClouds

_log = logging.getLogger(__name__)


def shape_inputs(path: Path | None) -> FileList:
    """The files that `--input` names. In a folder, a .txt file counts only if it has coordinates."""
    files = input_list(path, SHAPE_SUFFIXES)
    if len(files) == 1:
        return files
    is_shape = np.array([holds_shape(file) for file in files])
    if not is_shape.any():
        raise UserError(f"--input: {path} holds no shapes, only text files without coordinates.")
    if not is_shape.all():
        notes = [origin(file) for file in files.where(~is_shape)]
        _log.warning("Passed over text files without coordinates: %s.", abridge(notes))
    return files.where(is_shape)


def stored_clouds(config: ConfigDict, spec: ShapeSpec) -> StoredClouds | None:
    """The spec's "stored_clouds". For weights without that, such as upstream's, it goes by the layout."""
    if "stored_clouds" in spec:
        return spec["stored_clouds"]
    layout = _scored_layout(config)
    if layout in ("folder", "shapenet"):
        return None
    points, normalized = config.data.stored_points, config.data.normalize_hdf5
    in_unit_sphere = normalized or layout in ("modelnet40", "shapenetpart")
    return StoredClouds(points=points, in_unit_sphere=in_unit_sphere, normalized=normalized)


def _scored_layout(config: ConfigDict) -> str:
    is_probed = config.train.stage == "pretrain" and config.data.probe not in ("own", "none")
    return config.data.probe if is_probed else config.data.dataset


def read_input(config: ConfigDict, spec: ShapeSpec, path: Path) -> tuple[Tensor, Tensor]:
    """Reads a shape file as evaluation would have, had the shape been in the test split.

    After a run on shape files, that is what `clouds.as_stored` does. After a run on HDF5 files, a cloud keeps
    its units and, if it has as many points as theirs, its order. But if theirs all lay in the unit sphere, a
    cloud that does not is moved there.

    Returns:
        The cloud [eval.points, C]; and all of the file's own points [V, 3], in its order and in the cloud's
        coordinates. Those that a depth camera did not measure are NaN. Both are float32.
    """
    points, vertices, unused_channels, _ = clouds.parse(path, config)
    if unused_channels:
        _log.warning("Passed over %d channels of %s.", unused_channels, origin(path))
    stored = stored_clouds(config, spec)
    if stored is None:
        must_normalize = config.data.normalize
    elif stored["normalized"] or config.data.normalize_hdf5:
        must_normalize = True
    else:
        is_outside = config.data.normalize and not clouds.in_unit_sphere(points)
        if is_outside and "stored_clouds" not in spec and _scored_layout(config) == "hdf5":
            raise UserError(
                f"{origin(path)} is not in the unit sphere, and the weights do not say if their clouds "
                "were. If so, set data.normalize_hdf5. If not, set data.normalize=false."
            )
        must_normalize = is_outside and stored["in_unit_sphere"]

    if stored is None or len(points) != stored["points"]:
        points = clouds.subsample(points, config)
    if must_normalize:
        centroid = points[:, :3].mean(0)
        radius = np.linalg.norm(points[:, :3] - centroid, axis=1).max()
        vertices = (vertices - centroid) / max(radius, 1e-12)
        points = clouds.normalized(points)
    return torch.from_numpy(clouds.resized(points, config.eval.points)), torch.from_numpy(vertices).float()
