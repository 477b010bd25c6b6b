"""Finds the files to predict on, and treats each as the run's test data was treated."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from core.data.folders import FileList, input_list
from core.data.packed import origin
from core.errors import UserError, abridge
from projects.vipformer.data import clouds
from projects.vipformer.options import ReadOptions
from projects.vipformer.shape_files import SHAPE_SUFFIXES, holds_shape
from projects.vipformer.data.spec import ShapeSpec, StoredClouds

_log = logging.getLogger(__name__)
_FILE_LAYOUTS = ("folder", "shapenet")
_UNIT_SPHERE_LAYOUTS = ("modelnet40", "shapenetpart")


class Input(NamedTuple):
    """A file, ready for the model.

    Attributes:
        cloud: float32 [eval.points, C].
        vertices: float32 [V, 3], all of the file's own points in its order, in the cloud's coordinates.
            Those that a depth camera did not measure are NaN.
    """

    cloud: np.ndarray
    vertices: np.ndarray


@dataclasses.dataclass(frozen=True)
class InputReader:
    """Reads a shape file as evaluation would have, had the shape been in the test split.

    After a run on shape files, that is what `clouds.read_cloud` does. After a run on HDF5 files, a cloud
    keeps its units and, if it has as many points as theirs, its order. But if theirs all lay in the unit
    sphere, a cloud that does not is moved there.

    Attributes:
        stored: How the HDF5 clouds were stored; None after a run on shape files.
        units_unknown: Whether `stored` is a guess about a set of the user's own.
    """

    options: ReadOptions
    stored: StoredClouds | None
    units_unknown: bool = False

    @classmethod
    def from_config(cls, config: ConfigDict, spec: ShapeSpec) -> Self:
        """For weights without "stored_clouds", such as upstream's, it goes by the layout's name."""
        options = ReadOptions.from_config(config)
        if "stored_clouds" in spec:
            return cls(options, spec["stored_clouds"])
        layout = config.data.dataset
        if config.train.stage == "pretrain" and config.data.probe not in ("own", "none"):
            layout = config.data.probe
        if layout in _FILE_LAYOUTS:
            return cls(options, None)
        assumed = StoredClouds(
            points=options.stored_points,
            in_unit_sphere=options.normalize_hdf5 or layout in _UNIT_SPHERE_LAYOUTS,
            normalized=options.normalize_hdf5,
        )
        return cls(options, assumed, units_unknown=layout == "hdf5" and not options.normalize_hdf5)

    def read(self, path: Path) -> Input:
        """Raises `CorruptFile` if the file holds no usable shape."""
        parsed = clouds.parse(path, self.options)
        points = parsed.points
        vertices = parsed.vertices
        if parsed.unused_channels:
            _log.warning("Passed over %d channels of %s.", parsed.unused_channels, origin(path))
        if self.units_unknown and self.options.normalize and not clouds.in_unit_sphere(points):
            raise UserError(
                f"{origin(path)} is not in the unit sphere, and the weights do not say if their clouds "
                "were. If so, set data.normalize_hdf5. If not, set data.normalize=false."
            )

        must_normalize = self._must_normalize(points)
        if self.stored is None or len(points) != self.stored["points"]:
            points = clouds.subsample(points, self.options)
        if must_normalize:
            centroid = points[:, :3].mean(0)
            radius = np.linalg.norm(points[:, :3] - centroid, axis=1).max()
            vertices = (vertices - centroid) / max(radius, 1e-12)
            points = clouds.normalized(points)
        return Input(clouds.resized(points, self.options.eval_points), vertices.astype(np.float32))

    def export_metadata(self) -> dict[str, Any]:
        """For whoever feeds an exported graph: how many points it takes, and whether in the unit sphere."""
        unit_sphere = self.options.normalize if self.stored is None else self.stored["in_unit_sphere"]
        return {"points": self.options.eval_points, "unit_sphere": unit_sphere}

    def _must_normalize(self, points: np.ndarray) -> bool:
        if self.stored is None:
            return self.options.normalize
        if self.stored["normalized"] or self.options.normalize_hdf5:
            return True
        differs_from_test_data = self.stored["in_unit_sphere"] and not clouds.in_unit_sphere(points)
        return self.options.normalize and differs_from_test_data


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
