import functools
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from core.data.augment import Box
from core.data.images import decode_crop, decode_image, image_size, resize
from core.errors import UserError
from tests.core.data.plain_png import over_white, png


def test_shrinking_averages_over_the_area():
    image = torch.randint(256, (3, 7, 10), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    # Enlarged to a common multiple, each output pixel covers a whole block.
    fine = image.double().repeat_interleave(3, 1).repeat_interleave(4, 2)
    assert (resize(image, 3, 4) - fine.view(3, 3, 7, 4, 10).mean((2, 4))).abs().max() <= 0.5001


def test_enlarging_is_bilinear_with_half_pixel_centres():
    assert resize(torch.tensor([[[0, 100]]], dtype=torch.uint8), 1, 4).tolist() == [[[0, 25, 75, 100]]]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    path = tmp_path / f"deep{suffix}"
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(path)
    assert decode_image(path).tolist() == [[[0, 100, 255]]] * 3


UPRIGHT = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((16, 16))).astype(np.uint8)
# How each EXIF orientation stores the upright picture, from the standard's table of first rows and columns.
STORED = [UPRIGHT, UPRIGHT[:, ::-1], UPRIGHT[::-1, ::-1], UPRIGHT[::-1]]
STORED += [UPRIGHT.T, UPRIGHT[:, ::-1].T, UPRIGHT[::-1, ::-1].T, UPRIGHT[::-1].T]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"x{suffix}"
    Image.fromarray(STORED[orientation - 1]).save(path, exif=exif, lossless=True)
    np.testing.assert_allclose(decode_image(path, 1)[0], UPRIGHT, atol=1)
    assert image_size(path) == UPRIGHT.shape


@pytest.mark.parametrize(
    ("depth", "colour", "row", "key"),
    [
        (2, 0, b"\x60", b"\0\1"),
        (4, 0, b"\x12", b"\0\1"),
        (16, 0, b"\1\2\3\4", b"\1\2"),
        (16, 2, bytes(range(12)), bytes(range(6))),
    ],
)
def test_a_transparent_colour_at_any_depth(depth, colour, row, key):
    content = png(2, 1, depth, colour, b"\0" + row, b"tRNS" + key)
    assert over_white(content)[0, 0, 0] == 255 > over_white(content)[0, 1, 0]
    np.testing.assert_allclose(decode_image(content).permute(1, 2, 0), over_white(content), atol=1)


def test_damaged_metadata_does_not_spoil_a_picture(tmp_path):
    Image.fromarray(UPRIGHT).save(tmp_path / "x.png", exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(decode_image(tmp_path / "x.png", 1)[0], UPRIGHT)


def test_pngsuite_decodes_as_the_standard_says(real_data):
    with tarfile.open(real_data("awkward_images") / "pngsuite.tar.gz") as archive:
        files = {x.name: archive.extractfile(x).read() for x in archive if x.name.endswith(".png")}
    assert len(files) == 125
    errors = {
        name: np.abs(decode_image(x).permute(1, 2, 0).numpy() - over_white(x)).max()
        for name, x in files.items()
    }
    assert {name: error for name, error in errors.items() if error > 2} == {}


def test_real_photographs_look_like_their_plain_twins(real_data):
    folder = real_data("awkward_images")
    plain = dict.fromkeys((folder / "pillow").glob("hopper[._]*"), "pillow/hopper.ppm") | {
        folder / "exif/Landscape_6.jpg": "exif/Landscape_1.jpg",
        folder / "pillow/pil_sample_cmyk.jpg": "pillow/pil_sample_rgb.jpg",
        folder / "pillow/pil123p.png": "pillow/pil123rgba.png",
    }
    errors = {}
    for path, twin in plain.items():
        channels = 1 if "gray" in path.name or "16bit" in path.name else 3
        found, expected = (decode_image(x, channels).float() for x in (path, folder / twin))
        errors[path.name] = float((found - expected).abs().mean())
    assert len(errors) == 15
    assert {name: error for name, error in errors.items() if error > 8} == {}


def test_transparency_is_laid_over_white(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 0], [1, 2, 3, 255]]], np.uint8)).save(tmp_path / "clear.png")
    assert decode_image(tmp_path / "clear.png")[:, 0].T.tolist() == [[255, 255, 255], [1, 2, 3]]


@pytest.mark.parametrize("kept", [0, 5, 400])
def test_a_truncated_image_is_named(tmp_path, kept):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cut\.jpg"):
        decode_image(path)


def test_a_tiff_of_plain_integers_is_not_black(tmp_path):
    Image.fromarray(UPRIGHT.astype(np.int32)).save(tmp_path / "x.tif")
    np.testing.assert_array_equal(decode_image(tmp_path / "x.tif", 1)[0], UPRIGHT)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_is_upright_too(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.kron(STORED[orientation - 1], np.ones((4, 4), np.uint8))
    Image.fromarray(stored).save(path := tmp_path / f"turned{suffix}", exif=exif, quality=100)
    crop = decode_crop(path, 1, functools.partial(Box, 0, 0), 24, interpolation="bilinear", squeeze=False)
    assert np.abs(crop[0, 6::12, 4::8].int().numpy() - UPRIGHT[::16, ::16]).max() <= 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("side", "reduction"), [(20, 1), (63, 1), (66, 2), (200, 4), (401, 8)])
def test_a_crop_of_a_jpeg_is_pillows_from_fewer_pixels(tmp_path, monkeypatch, interpolation, side, reduction):
    y, x = np.mgrid[:605, :803]
    waves = [np.sin(y / side * 3), np.cos(x / side * 3), np.sin((x - y) / side * 2)]
    Image.fromarray((128 + 100 * np.stack(waves, 2)).astype(np.uint8)).save(path := tmp_path / "a.jpg")
    top, left = 605 - side, 803 - side  # In the corner, where a reduced image has partial pixels.
    expected = Image.open(path).crop((left, top, 803, 605))
    expected = np.array(expected.resize((32, 32), Image.Resampling[interpolation.upper()]), float)

    widths, cut = [], Image.Image.crop
    monkeypatch.setattr(Image.Image, "crop", lambda image, box: widths.append(image.width) or cut(image, box))
    crop = decode_crop(
        path, 3, lambda *_: Box(top, left, side, side), 32, interpolation=interpolation, squeeze=False
    )
    assert widths == [-(-803 // reduction)]
    # A reduced image moves the crop by under one of its pixels, over which the waves change by up to 9.
    assert np.abs(crop.permute(1, 2, 0).numpy() - expected).max() <= (1 if reduction == 1 else 12)


def test_a_crop_of_a_heic_file_is_not_taken_from_its_thumbnail(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (300, 101), "white")).save(tmp_path / "a.heic", thumbnails=[128])
    whole = functools.partial(Box, 0, 0)
    assert decode_crop(tmp_path / "a.heic", 3, whole, 32, interpolation="bilinear", squeeze=False).min() > 250
