"""An annotated object, whatever layout it came from, and the finding of its image."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.data import packed
from core.data.images import decode_bands, decode_image, deep_bands
from core.datasets.lookup import FileIndex
from core.datasets.scanning import Scan
from core.errors import CorruptFile, UserError, abridge
from third_party import refer

UNKNOWN_SIZE = (0, 0)
OTHER_LAYOUTS = '"Other layouts" in projects/simrec/README.md has short scripts that write a table.'
_OVERHANG = 0.05  # The fraction of an image's side by which a box may stick out.
_LONGEST_SIDE = 2**14


def _fits_side(start: float, length: float, side: int) -> bool:
    return -_OVERHANG * side <= start < start + length <= (1 + _OVERHANG) * side


class Referent(NamedTuple):
    """An object, and the sentences that refer to it.

    Attributes:
        image: Its file, relative to the data root.
        box: (x, y, w, h): its top left corner and its size, in pixels of `size`.
        size: The (height, width) that the box and any polygons refer to, which the file need not have.
            A reader gives `UNKNOWN_SIZE` where the annotations state none, and the file's own is filled in.
        mask: A file (.npy or an image), a COCO segmentation, or None.
        origin: Where it is annotated, for messages.
        group: The name of its video or patient, if any.
    """

    image: str
    box: Sequence[float]
    size: tuple[int, int]
    sentences: Sequence[str]
    mask: Path | refer.Segmentation | None
    origin: str
    group: str = ""

    def check(self) -> None:
        """Raises a `UserError` unless it has a sentence, and a box within its image."""
        height, width = self.size
        if not self.sentences:
            raise UserError(f"{self.origin} has no expression.")
        if min(self.size) <= 0 or max(self.size) > _LONGEST_SIDE:
            raise UserError(f"{self.origin} gives its image the size {width}×{height}.")
        if len(self.box) != 4:
            raise UserError(f"{self.origin}: the box {tuple(self.box)} should have four numbers.")
        x, y, w, h = self.box
        if not (_fits_side(x, w, width) and _fits_side(y, h, height)):
            raise UserError(
                f"{self.origin}: the box (x, y, w, h) = {tuple(self.box)} is empty or lies outside its "
                f"{width}×{height} image. If that was resized since, give orig_width and orig_height. "
                "See also data.box_format, data.box_unit and data.upright."
            )
        if max(self.box) <= 1 and min(self.size) > 1:
            raise UserError(
                f"{self.origin}: the box {tuple(self.box)} should be in pixels, not shares; "
                "or set data.box_unit=shares."
            )

    def box_in(self, height: int, width: int) -> list[float]:
        """(x, y, w, h) on the same picture at another size."""
        scale_x = width / self.size[1]
        scale_y = height / self.size[0]
        x, y, w, h = self.box
        return [x * scale_x, y * scale_y, w * scale_x, h * scale_y]

    def corners_in(self, height: int, width: int) -> list[float]:
        """(x1, y1, x2, y2) on the same picture at another size."""
        x, y, w, h = self.box_in(height, width)
        return [x, y, x + w, y + h]

    def read_mask(self, height: int, width: int) -> Tensor:
        """The mask as booleans [height, width]."""
        assert self.mask is not None  # `checking.usable` has refused such data for MCN.
        if isinstance(self.mask, Path):
            mask = read_mask_file(self.mask)
        else:
            try:
                mask = refer.decode_mask(self.mask, self.size)
            except (ValueError, LookupError, TypeError, OverflowError) as error:
                raise UserError(f"{self.origin}: cannot read its mask: {error}.") from error
        is_transposed = mask.shape != self.size and mask.shape[::-1] == self.size
        if is_transposed:
            raise UserError(
                f"{self.origin}: its mask has {mask.shape[0]} rows of {mask.shape[1]}, and its image "
                f"{self.size[0]} rows of {self.size[1]}. Save masks as [height, width], the same way up."
            )
        pixels = torch.from_numpy(mask)[None, None].byte()
        return torch.nn.functional.interpolate(pixels, (height, width), mode="nearest-exact")[0, 0] > 0


Splits = dict[str, list[Referent]]


class Annotations(NamedTuple):
    """What a reader found.

    Attributes:
        root: The folder that the referents' images are relative to.
        is_coco_format: Whether the boxes came from a COCO file, and so have only one reading.
        is_manifest: Whether --mode=inspect wrote them, with boxes as (x, y, w, h) in pixels.
        generated: For synthetic data, the name of its generator and settings.
    """

    root: Path
    splits: Splits
    is_coco_format: bool = False
    is_manifest: bool = False
    generated: str = ""


def read_mask_file(path: Path) -> np.ndarray:
    """Booleans [H, W]: where an .npy array is positive, or an image exceeds half its greatest brightness."""
    if path.suffix.lower() != ".npy":
        bands = deep_bands(path)
        if bands and not bands.is_picture and len(bands.values) == 1:  # Such as 0 and 1 in 16 bits.
            brightness = np.nan_to_num(decode_bands(path)[0][0])
        else:
            brightness = decode_image(path, ignore_alpha=True, squeeze=True).amax(0).numpy()
        return brightness > brightness.max() / 2
    try:
        mask = np.load(path, mmap_mode="r").squeeze() > 0
        if mask.ndim != 2 or not mask.size:
            raise ValueError(f"its shape is {mask.shape}")
    except Exception as error:  # A damaged header can raise nearly anything.
        raise CorruptFile(f"Cannot read {path} as a mask [H, W]: {error}.") from error
    return np.asarray(mask)


class ImageIndex(FileIndex):
    """The images under a root, found by the end of their paths."""

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan.files.root, scan.files.names(), "image")
        self._scan = scan

    def find(self, origin: str, *names: str, split: str = "") -> str:
        """The first name may also be the exact path of a file outside the root."""
        is_unlisted = names[0] not in self.rows and not self._scan.is_ignored(names[0])
        if is_unlisted and packed.is_file(self.root / names[0]):
            return names[0]
        return super().find(origin, *names, split=split)

    def unknown_layout(self, missing: str, layout: str) -> UserError:
        """The refusal of a root that lacks what a reader needs."""
        found = f"{len(self.rows):,} images and {abridge(self._scan.others, 6) or 'nothing else'}"
        advice = f"Lay it out as\n{layout}\n{OTHER_LAYOUTS}"
        return UserError(f"{self.root} has no {missing}, but {found}. {advice}")
