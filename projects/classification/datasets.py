"""The standard data sets that come as arrays: where their files are, and how they are read."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import ArraySource, hold_out, open_root
from core.data.cache import cached_arrays
from core.data.download import download
from core.data.folders import numbered
from core.errors import UserError
from third_party import cifar, idx, svhn

Split = tuple[np.ndarray, np.ndarray]
"""uint8 images [n, C, H, W] and labels [n]."""
Loaded = tuple[dict[str, Split], list[str]]
"""The splits, and the class names."""

_DIGITS = numbered(10)
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")
_IDX_FILES = [
    f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]


class Dataset(NamedTuple):
    """A data set's shape, its reader, and the address and MD5 sums of its official files."""

    channels: int
    size: int
    classes: int
    examples: int
    read: Callable[[ConfigDict], Loaded]
    address: str = ""
    checksums: dict[str, str] = {}  # noqa: RUF012


def _locate(config: ConfigDict, names: Sequence[str], folders: Sequence[str] = ()) -> Path:
    """The first of `names` in data.root or one of its `folders`. The last name is the one to download."""
    dataset = DATASETS[config.data.dataset]
    if config.data.download and not config.data.root:
        raise UserError("data.download needs data.root, the folder to download into.")
    layout = "\n".join(
        [f"  FOLDER/{name}" for name in dataset.checksums]
        + ["(packed or unpacked). With --config.data.download=true, missing files are fetched."]
    )

    def find(root: Path) -> Path | None:
        return next(
            filter(Path.is_file, (root / folder / name for folder in ("", *folders) for name in names)), None
        )

    root = Path(config.data.root) if config.data.download else open_root(config, layout, find, unpack=False)
    if path := find(root):
        return path
    if not config.data.download:
        raise UserError(f"{root} has no {names[-1]}. data.root should be laid out as\n{layout}")
    download(dataset.address + names[-1], root / names[-1], dataset.checksums[names[-1]])
    return root / names[-1]


def _digits(config: ConfigDict) -> Loaded:
    from sklearn.datasets import load_digits

    digits = load_digits()
    whole = ArraySource(
        image=np.rint(digits.images[:, None] * (255 / 16)).astype(np.uint8), label=digits.target
    )
    splits = {}
    for name, part in zip(("train", "test"), hold_out(whole, 0.2), strict=True):
        rows = part.read(np.arange(len(part)), None)
        splits[name] = (rows["image"].numpy(), rows["label"].numpy())
    return splits, _DIGITS


def _idx_set(folder: str, classes: list[str]) -> Callable[[ConfigDict], Loaded]:
    def read_file(config: ConfigDict, name: str) -> np.ndarray:
        spellings = (name, name.replace("-idx", ".idx"), f"{name}.gz")
        path = _locate(config, spellings, ("raw", folder, f"{folder}/raw", name))
        array = cached_arrays(
            config.data.cache_dir, "idx", [path], lambda: ({"rows": rows} for rows in idx.read_chunks(path))
        )["rows"]
        rank = 3 if "images" in name else 1
        if array.dtype != np.uint8 or array.ndim != rank:
            raise UserError(
                f"{path} should hold uint8 with {rank} axes, not {array.dtype} {list(array.shape)}."
            )
        return array

    def read(config: ConfigDict) -> Loaded:
        images, labels, test_images, test_labels = (read_file(config, name) for name in _IDX_FILES)
        idx.check_set(config.data.dataset, labels, config.data.root)
        return {"train": (images, labels), "test": (test_images, test_labels)}, classes

    return read


def _cached_split(
    config: ConfigDict, name: str, files: list[Path], parts: Callable[[], Iterator[Split]]
) -> Split:
    arrays = cached_arrays(
        config.data.cache_dir, name, files, lambda: ({"images": x, "labels": y} for x, y in parts())
    )
    return arrays["images"], arrays["labels"]


def _cifar(layout: cifar.Layout) -> Callable[[ConfigDict], Loaded]:
    def read(config: ConfigDict) -> Loaded:
        found = _locate(config, (f"{layout.folder}/{layout.meta}", layout.meta, layout.archive))
        location = found if found.name == layout.archive else found.parent

        def split(name: str) -> Split:
            files = [location / file for file in layout.splits[name]] if location.is_dir() else [location]
            if missing := [file.name for file in files if not file.is_file()]:
                raise UserError(f"{location} lacks {', '.join(missing)}.")
            return _cached_split(
                config,
                f"{config.data.dataset}-{name}",
                files,
                lambda: cifar.read_batches(location, layout, name),
            )

        return {name: split(name) for name in layout.splits}, cifar.read_class_names(location, layout)

    return read


def _svhn(config: ConfigDict) -> Loaded:
    def split(name: str) -> Split:
        path = _locate(config, (f"{name}_32x32.mat",), ("svhn", "SVHN"))
        return _cached_split(config, "svhn", [path], lambda: iter([svhn.read(path)]))

    return {name: split(name) for name in ("train", "test")}, _DIGITS


def _idx_sums(*sums: str) -> dict[str, str]:
    return {f"{name}.gz": md5 for name, md5 in zip(_IDX_FILES, sums, strict=True)}


DATASETS = {
    "digits": Dataset(1, 8, 10, 1438, _digits),
    "mnist": Dataset(
        *(1, 28, 10, 60_000, _idx_set("MNIST", _DIGITS)),
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_sums(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion_mnist": Dataset(
        *(1, 28, 10, 60_000, _idx_set("FashionMNIST", _CLOTHES)),
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_sums(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": Dataset(
        *(3, 32, 10, 50_000, _cifar(cifar.CIFAR10)),
        "https://www.cs.toronto.edu/~kriz/",
        {cifar.CIFAR10.archive: "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": Dataset(
        *(3, 32, 100, 50_000, _cifar(cifar.CIFAR100)),
        "https://www.cs.toronto.edu/~kriz/",
        {cifar.CIFAR100.archive: "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "svhn": Dataset(
        *(3, 32, 10, 73_257, _svhn),
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}
