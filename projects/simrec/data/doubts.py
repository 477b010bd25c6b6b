"""Warns where annotations have a second reading that fits the evidence, and names what settles it."""

import collections
import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from core.data.images import image_size
from core.errors import abridge
from projects.simrec.box_formats import BOX_UNITS
from projects.simrec.data.referents import Referent

_log = logging.getLogger(__name__)

_FEWEST_TO_JUDGE = 4  # Fewer boxes fit most patterns by chance.
_NEARLY_ALL = 0.9  # Real tables have a few faulty rows.
_NEARLY_HALF = 0.45  # Real boxes stick out of their images a little.
_NEARLY_WHOLE = 1.05
_CLEARLY_LARGER = 1.25
_PROPORTION_TOLERANCE = 0.05
_MASKS_TO_JUDGE = 32
_MASK_SIDE = 128  # The side at which a mask and its box are compared.


def _could_be_corners(boxes: Sequence[Sequence[float]]) -> bool:
    """Corners have x1 < x2 and y1 < y2. Of many (x, y, w, h), some have x > w or y > h."""
    rising = [(x1, y1) for x1, y1, x2, y2 in boxes if x1 < x2 and y1 < y2]
    return bool(boxes) and len(rising) >= _NEARLY_ALL * len(boxes)


def _could_be_centres(boxes: Sequence[Sequence[float]]) -> bool:
    """A centre is at least half its box from the image's edges. Of many top left corners, some are nearer."""
    if len(boxes) < _FEWEST_TO_JUDGE:
        return False
    return all(cx >= _NEARLY_HALF * w and cy >= _NEARLY_HALF * h for cx, cy, w, h in boxes)


def warn_of_box_format(
    path: Path, listed: Sequence[Sequence[float]], in_columns: Sequence[Sequence[float]] = ()
) -> None:
    """Warns if boxes that are read as (x, y, w, h) fit another format too.

    Args:
        listed: Boxes that are stored as a list of four numbers, which says nothing of their meaning.
        in_columns: Boxes in columns such as x, y, w and h, where x and y may still be the centre.
    """
    other_readings = []
    if _could_be_corners(listed):
        other_readings.append("corners (data.box_format=xyxy, or yxyx if y comes first)")
    if _could_be_centres([*listed, *in_columns]):
        other_readings.append("a centre and a size (data.box_format=cxcywh)")
    if other_readings:
        _log.warning(
            "The boxes of %s are read as a top left corner and a size (data.box_format=xywh), but could be "
            "%s. Set that key; --mode=inspect draws them.",
            path,
            " or ".join(other_readings),
        )


def warn_of_box_unit(referents: Sequence[Referent]) -> None:
    """Warns if all boxes are near their images' top left: they may have another unit or another scale."""
    if not referents:
        return
    farthest = max(max(referent.corners_in(*referent.size)) for referent in referents)
    usual_side = statistics.median(max(referent.size) for referent in referents)
    for unit, whole_side in BOX_UNITS.items():
        if farthest <= _NEARLY_WHOLE * whole_side and usual_side >= _CLEARLY_LARGER * whole_side:
            _log.warning(
                "The boxes are read as pixels (data.box_unit=pixels), but none goes past %g in images of "
                "about %d. They could be %s of the sides (data.box_unit=%s). Set that key; --mode=inspect "
                "draws them.",
                farthest,
                usual_side,
                unit,
                unit,
            )
            return
    farthest_fraction = max(max(referent.corners_in(1, 1)) for referent in referents)
    if len(referents) >= _FEWEST_TO_JUDGE and farthest_fraction <= 0.5:
        _log.warning(
            "Every box lies in the top left quarter of its image. If they were drawn on smaller copies, give "
            "the columns orig_width and orig_height. Otherwise set data.box_unit=pixels."
        )


def warn_of_turned_images(root: Path, referents: Sequence[Referent]) -> None:
    """Warns of images that EXIF turns by a quarter, which some labelling tools apply and others ignore."""
    images = dict.fromkeys(referent.image for referent in referents)
    turned = [name for name in images if image_size(root / name) != image_size(root / name, upright=False)]
    if turned:
        _log.warning(
            "%d images are stored on their side: %s. Their boxes are taken to refer to what a viewer shows "
            "(data.upright=true), and not to the stored pixels (data.upright=false). Set that key.",
            len(turned),
            abridge(turned),
        )


def warn_of_other_proportions(root: Path, referents: Sequence[Referent], upright: bool) -> None:
    """Warns of files whose proportions differ from the stated size's, which plain resizing would keep."""
    stated_sizes = {referent.image: referent.size for referent in referents}
    reshaped = []
    for name, (stated_height, stated_width) in stated_sizes.items():
        height, width = image_size(root / name, upright=upright)
        if not math.isclose(width / height, stated_width / stated_height, rel_tol=_PROPORTION_TOLERANCE):
            reshaped.append(name)
    if reshaped:
        _log.warning(
            "%d images have other proportions than the size that the table states: %s. Their boxes are "
            "stretched to fit. That is wrong if they were cropped, padded or turned (see data.upright), or "
            "if width and height are exchanged; --mode=inspect draws them.",
            len(reshaped),
            abridge(reshaped),
        )


def warn_of_several_targets(referents: Sequence[Referent]) -> None:
    """Warns of rows that give one expression different boxes in one image, as generalised sets do."""
    boxes = collections.defaultdict(set)
    for referent in referents:
        for sentence in referent.sentences:
            boxes[referent.image, sentence].add(tuple(referent.box))
    ambiguous = [f"{sentence!r} in {image}" for (image, sentence), found in boxes.items() if len(found) > 1]
    if ambiguous:
        _log.warning(
            "%d expressions have several boxes in one image: %s. These models give one box, so each row is "
            "trained on or scored as if it were the only right answer.",
            len(ambiguous),
            abridge(ambiguous),
        )


def _lies_outside_its_box(referent: Referent) -> bool:
    mask = referent.read_mask(_MASK_SIDE, _MASK_SIDE)
    left, top, right, bottom = (max(0, int(value)) for value in referent.corners_in(_MASK_SIDE, _MASK_SIDE))
    inside = mask[top : bottom + 1, left : right + 1]
    return bool(inside.sum() < mask.sum() / 2)


def warn_of_masks_beside_boxes(referents: Sequence[Referent]) -> None:
    """Warns if a sample of the masks lie outside their boxes, since then one of the two is misread."""
    sample = referents[:: 1 + len(referents) // _MASKS_TO_JUDGE]
    outside = [referent.origin for referent in sample if _lies_outside_its_box(referent)]
    if outside:
        _log.warning(
            "%d of %d sampled masks lie mostly outside their boxes: %s. A mask should show its one object, "
            "bright on dark. If it does, check data.box_format and data.box_unit.",
            len(outside),
            len(sample),
            abridge(outside),
        )
