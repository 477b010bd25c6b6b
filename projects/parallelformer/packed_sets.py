"""Reads the data sets whose clips are all in a few packed files."""

import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.data.cache import cached_folder, stamp
from core.data.folders import descend, files_in, numbered
from core.data.packed import origin
from core.errors import UserError, abridge
from projects.parallelformer import detection, packed_files, packed_splits
from projects.parallelformer.clips import Clips
from projects.parallelformer.packed_parts import Part, read_parts
from projects.parallelformer.reading import (
    CLASS_NAMES_FILE,
    Found,
    Reading,
    action_codes,
    class_count,
    class_names,
)
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import Annotations, Clip, StgcnFiles

_log = logging.getLogger(__name__)


def read_packed(reading: Reading, root: Path) -> Found | None:
    """The packed data set that `root` is or holds; None if its clips are files of their own."""
    if root.is_file():
        return _read_npz(reading, root) if packed_files.is_npz(root) else _read_pyskl(reading, [root])

    is_ntu = reading.dataset == "ntu"
    has_clip_files = packed_files.has_clip_files(root, {".skeleton"} if is_ntu else {".npy", ".skeleton"})
    if not has_clip_files:
        root = descend(root, packed_files.packed_files_in)
    # A prepared file wins over the raw NTU recordings that it was made from.
    npz = packed_splits.choose_npz(root, reading.split) if is_ntu or not has_clip_files else None
    if npz is not None:
        _report_other_files(reading, root, [npz])
        return _read_npz(reading, npz)
    if has_clip_files:
        return None

    stgcn_parts = skeleton_sets.find_stgcn(root)
    if stgcn_parts:
        return _read_stgcn(reading, root, stgcn_parts)
    pickles = skeleton_sets.find_pickles(root)
    if pickles:
        _report_other_files(reading, root, pickles)
        return _read_pyskl(reading, pickles)
    return None


def _read_npz(reading: Reading, path: Path) -> Found:
    reading.screen.layout = f"the arrays x_train, y_train, x_test and y_test of {path}"
    packed_splits.warn_if_named_for_another_benchmark(path, reading.split)
    sample = _sample(packed_files.all_clips(path))
    reading = reading.with_format(detection.detect_format(reading.clip_format, sample, path))
    parts = {
        split: Part(f"x_{split}", [path], functools.partial(packed_files.npz_clips, path, split))
        for split in ("train", "test")
    }
    splits = read_parts(reading, parts)
    reading.screen.pass_over("arrays of the .npz file", ntu.other_arrays(path))

    # One-hot labels count from 0, and tell of the classes that no clip has.
    one_hot_width = ntu.one_hot_width(path)
    if one_hot_width == 0:
        _warn_if_labels_start_at_one(reading, splits)
    elif reading.first_label != 0:
        raise UserError(f"{path} has one-hot labels, so data.first_label must be 0.")
    classes = class_names(path.parent, action_codes(max(one_hot_width, class_count(splits))))
    return Found(splits, classes, reading.clip_format, as_stored=True)


def _read_stgcn(reading: Reading, root: Path, files_by_part: dict[str, StgcnFiles]) -> Found:
    packed_splits.warn_if_named_for_another_benchmark(root, reading.split)
    parts = {}
    for split, name in packed_splits.choose_parts(
        list(files_by_part), reading.parts, reading.split, root
    ).items():
        files = files_by_part[name]
        parts[split] = Part(
            name, files, functools.partial(skeleton_sets.read_stgcn, files.array, files.labels)
        )
    reading.screen.layout = f"ST-GCN's arrays and labels in {root}: {_describe(parts)}"
    _report_other_files(reading, root, [file for part in parts.values() for file in part.files])

    sample = _sample(next(iter(parts.values())).read())
    clip_format = detection.detect_format(reading.clip_format, sample, root, skeleton_sets.STGCN_AXES)
    return _read_named_clips(reading.with_format(clip_format), root, parts)


class _PickleIndex(NamedTuple):
    """What is cached about a PYSKL pickle, so that it is loaded only when its clips are converted.

    Attributes:
        names: Those of all its clips.
        parts: The names in each of its lists. A pickle without lists is one, which has the file's name.
        has_lists: Whether the pickle has lists of its own.
        has_scores: Whether its joints are 2-D, with a confidence.
        sample: A few clips [T, M, V, C].
    """

    names: list[str]
    parts: dict[str, list[str]]
    has_lists: bool
    has_scores: bool
    sample: list[np.ndarray]


def _read_pyskl(reading: Reading, files: list[Path]) -> Found:
    load = functools.cache(skeleton_sets.read_pyskl)
    indexes = {path: _index_of(path, load, reading.cache_dir) for path in files}
    folder = files[0].parent
    if len(files) > 1 and any(index.has_lists for index in indexes.values()):
        raise UserError(f"{folder} has {abridge([path.name for path in files])}. Give one as data.root.")

    def clips_of(path: Path, part: str) -> list[Clip]:
        return load(path).in_split(part) if indexes[path].has_lists else load(path).clips

    file_of = {part: path for path in files for part in indexes[path].parts}
    where = files[0] if len(files) == 1 else folder
    parts = {}
    for split, name in packed_splits.choose_parts(list(file_of), reading.parts, reading.split, where).items():
        parts[split] = Part(name, [file_of[name]], functools.partial(clips_of, file_of[name], name))
    reading.screen.layout = f"the annotations in {where}: {_describe(parts)}"
    for index in indexes.values():
        _report_unmatched_names(reading, index, [part.name for part in parts.values()])

    first = indexes[next(iter(parts.values())).files[0]]
    clip_format = dataclasses.replace(reading.clip_format, usual_axes=skeleton_sets.PYSKL_AXES)
    clip_format = detection.detect_channels(clip_format, first.sample, where, has_scores=first.has_scores)
    return _read_named_clips(reading.with_format(clip_format), folder, parts)


def _index_of(path: Path, load: Callable[[Path], Annotations], cache_dir: str) -> _PickleIndex:
    def write(folder: Path) -> None:
        clips, lists = load(path)
        sample = clips[:: max(1, len(clips) // detection.SAMPLE_SIZE)]
        np.savez(folder / "sample.npz", *(clip.joints.swapaxes(0, 1) for clip in sample))
        facts = {
            "names": [clip.name for clip in clips],
            "lists": lists,
            "has_scores": any(clip.has_confidence for clip in sample),
        }
        (folder / "facts.json").write_text(json.dumps(facts))

    folder = cached_folder(cache_dir, f"pickle-index-{stamp([path])}", write)
    facts = json.loads((folder / "facts.json").read_text())
    with np.load(folder / "sample.npz") as arrays:
        sample = list(arrays.values())
    return _PickleIndex(
        names=facts["names"],
        parts=facts["lists"] or {path.stem: facts["names"]},
        has_lists=bool(facts["lists"]),
        has_scores=facts["has_scores"],
        sample=sample,
    )


def _report_unmatched_names(reading: Reading, index: _PickleIndex, chosen_parts: Sequence[str]) -> None:
    stored = set(index.names)
    listed: set[str] = set()
    for part in chosen_parts:
        listed.update(index.parts.get(part, ()))
    reading.screen.pass_over("clips outside the chosen splits", sorted(stored - listed), "See data.parts.")
    reading.screen.pass_over("names in the splits that no clip has", sorted(listed - stored))


def _read_named_clips(reading: Reading, folder: Path, parts: dict[str, Part]) -> Found:
    """The end of reading ST-GCN's and PYSKL's layouts, in which clips have names and labels are numbers."""
    splits = read_parts(reading, parts)
    packed_splits.warn_of_shared_names(splits)
    _warn_if_labels_start_at_one(reading, splits)
    if reading.dataset == "ntu" and not reading.parts:
        packed_splits.warn_of_misplaced_recordings(splits, reading.split)
    count = class_count(splits)
    default_names = action_codes(count) if reading.dataset == "ntu" else numbered(count)
    return Found(splits, class_names(folder, default_names), reading.clip_format)


def _warn_if_labels_start_at_one(reading: Reading, splits: dict[str, Clips]) -> None:
    labels = np.concatenate([clips.labels for clips in splits.values()])
    if reading.first_label == 0 and 0 not in labels and 1 in labels:
        _log.warning("No clip has the label 0. If the labels count from 1, set data.first_label=1.")


def _report_other_files(reading: Reading, root: Path, used: Sequence[Path]) -> None:
    others = [path for path in files_in(root, "*") if path not in used and path.name != CLASS_NAMES_FILE]
    reading.screen.pass_over("files beside the set", [origin(path) for path in others])


def _sample(clips: Iterable[Clip]) -> list[np.ndarray]:
    return [clip.joints for clip in itertools.islice(clips, detection.SAMPLE_SIZE)]


def _describe(parts: dict[str, Part]) -> str:
    return ", ".join(f"{split} from {part.name}" for split, part in parts.items())
