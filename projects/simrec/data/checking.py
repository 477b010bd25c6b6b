"""Checks annotations against their files before training starts."""

from collections.abc import Sequence
from pathlib import Path

from core.data import Screen
from core.data.folders import FileList
from core.data.images import decode_image, image_size
from core.data.packed import is_file
from core.errors import UserError
from projects.simrec.data.referents import UNKNOWN_SIZE, Referent, read_mask_file
from projects.simrec.data.sources import SourceOptions


def _require_masks(referents: Sequence[Referent]) -> None:
    for referent in referents:
        is_missing_file = isinstance(referent.mask, Path) and not is_file(referent.mask)
        if referent.mask is None or is_missing_file:
            raise UserError(
                f"{referent.origin} has no mask, or its file is missing. Only model.name=simrec does without."
            )


def _with_intact_images(referents: Sequence[Referent], root: Path, screen: Screen) -> list[Referent]:
    images = list(dict.fromkeys(referent.image for referent in referents))
    flags = screen.files("images", FileList(root, images), decode_image)
    is_intact = dict(zip(images, flags, strict=True))
    return [referent for referent in referents if is_intact[referent.image]]


def _with_intact_masks(referents: Sequence[Referent], screen: Screen) -> list[Referent]:
    files = [referent.mask for referent in referents if isinstance(referent.mask, Path)]
    flags = screen.files("masks", files, read_mask_file)
    is_intact = dict(zip(files, flags, strict=True))
    return [
        referent for referent in referents if not isinstance(referent.mask, Path) or is_intact[referent.mask]
    ]


def _with_sizes(referents: Sequence[Referent], root: Path, upright: bool) -> list[Referent]:
    """Where the annotations state no image size, the file's own is filled in."""
    file_sizes = {}
    sized = []
    for referent in referents:
        if referent.size == UNKNOWN_SIZE:
            if referent.image not in file_sizes:
                file_sizes[referent.image] = image_size(root / referent.image, upright=upright)
            referent = referent._replace(size=file_sizes[referent.image])
        sized.append(referent)
    return sized


def checked_referents(
    referents: Sequence[Referent], root: Path, screen: Screen, options: SourceOptions, box_unit: str
) -> list[Referent]:
    """The referents, each with its image's size and a box in pixels inside that.

    Under `data.skip_corrupt`, the `screen` leaves out those whose files cannot be read.
    """
    if options.has_masks:
        _require_masks(referents)
    referents = _with_intact_images(referents, root, screen)
    referents = _with_sizes(referents, root, options.upright)
    checked = [referent.in_pixels(box_unit).checked() for referent in referents]
    if options.has_masks:
        return _with_intact_masks(checked, screen)
    return checked
