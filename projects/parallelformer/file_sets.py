"""Reads the data sets that have a file for each clip: raw NTU, NW-UCLA, UTD-MHAD and class folders."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from core.data.folders import FileList, walk
from core.errors import UserError
from projects.parallelformer import detection
from projects.parallelformer.clip_files import parse_clip, read_array
from projects.parallelformer.clips import Clips
from projects.parallelformer.reading import (
    CLASS_NAMES_FILE,
    Arrays,
    Found,
    Reading,
    action_codes,
    cache_rows,
    cached_clips,
    class_count,
    class_names,
    report_omissions,
)
from third_party import kinect_sets, ntu

_log = logging.getLogger(__name__)
_PACKED_LAYOUTS = "\n  or PYSKL's .pkl, or ST-GCN's train_data.npy with train_label.pkl"
EXPECTED_LAYOUTS = {
    "ntu": "  FOLDER/NTU60_XSub.npz (or that file itself), FOLDER/**/S001C001P001R001A001.skeleton"
    + _PACKED_LAYOUTS,
    "nw_ucla": "  FOLDER/**/a01_s01_e00_v01.json, ...",
    "utd_mhad": "  FOLDER/**/a1_s1_t1_skeleton.mat, ...",
    "folder": "  FOLDER/[train/ val/ test/]<class>/*.npy, each [T, V, 3] or [T, M, V, 3]" + _PACKED_LAYOUTS,
}
"""By `data.dataset`, what errors say that `data.root` should hold."""

Labeller: TypeAlias = Callable[[list[str]], tuple[dict[str, np.ndarray], np.ndarray, list[str]]]
"""The files' relative paths → each split's rows, each file's label, and the class names."""


def read_class_folders(reading: Reading, root: Path, label: Labeller) -> Found:
    """The .npy and .skeleton clips under `root`, in the splits and classes that `label` gives them."""
    reading.screen.layout = f"clips in class folders under {root}"
    names = _clip_files(reading, root, {".npy", ".skeleton"})
    reading = reading.with_format(detection.detect_format(reading.clip_format, _sample(root, names), root))
    names = _intact(reading, root, names)
    rows_by_split, labels, classes = label(names)
    splits = _sources(reading, FileList(root, names), labels, rows_by_split)
    return Found(splits, classes, reading.clip_format)


def read_ntu(reading: Reading, root: Path, *, is_synthetic: bool = False) -> Found:
    """NTU's raw .skeleton files under `root`, in the benchmark `reading.split`."""

    def split_and_label(name: str) -> tuple[str, int] | None:
        recording = ntu.Recording.named(name)
        if recording is None:
            raise UserError(
                f"{name} in {root} is not named as NTU's recordings are. Try data.dataset=folder."
            )
        split = recording.part_of(reading.split)
        return None if split is None else (split, recording.action - 1)

    reading = _as_depth_camera(reading)
    splits = _labelled_by_name(reading, root, {".skeleton"}, split_and_label)
    count = class_count(splits)
    if reading.split.startswith("120") and count <= ntu.NTU60_ACTIONS and not is_synthetic:
        _log.warning("data.split is %s, but %s has only NTU-60's actions.", reading.split, root)
    return Found(splits, class_names(root, action_codes(count)), reading.clip_format)


def read_kinect_set(reading: Reading, root: Path) -> Found:
    """The files of Northwestern-UCLA or UTD-MHAD under `root`, in the set's usual splits."""
    if reading.dataset == "nw_ucla":
        split_and_label = kinect_sets.ucla_entry
        classes = list(kinect_sets.UCLA_ACTIONS.values())
    else:
        split_and_label = kinect_sets.utd_entry
        classes = list(kinect_sets.UTD_ACTIONS)
    reading = _as_depth_camera(reading)
    splits = _labelled_by_name(reading, root, {".json", ".mat"}, split_and_label)
    return Found(splits, classes, reading.clip_format)


def _as_depth_camera(reading: Reading) -> Reading:
    """A Kinect's recordings are xyz, so there is nothing to detect."""
    if reading.clip_format.channels:
        return reading
    return reading.with_format(dataclasses.replace(reading.clip_format, channels="xyz"))


def _labelled_by_name(
    reading: Reading,
    root: Path,
    suffixes: Collection[str],
    split_and_label: Callable[[str], tuple[str, int] | None],
) -> dict[str, Clips]:
    """A source for each split. `split_and_label` reads a file's name, or gives None to leave it out."""
    reading.screen.layout = f"{reading.dataset}'s recordings under {root}, labelled by their names"
    split_of = {}
    label_of = {}
    left_out = []
    for name in _clip_files(reading, root, suffixes):
        entry = split_and_label(name.rpartition("/")[2])
        if entry is None:
            left_out.append(name)
        else:
            split_of[name], label_of[name] = entry
    reading.screen.pass_over("files that the benchmark does not have, or lists as incomplete", left_out)

    names = _intact(reading, root, list(split_of))
    labels = np.array([label_of[name] for name in names])
    splits = np.array([split_of[name] for name in names])
    rows_by_split = {split: np.flatnonzero(splits == split) for split in ("train", "test") if split in splits}
    return _sources(reading, FileList(root, names), labels, rows_by_split)


def _clip_files(reading: Reading, root: Path, suffixes: Collection[str]) -> list[str]:
    """The relative paths of the files with these suffixes. The others are reported."""
    others: list[str] = []
    names = list(walk(root, suffixes, others=others))
    unused = [path for path in others if not path.endswith(f"/{CLASS_NAMES_FILE}")]
    reading.screen.pass_over("files that are no clips", unused)
    return names


def _sample(root: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Evenly spaced ones of the .npy files. A .skeleton file leaves nothing to detect."""
    array_names = [name for name in names if name.lower().endswith(".npy")]
    stride = max(1, len(array_names) // detection.SAMPLE_SIZE)
    arrays = []
    for name in array_names[::stride]:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            arrays.append(read_array(root / name))
    return arrays


def _intact(reading: Reading, root: Path, names: list[str]) -> list[str]:
    """The files, without the corrupt ones if `data.skip_corrupt` is set."""
    if not names:
        raise UserError(
            f"{root} has no {reading.dataset} clips. Lay it out as\n{EXPECTED_LAYOUTS[reading.dataset]}"
        )
    read = functools.partial(parse_clip, clip_format=reading.clip_format)
    is_intact = reading.screen.files(f"clips-{reading.clip_format.cache_key}", FileList(root, names), read)
    return list(itertools.compress(names, is_intact))


def _sources(
    reading: Reading, files: FileList, labels: np.ndarray, rows_by_split: dict[str, np.ndarray]
) -> dict[str, Clips]:
    """Converts the files into the cache, and makes a source of each split's rows."""

    def convert_all() -> Iterator[Arrays]:
        _log.info("Converting %s clips, once.", f"{len(files):,}")
        for file in files:
            yield cache_rows(parse_clip(file, reading.clip_format))

    arrays = cached_clips(reading, "clips", files, convert_all)
    all_clips = Clips(
        arrays["frames"], arrays["bounds"], labels, files, np.arange(len(files)), reading.cropping
    )
    report_omissions(reading.screen, arrays["omitted"], all_clips.name, reading.clip_format.bodies)
    return {split: all_clips.only(rows) for split, rows in rows_by_split.items()}
