"""Loads the splits that a config names, and scans their spec."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import Data, Screen, Source, class_folders, open_root
from core.data.folders import files_in
from core.errors import UserError
from core.paths import user_path
from projects.parallelformer import configs, file_sets, geometry, options, synthetic
from projects.parallelformer.clip_files import IN_ARCHIVE_SUFFIXES
from projects.parallelformer.clips import Clips
from projects.parallelformer.file_sets import EXPECTED_LAYOUTS
from projects.parallelformer.packed_files import PACKED_SUFFIXES
from projects.parallelformer.packed_sets import read_packed
from projects.parallelformer.reading import CLASS_NAMES_FILE, Found, Reading, action_codes
from projects.parallelformer.spec import SkeletonSpec
from third_party import kinect_sets

_log = logging.getLogger(__name__)
_TRAINING_CLIPS = {
    "nw_ucla": 1_020,
    "utd_mhad": 431,
    "60_xsub": 40_091,
    "60_xview": 37_646,
    "120_xsub": 63_026,
    "120_xset": 54_468,
}


def default_spec(config: ConfigDict) -> SkeletonSpec:
    """The size and the classes of the full published data set, for building a task without data."""
    if config.data.dataset == "nw_ucla":
        return {"examples": _TRAINING_CLIPS["nw_ucla"], "classes": list(kinect_sets.UCLA_ACTIONS.values())}
    if config.data.dataset == "utd_mhad":
        return {"examples": _TRAINING_CLIPS["utd_mhad"], "classes": list(kinect_sets.UTD_ACTIONS)}
    action_count, _, _ = config.data.split.partition("_")
    return {"examples": _TRAINING_CLIPS[config.data.split], "classes": action_codes(int(action_count))}


def load(config: ConfigDict, spec: SkeletonSpec | None = None) -> Data:
    """The data for training or, given the spec of trained weights, for scoring them."""
    configs.check(config, spec)
    pretraining = config.train.stage == "pretrain"
    trained_classes = spec.get("classes", []) if spec and not pretraining else []
    screen = Screen(config)
    reading = Reading(
        clip_format=options.clip_format(config, spec),
        cropping=options.cropping(config, spec),
        screen=screen,
        dataset=config.data.dataset,
        split=config.data.split,
        parts=config.data.parts,
        first_label=config.data.first_label,
        cache_dir=config.data.cache_dir,
        skip_corrupt=config.data.skip_corrupt,
    )
    generator = ""
    if config.data.synthetic_clips and not config.data.root:
        folder = synthetic.folder(config.data.synthetic_clips, config.data.cache_dir)
        generator = folder.name
        found = file_sets.read_ntu(reading, folder, is_synthetic=True)
    else:
        found = _read_root(config, reading, trained_classes)
    if found.clip_format.confidences:
        screen.layout += "; 2-D joints with confidences"

    # A part of a data set may lack its last classes.
    classes = trained_classes if len(found.classes) < len(trained_classes) else found.classes
    if len(classes) < 2 and not pretraining:
        layout = EXPECTED_LAYOUTS[config.data.dataset]
        raise UserError(f"Classifying needs two or more classes. Lay data.root out as\n{layout}")
    scanned = _scan_spec(config, found, classes, spec)

    labelled = _labelled_only(found.splits, screen, keep_unlabelled_training=pretraining)
    if pretraining:
        splits = _pretraining_splits(found.splits, labelled)
    else:
        labels = labelled["train"].class_labels() if "train" in labelled else None
        splits, class_sizes = classify.prepared_splits(config, labelled, labels, classes)
        scanned = scanned | class_sizes
    if spec is None and "train" not in splits:
        raise UserError(f"{config.data.root} has no clips of the training split.")
    return screen.data(splits, scanned, generator).limited(config.data.limit)


def _read_root(config: ConfigDict, reading: Reading, trained_classes: Sequence[str]) -> Found:
    """Reads `data.root` in whichever of the data set's layouts it has."""
    dataset = reading.dataset

    def is_data_folder(folder: Path) -> bool:
        # Files of one clip are found at any depth, so only NTU's other files need the exact folder.
        return dataset != "ntu" or bool(files_in(folder, "*.npz", CLASS_NAMES_FILE))

    root = user_path(config.data.root)
    is_packed_file = root.suffix.lower() in PACKED_SUFFIXES and root.is_file()
    if not is_packed_file:
        root = open_root(config, EXPECTED_LAYOUTS[dataset], is_data_folder, in_place=IN_ARCHIVE_SUFFIXES)
    if is_packed_file or dataset in ("ntu", "folder"):
        packed = read_packed(reading, root)
        if packed is not None:
            return packed
    if dataset == "ntu":
        return file_sets.read_ntu(reading, root)
    if dataset == "folder":
        label = functools.partial(class_folders.labelled, config, root, classes=trained_classes)
        return file_sets.read_class_folders(reading, root, label)
    return file_sets.read_kinect_set(reading, root)


def _scan_spec(
    config: ConfigDict, found: Found, classes: list[str], trained: SkeletonSpec | None
) -> SkeletonSpec:
    """Measures the clips, and warns where they do not suit the config or the `trained` weights."""
    clip_format = found.clip_format
    measured = geometry.measure_splits(found.splits, clip_format)
    off_centre = found.as_stored and bool(measured.off_centre.any())
    if trained is None:
        if off_centre:
            _log.info("The clips of %s are not centred. They are used as they are.", config.data.root)
        if config.augment.turn_degrees:
            geometry.warn_unless_y_is_up(measured)
    elif off_centre and trained.get("off_centre") is False:
        geometry.warn_if_off_centre(measured)

    if not config.data.unit_variance:
        if trained is not None and "pose_size" in trained:
            geometry.warn_of_other_units(measured, trained["pose_size"])
        else:
            geometry.warn_unless_metres(measured)
            geometry.warn_of_other_units(measured, measured.pose_size)
    return {
        "classes": classes,
        "channels": clip_format.channels,
        "axes": clip_format.usual_axes,
        "off_centre": off_centre,
        "pose_size": float(f"{measured.pose_size:.3g}"),
    }


def _labelled_only(
    splits: dict[str, Clips], screen: Screen, *, keep_unlabelled_training: bool
) -> dict[str, Clips]:
    """The labelled clips of each split that has any. The rest are reported, unless they are trained on."""
    labelled = {}
    for split, clips in splits.items():
        has_label = clips.class_labels() >= 0
        if has_label.any():
            labelled[split] = clips.only(clips.rows[has_label])
        if not (keep_unlabelled_training and split == "train"):
            unlabelled = [clips.name(index) for index in np.flatnonzero(~has_label).tolist()]
            screen.pass_over("clips without a class", unlabelled)
    return labelled


def _pretraining_splits(everything: dict[str, Clips], labelled: dict[str, Clips]) -> dict[str, Source]:
    """All training clips, and the splits of the nearest-neighbour evaluation if there are labels for it.

    That looks up each validation or test clip among "neighbours", the labelled training clips.
    """
    splits: dict[str, Source] = {}
    if "train" in labelled and len(labelled) > 1:
        splits.update(labelled)
        splits["neighbours"] = labelled["train"]
    if "train" in everything:
        splits["train"] = everything["train"]
    return splits
