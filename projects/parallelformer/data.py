"""Builds the splits and the spec."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import Data, Screen, Source, Spec, class_folders, open_root
from core.data.folders import FileList, files_in, walk
from core.errors import UserError
from core.paths import user_path
from projects.parallelformer import configs, storing, synthetic
from projects.parallelformer.clip_files import PACKED_SUFFIXES
from projects.parallelformer.clips import Clips
from projects.parallelformer.packed_files import SET_SUFFIXES
from projects.parallelformer.packed_sets import read_packed
from projects.parallelformer.storing import Found
from third_party import kinect_sets, ntu

_log = logging.getLogger(__name__)
_PACKED = "\n  or PYSKL's .pkl, or ST-GCN's train_data.npy with train_label.pkl"
_LAYOUTS = {
    "ntu": "  FOLDER/NTU60_XSub.npz (or that file itself), FOLDER/**/S001C001P001R001A001.skeleton" + _PACKED,
    "nw_ucla": "  FOLDER/**/a01_s01_e00_v01.json, ...",
    "utd_mhad": "  FOLDER/**/a1_s1_t1_skeleton.mat, ...",
    "folder": "  FOLDER/[train/ val/ test/]<class>/*.npy, each [T, V, 3] or [T, M, V, 3]" + _PACKED,
}


def default_spec(config: ConfigDict) -> Spec:
    """The sizes of the full data set."""
    if config.data.dataset == "nw_ucla":
        return {"examples": 1_020, "classes": [*kinect_sets.UCLA_ACTIONS.values()]}
    if config.data.dataset == "utd_mhad":
        return {"examples": 431, "classes": [*kinect_sets.UTD_ACTIONS]}
    split = config.data.split
    examples = dict(zip(ntu.SPLITS, (40_091, 37_646, 63_026, 54_468), strict=True))[split]
    return {"examples": examples, "classes": storing.action_codes(int(split.partition("_")[0]))}


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    config = configs.with_channels(config, spec)
    pretraining = config.train.stage == "pretrain"
    known = spec.get("classes", []) if spec and not pretraining else []
    screen, generator = Screen(config), ""
    if config.data.synthetic_clips and not config.data.root:
        folder = synthetic.folder(config)
        found, classes, off_centre, axes = _recordings(config, folder, screen)
        generator = folder.name
    else:
        found, classes, off_centre, axes = _find(config, known, screen)
    if len(classes) < len(known):  # Some of a data set may lack its last classes.
        classes = known
    if len(classes) < 2 and not pretraining:
        layout = _LAYOUTS[config.data.dataset]
        raise UserError(f"Classifying needs two or more classes. Lay data.root out as\n{layout}")

    labelled = {name: x.only(x.rows[x.class_labels() >= 0]) for name, x in found.items()}
    for name, clips in found.items():
        if not (pretraining and name == "train"):
            unlabelled = np.flatnonzero(clips.class_labels() < 0).tolist()
            screen.pass_over("clips without a class", map(clips.name, unlabelled))
    splits: dict[str, Source] = {name: clips for name, clips in labelled.items() if len(clips)}
    facts: Spec = {
        "classes": classes,
        "channels": config.data.channels,
        "off_centre": off_centre,
        "axes": axes,
    }
    if pretraining:
        # Its evaluation looks up each clip's nearest neighbour among the labelled training clips.
        splits = splits | {"neighbours": splits["train"]} if "train" in splits and len(splits) > 1 else {}
        splits |= {name: clips for name, clips in found.items() if name == "train"}
    else:
        labels = labelled["train"].class_labels() if "train" in splits else None
        splits, counts = classify.prepared_splits(config, splits, labels, classes)
        facts |= counts
    if spec is None and "train" not in splits:
        raise UserError(f"{config.data.root} has no clips of the training split.")
    if config.data.channels == "xyc":
        screen.layout += "; 2-D joints with confidences"
    return screen.data(splits, facts, generator).limited(config.data.limit)


def _find(config: ConfigDict, known: Sequence[str], screen: Screen) -> Found:
    dataset, root = config.data.dataset, user_path(config.data.root)

    def is_root(folder: Path) -> bool:
        """Single clips are found at any depth."""
        return dataset != "ntu" or bool(files_in(folder, "*.npz", "classes.txt"))

    if not (root.suffix.lower() in SET_SUFFIXES and root.is_file()):
        root = open_root(config, _LAYOUTS[dataset], is_root, in_place=PACKED_SUFFIXES)
    if (root.is_file() or dataset in ("ntu", "folder")) and (packed := read_packed(config, root, screen)):
        return packed
    if dataset == "ntu":
        return _recordings(config, root, screen)
    if dataset == "folder":
        screen.layout = f"clips in class folders under {root}"
        names = _files(root, {".npy", ".skeleton"}, screen)
        usual = storing.settle(config, storing.sample_arrays(root, names), root)
        names = _readable(config, root, names, screen, usual)
        splits, labels, classes = class_folders.labelled(config, root, names, known)
        sources = storing.from_files(config, FileList(root, names), labels, splits, screen, usual)
        return Found(sources, classes, axes=usual)
    entry = kinect_sets.ucla_entry if dataset == "nw_ucla" else kinect_sets.utd_entry
    return Found(_by_name(config, root, {".json", ".mat"}, entry, screen), default_spec(config)["classes"])


def _files(root: Path, suffixes: set[str], screen: Screen) -> list[str]:
    others: list[str] = []
    names = list(walk(root, suffixes, others))
    screen.pass_over(
        "files that are no clips", (name for name in others if not name.endswith("/classes.txt"))
    )
    return names


def _readable(config: ConfigDict, root: Path, names: list[str], screen: Screen, usual: str = "") -> list[str]:
    if not names:
        dataset = config.data.dataset
        raise UserError(f"{root} has no {dataset} clips. Lay it out as\n{_LAYOUTS[dataset]}")
    return storing.readable(config, root, names, screen, usual)


def _recordings(config: ConfigDict, root: Path, screen: Screen) -> Found:
    def entry(name: str) -> tuple[str, int] | None:
        if (recording := ntu.Recording.named(name)) is None:
            raise UserError(
                f"{name} in {root} is not named as NTU's recordings are. Try data.dataset=folder."
            )
        return (part, recording.action - 1) if (part := recording.part_of(config.data.split)) else None

    splits = _by_name(config, root, {".skeleton"}, entry, screen)
    count = 1 + max(int(clips.labels.max()) for clips in splits.values())
    if config.data.split.startswith("120") and count <= 60 and config.data.root:
        _log.warning("data.split is %s, but %s has only NTU-60's actions.", config.data.split, root)
    return Found(splits, storing.class_names(root, count))


def _by_name(
    config: ConfigDict,
    root: Path,
    suffixes: set[str],
    entry: Callable[[str], tuple[str, int] | None],
    screen: Screen,
) -> dict[str, Clips]:
    """The files to which `entry` gives a split and a label."""
    screen.layout = f"{config.data.dataset}'s recordings under {root}, labelled by their names"
    config.data.channels = config.data.channels or "xyz"
    entries = {name: entry(name.rpartition("/")[2]) for name in _files(root, suffixes, screen)}
    outside = (name for name, found in entries.items() if found is None)
    screen.pass_over("files that the benchmark does not have, or lists as incomplete", outside)
    names = _readable(config, root, [name for name, found in entries.items() if found], screen)
    parts, labels = map(np.array, zip(*filter(None, map(entries.get, names)), strict=True))
    splits = {part: np.flatnonzero(parts == part) for part in ("train", "test") if part in parts}
    return storing.from_files(config, FileList(root, names), labels, splits, screen)
