"""MNIST's training digits, with noisy labels and a colour whose meaning depends on the environment."""

import struct
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict

from core import rng
from core.data import ArraySource, Data, Spec, augment, open_root
from core.data.cache import cached_folder
from core.errors import UserError
from third_party import idx

_FILES = ("train-images?idx3-ubyte*", "train-labels?idx1-ubyte*")
_LAYOUT = "  FOLDER/train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not"
_LABEL_NOISE, _COLOUR_NOISE = 0.25, (0.2, 0.1, 0.9)  # The last environment is the test.


def _write_synthetic(root: Path, count: int) -> None:
    """Enlarged and warped copies of scikit-learn's 8×8 digits. The last sixth copies digits of its own."""
    from sklearn.datasets import load_digits

    digits, tested = load_digits(), count // 6
    rows = np.concatenate([300 + np.arange(count - tested) % 1497, np.arange(tested) % 300])
    large = torch.nn.functional.interpolate(torch.tensor(digits.images[:, None]).float(), 20, mode="bilinear")
    padded = torch.nn.functional.pad(large * (255 / 16), (4, 4, 4, 4))
    images = augment.warp(padded[rows], rng.key(0, "digits", torch.arange(count)), 0.05)[:, 0].byte().numpy()
    for name, array in (("images-idx3", images), ("labels-idx1", digits.target[rows].astype(np.uint8))):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (root / f"train-{name}-ubyte").write_bytes(header + array.tobytes())


def _find(root: Path) -> list[Path]:
    found = [sorted(filter(Path.is_file, root.glob(pattern))) for pattern in _FILES]
    return [paths[0] for paths in found] if all(found) else []


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The first five sixths are dealt into two training environments. The seed draws labels and colours."""
    count = 0 if config.data.root else config.data.synthetic_digits
    generated = f"synthetic-digits-v1-{count}" if count else ""
    if generated:
        root = cached_folder(config.data.cache_dir, generated, lambda folder: _write_synthetic(folder, count))
    else:
        root = open_root(config, _LAYOUT, _find, unpack=False)
    if not _find(root):
        raise UserError(f"{root} does not hold MNIST. data.root should be laid out as\n{_LAYOUT}")
    images, digits = (np.concatenate(list(idx.read_chunks(path))) for path in _find(root))
    are_digits = digits.ndim == 1 and np.isin(digits, range(10)).all()
    if images.shape != (len(digits), 28, 28) or images.dtype != np.uint8 or not are_digits:
        raise UserError(f"{root} should hold uint8 images [N, 28, 28], and a digit for each.")
    idx.check_set("mnist", digits, root)

    size, trained = len(digits), len(digits) - len(digits) // 6
    key = rng.key(config.seed, "colored")
    environment = np.full(size, 2)
    environment[:trained] = rng.permutation(key, trained).numpy() % 2
    label_draw, colour_draw = rng.uniform(rng.fold(key, "flips"), (2, size)).numpy()
    label = (digits < 5) ^ (label_draw < _LABEL_NOISE)
    colour = label ^ (colour_draw < np.take(_COLOUR_NOISE, environment))
    channels = np.stack([~colour, colour], 1)[:, :, None, None]
    columns = {"image": images[:, None, ::2, ::2] * channels, "label": label, "environment": environment}
    rows = {"train": slice(trained), "test": slice(trained, size)}
    splits = {split: ArraySource(**{name: x[rows[split]] for name, x in columns.items()}) for split in rows}
    return Data(splits, generated=generated, layout=f"MNIST in {root}").limited(config.data.limit)
