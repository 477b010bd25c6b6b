"""Checks annotations against their files before training starts, and refuses those with two readings."""

import collections
import contextlib
import functools
import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from core.data import Screen, history
from core.data.folders import FileList
from core.data.images import decode_image, image_size, is_turned
from core.data.packed import is_file
from core.errors import CorruptFile, UserError, abridge
from projects.simrec.configs import BOX_UNITS, is_upright
from projects.simrec.data.box_formats import FEWEST_TO_JUDGE
from projects.simrec.data.referents import UNKNOWN_SIZE, Annotations, Referent, read_mask_file

_log = logging.getLogger(__name__)

_NEARLY_WHOLE = 1.05  # Real boxes stick out of their images a little.
_CLEARLY_LARGER = 1.25
_PROPORTION_TOLERANCE = 0.05
_MASKS_TO_JUDGE = 32
_MASK_SIDE = 128  # The side at which a mask and its box are compared.


def in_pixels(annotations: Annotations, config: ConfigDict) -> Annotations:
    """The annotations with boxes in pixels, and with the file's own size where they state none."""
    unit = "" if annotations.is_manifest else config.data.box_unit
    file_size = functools.cache(functools.partial(image_size, upright=is_upright(config)))

    def converted(referent: Referent) -> Referent:
        if referent.size == UNKNOWN_SIZE:
            try:
                referent = referent._replace(size=file_size(annotations.root / referent.image))
            except CorruptFile:  # `usable` reports it, if it is used.
                return referent
        if unit not in BOX_UNITS:
            return referent
        sides = referent.size[::-1] * 2
        box = [value * side / BOX_UNITS[unit] for value, side in zip(referent.box, sides, strict=False)]
        return referent._replace(box=box)

    splits = {name: list(map(converted, referents)) for name, referents in annotations.splits.items()}
    return annotations._replace(splits=splits)


def usable(referents: list[Referent], root: Path, screen: Screen, config: ConfigDict) -> list[Referent]:
    """The referents, each with a box inside its image. `data.skip_corrupt` leaves out unreadable files."""
    has_masks = config.model.name == "mcn"
    images = list(dict.fromkeys(referent.image for referent in referents))
    is_intact = dict(zip(images, screen.files("images", FileList(root, images), decode_image), strict=True))
    referents = [referent for referent in referents if is_intact[referent.image]]
    for referent in referents:
        if referent.size == UNKNOWN_SIZE:
            image_size(root / referent.image)  # It raises the reason.
        referent.check()
        mask = referent.mask
        if has_masks and (mask is None or (isinstance(mask, Path) and not is_file(mask))):
            raise UserError(
                f"{referent.origin} has no mask, or its file is missing. Only model.name=simrec does without."
            )
    files = [x.mask for x in referents if has_masks and isinstance(x.mask, Path)]
    flags = screen.files("masks", files, read_mask_file)
    corrupt = {file for file, flag in zip(files, flags, strict=True) if not flag}
    return [x for x in referents if not (isinstance(x.mask, Path) and x.mask in corrupt)]


def check_readings(annotations: Annotations, used: Sequence[Referent], config: ConfigDict) -> None:
    """Refuses boxes that may mean another place in their images, unless the key that settles it is set."""
    options = config.data
    if not (options.box_unit or annotations.is_manifest or annotations.is_coco_format):
        # All splits are evidence, so that scoring one small split is judged as training was.
        _check_unit([x for split in annotations.splits.values() for x in split if min(x.size) > 0])
    if options.dataset == "table" and options.upright is None:
        _check_none_is_turned(annotations.root, used)
    if not options.stretched:
        _check_proportions(annotations.root, used, is_upright(config))
    if config.model.name == "mcn":
        _check_masks_fit_boxes(used)
    _warn_of_several_targets(used)


def _check_unit(referents: Sequence[Referent]) -> None:
    """Boxes that are all near their images' top left may have another unit, or another scale."""
    if not referents:
        return
    farthest = max(max(referent.corners_in(*referent.size)) for referent in referents)
    usual_side = statistics.median(max(referent.size) for referent in referents)
    for unit, whole_side in BOX_UNITS.items():
        if farthest <= _NEARLY_WHOLE * whole_side and usual_side >= _CLEARLY_LARGER * whole_side:
            history.refuse(
                f"No box goes past {farthest:g}, in images of about {usual_side:.0f} pixels, so they may be "
                f"{unit} of the sides. Set data.box_unit={unit}, or data.box_unit=pixels."
            )
            return
    farthest_fraction = max(max(referent.corners_in(1, 1)) for referent in referents)
    if len(referents) >= FEWEST_TO_JUDGE and farthest_fraction <= 0.5:
        history.refuse(
            "Every box lies in the top left quarter of its image. If they were drawn on smaller copies, give "
            "the columns orig_width and orig_height. Otherwise set data.box_unit=pixels."
        )


def _check_none_is_turned(root: Path, referents: Sequence[Referent]) -> None:
    """Some labelling tools apply an image's EXIF orientation, and others ignore it."""
    turned = [name for name in dict.fromkeys(x.image for x in referents) if is_turned(root / name)]
    if turned:
        history.refuse(
            f"{len(turned)} images are stored turned or mirrored: {abridge(turned)}. Set data.upright=true "
            "if their boxes refer to what a viewer shows, or data.upright=false if to the stored pixels."
        )


def _check_proportions(root: Path, referents: Sequence[Referent], upright: bool) -> None:
    """Cropping, padding and turning change an image's proportions as stretching does, but move its boxes.

    A set whose files all have one size is what resizing for a model leaves, and is read as stretched.
    """
    reshaped, file_sizes, is_any_turned = [], set(), False
    for name, (stated_height, stated_width) in {x.image: x.size for x in referents}.items():
        with contextlib.suppress(CorruptFile):  # Its reader will say what is wrong with it.
            height, width = image_size(root / name, upright=upright)
            file_sizes.add((height, width))
            stated = stated_width / stated_height
            if not math.isclose(width / height, stated, rel_tol=_PROPORTION_TOLERANCE):
                reshaped.append(name)
                is_any_turned |= math.isclose(height / width, stated, rel_tol=_PROPORTION_TOLERANCE)
    if reshaped:
        report = history.refuse if is_any_turned or len(file_sizes) > 1 else _log.warning
        report(
            f"{len(reshaped)} images have other proportions than their stated size: {abridge(reshaped)}. If "
            "they were only stretched, set data.stretched. If they were cropped, padded or turned (see "
            "data.upright), or width and height are exchanged, their boxes need correcting."
        )


def _lies_outside_its_box(referent: Referent) -> bool:
    mask = referent.read_mask(_MASK_SIDE, _MASK_SIDE)
    left, top, right, bottom = (max(0, int(value)) for value in referent.corners_in(_MASK_SIDE, _MASK_SIDE))
    return bool(mask[top : bottom + 1, left : right + 1].sum() < mask.sum() / 2)


def _check_masks_fit_boxes(referents: Sequence[Referent]) -> None:
    """A few masks beside their boxes are faulty labels. Many mean that one of the two is misread."""
    sample = referents[:: 1 + len(referents) // _MASKS_TO_JUDGE]
    outside = [referent.origin for referent in sample if _lies_outside_its_box(referent)]
    if outside:
        report = history.refuse if len(outside) > len(sample) / 4 else _log.warning
        report(
            f"{len(outside)} of {len(sample)} sampled masks lie mostly outside their boxes: "
            f"{abridge(outside)}. A mask should show its one object, bright on dark. If it does, set "
            "data.box_format or data.box_unit."
        )


def _warn_of_several_targets(referents: Sequence[Referent]) -> None:
    """Real sets have some expressions that fit two objects. Each still counts once, for its own box."""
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
