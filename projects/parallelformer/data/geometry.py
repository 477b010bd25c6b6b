"""Measures poses, to notice clips in another unit, with another axis up, or off the origin."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import history
from core.errors import abridge
from projects.parallelformer.data.conversion import MOST_METRES, ClipFormat
from projects.parallelformer.data.source import Clips
from projects.parallelformer.data.spec import SkeletonSpec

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


def check_alike(geometry: Geometry, usual: SkeletonSpec, options: ConfigDict, *, as_stored: bool) -> None:
    """Refuses clips in another unit than `usual`, or off the origin where those were centred.

    Args:
        options: The config's `data`.
        as_stored: These clips were not centred when they were read.
    """

    def refuse(is_odd: np.ndarray, problem: str) -> None:
        odd = [geometry.names[index] for index in np.flatnonzero(is_odd).tolist()]
        if odd and not options.any_geometry:
            history.refuse(
                f"{len(odd)} clips {problem}: {abridge(odd)}.\n"
                "Convert them or, to take them as they are, set data.any_geometry."
            )

    size = usual.get("pose_size", 0)
    if size > 0 and not options.unit_variance:
        ratios = geometry.extents.max(1) / size
        is_odd = (ratios > _OTHER_UNIT_RATIO) | ((ratios > 0) & (ratios < 1 / _OTHER_UNIT_RATIO))
        refuse(is_odd, f"seem to be in another unit than that in which a person's size is {size:.3g}")
    if as_stored and usual.get("off_centre") is False:
        refuse(geometry.off_centre, "of an .npz file are not centred, as those that were trained on are")


def warn_of_unsuited_config(geometry: Geometry, config: ConfigDict) -> None:
    """Warns of settings under which these clips may be learned less well. The scores stay true."""
    if geometry.pose_size > MOST_METRES and not config.data.unit_variance:
        _log.warning(
            "A person's size is about %.0f, so these are not metres, which the published recipes expect. "
            "Set data.unit_variance=true.",
            geometry.pose_size,
        )
    _, along_y, along_z = np.median(geometry.extents, 0)
    if along_z > _UPRIGHT_RATIO * along_y and config.augment.turn_degrees:
        _log.warning(
            "People are taller along z than along y, but augment.turn_degrees turns about y. "
            "Store the clips with y up, or set that key to 0."
        )
