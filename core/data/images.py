"""Decoding and encoding of single images, as uint8 tensors [C, H, W] or as their stored bands."""

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from core.data import history, packed
from core.data.augment import Box
from core.data.bands import Bands, stored_bands
from core.errors import CorruptFile, UserError
from core.limits import check_expansion

if TYPE_CHECKING:
    from PIL import Image

__all__ = ["IMAGE_SUFFIXES", "decode_image", "resize"]

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()
)
"""What counts as an image in a folder. HEIC takes the extra `heic`."""
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_WHITE_IN_16_BITS = 65535
_EXIF_ORIENTATION_TAG = 0x0112
# What each EXIF orientation needs to be upright: a transposition, and then flips of these axes of [C, H, W].
_UPRIGHT = 1
_TRANSPOSED = (5, 6, 7, 8)
_FLIPPED_AXES = {2: [2], 3: [1, 2], 4: [1], 6: [2], 7: [1, 2], 8: [1]}


@functools.cache
def _available_formats() -> list[str]:
    """Loads Pillow's plugins, and lists those of `_FORMATS` that it can then open."""
    from PIL import Image

    Image.init()
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return [kind for kind in _FORMATS if kind in Image.OPEN]


@contextlib.contextmanager
def _stream(file: Path | bytes, name: str = "") -> Iterator[IO[bytes]]:
    """The open file. Any failure, in the body too, becomes a `CorruptFile`."""
    from PIL import Image

    try:
        with io.BytesIO(file) if isinstance(file, bytes) else packed.open_file(file) as stream:
            yield stream
    except Image.UnidentifiedImageError as error:
        formats = _available_formats()
        advice = "For HEIC, run: pip install pillow-heif"
        if "HEIF" in formats:
            advice = "Convert any other format first."
        problem = f"is not an image ({', '.join(formats)}), or its header is damaged"
        raise CorruptFile(f"{name or _name_of(file)} {problem}. {advice}") from error
    except Exception as error:  # A damaged file can lead Pillow to nearly any.
        raise CorruptFile(f"Cannot read the image {name or _name_of(file)}: {error}") from error


@contextlib.contextmanager
def _opened(file: Path | bytes, name: str = "", *, squeeze: bool = True) -> Iterator["Image.Image"]:
    """The image, not yet decoded. Unless it may be squeezed, a file of measurements is refused."""
    from PIL import Image

    with _stream(file, name) as stream:
        bands = None if squeeze or history.current().is_legacy else stored_bands(stream)
        if not bands or bands.is_picture:
            # Given a path, Pillow maps the file, and then scrambles a TIFF that lies on its side.
            with Image.open(stream, formats=_available_formats()) as image:
                stored = stream.getvalue() if isinstance(stream, io.BytesIO) else file
                check_expansion(stored, 3 * image.width * image.height, "it")
                yield image
            return
    raise UserError(
        f"The image {name or _name_of(file)} holds measurements, which 8 bits of grey or RGB would lose: "
        f"{len(bands.values)} bands of {bands.values.dtype.name}, where photographs are expected. "
        "Convert it to 8 bits, with one range for all such files. The classification project reads "
        "a whole set of them, and takes them as pictures with data.photographs=true."
    )


def _name_of(file: Path | bytes) -> str:
    return f"<{len(file):,} bytes>" if isinstance(file, bytes) else packed.origin(file)


def _orientation(image: "Image.Image") -> int:
    """The EXIF orientation that remains to be applied, 1 … 8."""
    if image.format == "TIFF":  # Pillow turns it by itself.
        return _UPRIGHT
    try:
        return int(image.getexif().get(_EXIF_ORIENTATION_TAG, _UPRIGHT))
    except Exception:  # Viewers ignore metadata that they cannot parse.
        return _UPRIGHT


def image_size(path: Path, *, upright: bool = True) -> tuple[int, int]:
    """(height, width) as `decode_image` gives them, from the header alone."""
    try:
        with _opened(path) as image:
            if upright and _orientation(image) in _TRANSPOSED:
                return image.width, image.height
            return image.height, image.width
    except CorruptFile:
        decode_image(path)  # It tells sound measurements from damage.
        raise


def is_turned(path: Path) -> bool:
    """Whether a viewer turns or mirrors the stored pixels, as the file's EXIF says."""
    with _opened(path) as image:
        return _orientation(image) in (*_TRANSPOSED, *_FLIPPED_AXES)


def encode_png(pixels: np.ndarray) -> bytes:
    """A PNG file of uint8 pixels [H, W] or [H, W, C]."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def decode_image(
    file: Path | bytes,
    channels: int = 3,
    name: str = "",
    *,
    ignore_alpha: bool = False,
    upright: bool = True,
    squeeze: bool = False,
) -> Tensor:
    """The picture that a viewer shows, as uint8 [C, H, W]. Raises `CorruptFile` if it cannot be read.

    EXIF orientation is applied, 16-bit values are scaled, CMYK goes through its colour profile, and
    transparency is laid over white. The profile or gamma of an RGB or grey file is ignored. A file of
    measurements, which 8 bits of grey or RGB cannot hold, raises a `UserError`.

    Args:
        file: Its path, which may lie in an archive, or its content.
        channels: 1 for grey, or 3 for RGB.
        name: What to call the file in an error, if not its path.
        ignore_alpha: Keeps the colours that are stored under transparent pixels instead.
        upright: False leaves the pixels as stored, which is what COCO's annotations refer to.
        squeeze: Shows what can be shown of measurements too, as the runs of earlier releases do.
    """
    with _opened(file, name, squeeze=squeeze) as image:
        orientation, image = _shown(image, channels, ignore_alpha)
        return _as_tensor(image, orientation if upright else _UPRIGHT)


def decode_crop(
    file: Path,
    channels: int,
    choose: Callable[[int, int], Box],
    size: int,
    *,
    interpolation: str,
    squeeze: bool,
) -> Tensor:
    """A part of what `decode_image` gives, resized to uint8 [C, size, size], in a fraction of the time.

    A JPEG is decoded at 1/2, 1/4 or 1/8 of its size, if the part then still has `size` pixels each way.

    Args:
        choose: The stored (height, width) → the part, before any EXIF orientation is applied.
        interpolation: The name of one of Pillow's filters.
    """
    from PIL import Image

    with _opened(file, squeeze=squeeze) as image:
        stored_width, stored_height = image.size
        top, left, height, width = choose(stored_height, stored_width)
        needed = (math.ceil(stored_width * size / width), math.ceil(stored_height * size / height))
        # The draft of a HEIC file would be its thumbnail, which is another picture, with rounded sides.
        draft = image.draft(None, needed) if image.format in ("JPEG", "MPO") else None
        scale = draft[1][2] / stored_width if draft else 1
        orientation, image = _shown(image, channels, ignore_alpha=False)
        left, top = int(left * scale), int(top * scale)
        part = image.crop((left, top, left + math.ceil(width * scale), top + math.ceil(height * scale)))
    if interpolation not in ("bilinear", "bicubic"):
        return _as_tensor(part.resize((size, size), Image.Resampling[interpolation.upper()]), orientation)
    # Torch has these two of Pillow's filters, and is faster, most of all with Pillow's own 4 bytes a pixel.
    content = bytearray(part.tobytes("raw", "L" if channels == 1 else "RGBX"))
    pixels = torch.frombuffer(content, dtype=torch.uint8).view(1, part.height, part.width, -1).movedim(3, 1)
    small = torch.nn.functional.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    return torch.from_numpy(_turned(small.numpy()[0, :channels], orientation))


def _shown(image: "Image.Image", channels: int, ignore_alpha: bool) -> tuple[int, "Image.Image"]:
    """Decodes an image into 8 bits of grey or RGB, and gives the orientation that remains to be applied."""
    from PIL import Image

    _rescale_transparent_colour(image)
    image.load()
    orientation = _orientation(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(image))
    if image.mode == "CMYK":
        image = _through_profile(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not ignore_alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    mode = "L" if channels == 1 else "RGB"
    return orientation, image if image.mode == mode else image.convert(mode)


def _as_tensor(image: "Image.Image", orientation: int) -> Tensor:
    return torch.from_numpy(_turned(np.atleast_3d(np.array(image)).transpose(2, 0, 1), orientation))


def _turned(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED:
        values = values.mT
    if orientation in _FLIPPED_AXES:
        values = np.flip(values, tuple(_FLIPPED_AXES[orientation])).copy("K")
    return values


def deep_bands(file: Path, *, any_tiff: bool = False) -> Bands | None:
    """`core.data.bands.stored_bands` of a file. Raises `CorruptFile` if it cannot be read."""
    with _stream(file) as stream:
        return stored_bands(stream, any_tiff=any_tiff)


def decode_bands(file: Path) -> tuple[np.ndarray, float]:
    """Any image's bands [C, H, W], upright and in their own type, and its no-data value or NaN."""
    if bands := deep_bands(file, any_tiff=True):
        return _turned(bands.values, bands.orientation), bands.no_data
    with _opened(file) as image:
        pixels = np.array(image.convert("RGB") if image.mode == "P" else image)
        return _turned(np.atleast_3d(pixels).transpose(2, 0, 1), _orientation(image)), np.nan


def _rescale_transparent_colour(image: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the one colour that stands for transparency."""
    if image.format == "PNG" and "transparency" in image.info:
        colour = image.info["transparency"]
        raw_mode = image.tile[0].args
        if raw_mode in ("L;2", "L;4"):
            bits = int(raw_mode[-1])
            image.info["transparency"] = colour * 255 // (2**bits - 1)
        elif raw_mode == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in colour)


def _through_profile(image: Any) -> Any:
    """CMYK as sRGB, through its ICC profile. Without a usable one, it is left to Pillow's plain formula."""
    from PIL import ImageCms

    with contextlib.suppress(KeyError, OSError, ImageCms.PyCMSError):
        source = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return image


def _to_eight_bits(image: "Image.Image") -> np.ndarray:
    """Scales integer or floating-point greys to uint8. Pillow's own conversion clips all above 255."""
    values = np.nan_to_num(np.asarray(image, np.float64))
    brightest = values.max()
    white = _WHITE_IN_16_BITS
    if image.mode == "F":
        white = 1 if brightest <= 1 else 255
    elif image.format == "TIFF" and image.mode == "I":  # 32 bits have no usual white.
        white = 255 if brightest <= 255 else max(_WHITE_IN_16_BITS, brightest)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resizes images [..., C, H, W] to [..., C, height, width]: integers to uint8, and floats to float32.

    If both sides shrink, an output pixel is the mean over its area (OpenCV's INTER_AREA). Otherwise the
    filter is bilinear, with half-pixel centres and no antialiasing (INTER_LINEAR).
    """
    *leading, old_height, old_width = images.shape
    if (old_height, old_width) == (height, width):
        return images
    x = images.contiguous().float()
    if height < old_height and width < old_width:
        x = _shrink_rows(x, height)
        x = _shrink_rows(x.mT.contiguous(), width).mT
    else:
        batch = x.reshape(-1, *x.shape[-3:])
        x = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear")
    x = x if images.is_floating_point() else x.round().to(torch.uint8)
    return x.reshape(*leading, height, width)


def _shrink_rows(x: Tensor, rows: int) -> Tensor:
    """[..., H, W] → [..., rows, W], by area averaging."""
    indices, weights = _area_filter(x.shape[-2], rows)
    result = x.new_zeros((*x.shape[:-2], rows, x.shape[-1]))
    for index, weight in zip(indices.to(x.device).T, weights.to(x.device).T, strict=True):
        result.addcmul_(x.index_select(-2, index), weight[:, None])
    return result


@functools.lru_cache(maxsize=1024)
def _area_filter(old_size: int, new_size: int) -> tuple[Tensor, Tensor]:
    """For each output pixel, the indices of the input pixels under it and their weights: [new_size, taps]."""
    scale = old_size / new_size
    edges = torch.arange(new_size + 1, dtype=torch.float64) * scale
    starts = edges[:-1, None]
    ends = edges[1:, None]
    pixels = starts.floor() + torch.arange(math.ceil(scale) + 1)
    overlap = torch.minimum(pixels + 1, ends) - torch.maximum(pixels, starts)
    weights = overlap.clamp(min=0) / scale
    return pixels.long().clamp(max=old_size - 1), weights.float()
