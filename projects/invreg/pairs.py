"""Opens files of verification pairs."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from core.data.cache import cached_arrays
from core.data.folders import FileList, descend, files_in, find_splits, subfolders, unwrapped
from core.errors import UserError, suggest
from core.paths import user_path
from projects.invreg.faces import Files, Packed, PairList
from third_party import insightface, lfw

_SUFFIXES = (".bin", ".txt", ".csv", ".tsv")


def _wrappers(folder: Path) -> list[Path]:
    """Its train/ and images/, unless those are people."""
    names = subfolders(folder)
    found = [path for split, path in find_splits(folder).items() if split == "train"]
    found += [folder / name for wanted in ("train", "images") for name in names if name.lower() == wanted]
    return [path for path in found if subfolders(path) or files_in(path, "train.rec")]


def descent(root: Path) -> list[Path]:
    """`root`, then each folder that only wraps the faces: train/, images/, or the data set's own."""
    chain = [root]
    while not (chain[-1] / "train.rec").is_file():
        inner = _next_folder(chain[-1])
        if any(outer.resolve().is_relative_to(inner.resolve()) for outer in chain):
            break
        chain.append(inner)
    return chain


def _next_folder(outer: Path) -> Path:
    def holds_the_set(folder: Path) -> object:
        return folder != outer and (files_in(folder, "train.rec", "*.bin") or _wrappers(folder))

    inner = next(iter(_wrappers(outer)), None) or descend(outer, holds_the_set)
    return inner if inner != outer else unwrapped(outer)[:2][-1]


def find_pairs(name: str, root: Path, key: str) -> tuple[str, Path]:
    """A group's name in the results, and its file. RFW's own lists answer to names such as rfw_asian too."""
    try:
        path = find_pair_file(name, root, key)
    except UserError:
        groups = {group.lower(): path for group, path in lfw.rfw_lists(descent(root)).items()}
        wanted = name.lower().removeprefix("rfw_").removesuffix(".txt").removesuffix("_pairs")
        if wanted not in groups:
            raise
        return name.removesuffix(".txt"), groups[wanted]
    return path.stem, path


def find_pair_file(name: str, root: Path, key: str) -> Path:
    """The file that an entry of `key` names: a path, or a name under `root`, with or without its suffix."""
    folders = descent(root)
    for wanted in (folder / user_path(name) for folder in (*folders, Path())):
        for suffix in ("", *_SUFFIXES):
            if found := files_in(wanted.parent, glob.escape(wanted.name + suffix)):
                return found[0]
    present = [path.stem for folder in folders for path in files_in(folder, *(f"*{x}" for x in _SUFFIXES))]
    raise UserError(
        f"{key}: there is no {name} (.bin or .txt) in {root}.{suggest(name, present)}\n"
        f"Pair files there: {', '.join(present) or 'none'}. "
        f"Set --config.{key} to names or paths, or to nothing."
    )


def open_pairs(path: Path, cache_dir: str, images: Path | None = None, folds: Sequence[int] = ()) -> PairList:
    """A .bin file, or a text file whose images are in `images` or beside it. An image is stored once."""
    if not path.is_file():
        raise UserError(f"The pair file {path} does not exist.")
    if path.suffix.lower() == ".bin":
        if folds:
            raise UserError(
                f"{path} does not name its folds. Clear data.train_folds, val_folds and test_folds."
            )
        arrays = cached_arrays(cache_dir, "pairs", [path], lambda: _unpack(path))
        store = Packed(path, arrays["content"], arrays["ends"], arrays["numbers"])
        return PairList(store, np.array(arrays["pairs"]), np.array(arrays["same"]))
    pairs = lfw.read_pairs(path, folds)
    tops = [*(descent(images) if images else []), *descent(path.parent)]
    held = [
        folder for top in tops for split, folder in reversed(find_splits(top).items()) if split != "train"
    ]
    folders = [path.with_suffix(""), *held, *tops]
    likeliest = tops[-1] if images is None else descent(images)[-1]
    files = lfw.locate(pairs, path, [*lfw.own_folders(path, tops), likeliest, *folders])
    common = Path(os.path.commonpath([file.absolute().parent for file in files]))
    names, numbers = np.unique(
        [str(file.absolute().relative_to(common)) for file in files], return_inverse=True
    )
    same = np.array([-1 if pair.same is None else pair.same for pair in pairs], np.int8)
    return PairList(Files(FileList(common, names.tolist())), numbers.reshape(-1, 2), same)


def _unpack(path: Path) -> Iterator[dict[str, np.ndarray]]:
    images, same = insightface.read_bin(path)
    distinct: dict[bytes, int] = {}
    places = np.array([distinct.setdefault(image, len(distinct)) for image in images])
    yield {
        "content": np.frombuffer(b"".join(distinct), np.uint8),
        "ends": np.cumsum([len(image) for image in distinct]),
        "numbers": np.unique(places, return_index=True)[1],
        "pairs": places.reshape(-1, 2),
        "same": same.astype(np.int8),
    }
