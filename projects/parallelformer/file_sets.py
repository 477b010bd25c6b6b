"""Reads the data sets that have a file for each clip: a user's own, raw NTU, NW-UCLA and UTD-MHAD."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import history
from core.data.folders import FileList
from core.datasets import Manifest, by_folder, by_table, read_manifest, scanning
from core.datasets.manifest import SPLITS
from core.errors import UserError, abridge
from projects.parallelformer.data.axes import OTHER_LAYOUTS, USUAL_BODIES
from projects.parallelformer.data.clip_files import parse_clip, read_array
from projects.parallelformer.data.detection import SAMPLE_SIZE
from projects.parallelformer.data.reading import (
    CLASS_NAMES_FILE,
    Arrays,
    Found,
    Reading,
    action_codes,
    cache_rows,
    class_names,
    report_omissions,
)
from projects.parallelformer.data.source import Clips
from third_party import kinect_sets, ntu
from third_party.skeleton_sets import NO_LABEL, Clip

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
SUFFIXES = {"ntu": {".skeleton"}, "nw_ucla": {".json"}, "utd_mhad": {".mat"}, "folder": {".npy", ".skeleton"}}


def read_files(reading: Reading, root: Path, known: Sequence[str], *, needs_labels: bool) -> Found:
    """The clips under `root`. `known` are the classes of any trained weights."""
    options = reading.options
    scan = scanning.scan(root, SUFFIXES[options.dataset], [*options.ignore, CLASS_NAMES_FILE])
    if not scan.files:
        others = f", but {abridge(scan.others)}" if scan.others else ""
        raise UserError(
            f"{root} has no clips for data.dataset={options.dataset}{others}. Lay it out as\n"
            f"{EXPECTED_LAYOUTS[options.dataset]}\n{OTHER_LAYOUTS}"
        )
    if options.dataset != "folder" and not options.table:
        manifest = _benchmark(reading, scan)
    else:
        manifest = _listed(reading, scan, known, needs_labels)
    return _converted(_with_format(reading, manifest.files), manifest)


def _listed(reading: Reading, scan: scanning.Scan, known: Sequence[str], needs_labels: bool) -> Manifest:
    """The clips as their folders or a table label them."""
    options, root, suffixes = reading.options, scan.files.root, SUFFIXES[reading.options.dataset]
    is_legacy = history.current().is_legacy
    if is_legacy:  # It read no tables, and its fingerprint covers a split without labels too.
        scan = scan._replace(others=[])
    has_table = options.table or any(name.lower().endswith(by_table.SUFFIXES) for name in scan.others)
    folders = [folder.split("/") for folder in scan.folders]
    # Pretraining may have a folder for each subject or batch.
    if not (needs_labels or has_table or is_legacy) and by_folder.are_no_classes(folders):
        lenient = ConfigDict(options.to_dict() | {"any_class_name": True, "label_level": 1})
        manifest = read_manifest(lenient, root, suffixes, reading.screen, scan=scan)
        return dataclasses.replace(manifest, labels=np.full(len(manifest), NO_LABEL), classes=[])
    keep = is_legacy or not needs_labels
    manifest = read_manifest(options, root, suffixes, reading.screen, known, scan=scan, keep_unlabelled=keep)
    if manifest.labels.ndim > 1:
        raise UserError(f"The table of {root} gives a clip several labels. Set data.multi_label=false.")
    return manifest


def _benchmark(reading: Reading, scan: scanning.Scan) -> Manifest:
    """A published set, whose files' names give their splits and labels."""
    options, screen, root = reading.options, reading.screen, scan.files.root
    screen.layout = f"{options.dataset}'s recordings under {root}, labelled by their names"
    screen.benchmark = True
    if options.dataset == "nw_ucla":
        entries = [kinect_sets.ucla_entry(file.name) for file in scan.files]
        classes = list(kinect_sets.UCLA_ACTIONS.values())
    elif options.dataset == "utd_mhad":
        entries = [kinect_sets.utd_entry(file.name) for file in scan.files]
        classes = list(kinect_sets.UTD_ACTIONS)
    else:
        entries = [_ntu_entry(options.split, file.name) for file in scan.files]
        classes = []
    is_used = np.array([entry is not None for entry in entries])
    if not is_used.any():
        raise UserError(f"{root} has no clips of the benchmark, but {abridge(list(scan.files.names()))}.")
    left_out = scan.files.where(~is_used).names()
    screen.pass_over("files that the benchmark does not have, or lists as incomplete", left_out)
    screen.pass_over("files that are no clips", (f"{root}/{name}" for name in scan.others))
    splits, labels = np.array([(SPLITS.index(split), label) for split, label in filter(None, entries)]).T
    classes = classes or class_names(root, action_codes(1 + labels.max()), options.encoding)
    return Manifest(scan.files.where(is_used), labels, classes, splits)


def _ntu_entry(benchmark: str, name: str) -> tuple[str, int] | None:
    recording = ntu.Recording.named(name)
    if recording is None:
        raise UserError(f"{name} is not named as NTU's recordings are. Try data.dataset=folder.")
    split = recording.part_of(benchmark)
    return None if split is None else (split, recording.action - 1)


def _with_format(reading: Reading, files: FileList) -> Reading:
    """Detects the format from evenly spaced .npy files. The others are a Kinect's, and leave nothing open."""
    arrays = [name for name in files.names() if name.lower().endswith(".npy")]
    sample = []
    for name in arrays[:: max(1, len(arrays) // SAMPLE_SIZE)]:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            sample.append(Clip(name, read_array(files.root / name), NO_LABEL))
    if not reading.clip_format.bodies and any(name.lower().endswith(".skeleton") for name in files.names()):
        with_two_actors = dataclasses.replace(reading.clip_format, bodies=USUAL_BODIES)
        reading = dataclasses.replace(reading, clip_format=with_two_actors)
    return reading.detecting(sample, files.root)


def _converted(reading: Reading, manifest: Manifest) -> Found:
    """Converts the files into the cache, and makes a source of each split."""
    read = functools.partial(parse_clip, clip_format=reading.clip_format)
    is_intact = reading.screen.files(f"clips-{reading.clip_format.cache_key}", manifest.files, read)
    manifest = manifest.where(is_intact)
    files = manifest.files

    def convert_all() -> Iterator[Arrays]:
        _log.info("Converting %s clips, once.", f"{len(files):,}")
        return (cache_rows(read(file)) for file in files)

    arrays = reading.cached("clips", files, convert_all)
    rows = np.arange(len(files))
    clips = Clips(
        arrays["frames"], arrays["bounds"], manifest.labels, files, rows, reading.cropping, manifest.groups
    )
    report_omissions(reading.screen, arrays["omitted"], clips.name, reading.clip_format)
    splits = {split: clips.only(rows) for split, rows in manifest.rows_by_split().items()}
    return Found(splits, manifest.classes, reading.clip_format, manifest.has_splits)
