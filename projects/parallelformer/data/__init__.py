"""Loads the splits that a config names, and scans their spec."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core import classify, datasets
from core.data import Data, Screen, history, open_root
from core.data.folders import files_in, numbered
from core.errors import UserError, abridge
from core.paths import user_path
from projects.parallelformer import configs, options
from projects.parallelformer.data import geometry, splits, synthetic
from projects.parallelformer.data.clip_files import IN_ARCHIVE_SUFFIXES
from projects.parallelformer.data.reading import CLASS_NAMES_FILE, Found, Reading, action_codes
from projects.parallelformer.data.set_files import read_packed
from projects.parallelformer.data.spec import SkeletonSpec
from projects.parallelformer.file_sets import EXPECTED_LAYOUTS, SUFFIXES, read_files
from projects.parallelformer.packed_files import PACKED_SUFFIXES
from third_party import kinect_sets, ntu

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
    past = history.current()
    configs.check(config, spec)
    configs.check_architecture(config, past.spec)
    pretraining = config.train.stage == "pretrain"
    known = spec.get("classes", []) if spec and not pretraining else []
    clip_format = options.clip_format(config, spec)
    if past.is_legacy and spec is None:  # It keeps what was guessed when it began.
        channels = config.data.channels or past.spec.get("channels", "xyz")
        clip_format = dataclasses.replace(
            clip_format, usual_axes=past.spec.get("axes", ""), channels=channels
        )
    screen = Screen(config)
    reading = Reading(config.data, clip_format, options.cropping(config, spec), screen)
    generator = ""
    if config.data.synthetic_clips and not config.data.root:
        folder = synthetic.folder(config.data.synthetic_clips, config.data.cache_dir)
        generator = folder.name
        as_ntu = ConfigDict(config.data.to_dict() | {"dataset": "ntu"})
        found = read_files(dataclasses.replace(reading, options=as_ntu), folder, known, needs_labels=True)
    else:
        found = _read_root(config, reading, known)
    if found.clip_format.confidences:
        screen.layout += "; 2-D joints with confidences"

    classes = _classes(found.classes, known)
    if len(classes) < 2 and not pretraining:
        layout = EXPECTED_LAYOUTS[config.data.dataset]
        raise UserError(f"Classifying needs two or more classes. Lay data.root out as\n{layout}")
    scanned = _scan_spec(config, found, spec) | SkeletonSpec(classes=classes)
    if screen.benchmark and not generator:
        scanned |= _checked_benchmark(config, found, past.spec)

    # A manifest of a published set is split as the set is, and may share subjects as its protocol does.
    is_published = screen.benchmark or bool(config.data.table and config.data.dataset != "folder")
    given = found.splits
    if not (is_published or past.is_legacy or config.data.group_column == "none"):
        given = splits.with_subjects(given)
    if known and not found.has_splits and not splits.is_training_set(given["train"], config.data.cache_dir):
        given = {"test": given["train"]}
    given = splits.separated(given, screen, pretraining=pretraining)
    if spec is None and "train" not in given:
        raise UserError(f"{config.data.root} has no clips of the training split.")
    if pretraining:
        data = screen.data(splits.for_pretraining(given), scanned, generator)
        return dataclasses.replace(data, self_supervised=True, listed=given).limited(config.data.limit)
    labels = given["train"].class_labels() if "train" in given else None
    prepared, counts = classify.prepared_splits(config, given, labels, classes, by_position=is_published)
    return screen.data(prepared, scanned | counts, generator).limited(config.data.limit)


def _read_root(config: ConfigDict, reading: Reading, known: Sequence[str]) -> Found:
    """Reads `data.root` in whichever of the data set's layouts it has."""
    dataset = config.data.dataset
    top = user_path(config.data.root)

    def is_data_folder(folder: Path) -> bool:
        if dataset == "folder" and not history.current().is_legacy:
            return datasets.is_root(config.data, SUFFIXES[dataset], top, folder)
        # Files of one clip are found at any depth, so only NTU's other files need the exact folder.
        return dataset != "ntu" or bool(files_in(folder, "*.npz", CLASS_NAMES_FILE))

    if top.suffix.lower() in PACKED_SUFFIXES and top.is_file():
        if config.data.table:
            raise UserError(f"data.table lists a file for each clip, but {top} is packed. See data.parts.")
        root = top
    else:
        root = open_root(config, EXPECTED_LAYOUTS[dataset], is_data_folder, in_place=IN_ARCHIVE_SUFFIXES)
    may_be_packed = root.is_file() or (dataset in ("ntu", "folder") and not config.data.table)
    packed = read_packed(reading, root) if may_be_packed else None
    return packed or read_files(reading, root, known, needs_labels=config.train.stage != "pretrain")


def _classes(found: list[str], known: list[str]) -> list[str]:
    """The data's class names, or those of trained weights, of which a part of a set may lack the last."""
    have_names = all(x not in (numbered(len(x)), action_codes(len(x))) for x in (found, known))
    if have_names and found != known[: len(found)]:
        history.refuse(
            f"The weights' classes are {abridge(known)}, and the data's {abridge(found)}. Number the labels "
            f"as the weights do, in {CLASS_NAMES_FILE} too, or give the weights' own data.dataset."
        )
    return known if len(found) < len(known) else found


def _checked_benchmark(config: ConfigDict, found: Found, trained: Mapping[str, Any]) -> SkeletonSpec:
    """Checks that the results will be the named benchmark's. It gives the spec's "protocol", if any."""
    size, _, protocol = config.data.split.partition("_")
    is_ntu = config.data.dataset == "ntu"
    if is_ntu and size == "120" and len(found.classes) <= ntu.NTU60_ACTIONS:
        history.refuse(
            f"data.split is {config.data.split}, but {config.data.root} has only NTU-60's actions."
        )
    if is_ntu and trained.get("protocol", protocol) != protocol and config.data.overlap != "any":
        history.refuse(
            f"The weights were trained on NTU's {trained['protocol']} split, which has test clips of "
            f"data.split={config.data.split}. To score them all the same, set data.overlap=any."
        )
    count, published = len(found.splits.get("train", ())), default_spec(config)["examples"]
    if count not in (0, published):
        _log.warning("There are %d training clips, where the whole benchmark has %d.", count, published)
    return {"protocol": protocol} if is_ntu and config.train.stage != "pretrain" else {}


def _scan_spec(config: ConfigDict, found: Found, trained: SkeletonSpec | None) -> SkeletonSpec:
    """Measures the clips, and checks that they suit the config and any `trained` weights."""
    measured = geometry.measure_splits(found.splits, found.clip_format)
    off_centre = found.as_stored and bool(measured.off_centre.any())
    if trained is None:
        if off_centre:
            _log.info("The clips of %s are not centred. They are used as they are.", config.data.root)
        geometry.warn_of_unsuited_config(measured, config)
    usual = SkeletonSpec(pose_size=measured.pose_size) | (trained or {})
    geometry.check_alike(measured, usual, config.data, as_stored=found.as_stored)
    return {
        "channels": found.clip_format.channels,
        "axes": found.clip_format.usual_axes,
        "bodies": found.clip_format.bodies,
        "off_centre": off_centre,
        "pose_size": float(f"{measured.pose_size:.3g}"),
    }
