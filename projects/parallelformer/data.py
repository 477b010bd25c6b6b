"""Builds the splits and the spec. Every layout is converted once into the same cache."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import Data, Screen, Source, Spec, open_root
from core.data.cache import cached_arrays
from core.data.folders import FileList, files_in, label_by_folders, walk
from core.data.tables import lines
from core.errors import UserError, abridge
from projects.parallelformer import configs, synthetic
from projects.parallelformer.clip_files import PACKED_SUFFIXES, arrange, read_clip
from projects.parallelformer.clips import Clips
from projects.parallelformer.skeletons import layout_of
from third_party import kinect_sets, ntu

_log = logging.getLogger(__name__)
_LAYOUTS = {
    "ntu": "  FOLDER/NTU60_XSub.npz (or that file itself), or FOLDER/**/S001C001P001R001A001.skeleton, ...",
    "nw_ucla": "  FOLDER/**/a01_s01_e00_v01.json, ...",
    "utd_mhad": "  FOLDER/**/a1_s1_t1_skeleton.mat, ...",
    "folder": "  FOLDER/[train/ val/ test/]<class>/*.npy, each [T, V, 3] or [T, M, V, 3]",
}
_NPZ_NAMES = {
    "60_xsub": r"(?<!\d)60.?(xsub|cs)",
    "60_xview": r"(?<!\d)60.?(xview|cv)",
    "120_xsub": r"120.?(xsub|csub)",
    "120_xset": r"120.?(xset|cset)",
}
Found = tuple[dict[str, Clips], list[str]]


def _action_codes(count: int) -> list[str]:
    return [f"A{action:03d}" for action in range(1, count + 1)]


def default_spec(config: ConfigDict) -> Spec:
    """The sizes of the full data set."""
    if config.data.dataset == "nw_ucla":
        return {"examples": 1_020, "classes": [*kinect_sets.UCLA_ACTIONS.values()]}
    if config.data.dataset == "utd_mhad":
        return {"examples": 431, "classes": [*kinect_sets.UTD_ACTIONS]}
    split = config.data.split
    examples = dict(zip(ntu.SPLITS, (40_091, 37_646, 63_026, 54_468), strict=True))[split]
    return {"examples": examples, "classes": _action_codes(int(split.partition("_")[0]))}


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    pretraining = config.train.stage == "pretrain"
    known = spec.get("classes", []) if spec and not pretraining else []
    screen, generator = Screen(config), ""
    if config.data.synthetic_clips and not config.data.root:
        folder = synthetic.folder(config)
        found, classes = _recordings(config, folder, screen)
        generator = folder.name
    else:
        found, classes = _find(config, known, screen)
    if len(classes) < len(known):  # Some of a data set may lack its last classes.
        classes = known
    if len(classes) < 2 and not pretraining:
        layout = _LAYOUTS[config.data.dataset]
        raise UserError(f"Classifying needs two or more classes. Lay data.root out as\n{layout}")

    labelled = {name: dataclasses.replace(x, rows=x.rows[x.labels[x.rows] >= 0]) for name, x in found.items()}
    splits: dict[str, Source] = {name: clips for name, clips in labelled.items() if len(clips)}
    counts: Spec = {}
    if pretraining:
        # Its evaluation looks up each clip's nearest neighbour among the labelled training clips.
        splits = splits | {"neighbours": splits["train"]} if "train" in splits and len(splits) > 1 else {}
        splits |= {name: clips for name, clips in found.items() if name == "train"}
    else:
        train = labelled["train"] if "train" in splits else None
        labels = None if train is None else train.labels[train.rows]
        splits, counts = classify.prepared_splits(config, splits, labels, classes)
    if spec is None and "train" not in splits:
        raise UserError(f"{config.data.root} has no clips of the training split.")
    return Data(splits, {"classes": classes} | counts, screen.skipped, generator).limited(config.data.limit)


def _find(config: ConfigDict, known: Sequence[str], screen: Screen) -> Found:
    dataset, root = config.data.dataset, Path(config.data.root)
    if root.suffix.lower() == ".npz" and root.is_file():
        return _npz(config, root)
    # Single clips are found at any depth.
    root = open_root(
        config,
        _LAYOUTS[dataset],
        lambda x: dataset != "ntu" or files_in(x, "*.npz", "classes.txt"),
        in_place=PACKED_SUFFIXES,
    )
    if dataset == "ntu":
        prepared = _choose_npz(root, config.data.split)
        return _npz(config, prepared) if prepared else _recordings(config, root, screen)
    if dataset == "folder":
        names = _readable(config, root, list(walk(root, {".npy", ".skeleton"})), screen)
        splits, labels, classes = label_by_folders(root, names, known)
        return _from_files(config, root, names, labels, splits), classes
    entry = kinect_sets.ucla_entry if dataset == "nw_ucla" else kinect_sets.utd_entry
    return _by_name(config, root, {".json", ".mat"}, entry, screen), default_spec(config)["classes"]


def _format(config: ConfigDict) -> str:
    """The settings that a converted clip depends on."""
    layout = layout_of(config)
    return f"{config.skeleton.bodies}x{layout.joints}-{layout.centre}"


def _readable(config: ConfigDict, root: Path, names: list[str], screen: Screen) -> list[str]:
    if not names:
        dataset = config.data.dataset
        raise UserError(f"{root} has no {dataset} clips. Lay it out as\n{_LAYOUTS[dataset]}")
    intact = screen.files(f"clips-{_format(config)}", FileList(root, names), lambda x: read_clip(x, config))
    return list(itertools.compress(names, intact))


def _recordings(config: ConfigDict, root: Path, screen: Screen) -> Found:
    def entry(name: str) -> tuple[str, int] | None:
        if (recording := ntu.Recording.named(name)) is None:
            raise UserError(
                f"{name} in {root} is not named as NTU's recordings are. Try data.dataset=folder."
            )
        return (part, recording.action - 1) if (part := recording.part_of(config.data.split)) else None

    splits = _by_name(config, root, {".skeleton"}, entry, screen)
    return splits, _class_names(root, 1 + max(int(clips.labels.max()) for clips in splits.values()))


def _class_names(folder: Path, count: int) -> list[str]:
    """The first lines of classes.txt if the folder has one, else NTU's codes."""
    path = folder / "classes.txt"
    names = [name for _, name in lines(path)] if path.exists() else _action_codes(count)
    if len(names) < count:
        raise UserError(f"{path} names {len(names)} classes, but the data has {count}.")
    return names[:count]


def _by_name(
    config: ConfigDict,
    root: Path,
    suffixes: set[str],
    entry: Callable[[str], tuple[str, int] | None],
    screen: Screen,
) -> dict[str, Clips]:
    """The files to which `entry` gives a split and a label."""
    entries = {name: found for name in walk(root, suffixes) if (found := entry(name.rpartition("/")[2]))}
    names = _readable(config, root, list(entries), screen)
    parts, labels = map(np.array, zip(*(entries[name] for name in names), strict=True))
    splits = {part: np.flatnonzero(parts == part) for part in ("train", "test") if part in parts}
    return _from_files(config, root, names, labels, splits)


def _stored(
    config: ConfigDict,
    name: str,
    inputs: Iterable[Path],
    chunks: Callable[[], Iterator[dict[str, np.ndarray]]],
) -> dict[str, np.ndarray]:
    """The cached arrays of chunks that each have one clip's "frames", with the clips' "bounds" added."""

    def measured() -> Iterator[dict[str, np.ndarray]]:
        return (chunk | {"length": np.array([len(chunk["frames"])])} for chunk in chunks())

    arrays = cached_arrays(config.data.cache_dir, f"{name}-{_format(config)}", inputs, measured)
    return arrays | {"bounds": np.cumsum([0, *arrays.get("length", ())])}


def _from_files(
    config: ConfigDict, root: Path, names: list[str], labels: np.ndarray, splits: dict[str, np.ndarray]
) -> dict[str, Clips]:
    files, cropping = FileList(root, names), configs.cropping(config)

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Converting %s clips, once.", f"{len(files):,}")
        return ({"frames": read_clip(file, config)} for file in files)

    arrays = _stored(config, "clips", files, chunks)
    return {
        x: Clips(arrays["frames"], arrays["bounds"], labels, files, rows, cropping)
        for x, rows in splits.items()
    }


def _choose_npz(root: Path, split: str) -> Path | None:
    """The prepared file that is named for the split, or else the only one that is named for none."""
    files = files_in(root, "*.npz")
    named = {
        path: [x for x, pattern in _NPZ_NAMES.items() if re.search(pattern, path.name.lower())]
        for path in files
    }
    fitting = [path for path in files if split in named[path]] or [path for path in files if not named[path]]
    if len(fitting) > 1 or (files and not fitting and not any(walk(root, {".skeleton"}))):
        raise UserError(
            f"{root} has {abridge([path.name for path in files])}, and no single one is for "
            f"data.split={split}. Change that, or give the file itself as data.root."
        )
    return fitting[0] if fitting else None


def _npz(config: ConfigDict, path: Path) -> Found:
    def convert(split: str) -> dict[str, np.ndarray]:
        def chunks() -> Iterator[dict[str, np.ndarray]]:
            _log.info("Converting the %s clips of %s, once.", split, path)
            for row, (clip, label, classes) in enumerate(ntu.read_npz(path, split)):
                # These are centred already.
                frames = arrange(
                    clip, layout_of(config).joints, config.skeleton.bodies, f"{path}, x_{split}[{row}]"
                )
                yield {"frames": frames, "label": np.array([label]), "classes": np.array([classes])}

        return _stored(config, f"npz-{split}", [path], chunks)

    stored = {split: arrays for split in ("train", "test") if "label" in (arrays := convert(split))}
    splits, cropping = {}, configs.cropping(config)
    for split, arrays in stored.items():
        labels = np.array(arrays["label"])
        splits[split] = Clips(
            arrays["frames"], arrays["bounds"], labels, split, np.arange(len(labels)), cropping
        )
    count = max((int(arrays["classes"].max()) for arrays in stored.values()), default=0)
    return splits, _class_names(path.parent, count)
