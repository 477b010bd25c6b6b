"""Loads the splits that a config names, and scans their spec."""

import dataclasses
import logging
import re
from pathlib import Path

from ml_collections import ConfigDict

from core import classify, datasets
from core.data import Data, history, open_root
from core.data.folders import files_in, numbered
from core.errors import UserError, abridge
from core.paths import user_path
from projects.parallelformer import configs
from projects.parallelformer.data import clip_files, geometry, set_files, splits, synthetic
from projects.parallelformer.data.reading import CLASS_NAMES_FILE, Found, Reader
from projects.parallelformer.data.spec import SkeletonSpec, action_codes, default_spec
from third_party import ntu

_log = logging.getLogger(__name__)


def load(config: ConfigDict, spec: SkeletonSpec | None = None) -> Data:
    """The data for training or, given the spec of trained weights, for scoring them."""
    past = history.current()
    configs.check(config, spec)
    configs.check_architecture(config, past.spec)
    pretraining = config.train.stage == "pretrain"
    known = spec.get("classes", []) if spec and not pretraining else []
    reader = Reader(config, spec)
    screen = reader.screen
    if past.is_legacy and spec is None:  # It keeps what was guessed when it began.
        reader.clip_format.channels = config.data.channels or past.spec.get("channels", "xyz")
        reader.clip_format.are_channels_given = True
        reader.clip_format.usual_axes = past.spec.get("axes", "")
    generator = ""
    if config.data.synthetic_clips and not config.data.root:
        folder = synthetic.folder(config.data.synthetic_clips, config.data.cache_dir)
        generator = folder.name
        found = clip_files.read_folder(reader, folder, "ntu", known, needs_labels=True)
    else:
        found = _read_root(config, reader, known)
    if reader.clip_format.confidences:
        screen.layout += "; 2-D joints with confidences"

    classes = _classes(found.classes, known)
    if len(classes) < 2 and not pretraining:
        layout = clip_files.EXPECTED_LAYOUTS[config.data.dataset]
        raise UserError(f"Classifying needs two or more classes. Lay data.root out as\n{layout}")
    scanned = geometry.scan_spec(reader, found, spec) | SkeletonSpec(classes=classes)
    if screen.benchmark and not generator:
        scanned |= _checked_benchmark(config, found, past.spec.get("protocol"))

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
    prepared, counts = classify.prepared_splits(
        config, given, labels, classes, by_position=is_published, screen=screen
    )
    return screen.data(prepared, scanned | counts, generator).limited(config.data.limit)


def _read_root(config: ConfigDict, reader: Reader, known: list[str]) -> Found:
    """Reads `data.root` in whichever of the data set's layouts it has."""
    dataset = config.data.dataset
    top = user_path(config.data.root)

    def is_data_folder(folder: Path) -> bool:
        if dataset == "folder" and not history.current().is_legacy:
            return datasets.is_root(config.data, clip_files.SUFFIXES[dataset], top, folder)
        # Files of one clip are found at any depth, so only NTU's other files need the exact folder.
        return dataset != "ntu" or bool(files_in(folder, "*.npz", CLASS_NAMES_FILE))

    if top.suffix.lower() in set_files.SUFFIXES and top.is_file():
        if config.data.table:
            raise UserError(f"data.table lists a file for each clip, but {top} is packed. See data.parts.")
        return set_files.read_file(reader, top)
    layouts = clip_files.EXPECTED_LAYOUTS[dataset]
    root = open_root(config, layouts, is_data_folder, in_place=clip_files.IN_ARCHIVE_SUFFIXES)
    may_be_packed = dataset in ("ntu", "folder") and not config.data.table
    if may_be_packed and (found := set_files.read_folder(reader, root, clip_files.SUFFIXES[dataset])):
        return found
    return clip_files.read_folder(reader, root, dataset, known, needs_labels=config.train.stage != "pretrain")


def _classes(found: list[str], known: list[str]) -> list[str]:
    """The data's class names, or those of trained weights, of which a part of a set may lack the last."""
    have_names = all(x not in (numbered(len(x)), action_codes(len(x))) for x in (found, known))
    if (have_names or _are_misnumbered(known)) and found != known[: len(found)]:
        history.refuse(
            f"The weights' classes are {abridge(known)}, and the data's {abridge(found)}. Number the labels "
            f"as the weights do, in {CLASS_NAMES_FILE} too, or give the weights' own data.dataset."
        )
    return known if len(found) < len(known) else found


def _are_misnumbered(classes: list[str]) -> bool:
    """Whether the names end in numbers that are not their places, as folders 0, 1, 10, 11, 2 are sorted."""
    numbers = [int(match[1]) for name in classes if (match := re.fullmatch(r"\D*(\d+)", name))]
    places = range(len(classes))
    return len(numbers) == len(classes) and numbers not in (list(places), [place + 1 for place in places])


def _checked_benchmark(config: ConfigDict, found: Found, trained_on: str | None) -> SkeletonSpec:
    """Checks that the results will be the named benchmark's. It gives the spec's "protocol", if any."""
    size, _, protocol = config.data.split.partition("_")
    is_ntu = config.data.dataset == "ntu"
    if is_ntu and size == "120" and len(found.classes) <= ntu.NTU60_ACTIONS:
        history.refuse(
            f"data.split is {config.data.split}, but {config.data.root} has only NTU-60's actions."
        )
    if is_ntu and trained_on not in (None, protocol) and config.data.overlap != "any":
        history.refuse(
            f"The weights were trained on NTU's {trained_on} split, which has test clips of "
            f"data.split={config.data.split}. To score them all the same, set data.overlap=any."
        )
    count, published = len(found.splits.get("train", ())), default_spec(config)["examples"]
    if count not in (0, published):
        _log.warning("There are %d training clips, where the whole benchmark has %d.", count, published)
    return {"protocol": protocol} if is_ntu and config.train.stage != "pretrain" else {}
