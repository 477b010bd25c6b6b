"""The stored values of image files that hold more than an 8-bit picture: other types, or other bands."""

import io
from typing import IO, Any, NamedTuple

import numpy as np

from core.limits import check_expansion

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNM_MARKS = (b"P2", b"P5", b"P6", b"Pf")
_PNG_MARK = b"\x89PNG"
_PNG_DEPTH_OFFSET = 24
_GDAL_NO_DATA_TAG = 42113
_COLOURS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "SEPARATED": 4}  # Any other model has 3.
_WHITES = {"uint16": 65535, "int32": 255, "float32": 1}
_MOST_SQUEEZED_LEVELS = 64  # What 14-bit counts in a 16-bit file keep of 256 grey levels.


class Bands(NamedTuple):
    """A file's values as they are stored.

    Attributes:
        values: [C, H, W], of the file's type. Pages count as bands.
        no_data: The value that the file declares as missing, or NaN.
        is_picture: Whether 8 bits of grey or RGB show what it holds, as for a 16-bit photograph.
        orientation: As in EXIF, 1 … 8. It has not been applied.
    """

    values: np.ndarray
    no_data: float = np.nan
    is_picture: bool = False
    orientation: int = 1


def stored_bands(stream: IO[bytes], *, any_tiff: bool = False) -> Bands | None:
    """A file's bands, or None for an ordinary picture of up to 8 bits, unless it is a TIFF and `any_tiff`."""
    head = stream.read(_PNG_DEPTH_OFFSET + 1)
    is_deep_png = head.startswith(_PNG_MARK) and head[_PNG_DEPTH_OFFSET:] == bytes([16])
    if is_deep_png or head.startswith(_PNM_MARKS):
        return _of_png_or_pnm(head + stream.read())
    return _of_tiff(head + stream.read(), any_tiff) if head.startswith(_TIFF_MARKS) else None


def _of_png_or_pnm(content: bytes) -> Bands | None:
    import imagecodecs
    from PIL import Image

    image = Image.open(io.BytesIO(content))
    check_expansion(content, 2 * len(image.getbands()) * image.width * image.height, "it")
    tile: Any = image.tile[0]
    if image.format == "PNG":  # Pillow keeps only 8 bits of a colour.
        pixels = imagecodecs.png_decode(content)
    elif image.mode in ("I", "F"):
        pixels = np.asarray(image, np.uint16 if image.mode == "I" else np.float32)
    elif tile.codec_name == "ppm" and tile.args[-1] == _WHITES["uint16"]:
        pixels = np.frombuffer(content, ">u2", 3 * image.width * image.height, tile.offset)
    else:
        return None
    values = pixels.reshape(image.height, image.width, -1).transpose(2, 0, 1)
    transparent = image.info.get("transparency")
    if transparent is not None:  # GDAL's no-data value in a PNG, of which the decoder has made a band.
        values = values[:-1]
    colours = 1 if len(values) < 3 else 3
    no_data = transparent if isinstance(transparent, int) else np.nan
    return Bands(values, no_data, _fills_eight_bits(values[:colours]))


def _of_tiff(content: bytes, any_tiff: bool) -> Bands | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        first: Any = file.pages.first
        # Previews, overviews and masks are no bands.
        others: list[Any] = list(file.pages)[1:]
        pages = [first, *(page for page in others if page.shape == first.shape and not page.is_mask)]
        colours = _COLOURS.get(first.photometric.name, 3)
        tag = first.tags.valueof(_GDAL_NO_DATA_TAG)
        extra_bands = len(pages) * first.samplesperpixel * first.imagedepth - colours
        is_shallow = first.dtype in (np.uint8, np.bool_) and not (tag and colours == 1)
        if is_shallow and not extra_bands and not any_tiff:
            return None
        check_expansion(content, len(pages) * first.nbytes, "it")
        size = (first.imagelength, first.imagewidth)
        # Each page is [planes, depth, H, W, samples].
        stacked = np.stack([page.asarray(squeeze=False, maxworkers=1) for page in pages])
        values = np.moveaxis(stacked, -1, -3).reshape(-1, *size)
        # tifffile writes an array [H, W, C] as H pages of W × C, unless it is told otherwise.
        if file.is_shaped and first.samplesperpixel == 1 and size[1] < min(values.shape[:2]):
            values = values.transpose(2, 0, 1)
        has_alpha = extra_bands == 1 and any(first.extrasamples) and _is_transparency(values[-1])
        # Pillow scrambles planes of more than 8 bits.
        is_shown = is_shallow or (first.shaped[0] == 1 and _fills_eight_bits(values[:colours]))
        is_picture = is_shown and (has_alpha or not extra_bands)
        orientation = int(first.tags.valueof("Orientation", 1))
    if is_shallow and is_picture and not any_tiff:
        return None
    return Bands(values, float(tag.replace(",", ".")) if tag else np.nan, is_picture, orientation)


def _is_transparency(band: np.ndarray) -> bool:
    """GIS tools mark any fourth band as alpha. True alpha is opaque in most pixels that show at all."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind == "u" else 1
    return bool(2 * np.count_nonzero(band == opaque) >= np.count_nonzero(band))


def _fills_eight_bits(values: np.ndarray) -> bool:
    """Whether values [C, H, W] lie between black and their type's white, and lose little in 256 levels."""
    white = _WHITES.get(values.dtype.name)
    if white is None or (white != _WHITES["uint16"] and len(values) > 1):
        return False
    if not (values.min() >= 0 and values.max() <= white):
        return False
    levels = np.unique(values) * (255 / white)
    is_exact = np.allclose(levels, levels.round(), rtol=0, atol=1e-4)
    is_wide = np.ptp(levels) > min(_MOST_SQUEEZED_LEVELS, values.size // 2)
    stay_apart = len(np.unique(levels.round())) >= min(_MOST_SQUEEZED_LEVELS, len(levels) / 2)
    return bool(is_exact or (is_wide and stay_apart))
