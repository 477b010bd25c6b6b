"""The standard data sets that come as arrays: where their files are, and how they are read."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import history
from core.data.cache import cached_arrays
from core.data.folders import numbered
from core.data.source import random_rows
from core.datasets.download import download
from core.datasets.roots import open_root
from core.errors import UserError, abridge
from core.paths import user_path
from third_party import cifar, idx, svhn

_DIGITS = numbered(10)
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")
Split = tuple[np.ndarray, np.ndarray]
"""uint8 images [n, C, H, W], or [n, H, W] if they are grey, and labels [n]."""
Found = tuple[dict[str, Split], list[str]]
"""The splits "train" and "test", and the class names."""


class Dataset(NamedTuple):
    """A standard set.

    Attributes:
        size: The side of its images, in pixels.
        examples: The size of its training split.
        address: The URL of the folder with its official files.
        checksums: Their MD5 sums, by name.
    """

    channels: int
    size: int
    classes: int
    examples: int
    read: Callable[[ConfigDict], Found]
    address: str = ""
    checksums: Mapping[str, str] = {}


def read_dataset(config: ConfigDict, known: list[str]) -> Found:
    """The checked splits and the classes of `data.dataset`, in the order of any weights' `known` classes."""
    name = config.data.dataset
    splits, classes = DATASETS[name].read(config)
    for split, (images, labels) in splits.items():
        place = f"The {split} split of {name} in {config.data.root}"
        if len(images) != len(labels):
            raise UserError(f"{place} has {len(images)} images but {len(labels)} labels.")
        wrong = np.flatnonzero((labels < 0) | (labels >= len(classes)))
        if len(wrong):
            raise UserError(
                f"{place} has {len(classes)} classes, but record {wrong[0]} has the label {labels[wrong[0]]}."
            )
    if len({images.shape[1:] for images, _ in splits.values()}) > 1:
        raise UserError(f"The splits of {name} in {config.data.root} have images of different shapes.")
    order = _order_of_weights(known, classes, config)
    if order != classes:
        new_labels = np.array([order.index(name) for name in classes])
        splits = {split: (images, new_labels[labels]) for split, (images, labels) in splits.items()}
    return splits, order


def _order_of_weights(known: list[str], classes: list[str], config: ConfigDict) -> list[str]:
    """A standard set's classes, in the order of any weights' outputs. Mere numbers are the set's own."""
    given = [str(name) for name in config.data.class_order]
    is_sorted = given == ["sorted"]
    if given and not is_sorted and sorted(given) != sorted(classes):
        raise UserError(f"data.class_order must be sorted, or name each of these once: {', '.join(classes)}.")
    for order in (given, known):
        if sorted(order) == sorted(classes):
            return order
    if known != numbered(len(known)):
        history.refuse(
            f"The weights' classes are {abridge(known)}, and the data's {abridge(classes)}.\n"
            "Name the data's in the order of the weights' in data.class_order."
        )
    return sorted(classes) if is_sorted else classes


def _locate(config: ConfigDict, names: Sequence[str], folders: Sequence[str] = ()) -> Path:
    """The first of `names` in the root or one of its `folders`. The last name is the one to download."""
    dataset = DATASETS[config.data.dataset]
    official = names[-1]

    def find(root: Path) -> Path | None:
        candidates = (root / folder / name for folder in ("", *folders) for name in names)
        return next(filter(Path.is_file, candidates), None)

    if config.data.download:
        if not config.data.root:
            raise UserError("data.download needs data.root, the folder to download into.")
        root = user_path(config.data.root)
        path = find(root)
        if path is None:
            path = root / official
            download(dataset.address + official, path, dataset.checksums[official])
        return path

    layout = "".join(f"  FOLDER/{name}\n" for name in dataset.checksums)
    layout += "(packed or unpacked). With --config.data.download=true, missing files are fetched."
    root = open_root(config, layout, find, unpack=False)
    path = find(root)
    if path is None:
        raise UserError(f"{root} has no {official}. data.root should be laid out as\n{layout}")
    return path


def _read_digits(config: ConfigDict) -> Found:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images[:, None] * (255 / 16)).astype(np.uint8)  # From values of 0 to 16.
    is_test = random_rows(len(images), round(0.2 * len(images)), "hold out")
    parts = {"train": ~is_test, "test": is_test}
    return {name: (images[rows], digits.target[rows]) for name, rows in parts.items()}, _DIGITS


def _read_idx_set(torchvision_folder: str, classes: list[str], config: ConfigDict) -> Found:
    def read_array(file: str, axes: int) -> np.ndarray:
        spellings = (file, file.replace("-idx", ".idx"), f"{file}.gz")
        folders = ("raw", torchvision_folder, f"{torchvision_folder}/raw", file)
        path = _locate(config, spellings, folders)

        def chunks() -> Iterator[dict[str, np.ndarray]]:
            return ({"rows": rows} for rows in idx.read_chunks(path))

        array = cached_arrays(config.data.cache_dir, "idx", [path], chunks)["rows"]
        if array.dtype != np.uint8 or array.ndim != axes:
            found = f"{array.dtype} {list(array.shape)}"
            raise UserError(f"{path} should hold uint8 with {axes} axes, not {found}.")
        return array

    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images = read_array(f"{prefix}-images-idx3-ubyte", axes=3)
        labels = read_array(f"{prefix}-labels-idx1-ubyte", axes=1)
        splits[split] = images, labels
    idx.check_set(config.data.dataset, splits["train"][1], config.data.root)
    return splits, classes


def _read_cifar(layout: cifar.Layout, config: ConfigDict) -> Found:
    found = _locate(config, (f"{layout.folder}/{layout.meta}", layout.meta, layout.archive))
    is_packed = found.name == layout.archive
    location = found if is_packed else found.parent

    splits = {}
    for split, names in layout.splits.items():
        files = [location] if is_packed else [location / name for name in names]
        missing = [file.name for file in files if not file.is_file()]
        if missing:
            raise UserError(f"{location} lacks {', '.join(missing)}.")
        batches = functools.partial(cifar.read_batches, location, layout, split)
        splits[split] = _cached(config, f"{config.data.dataset}-{split}", files, batches)
    return splits, cifar.read_class_names(location, layout)


def _read_svhn(config: ConfigDict) -> Found:
    def read_split(split: str) -> Split:
        path = _locate(config, [f"{split}_32x32.mat"], ("svhn", "SVHN"))
        return _cached(config, "svhn", [path], lambda: [svhn.read(path)])

    return {"train": read_split("train"), "test": read_split("test")}, _DIGITS


def _cached(config: ConfigDict, name: str, files: list[Path], read: Callable[[], Iterable[Split]]) -> Split:
    """The batches that `read` takes from the files, joined and mapped from the data cache."""

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        return ({"images": images, "labels": labels} for images, labels in read())

    arrays = cached_arrays(config.data.cache_dir, name, files, chunks)
    return arrays["images"], arrays["labels"]


_MNIST = Dataset(
    channels=1,
    size=28,
    classes=10,
    examples=60_000,
    read=functools.partial(_read_idx_set, "MNIST", _DIGITS),
    address="https://ossci-datasets.s3.amazonaws.com/mnist/",
    checksums={
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
)


def _cifar_set(layout: cifar.Layout, classes: int, md5: str) -> Dataset:
    return Dataset(
        channels=3,
        size=32,
        classes=classes,
        examples=50_000,
        read=functools.partial(_read_cifar, layout),
        address="https://www.cs.toronto.edu/~kriz/",
        checksums={layout.archive: md5},
    )


DATASETS = {
    "digits": Dataset(channels=1, size=8, classes=10, examples=1438, read=_read_digits),
    "mnist": _MNIST,
    "fashion_mnist": _MNIST._replace(
        read=functools.partial(_read_idx_set, "FashionMNIST", _CLOTHES),
        address="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        checksums={
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": _cifar_set(cifar.CIFAR10, classes=10, md5="c58f30108f718f92721af3b95e74349a"),
    "cifar100": _cifar_set(cifar.CIFAR100, classes=100, md5="eb9058c3a382ffc7106e4002c42a8d85"),
    "svhn": Dataset(
        channels=3,
        size=32,
        classes=10,
        examples=73_257,
        read=_read_svhn,
        address="http://ufldl.stanford.edu/housenumbers/",
        checksums={
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}
