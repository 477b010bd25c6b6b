"""Reads the data sets whose clips are all in a few packed files."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from core.data import history
from core.data.cache import cached_folder, stamp
from core.data.folders import descend, files_in, numbered
from core.data.packed import origin
from core.errors import UserError, abridge
from projects.parallelformer import packed_files
from projects.parallelformer.data import benchmarks
from projects.parallelformer.data.detection import SAMPLE_SIZE
from projects.parallelformer.data.reading import CLASS_NAMES_FILE, Found, Reading, action_codes, class_names
from projects.parallelformer.data.source import Clips
from projects.parallelformer.file_sets import SUFFIXES
from projects.parallelformer.packed_parts import Part, read_parts
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import NO_LABEL, PYSKL_AXES, Annotations, Clip, StgcnFiles


def read_packed(reading: Reading, root: Path) -> Found | None:
    """The packed data set that `root` is or holds; None if its clips are files of their own."""
    if root.is_file():
        return _read_npz(reading, root) if packed_files.is_npz(root) else _read_pyskl(reading, [root])

    dataset = reading.options.dataset
    has_clip_files = packed_files.has_clip_files(root, SUFFIXES[dataset])
    if not has_clip_files:
        root = descend(root, packed_files.packed_files_in)
    # A prepared file wins over the raw NTU recordings that it was made from.
    may_be_npz = dataset == "ntu" or not has_clip_files
    if may_be_npz and (npz := benchmarks.choose_npz(root, reading.options.split)):
        _report_other_files(reading, root, [npz])
        return _read_npz(reading, npz)
    if has_clip_files:
        return None
    if stgcn_parts := skeleton_sets.find_stgcn(root):
        return _read_stgcn(reading, root, stgcn_parts)
    if pickles := skeleton_sets.find_pickles(root):
        _report_other_files(reading, root, pickles)
        return _read_pyskl(reading, pickles)
    return None


def _read_npz(reading: Reading, path: Path) -> Found:
    reading.screen.layout = f"the arrays x_train, y_train, x_test and y_test of {path}"
    reading = reading.detecting(_sample(packed_files.all_clips(path)), path)
    parts = {
        split: Part(f"x_{split}", [path], functools.partial(packed_files.npz_clips, path, split))
        for split in ("train", "test")
    }
    splits = read_parts(reading, parts)
    reading.screen.pass_over("arrays of the .npz file", ntu.other_arrays(path))
    reading.screen.benchmark = benchmarks.is_benchmark(reading.options, path, splits)

    # One-hot labels count from 0, and tell of the classes that no clip has.
    one_hot_width = ntu.one_hot_width(path)
    if one_hot_width and reading.options.first_label == 1:
        raise UserError(f"{path} has one-hot labels, so data.first_label must be 0.")
    codes = action_codes(one_hot_width or _class_count(reading, splits))
    classes = class_names(path.parent, codes, reading.options.encoding)
    return Found(splits, classes, reading.clip_format, as_stored=True)


def _read_stgcn(reading: Reading, root: Path, files_of: dict[str, StgcnFiles]) -> Found:
    parts = {
        split: Part(name, files_of[name], functools.partial(skeleton_sets.read_stgcn, *files_of[name]))
        for split, name in benchmarks.choose_parts(list(files_of), reading.options, root).items()
    }
    _report_other_files(reading, root, [file for part in parts.values() for file in part.files])
    reading = reading.detecting(_sample(next(iter(parts.values())).read()), root, skeleton_sets.STGCN_AXES)
    return _read_named_clips(reading, "ST-GCN's arrays and labels", root, parts)


def _read_pyskl(reading: Reading, files: list[Path]) -> Found:
    load = functools.cache(skeleton_sets.read_pyskl)
    indexes = {path: _index_of(path, load, reading.options.cache_dir) for path in files}
    where = files[0] if len(files) == 1 else files[0].parent
    if len(files) > 1 and any(index["lists"] for index in indexes.values()):
        raise UserError(f"{where} has {abridge([path.name for path in files])}. Give one as data.root.")

    def clips_of(path: Path, part: str) -> list[Clip]:
        return load(path).in_split(part) if indexes[path]["lists"] else load(path).clips

    # A pickle without lists is one, which has the file's name.
    file_of = {part: path for path in files for part in indexes[path]["lists"] or [path.stem]}
    chosen = benchmarks.choose_parts(list(file_of), reading.options, where)
    parts = {
        split: Part(name, [file_of[name]], functools.partial(clips_of, file_of[name], name))
        for split, name in chosen.items()
    }
    for path, index in indexes.items():
        lists = index["lists"] or {path.stem: index["names"]}
        stored = set(index["names"])
        listed = {name for part in chosen.values() for name in lists.get(part, ())}
        reading.screen.pass_over(
            "clips outside the chosen splits", sorted(stored - listed), "See data.parts."
        )
        reading.screen.pass_over("names in the splits that no clip has", sorted(listed - stored))

    sample = indexes[next(iter(parts.values())).files[0]]["sample"]
    return _read_named_clips(reading.detecting(sample, where, PYSKL_AXES), "the annotations", where, parts)


def _index_of(path: Path, load: Callable[[Path], Annotations], cache_dir: str) -> dict[str, Any]:
    """A pickle's clips' "names", its "lists" of those, and a "sample". It is then loaded only once."""

    def write(folder: Path) -> None:
        clips, lists = load(path)
        sample = clips[:: max(1, len(clips) // SAMPLE_SIZE)]
        np.savez(folder / "sample.npz", *(clip.joints for clip in sample))
        has_scores = any(clip.has_confidence for clip in sample)
        facts = {"names": [clip.name for clip in clips], "lists": lists, "has_scores": has_scores}
        (folder / "facts.json").write_text(json.dumps(facts))

    folder = cached_folder(cache_dir, f"pickle-facts-{stamp([path])}", write)
    facts = json.loads((folder / "facts.json").read_text())
    with np.load(folder / "sample.npz") as arrays:
        sample = [Clip("", joints, NO_LABEL, PYSKL_AXES, facts["has_scores"]) for joints in arrays.values()]
    return facts | {"sample": sample}


def _read_named_clips(reading: Reading, kind: str, where: Path, parts: dict[str, Part]) -> Found:
    """The end of reading ST-GCN's and PYSKL's layouts, in which clips have names and labels are numbers."""
    origins = ", ".join(f"{split} from {part.name}" for split, part in parts.items())
    reading.screen.layout = f"{kind} in {where}: {origins}"
    splits = read_parts(reading, parts)
    reading.screen.benchmark = benchmarks.is_benchmark(reading.options, where, splits)
    count = _class_count(reading, splits)
    default_names = action_codes(count) if reading.options.dataset == "ntu" else numbered(count)
    classes = class_names(where.parent if where.is_file() else where, default_names, reading.options.encoding)
    return Found(splits, classes, reading.clip_format, has_splits=list(parts) != ["train"])


def _class_count(reading: Reading, splits: dict[str, Clips]) -> int:
    """One more than the largest label, unless it is unclear which label is the first."""
    labels = np.concatenate([clips.labels for clips in splits.values()])
    if reading.options.first_label < 0 and 0 not in labels and 1 in labels:
        history.refuse("No clip has the label 0. Set data.first_label to 1 or 0, whichever they count from.")
    return 1 + int(labels.max())


def _report_other_files(reading: Reading, root: Path, used: Sequence[Path]) -> None:
    others = [path for path in files_in(root, "*") if path not in used and path.name != CLASS_NAMES_FILE]
    reading.screen.pass_over("files beside the set", [origin(path) for path in others])


def _sample(clips: Iterable[Clip]) -> list[Clip]:
    return list(itertools.islice(clips, SAMPLE_SIZE))
