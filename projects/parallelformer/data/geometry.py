"""Measures poses, to notice clips in another unit, with another axis up, or off the origin."""

import logging
from collections.abc import Sequence

import numpy as np

from core.data import history
from core.data.cache import take_rows
from core.errors import abridge
from projects.parallelformer.data.conversion import MOST_METRES
from projects.parallelformer.data.reading import Found, Reader
from projects.parallelformer.data.spec import SkeletonSpec

_log = logging.getLogger(__name__)
_MEASURED_PER_SPLIT = 2048
# Centimetres are 100 times metres. People in one set of pictures differ in size by much less.
_OTHER_UNIT_RATIO = 30
_UPRIGHT_RATIO = 1.5


def _measure(reader: Reader, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Measures the first frames [n, M, V, 3] of converted clips.

    Returns:
        [n, 3], the largest body's extent along x, y and z, in the data's unit; 0 for a confidence.
        [n], whether the first body's centre joint is away from the origin.
    """
    seen = poses.any(3, keepdims=True)
    points = poses.astype(np.float64)
    if reader.clip_format.confidences:
        points[..., 2] = 0
    highest = points.max(2, where=seen, initial=-np.inf)
    lowest = points.min(2, where=seen, initial=np.inf)
    centres = points[:, 0, reader.clip_format.layout.centre - 1]
    return (highest - lowest).max(1, initial=0), np.asarray(centres.any(1))


def check_alike(
    reader: Reader, names: Sequence[str], poses: np.ndarray, usual: SkeletonSpec, as_stored: bool
) -> None:
    """Refuses clips in another unit than `usual`, or off the origin where those were centred.

    Args:
        poses: [n, M, V, 3], the first frames of the clips with these `names`.
        as_stored: The clips were not centred when they were read.
    """

    def refuse(is_odd: np.ndarray, problem: str) -> None:
        odd = [names[index] for index in np.flatnonzero(is_odd).tolist()]
        if odd and not reader.options.any_geometry:
            history.refuse(
                f"{len(odd)} clips {problem}: {abridge(odd)}.\n"
                "Convert them or, to take them as they are, set data.any_geometry."
            )

    extents, off_centre = _measure(reader, poses)
    size = usual.get("pose_size", 0)
    if size > 0 and not reader.options.unit_variance:
        ratios = extents.max(1) / size
        is_odd = (ratios > _OTHER_UNIT_RATIO) | ((ratios > 0) & (ratios < 1 / _OTHER_UNIT_RATIO))
        refuse(is_odd, f"seem to be in another unit than that in which a person's size is {size:.3g}")
    if as_stored and usual.get("off_centre") is False:
        refuse(off_centre, "of an .npz file are not centred, as those that were trained on are")


def scan_spec(reader: Reader, found: Found, trained: SkeletonSpec | None) -> SkeletonSpec:
    """Measures a set, and checks that it suits any `trained` weights. Evenly spaced clips stand for all."""
    names, first_frames = [], []
    for clips in found.splits.values():
        indices = np.arange(0, len(clips), 1 + len(clips) // _MEASURED_PER_SPLIT)
        names += [clips.name(index) for index in indices.tolist()]
        first_frames.append(take_rows(clips.frames, clips.bounds[clips.rows[indices]]))
    poses = np.concatenate(first_frames)
    extents, off_centre = _measure(reader, poses)
    pose_size = float(np.median(extents.max(1)))
    is_off_centre = found.as_stored and bool(off_centre.any())
    _, along_y, along_z = np.median(extents, 0)

    if trained is None:  # These settings may make a new run learn less well, but its scores stay true.
        if is_off_centre:
            _log.info("The clips of %s are not centred. They are used as they are.", reader.options.root)
        if pose_size > MOST_METRES and not reader.options.unit_variance:
            _log.warning(
                "A person's size is about %.0f, so these are not metres, which the published recipes expect. "
                "Set data.unit_variance=true.",
                pose_size,
            )
        if along_z > _UPRIGHT_RATIO * along_y and reader.config.augment.turn_degrees:
            _log.warning(
                "People are taller along z than along y, but augment.turn_degrees turns about y. "
                "Store the clips with y up, or set that key to 0."
            )
    check_alike(reader, names, poses, SkeletonSpec(pose_size=pose_size) | (trained or {}), found.as_stored)
    return {
        "channels": reader.clip_format.channels,
        "axes": reader.clip_format.usual_axes,
        "bodies": reader.clip_format.bodies,
        "off_centre": is_off_centre,
        "pose_size": float(f"{pose_size:.3g}"),
    }
