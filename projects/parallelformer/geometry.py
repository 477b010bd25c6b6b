"""Measures poses, to notice clips in another unit, with another axis up, or off the origin."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from core.errors import abridge
from projects.parallelformer.channels import MOST_METRES
from projects.parallelformer.clips import Clips
from projects.parallelformer.conversion import ClipFormat

_log = logging.getLogger(__name__)
_MEASURED_PER_SPLIT = 2048
# Centimetres are 100 times metres. People in one set of pictures differ in size by much less.
_OTHER_UNIT_RATIO = 30
_UPRIGHT_RATIO = 1.5


class Geometry(NamedTuple):
    """Measurements of the first frames of n clips.

    Attributes:
        extents: [n, 3], the largest body's extent along x, y and z, in the data's unit; 0 for a confidence.
        off_centre: [n], whether the first body's centre joint is away from the origin.
    """

    names: list[str]
    extents: np.ndarray
    off_centre: np.ndarray

    @property
    def pose_size(self) -> float:
        """The median, over the clips, of the largest extent."""
        return float(np.median(self.extents.max(1)))


def measure(names: list[str], poses: np.ndarray, clip_format: ClipFormat) -> Geometry:
    """The geometry of converted clips, from their first frames, `poses` [n, M, V, 3]."""
    seen = poses.any(3, keepdims=True)
    points = poses.astype(np.float64)
    if clip_format.confidences:
        points[..., 2] = 0
    highest = points.max(2, where=seen, initial=-np.inf)
    lowest = points.min(2, where=seen, initial=np.inf)
    extents = (highest - lowest).max(1, initial=0)
    centres = points[:, 0, clip_format.layout.centre - 1]
    return Geometry(names, extents, np.asarray(centres.any(1)))


def measure_splits(splits: Mapping[str, Clips], clip_format: ClipFormat) -> Geometry:
    """The geometry of a data set. Of a large split, evenly spaced clips stand for all."""
    names = []
    poses = []
    for clips in splits.values():
        indices = np.arange(0, len(clips), 1 + len(clips) // _MEASURED_PER_SPLIT)
        names += [clips.name(index) for index in indices.tolist()]
        poses.append(clips.first_frames(indices))
    return measure(names, np.concatenate(poses), clip_format)


def warn_of_other_units(geometry: Geometry, usual_size: float) -> None:
    """Names the clips whose people are far larger or smaller than `usual_size`."""
    sizes = geometry.extents.max(1)
    too_large = sizes > usual_size * _OTHER_UNIT_RATIO
    too_small = (sizes > 0) & (sizes < usual_size / _OTHER_UNIT_RATIO)
    odd = np.flatnonzero(too_large | too_small).tolist()
    if odd and usual_size > 0:
        _log.warning(
            "%d clips may be in another unit, with people of size %.3g where %.3g is usual: %s. "
            "Convert them, or train with data.unit_variance=true.",
            len(odd),
            sizes[odd[0]],
            usual_size,
            abridge([geometry.names[index] for index in odd]),
        )


def warn_unless_metres(geometry: Geometry) -> None:
    """Warns of pixels or millimetres, for a config that does not rescale its clips."""
    if geometry.pose_size > MOST_METRES:
        _log.warning(
            "A person's size is about %.0f, so these are not metres, which the published recipes expect. "
            "Set data.unit_variance=true.",
            geometry.pose_size,
        )


def warn_unless_y_is_up(geometry: Geometry) -> None:
    """Warns of people who stand along z, for a config that turns its clips about y."""
    _, along_y, along_z = np.median(geometry.extents, 0)
    if along_z > _UPRIGHT_RATIO * along_y:
        _log.warning(
            "People are taller along z than along y, but augment.turn_degrees turns about y. "
            "Store the clips with y up, or set that key to 0."
        )


def warn_if_off_centre(geometry: Geometry) -> None:
    """Names clips that are not centred, for weights that were trained on centred ones."""
    odd = [geometry.names[index] for index in np.flatnonzero(geometry.off_centre).tolist()]
    if odd:
        _log.warning(
            "The weights were trained on centred clips, but an .npz file's are used as stored, and %d are "
            "not centred: %s. Centre them, or save each as a .npy file.",
            len(odd),
            abridge(odd),
        )
