"""Files that hold more than a picture are read as they are stored, or refused."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from core.backbones import resized
from core.data import history
from core.data.images import decode_bands, decode_image, image_size, resize
from core.errors import CorruptFile, UserError
from projects.simrec.data.referents import read_mask_file

COUNTS = np.random.default_rng(0).integers(4096, size=(13, 32, 48), dtype=np.uint16)
GREY = {"photometric": "minisblack"}


def last(bands):
    return np.ascontiguousarray(bands.transpose(1, 2, 0))


def tiff(arrange=np.asarray, **options):
    return lambda path, bands: tifffile.imwrite(path, arrange(bands), **options)


def appended(path, bands):
    for band in bands:
        tifffile.imwrite(path, band, append=True)
    tifffile.imwrite(path, bands[0, ::2, ::2], append=True, subfiletype=1)  # An overview.


def pillow(kind, **options):
    return lambda path, bands: Image.fromarray(last(bands).squeeze()).save(path, kind, **options)


FILES = {
    "interleaved": (COUNTS, tiff(last, planarconfig="contig", **GREY)),
    "planar": (COUNTS, tiff(planarconfig="separate", compression="lzw", predictor=True, **GREY)),
    "tiled": (COUNTS, tiff(last, planarconfig="contig", tile=(16, 16), compression="zstd", **GREY)),
    "pages": (COUNTS, tiff(bigtiff=True, byteorder=">")),
    "appended pages": (COUNTS, appended),
    "rows as pages": (COUNTS, tiff(last)),
    "8-bit pages": (COUNTS[:2].astype(np.uint8), tiff(imagej=True)),
    "near infrared as alpha": (COUNTS[:4].astype(np.uint8), pillow("TIFF")),
    "counts as RGB": (COUNTS[:3], tiff(last, photometric="rgb")),
    "RGB in planes": (COUNTS[:3] * 16, tiff(photometric="rgb", planarconfig="separate")),
    "12 bits, packed": (COUNTS[:1], tiff(np.squeeze, bitspersample=12)),
    "decibels": (-COUNTS[:1].astype(np.float32) / 99, pillow("TIFF", compression="tiff_lzw")),
    "doubles": (COUNTS[:1] / 4096, tiff(compression="zlib", predictor=True)),
    "Hounsfield": (COUNTS[:1].astype(np.int16) - 1024, tiff()),
    "thermal": (COUNTS[:1] + 29000, tiff()),
    "constant": (COUNTS[:1] * 0 + 1000, tiff()),
    "grey PNG": (COUNTS[:1], pillow("PNG")),
    "colour PNG": (COUNTS[:3], lambda path, x: path.write_bytes(imagecodecs.png_encode(last(x)))),
    "PGM": (COUNTS[:1], pillow("PPM")),
    "PPM": (
        COUNTS[:3],
        lambda path, x: path.write_bytes(b"P6 48 32 65535\n" + last(x).astype(">u2").tobytes()),
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_value_is_read_and_none_is_squeezed(tmp_path, kind):
    bands, write = FILES[kind]
    write(tmp_path / "x", bands)
    np.testing.assert_array_equal(decode_bands(tmp_path / "x")[0], bands)
    with pytest.raises(UserError, match="holds measurements") as refusal:
        decode_image(tmp_path / "x")
    assert not isinstance(refusal.value, CorruptFile)  # Or data.skip_corrupt would drop it.


def test_a_sound_file_is_not_called_damaged_and_a_damaged_one_is(tmp_path):
    path = tmp_path / "x.tif"
    FILES["interleaved"][1](path, COUNTS)
    with pytest.raises(UserError, match="13 bands of uint16"):
        image_size(path)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(CorruptFile, match=r"x\.tif"):
        decode_bands(path)


def test_photographs_in_tiff_stay_photographs(tmp_path):
    colours = COUNTS[:3].astype(np.uint8)
    alpha = np.full((1, 32, 48), 255, np.uint8)
    alpha[:, :20], alpha[:, 20] = 0, 99
    pillow("TIFF")(tmp_path / "cut_out.tif", np.concatenate([colours, alpha]))
    found = decode_image(tmp_path / "cut_out.tif").numpy()
    assert (found[:, :20] == 255).all() and (found[:, 21:] == colours[:, 21:]).all()
    tiff(last, photometric="rgb")(tmp_path / "deep.tif", COUNTS[:3] * 16)
    np.testing.assert_array_equal(decode_image(tmp_path / "deep.tif"), COUNTS[:3] // 16)


def test_orientation_and_no_data_come_from_the_file(tmp_path):
    tags = [(274, "H", 1, 6), (42113, "s", 0, "-9999")]
    tifffile.imwrite(tmp_path / "x.tif", COUNTS[0].astype(np.int16), extratags=tags)
    values, no_data = decode_bands(tmp_path / "x.tif")
    np.testing.assert_array_equal(values[0], np.rot90(COUNTS[0], -1))
    assert no_data == -9999
    pillow("PNG", transparency=7)(tmp_path / "x.png", COUNTS[:1])
    values, no_data = decode_bands(tmp_path / "x.png")
    assert (values.shape, no_data) == ((1, 32, 48), 7)


def test_a_legacy_run_squeezes_as_it_did(tmp_path):
    pillow("PNG")(tmp_path / "x.png", COUNTS[:1])
    with history.following(history.History(is_legacy=True)):
        np.testing.assert_array_equal(decode_image(tmp_path / "x.png", 1), np.rint(COUNTS[:1] / 257))


def test_floats_are_resized_without_rounding():
    bands = torch.from_numpy(COUNTS / 4096).float()
    means = bands.view(13, 16, 2, 24, 2).mean((2, 4))
    torch.testing.assert_close(resize(bands, 16, 24), means)
    torch.testing.assert_close(resized(bands, 16, 24, "box"), means)


def test_a_mask_of_zeros_and_ones_in_sixteen_bits_keeps_its_object(tmp_path):
    pillow("PNG")(tmp_path / "mask.png", COUNTS[:1] % 2)
    np.testing.assert_array_equal(read_mask_file(tmp_path / "mask.png"), COUNTS[0] % 2)
