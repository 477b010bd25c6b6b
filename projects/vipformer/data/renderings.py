"""Finds and reads the images of shapes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from core import rng
from core.data import Screen, history
from core.data.folders import FileList
from core.data.images import decode_image


class Renderings:
    """The image files of n shapes, one shape's after another's. `counts` [n] says how many each has."""

    def __init__(self, root: Path, by_shape: Iterable[Sequence[str]], screen: Screen) -> None:
        """From each shape's paths below `root`. `data.skip_corrupt` leaves out damaged images."""
        files, counts = FileList.grouped(root, by_shape)
        is_intact = screen.files("renderings", files, decode_image)
        owners = np.repeat(np.arange(len(counts)), counts)
        self.files = files.where(is_intact)
        self.counts = np.bincount(owners[is_intact], minlength=len(counts))
        self._starts = self.counts.cumsum() - self.counts
        self._squeeze = history.current().is_legacy

    def read(self, shapes: np.ndarray, keys: Tensor | None, size: tuple[int, int]) -> Tensor:
        """uint8 [B, 3, height, width]: a random rendering of each of `shapes` or, without keys, its first."""
        indices = self._starts[shapes]
        if keys is not None:
            indices = indices + rng.randint(keys, torch.from_numpy(self.counts[shapes])).numpy()
        images = []
        for index in indices:
            image = decode_image(self.files[index], ignore_alpha=True, squeeze=self._squeeze)
            images.append(interpolate(image[None], size, mode="bilinear", antialias=True))
        return torch.cat(images).contiguous()


def images_by_owner(
    images: Iterable[str], owners: Sequence[str], screen: Screen, *, anywhere: bool = False
) -> list[list[str]]:
    """The images of each owner: those whose path starts with it, followed by "/", "_", "-" or ".".

    An image that fits several owners goes to the longest.

    Args:
        images: Relative paths.
        anywhere: The owners are bare names, which may start at any folder of a path.
    """
    owned: dict[str, list[str]] = {owner: [] for owner in owners}
    unowned: list[str] = []
    for image in images:
        starts = [0]
        if anywhere:
            starts += [slash.end() for slash in re.finditer("/", image)]
        ends = [separator.start() for separator in re.finditer(r"[/_.-]", image)]
        candidates = (image[start:end] for start in starts for end in ends if end > start)
        matches = [candidate for candidate in candidates if candidate in owned]
        (owned[max(matches, key=len)] if matches else unowned).append(image)
    screen.pass_over("images that are named for no shape", unowned)
    return [owned[owner] for owner in owners]
