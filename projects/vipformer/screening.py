"""What the readers of all layouts check, and report as left out."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from core.data import Screen
from core.data.folders import FileList
from core.data.images import decode_image
from core.errors import UserError
from projects.vipformer.shapes import Renderings

_log = logging.getLogger(__name__)
_SAMPLED_CLOUDS = 256
_NORMAL_TOLERANCE = 0.05


def pass_over_channels(screen: Screen, files: Iterable[Path]) -> None:
    """Reports files that have more values for each point than are read."""
    what = "files' further channels, such as normals or colours"
    screen.pass_over(what, map(str, files), "data.channels says how many are read.")


def warn_unless_normals(points: np.ndarray, source: Path) -> None:
    """Warns if channels 3 to 5 of clouds [n, N, C], which augmentation rotates, are not unit vectors."""
    stride = 1 + len(points) // _SAMPLED_CLOUDS
    median_lengths = np.median(np.linalg.norm(points[::stride, :, 3:6], axis=2), 1)
    if (np.abs(median_lengths - 1) > _NORMAL_TOLERANCE).any():
        _log.warning(
            "The three channels after x, y and z in %s are taken for normals, but are not of length 1. "
            "If they are something else, such as colours, set data.normals=false.",
            source,
        )


def require_points(clouds: Iterable[np.ndarray], key: str, count: int) -> None:
    """Refuses a config whose `key` asks for `count` points, if any of the arrays [n, N, C] has fewer."""
    stored = min(points.shape[1] for points in clouds)
    if count > stored:
        raise UserError(f"{key} is {count}, but the data's clouds have {stored} points.")


def readable_renderings(root: Path, by_shape: Iterable[Sequence[str]], screen: Screen) -> Renderings:
    """Each shape's images, from their paths below `root`. `data.skip_corrupt` leaves out damaged ones."""
    files, counts = FileList.grouped(root, by_shape)
    return Renderings(files, counts).where(screen.files("renderings", files, decode_image))
