"""Decoding and resizing of single images, as uint8 tensors [C, H, W]."""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.data import packed
from core.errors import CorruptFile
from core.limits import check_expansion

__all__ = ["IMAGE_SUFFIXES", "decode_image", "encode_png", "image_size", "resize"]

IMAGE_SUFFIXES = frozenset(
    f".{x}" for x in "avif bmp gif heic heif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()
)
"""What counts as an image in a folder. HEIC takes the extra `heic`."""
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_ORIENTATION = 0x0112


@functools.cache
def _register_formats() -> None:
    from PIL import Image

    Image.init()
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


@contextlib.contextmanager
def _opened(file: Path | bytes, name: str) -> Iterator[Any]:
    from PIL import Image

    def called() -> str:
        return name or (packed.origin(file) if isinstance(file, Path) else str(file))

    try:
        _register_formats()
        formats = [kind for kind in _FORMATS if kind in Image.OPEN]
        # Given a path, Pillow maps the file, and then scrambles a TIFF that lies on its side.
        stream = io.BytesIO(file) if isinstance(file, bytes) else packed.open_file(file)
        with stream, Image.open(stream, formats=formats) as image:
            stored = stream.getvalue() if isinstance(stream, io.BytesIO) else file
            check_expansion(stored, 3 * image.width * image.height, "it")
            yield image
    except Image.UnidentifiedImageError as error:
        raise CorruptFile(
            f"{called()} is not an image ({', '.join(formats)}), or its header is damaged. "
            + (
                "Convert any other format first."
                if "HEIF" in formats
                else "For HEIC, run: pip install pillow-heif"
            )
        ) from error
    except Exception as error:  # A damaged file can lead Pillow to nearly any.
        raise CorruptFile(f"Cannot read the image {called()}: {error}") from error


def _orientation(image: Any) -> int:
    """EXIF's. Viewers ignore metadata that they cannot parse, and Pillow turns a TIFF by itself."""
    with contextlib.suppress(Exception):
        return 1 if image.format == "TIFF" else int(image.getexif().get(_ORIENTATION, 1))
    return 1


def image_size(path: Path, *, upright: bool = True) -> tuple[int, int]:
    """(height, width) as `decode_image` gives them, from the header alone."""
    with _opened(path, "") as image:
        turned = upright and _orientation(image) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def encode_png(pixels: np.ndarray) -> bytes:
    """A PNG file of uint8 pixels [H, W] or [H, W, C]."""
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def decode_image(
    file: Path | bytes, channels: int = 3, name: str = "", *, ignore_alpha: bool = False, upright: bool = True
) -> Tensor:
    """The picture that a viewer shows, in grey (1 channel) or RGB (3).

    EXIF orientation is applied, 16-bit values are scaled, CMYK goes through its colour profile, and
    transparency is laid over white. The profile or gamma of an RGB or grey file is ignored.

    Args:
        name: What to call the file in an error, if not its path.
        ignore_alpha: Keeps the colours that are stored under transparent pixels instead.
        upright: False leaves the pixels as stored, which is what COCO's annotations refer to.
    """
    from PIL import Image

    with _opened(file, name) as image:
        _rescale_transparent_colour(image)
        image.load()
        orientation = _orientation(image) if upright else 1
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_to_eight_bits(image))
        if image.mode == "CMYK":
            image = _through_profile(image)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if not ignore_alpha:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        pixels = np.array(image.convert("L" if channels == 1 else "RGB"))
    stored = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    transposed = stored.mT if orientation in (5, 6, 7, 8) else stored
    axes = [1] * (orientation in (3, 4, 7, 8)) + [2] * (orientation in (2, 3, 6, 7))
    return transposed.flip(axes) if axes else transposed


def _rescale_transparent_colour(image: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the one colour that stands for transparency."""
    if image.format == "PNG" and "transparency" in image.info:
        colour, stored_as = image.info["transparency"], image.tile[0][3]
        if stored_as in ("L;2", "L;4"):
            image.info["transparency"] = colour * 255 // (2 ** int(stored_as[-1]) - 1)
        elif stored_as == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in colour)


def _through_profile(image: Any) -> Any:
    """Inks as sRGB, if the file says which inks they are. Without that, Pillow's plain formula applies."""
    from PIL import ImageCms

    with contextlib.suppress(KeyError, OSError, ImageCms.PyCMSError):
        source = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return image


def _to_eight_bits(image: Any) -> np.ndarray:
    """Pillow's own conversion clips everything above 255 to white."""
    values = np.nan_to_num(np.asarray(image, np.float64))
    white = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
    if (image.format, image.mode) == ("TIFF", "I"):  # 32 bits have no usual white.
        white = 255 if values.max() <= 255 else max(white, values.max())
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)


@functools.lru_cache(maxsize=1024)
def _area_taps(before: int, after: int) -> tuple[Tensor, Tensor]:
    """For each output pixel, the input pixels that it overlaps [after, taps] and their shares."""
    scale = before / after
    edges = torch.arange(after + 1, dtype=torch.float64) * scale
    pixels = edges[:-1, None].floor() + torch.arange(math.ceil(scale) + 1)
    overlap = torch.minimum(pixels + 1, edges[1:, None]) - torch.maximum(pixels, edges[:-1, None])
    return pixels.long().clamp(max=before - 1), (overlap.clamp(min=0) / scale).float()


def _shrink_rows(x: Tensor, rows: int) -> Tensor:
    pixels, shares = _area_taps(x.shape[-2], rows)
    result = x.new_zeros((*x.shape[:-2], rows, x.shape[-1]))
    for tap, share in zip(pixels.to(x.device).T, shares.to(x.device).T, strict=True):
        result.addcmul_(x.index_select(-2, tap), share[:, None])
    return result


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resizes uint8 images [..., C, H, W] as OpenCV does.

    If both sides shrink, an output pixel is the mean over its area. Otherwise the filter is bilinear,
    with half-pixel centres and no antialiasing.
    """
    *lead, before_height, before_width = images.shape
    if (before_height, before_width) == (height, width):
        return images
    x = images.contiguous().float()
    if height < before_height and width < before_width:
        x = _shrink_rows(_shrink_rows(x, height).mT.contiguous(), width).mT
    else:
        x = torch.nn.functional.interpolate(x.reshape(-1, *x.shape[-3:]), (height, width), mode="bilinear")
    return x.round().to(torch.uint8).reshape(*lead, height, width)
