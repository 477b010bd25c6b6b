import numpy as np
import pytest
import torch
from PIL import Image

from core.data.folders import find_splits, scan_classes, walk
from core.data.images import IMAGE_SUFFIXES, decode_image, resize
from core.errors import UserError


def test_shrinking_averages_over_the_area():
    image = torch.randint(256, (3, 7, 10), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    # Enlarged to a common multiple, each output pixel covers a whole block.
    fine = image.double().repeat_interleave(3, 1).repeat_interleave(4, 2)
    assert (resize(image, 3, 4) - fine.view(3, 3, 7, 4, 10).mean((2, 4))).abs().max() <= 0.5001


def test_enlarging_is_bilinear_with_half_pixel_centres():
    assert resize(torch.tensor([[[0, 100]]], dtype=torch.uint8), 1, 4).tolist() == [[[0, 25, 75, 100]]]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(path := tmp_path / f"deep{suffix}")
    assert decode_image(path).tolist() == [[[0, 100, 255]]] * 3


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise.
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).save(tmp_path / "turned.png", exif=exif)
    assert decode_image(tmp_path / "turned.png", 1).tolist() == [[[4, 1], [5, 2], [6, 3]]]


def test_transparency_is_laid_over_white(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 0], [1, 2, 3, 255]]], np.uint8)).save(tmp_path / "clear.png")
    assert decode_image(tmp_path / "clear.png")[:, 0].T.tolist() == [[255, 255, 255], [1, 2, 3]]


@pytest.mark.parametrize("kept", [0, 5, 400])
def test_a_truncated_image_is_named(tmp_path, kept):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cut\.jpg"):
        decode_image(path)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_walk_is_sorted_follows_links_and_skips_clutter(tmp_path):
    touch(
        tmp_path,
        "in/b/é 1.JPG",
        "in/a.png",
        "in/._a.png",
        "in/Thumbs.db",
        "in/.cache/c.png",
        "in/__MACOSX/a.png",
        "out/z.tif",
    )
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    (tmp_path / "in/b/loop").symlink_to(tmp_path / "in")
    assert list(walk(tmp_path / "in", IMAGE_SUFFIXES)) == ["a.png", "b/é 1.JPG", "link/z.tif"]


def test_splits_by_their_usual_names_even_one_level_down(tmp_path):
    touch(tmp_path, "set/Train/a/1.png", "set/valid/a/1.png")
    assert find_splits(tmp_path) == {"train": tmp_path / "set/Train", "val": tmp_path / "set/valid"}


def test_a_missing_class_shifts_no_label_and_an_unknown_one_is_refused(tmp_path):
    touch(tmp_path, "a/1.png", "c/1.png", "c/2.png")
    files, labels = scan_classes(tmp_path, ["a", "b", "c"], IMAGE_SUFFIXES)
    assert labels.tolist() == [0, 2, 2]
    assert files[2] == tmp_path / "c/2.png"
    with pytest.raises(UserError, match="not among the training classes: c"):
        scan_classes(tmp_path, ["a", "b"], IMAGE_SUFFIXES)
