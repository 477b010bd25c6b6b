"""MNIST's training digits, with noisy labels and a colour whose meaning depends on the environment."""

from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch.nn import functional

from core import rng
from core.data import ArraySource, Data, Spec, augment, history, open_root
from core.errors import UserError
from third_party import idx

_FILE_PATTERNS = ("train-images?idx3-ubyte*", "train-labels?idx1-ubyte*")
_LAYOUT = "  FOLDER/train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not"

_LABEL_FLIP_PROBABILITY = 0.25
_COLOUR_FLIP_PROBABILITIES = (0.2, 0.1, 0.9)  # By environment.
_TEST_ENVIRONMENT = 2


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The "train" and "test" splits, from data.root or else from synthetic digits."""
    count = config.data.synthetic_digits
    if count and not config.data.root:
        splits = coloured_splits(*_synthetic_digits(count), config.seed)
        data = Data(splits, generated=f"synthetic-digits-v1-{count}", layout="synthetic digits")
        return data.limited(config.data.limit)
    root = open_root(config, _LAYOUT, _find_files, unpack=False)
    images, digits = _read_mnist(root)
    is_mnist = idx.is_official("mnist", digits)
    if not (is_mnist or config.data.any_digits):
        history.refuse(
            f"The training labels in {root} are not MNIST's, so the results would not be Colored MNIST's. "
            "Check data.root or, to colour another set, set data.any_digits."
        )
    splits = coloured_splits(images, digits, config.seed)
    layout = f"MNIST in {root}" if is_mnist else f"another set in MNIST's format, in {root}"
    return Data(splits, layout=layout, benchmark=is_mnist).limited(config.data.limit)


def coloured_splits(images: np.ndarray, digits: np.ndarray, seed: int) -> dict[str, ArraySource]:
    """Deals the first five sixths of the digits into two training environments, and keeps the rest for test.

    Args:
        images: uint8 [N, 28, 28].
        digits: [N], from 0 to 9.
        seed: Draws the environments, and which labels and colours are flipped.

    Returns:
        Sources of "image" (uint8 [2, 14, 14], a channel for each colour), "label" and "environment".
    """
    size = len(digits)
    train_size = size - _test_size(size)
    key = rng.key(seed, "colored")
    environment = np.full(size, _TEST_ENVIRONMENT)
    environment[:train_size] = rng.permutation(key, train_size).numpy() % 2

    label_draw, colour_draw = rng.uniform(rng.fold(key, "flips"), (2, size)).numpy()
    label = (digits < 5) ^ (label_draw < _LABEL_FLIP_PROBABILITY)
    colour = label ^ (colour_draw < np.take(_COLOUR_FLIP_PROBABILITIES, environment))
    is_lit = np.stack([~colour, colour], 1)[:, :, None, None]
    image = np.where(is_lit, images[:, None, ::2, ::2], np.uint8(0))

    def source(rows: slice) -> ArraySource:
        return ArraySource(image=image[rows], label=label[rows], environment=environment[rows])

    return {"train": source(slice(train_size)), "test": source(slice(train_size, size))}


def _test_size(size: int) -> int:
    return size // 6


def _find_files(root: Path) -> list[Path]:
    """The images' file and the labels', or nothing if either is missing."""
    matches = [sorted(filter(Path.is_file, root.glob(pattern))) for pattern in _FILE_PATTERNS]
    return [files[0] for files in matches] if all(matches) else []


def _read_mnist(root: Path) -> tuple[np.ndarray, np.ndarray]:
    paths = _find_files(root)
    if not paths:
        raise UserError(f"{root} does not hold MNIST. data.root should be laid out as\n{_LAYOUT}")
    images, digits = (np.concatenate(list(idx.read_chunks(path))) for path in paths)
    are_digits = digits.ndim == 1 and np.isin(digits, range(10)).all()
    if images.shape != (len(digits), 28, 28) or images.dtype != np.uint8 or not are_digits:
        raise UserError(f"{root} should hold uint8 images [N, 28, 28], and a digit for each.")
    return images, digits


def _synthetic_digits(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Enlarged and warped copies of scikit-learn's 8×8 digits, uint8 [count, 28, 28], and their digits."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    # The test set copies other originals than the training set does.
    test_size = _test_size(count)
    test_rows = np.resize(np.arange(300), test_size)
    train_rows = np.resize(np.arange(300, len(digits.target)), count - test_size)
    rows = np.concatenate([train_rows, test_rows])

    small = torch.tensor(digits.images[:, None]).float()  # Values from 0 to 16.
    large = functional.interpolate(small, 20, mode="bilinear") * (255 / 16)
    padded = functional.pad(large, (4, 4, 4, 4))
    warped = augment.warp(padded[rows], rng.key(0, "digits", torch.arange(count)), 0.05)
    return warped[:, 0].byte().numpy(), digits.target[rows]
