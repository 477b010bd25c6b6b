"""Reads a file for each clip: NTU's .skeleton, NW-UCLA's .json, UTD-MHAD's .mat, or a .npy array."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import history
from core.data.cache import cached_arrays
from core.data.packed import origin
from core.datasets import Manifest, by_folder, by_table, read_manifest, scanning
from core.datasets.manifest import SPLITS
from core.datasets.npy import read_npy
from core.errors import CorruptFile, UserError, abridge
from projects.parallelformer.data.axes import OTHER_LAYOUTS, USUAL_BODIES
from projects.parallelformer.data.conversion import Arrays, ClipFormat, Converted, convert
from projects.parallelformer.data.detection import SAMPLE_SIZE, complete_format
from projects.parallelformer.data.reading import CLASS_NAMES_FILE, Found, Reader
from projects.parallelformer.data.spec import KINECT_CLASSES, action_codes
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
CLIP_SUFFIXES = frozenset((".skeleton", ".json", ".mat", ".npy"))
IN_ARCHIVE_SUFFIXES = frozenset((".skeleton", ".npy"))
"""The files that are read inside an archive. The data sets that have the others are small."""


def read_clip(path: Path, clip_format: ClipFormat) -> Converted:
    """A file's clip, and what was left out of it. Raises `CorruptFile` if it cannot be used."""
    name, suffix, stray_tracks = origin(path), path.suffix.lower(), 0
    if suffix not in CLIP_SUFFIXES:
        raise UserError(f"{path} is not a {', '.join(sorted(CLIP_SUFFIXES))} file.")
    try:
        with np.errstate(over="ignore"):  # What overflows is refused as not finite.
            if suffix == ".skeleton":
                actors, stray_tracks = ntu.select_bodies(ntu.read_tracks(path))
                clip = Clip(name, actors, NO_LABEL, "TMVC")
            elif suffix == ".npy":
                clip = read_array(path)
            else:
                read = kinect_sets.read_ucla if suffix == ".json" else kinect_sets.read_utd
                clip = Clip(name, read(path), NO_LABEL, "TVC")
    except UserError as error:
        raise CorruptFile(str(error)) from error
    frames, omitted = convert(clip, clip_format, centre=suffix != ".npy" or clip_format.centre_arrays)
    if len(frames) == 0:
        within = ", within skeleton.bodies" if omitted.bodies else ""
        raise CorruptFile(f"{name} has no body in any frame{within}.")
    return Converted(frames, omitted._replace(tracks=stray_tracks))


def read_array(path: Path) -> Clip:
    """A .npy file's numbers, as float32."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return Clip(origin(path), np.array(read_npy(path), np.float32), NO_LABEL)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise CorruptFile(f"Cannot read {origin(path)} as an array of numbers: {error}.") from error


def read_folder(reader: Reader, root: Path, dataset: str, known: Sequence[str], needs_labels: bool) -> Found:
    """The clips under `root`, laid out as a `data.dataset`. `known` are any trained weights' classes."""
    scan = scanning.scan(root, SUFFIXES[dataset], [*reader.options.ignore, CLASS_NAMES_FILE])
    if not scan.files:
        others = f", but {abridge(scan.others)}" if scan.others else ""
        raise UserError(
            f"{root} has no clips for data.dataset={dataset}{others}. Lay it out as\n"
            f"{EXPECTED_LAYOUTS[dataset]}\n{OTHER_LAYOUTS}"
        )
    if dataset != "folder" and not reader.options.table:
        return _converted(reader, _benchmark(reader, scan, dataset))
    return _converted(reader, _listed(reader, scan, SUFFIXES[dataset], known, needs_labels))


def _listed(
    reader: Reader, scan: scanning.Scan, suffixes: set[str], known: Sequence[str], needs_labels: bool
) -> Manifest:
    """The clips as their folders or a table label them."""
    options, root = reader.options, scan.files.root
    is_legacy = history.current().is_legacy
    if is_legacy:  # It read no tables, and its fingerprint covers a split without labels too.
        scan = scan._replace(others=[])
    has_table = options.table or any(name.lower().endswith(by_table.SUFFIXES) for name in scan.others)
    folders = [folder.split("/") for folder in scan.folders]
    # Pretraining may have a folder for each subject or batch.
    if not (needs_labels or has_table or is_legacy) and by_folder.are_no_classes(folders):
        lenient = ConfigDict(options.to_dict() | {"any_class_name": True, "label_level": 1})
        manifest = read_manifest(lenient, root, suffixes, reader.screen, scan=scan)
        return dataclasses.replace(manifest, labels=np.full(len(manifest), NO_LABEL), classes=[])
    keep = is_legacy or not needs_labels
    manifest = read_manifest(options, root, suffixes, reader.screen, known, scan=scan, keep_unlabelled=keep)
    if manifest.labels.ndim > 1:
        raise UserError(f"The table of {root} gives a clip several labels. Set data.multi_label=false.")
    return manifest


def _benchmark(reader: Reader, scan: scanning.Scan, dataset: str) -> Manifest:
    """A published set, whose files' names give their splits and labels."""
    screen, root = reader.screen, scan.files.root
    screen.layout = f"{dataset}'s recordings under {root}, labelled by their names"
    screen.benchmark = True
    kinect_entries = {"nw_ucla": kinect_sets.ucla_entry, "utd_mhad": kinect_sets.utd_entry}
    entry_of = kinect_entries.get(dataset) or functools.partial(_ntu_entry, reader.options.split)
    entries = [entry_of(file.name) for file in scan.files]
    is_used = np.array([entry is not None for entry in entries])
    if not is_used.any():
        raise UserError(f"{root} has no clips of the benchmark, but {abridge(list(scan.files.names()))}.")
    left_out = scan.files.where(~is_used).names()
    screen.pass_over("files that the benchmark does not have, or lists as incomplete", left_out)
    screen.pass_over("files that are no clips", (f"{root}/{name}" for name in scan.others))
    splits, labels = np.array([(SPLITS.index(split), label) for split, label in filter(None, entries)]).T
    classes = KINECT_CLASSES.get(dataset) or reader.class_names(root, action_codes(1 + labels.max()))
    return Manifest(scan.files.where(is_used), labels, list(classes), splits)


def _ntu_entry(benchmark: str, name: str) -> tuple[str, int] | None:
    recording = ntu.Recording.named(name)
    if recording is None:
        raise UserError(f"{name} is not named as NTU's recordings are. Try data.dataset=folder.")
    split = recording.part_of(benchmark)
    return None if split is None else (split, recording.action - 1)


def _converted(reader: Reader, manifest: Manifest) -> Found:
    """Converts the files into the cache, and makes a source of each split."""
    root = manifest.files.root
    # Only arrays leave their format open. The other files are a Kinect's.
    npy_names = [name for name in manifest.files.names() if name.lower().endswith(".npy")]
    sample = []
    for name in npy_names[:: max(1, len(npy_names) // SAMPLE_SIZE)]:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            sample.append(read_array(root / name))
    if any(name.lower().endswith(".skeleton") for name in manifest.files.names()):
        reader.clip_format.bodies = reader.clip_format.bodies or USUAL_BODIES
    complete_format(reader.clip_format, sample, root)

    read = functools.partial(read_clip, clip_format=reader.clip_format)
    cache_name = f"clips-{reader.clip_format.cache_key}"
    manifest = manifest.where(reader.screen.files(cache_name, manifest.files, read))

    def convert_all() -> Iterator[Arrays]:
        _log.info("Converting %s clips, once.", f"{len(manifest):,}")
        yield from (read(file).arrays() for file in manifest.files)

    arrays = cached_arrays(reader.options.cache_dir, cache_name, manifest.files, convert_all)
    clips = reader.source(arrays, manifest.labels, names=manifest.files, group_names=manifest.groups)
    splits = {split: clips.only(rows) for split, rows in manifest.rows_by_split().items()}
    return Found(splits, manifest.classes, manifest.has_splits)
