"""Verification pairs: those that files list, or else those made from people who are not trained on."""

import collections
import functools
import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import rng
from core.data import Screen, identity
from core.data.cache import cached_arrays
from core.data.folders import FileList, files_in, find_splits, subfolders
from core.errors import UserError, suggest
from core.paths import user_path
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import UNKNOWN, Files, PairList, Unpacked, decode_face, person, with_face
from projects.invreg.data.identities import People, allow_pairs
from projects.invreg.data.layout import OTHER_LAYOUTS, descent, pointing_to_scripts
from third_party import insightface, lfw
from third_party.lfw import rfw

_SUFFIXES = (".bin", ".txt", ".csv", ".tsv")
_MOST_GENUINE_PAIRS = 3000  # As many as LFW has.
_MOST_OF_ONE_IDENTITY = 15


def find_groups(names: Iterable[str], chain: Sequence[Path], key: str) -> dict[str, Path]:
    """The pair files that the entries of a config `key` name, by the group that each is reported as."""
    files = {}
    for name in names:
        group, path = _find_group(str(name), chain, key)
        if group in files:
            raise UserError(f"{key} has two files named {group}, which names their results.")
        files[group] = path
    return files


def _find_group(name: str, chain: Sequence[Path], key: str) -> tuple[str, Path]:
    """The group and the file of an entry: a path, or a name in a `descent`, with or without its suffix."""
    for folder in (*chain, Path()):
        wanted = folder / user_path(name)
        for suffix in ("", *_SUFFIXES):
            for path in files_in(wanted.parent, glob.escape(wanted.name + suffix)):
                return path.stem, path
    # RFW's Asian/Asian_pairs.txt answers to Asian, Asian_pairs and upstream's rfw_asian.
    rfw_lists = rfw.pair_lists(chain)
    for group, path in rfw_lists.items():
        if group.lower() == name.lower().removeprefix("rfw_").removesuffix(".txt").removesuffix("_pairs"):
            return name.removesuffix(".txt"), path
    patterns = [f"*{suffix}" for suffix in _SUFFIXES]
    present = [path.stem for folder in chain for path in files_in(folder, *patterns)]
    present += rfw_lists
    raise UserError(
        f"{key}: there is no {name} (.bin or .txt) in {chain[0]}.{suggest(name, present)}\n"
        f"Pair files there: {', '.join(present) or 'none'}. "
        f"Set --config.{key} to names or paths, or to nothing.\n{OTHER_LAYOUTS}"
    )


def likely_pair_files(chain: Sequence[Path]) -> list[Path]:
    """The files in the folders of a `descent` whose names say that they hold pairs."""
    return [path for folder in chain for path in files_in(folder, "*.bin", "*pair*.txt", "*pair*.csv")]


def people_in(lists: Iterable[PairList], folds: Sequence[int], encoding: str) -> set[str]:
    """The people whom some folds of these lists' files name. A .bin file names none."""
    files = [x.file for x in lists if x.file and isinstance(x.store, Files)]
    pairs = [pair for path in files for pair in lfw.read_pairs(path, folds, encoding)]
    return {person(face.person) for pair in pairs for face in (pair.first, pair.second)}


def open_pairs(
    path: Path, options: ConfigDict, images: Path | None = None, folds: Sequence[int] = ()
) -> PairList:
    """Opens a .bin file or a text file of pairs. An image that several pairs use is stored once.

    Args:
        options: The config's `data`.
        images: Where to look for a text file's images, besides the folder that it lies in.
        folds: Which of a text file's folds to take, counted from 1. By default all.
    """
    if not path.is_file():
        raise UserError(f"The pair file {path} does not exist.")
    if path.suffix.lower() != ".bin":
        with pointing_to_scripts():
            return _open_text(path, images, folds, options.encoding)
    if folds:
        raise UserError(f"{path} does not name its folds. Clear data.train_folds, val_folds and test_folds.")
    arrays = cached_arrays(options.cache_dir, "bin-pairs", [path], functools.partial(_unpack_bin, path))
    store = Unpacked(path, arrays["ends"], arrays["hashes"], arrays["content"], arrays["numbers"])
    return PairList(store, np.array(arrays["pairs"]), np.array(arrays["same"]), file=path)


def _unpack_bin(path: Path) -> Iterator[dict[str, np.ndarray]]:
    images, same = insightface.read_bin(path)
    distinct: dict[bytes, int] = {}
    numbers = np.array([distinct.setdefault(image, len(distinct)) for image in images])
    _, first_uses = np.unique(numbers, return_index=True)
    yield {
        "content": np.frombuffer(b"".join(distinct), np.uint8),
        "ends": np.cumsum([len(image) for image in distinct]),
        "hashes": identity.of_contents(distinct),
        "numbers": first_uses,
        "pairs": numbers.reshape(-1, 2),
        "same": same.astype(np.int8),
    }


def _open_text(path: Path, images: Path | None, folds: Sequence[int], encoding: str) -> PairList:
    pairs = lfw.read_pairs(path, folds, encoding)
    files = [file.absolute() for file in lfw.locate(pairs, path, _image_folders(path, images))]
    common = Path(os.path.commonpath([file.parent for file in files]))
    relative = [str(file.relative_to(common)) for file in files]
    names, first_uses, numbers = np.unique(relative, return_index=True, return_inverse=True)
    same = np.array([UNKNOWN if pair.same is None else pair.same for pair in pairs], np.int8)
    named = np.array([face.person for pair in pairs for face in (pair.first, pair.second)], object)
    shown = named[first_uses] if lfw.people_of(pairs) else None
    return PairList(Files(FileList(common, names.tolist())), numbers.reshape(-1, 2), same, shown, path)


def _image_folders(path: Path, images: Path | None) -> list[Path]:
    """Where the images of the text file `path` may be, the likeliest first."""
    given = descent(images) if images else []
    beside = descent(path.parent)
    candidates = rfw.face_folders(path, given)
    for folder in given + beside:  # CALFW and CPLFW have "aligned images".
        candidates += [folder / name for name in subfolders(folder) if name.lower().startswith("aligned")]
    candidates += [(given or beside)[-1], path.with_suffix("")]
    for folder in given + beside:
        splits = find_splits(folder)
        candidates += [splits[split] for split in ("test", "val") if split in splits]
    return candidates + given + beside


def scorable(pair_list: PairList, path: Path, cropper: Cropper, screen: Screen) -> PairList:
    """The pairs of the file `path` whose images pass the screen. They must be labelled, and of both kinds."""
    store, pairs, same, *_ = pair_list
    files = store.files if isinstance(store, Files) else [path]
    is_readable = screen.records("faces", files, len(store), functools.partial(decode_face, store))
    is_kept = (is_readable & with_face(store, cropper, screen))[pairs].all(1)
    if set(same[is_kept].tolist()) != {0, 1}:
        raise UserError(f"To be scored, {path} must label every pair, and have genuine and impostor ones.")
    return pair_list.where(is_kept)


def make_pairs(people: People) -> PairList | None:
    """Up to 3,000 genuine pairs, at most 15 of one identity, each followed by an impostor pair.

    None if the people do not allow both kinds. The keys are fixed, and do not follow the run's seed: runs
    that are to be compared get the same pairs.
    """
    labels, counts = people.labels, people.image_counts()
    if not allow_pairs(counts):
        return None
    rows_by_identity = collections.defaultdict(list)
    for row in rng.permutation(rng.key(0, "faces"), len(labels)).tolist():
        rows_by_identity[labels[row]].append(row)
    candidates: list[tuple[int, int]] = []
    for rows in rows_by_identity.values():
        # With neighbours first, the first few pairs already use many different rows.
        by_gap = (pair for gap in range(1, len(rows)) for pair in zip(rows, rows[gap:], strict=False))
        candidates += itertools.islice(by_gap, _MOST_OF_ONE_IDENTITY)
    chosen = rng.permutation(rng.key(0, "genuine"), len(candidates))[:_MOST_GENUINE_PAIRS].numpy()
    first, second = np.array(candidates)[np.sort(chosen)].T

    # A stranger is drawn uniformly. Sorted by label, the others' rows follow the identity's, and wrap around.
    draws = rng.uniform(rng.key(0, "impostors"), (len(first),)).double().numpy()
    steps = (draws * (len(labels) - counts[labels[first]])).astype(np.int64)
    strangers = np.argsort(labels, kind="stable")[(counts.cumsum()[labels[first]] + steps) % len(labels)]

    in_turn = np.stack([first, second, first, strangers], 1).reshape(-1, 2)
    same = np.tile(np.array([1, 0], np.int8), len(first))
    return PairList(people.store, in_turn, same, np.array(people.names, object)[labels])
