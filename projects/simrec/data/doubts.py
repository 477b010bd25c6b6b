"""Warns where a table's boxes have a second reading that fits the evidence, and names what settles it."""

import logging
import statistics
from collections.abc import Sequence
from pathlib import Path

from core.data.images import image_size
from core.errors import abridge
from projects.simrec.data.referents import BOX_UNITS, Referent

_log = logging.getLogger(__name__)
_FEWEST_TO_JUDGE = 8
_MASKS_TO_JUDGE = 32
_GRID = 128  # The side at which a mask and its box are compared.


def warn_of_box_format(path: Path, boxes: Sequence[tuple[Sequence[float], str]]) -> None:
    """Corners rise, and centres are half a side from the edge. Of many (x, y, w, h), some do neither.

    Args:
        boxes: Each row's four numbers, and the format that their columns' names give, if any.
    """
    lists = [numbers for numbers, named in boxes if not named]
    unclear = [numbers for numbers, named in boxes if named in ("", "xywh")]
    # Real tables have a few faulty rows, and boxes that stick out a little.
    rising = sum(a < c and b < d for a, b, c, d in lists)
    centred = all(a >= 0.45 * c and b >= 0.45 * d for a, b, c, d in unclear)
    others = []
    if lists and rising >= 0.9 * len(lists):
        others.append("corners (data.box_format=xyxy)")
    if len(unclear) >= _FEWEST_TO_JUDGE and centred:
        others.append("a centre and a size (data.box_format=cxcywh)")
    if others:
        _log.warning(
            "The boxes of %s are read as a top left corner and a size (data.box_format=xywh), but could be "
            "%s. Set that key; --mode=inspect draws them.",
            path,
            " or ".join(others),
        )


def warn_of_box_unit(referents: Sequence[Referent]) -> None:
    """Numbers in a smaller unit, or from smaller copies, put every box near its image's top left corner."""
    if len(referents) < _FEWEST_TO_JUDGE:
        return
    corners = [referent.corners_in(*referent.size) for referent in referents]
    farthest = max(max(box) for box in corners)
    usual_side = statistics.median(max(referent.size) for referent in referents)
    for unit, whole in BOX_UNITS.items():
        if farthest <= 1.05 * whole and usual_side >= 1.25 * whole:
            _log.warning(
                "The boxes are read as pixels (data.box_unit=pixels), but none goes past %g in images of "
                "about %d. They could be %s of the sides (data.box_unit=%s). Set that key; --mode=inspect "
                "draws them.",
                *(farthest, usual_side, unit, unit),
            )
            return
    if max(max(referent.corners_in(1, 1)) for referent in referents) <= 0.5:
        _log.warning(
            "Every box lies in the top left quarter of its image. If they were drawn on smaller copies, give "
            "the columns orig_width and orig_height. Otherwise set data.box_unit=pixels."
        )


def warn_of_turned_images(root: Path, referents: Sequence[Referent]) -> None:
    """Some labelling tools show a photograph as EXIF turns it, and others as it is stored."""
    images = dict.fromkeys(referent.image for referent in referents)
    turned = [name for name in images if image_size(root / name) != image_size(root / name, upright=False)]
    if turned:
        _log.warning(
            "%d images are stored on their side: %s. Their boxes are taken to refer to what a viewer shows "
            "(data.upright=true), and not to the stored pixels (data.upright=false). Set that key.",
            len(turned),
            abridge(turned),
        )


def warn_of_masks_beside_boxes(referents: Sequence[Referent]) -> None:
    """A mask lies in its box, unless one of them is misread. This looks at a sample."""
    sample = referents[:: 1 + len(referents) // _MASKS_TO_JUDGE]
    strays = []
    for referent in sample:
        mask = referent.read_mask(_GRID, _GRID)
        left, top, right, bottom = (max(0, int(side)) for side in referent.corners_in(_GRID, _GRID))
        if 2 * mask[top : bottom + 1, left : right + 1].sum() < mask.sum():
            strays.append(referent.origin)
    if strays:
        _log.warning(
            "%d of %d sampled masks lie mostly outside their boxes: %s. A mask should show its one object, "
            "bright on dark. If it does, check data.box_format and data.box_unit.",
            *(len(strays), len(sample), abridge(strays)),
        )
