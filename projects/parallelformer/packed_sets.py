"""Sets whose clips are all in one or two files: NTU's .npz, ST-GCN's arrays and PYSKL's pickles."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.cache import cached_folder, stamp, take_rows
from core.data.folders import files_in, numbered, split_in_name, walk
from core.errors import UserError, abridge
from projects.parallelformer import configs, storing
from projects.parallelformer.axes import in_order
from projects.parallelformer.clip_files import convert
from projects.parallelformer.clips import Clips
from projects.parallelformer.skeletons import layout_of
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import Clip

_log = logging.getLogger(__name__)
_NPZ_NAMES = {
    "60_xsub": r"(?<!\d)60.?(xsub|cs)",
    "60_xview": r"(?<!\d)60.?(xview|cv)",
    "120_xsub": r"120.?(xsub|csub)",
    "120_xset": r"120.?(xset|cset)",
}


class Found(NamedTuple):
    """The splits and the classes; and whether clips that are not centred are used as they are."""

    splits: dict[str, Clips]
    classes: list[str]
    off_centre: bool = False


def has_packed_set(folder: Path) -> bool:
    """Whether the folder has any such file."""
    return bool(
        files_in(folder, "*.npz") or skeleton_sets.find_stgcn(folder) or skeleton_sets.find_pickles(folder)
    )


def read_packed(config: ConfigDict, root: Path, screen: Screen) -> Found | None:
    """The set that `root` is or holds. None if its clips are files of their own."""
    if root.is_file():
        return _npz(config, root, screen) if root.suffix.lower() == ".npz" else _pyskl(config, [root], screen)
    if config.data.dataset == "ntu" and (prepared := _choose_npz(root, config.data.split)):
        return _npz(config, prepared, screen)
    if pairs := skeleton_sets.find_stgcn(root):
        return _stgcn(config, root, pairs, screen)
    pickles = skeleton_sets.find_pickles(root)
    if pickles and not any(walk(root, {".npy", ".skeleton"})):
        return _pyskl(config, pickles, screen)
    return None


def _benchmarks(path: Path) -> list[str]:
    return [split for split, pattern in _NPZ_NAMES.items() if re.search(pattern, path.name.lower())]


def _choose_npz(root: Path, split: str) -> Path | None:
    """The prepared file that is named for the split, or else the only one that is named for none."""
    files = files_in(root, "*.npz")
    fitting = [path for path in files if split in _benchmarks(path)] or [
        x for x in files if not _benchmarks(x)
    ]
    if len(fitting) > 1 or (files and not fitting and not any(walk(root, {".skeleton"}))):
        raise UserError(
            f"{root} has {abridge([path.name for path in files])}, and no single one is for "
            f"data.split={split}. Change that, or give the file itself as data.root."
        )
    return fitting[0] if fitting else None


def _source(config: ConfigDict, split: str, arrays: storing.Chunk, screen: Screen) -> Clips:
    storing.note_dropped_bodies(config, arrays, lambda row: f"{split}/{row}", screen)
    labels = np.array(arrays["label"])
    return Clips(
        arrays["frames"], arrays["bounds"], labels, split, np.arange(len(labels)), configs.cropping(config)
    )


def _npz(config: ConfigDict, path: Path, screen: Screen) -> Found:
    screen.layout = f"the arrays x_train, y_train, x_test and y_test of {path}"
    if (named := _benchmarks(path)) and config.data.split not in named:
        _log.warning(
            "%s is named for %s, and so are its results. data.split is %s.", path, named[0], config.data.split
        )
    config.data.channels = config.data.channels or "xyz"

    def chunks(split: str) -> Iterator[storing.Chunk]:
        _log.info("Converting the %s clips of %s, once.", split, path)
        for row, (clip, label, classes) in enumerate(ntu.read_npz(path, split)):
            name = f"{path}, x_{split}[{row}]"
            joints = in_order(clip, layout_of(config).joints, name, config.data.axes)
            # Those who prepare these files have centred them.
            chunk = storing.as_chunk(convert(joints, config, name, centre=False))
            yield chunk | {"label": np.array([label]), "classes": np.array([classes])}

    found = {
        x: storing.stored(config, f"npz-{x}", [path], functools.partial(chunks, x)) for x in ("train", "test")
    }
    found = {split: arrays for split, arrays in found.items() if "label" in arrays}
    splits = {split: _source(config, split, arrays, screen) for split, arrays in found.items()}
    count = max((int(arrays["classes"].max()) for arrays in found.values()), default=0)
    starts = [take_rows(x.frames, x.bounds[:-1][: storing.SAMPLED_CLIPS]) for x in splits.values()]
    off_centre = any(x[:, 0, layout_of(config).centre - 1].any() for x in starts)
    return Found(splits, storing.class_names(path.parent, count), off_centre)


def _as_splits(parts: Iterable[str], where: Path) -> dict[str, str]:
    """By split, the part that is read for it.

    These layouts call the test set "val", unless they have both.
    """
    splits: dict[str, str] = {}
    for part in parts:
        split = split_in_name(part) or "train"
        if split in splits:
            raise UserError(
                f"{where} has both {splits[split]} and {part}. Give one file as data.root, "
                "or choose with data.parts."
            )
        splits[split] = part
    if "val" in splits and "test" not in splits:
        splits["test"] = splits.pop("val")
    return splits


def _converted(
    config: ConfigDict,
    folder: Path,
    readers: dict[str, tuple[list[Path], str, Callable[[], Iterable[Clip]]]],
    screen: Screen,
) -> Found:
    """From each split's files, its name in those, and a function that reads its clips."""

    def chunks(part: str, read: Callable[[], Iterable[Clip]]) -> Iterator[storing.Chunk]:
        _log.info("Converting the clips of %s, once.", part)
        for clip in read():
            chunk = storing.as_chunk(convert(clip.joints, config, f"{clip.name} of {part}"))
            yield chunk | {"label": np.array([clip.label])}

    splits = {}
    for split, (files, part, read) in readers.items():
        label = "packed-" + re.sub(r"\W", "_", part)[-40:]
        arrays = storing.stored(config, label, files, functools.partial(chunks, part, read))
        if "label" in arrays:
            splits[split] = _source(config, split, arrays, screen)
    if not splits:
        raise UserError(f"The files in {folder} have no clips.")
    count = 1 + max(int(clips.labels.max()) for clips in splits.values())
    names = storing.action_codes if config.data.dataset == "ntu" else numbered
    return Found(splits, storing.class_names(folder, count, names))


def _stgcn(config: ConfigDict, root: Path, pairs: dict[str, tuple[Path, Path]], screen: Screen) -> Found:
    screen.layout = f"ST-GCN's arrays and labels in {root}"
    parts = _as_splits(config.data.parts or pairs, root)
    if unknown := [part for part in parts.values() if part not in pairs]:
        raise UserError(
            f"data.parts: {root} has no {unknown[0]}data.npy. Its names start with {abridge(list(pairs))}."
        )
    first = itertools.islice(
        skeleton_sets.read_stgcn(*pairs[next(iter(parts.values()))]), storing.SAMPLED_CLIPS
    )
    storing.settle_channels(config, (clip.joints for clip in first))
    readers = {
        split: (list(pairs[x]), str(pairs[x][0]), functools.partial(skeleton_sets.read_stgcn, *pairs[x]))
        for split, x in parts.items()
    }
    return _converted(config, root, readers, screen)  # type: ignore[arg-type]


def _pyskl(config: ConfigDict, files: list[Path], screen: Screen) -> Found:
    screen.layout = f"the annotations of {abridge([str(path) for path in files])}"

    @functools.cache
    def parts() -> dict[str, list[Clip]]:
        """The lists that the one file has, or else a list for each file."""
        read = {path.stem: skeleton_sets.read_pyskl(path) for path in files}
        if len(files) == 1 and len(lists := read[files[0].stem]) > 1:
            return lists
        if any(len(lists) > 1 for lists in read.values()):
            raise UserError(
                f"{files[0].parent} has {abridge([x.name for x in files])}. Give one as data.root."
            )
        return {stem: lists[""] for stem, lists in read.items()}

    def write_contents(folder: Path) -> None:
        sample = next(clips for clips in [*parts().values(), [None]] if clips)[: storing.SAMPLED_CLIPS]
        joints = {str(place): clip.joints for place, clip in enumerate(sample) if clip}
        np.savez(folder / "sample.npz", **joints)  # type: ignore[arg-type]
        names = {part: [clip.name for clip in clips] for part, clips in parts().items()}
        scored = any(clip and clip.has_confidence for clip in sample)
        (folder / "contents.json").write_text(json.dumps([names, scored]))

    # So that a large pickle is opened only to convert it.
    cached = cached_folder(config.data.cache_dir, f"contents-{stamp(files)}", write_contents)
    names, has_confidence = json.loads((cached / "contents.json").read_text())
    config.data.channels = config.data.channels or ("xyc" if has_confidence else "")
    with np.load(cached / "sample.npz") as sample:
        storing.settle_channels(config, sample.values())
    chosen = _as_splits(_chosen_parts(config, files[0], [part for part in names if part]), files[0])
    used = {name for part in chosen.values() for name in names[part]}
    unused = (name for listed in names.values() for name in listed if name not in used)
    screen.pass_over("clips outside the chosen splits", unused, "See data.parts.")
    readers = {split: (files, part, lambda part=part: parts()[part]) for split, part in chosen.items()}
    return _converted(config, files[0].parent, readers, screen)  # type: ignore[arg-type]


def _chosen_parts(config: ConfigDict, path: Path, parts: list[str]) -> list[str]:
    """Those of `data.parts`, or else those of the benchmark in `data.split`, or else all."""
    if unknown := [part for part in config.data.parts if part not in parts]:
        raise UserError(f"data.parts: {path} has no {unknown[0]}. It has {abridge(parts, 12)}.")
    size, _, benchmark = config.data.split.partition("_")
    own = [part for part in parts if benchmark in part]
    is_ntu = any(re.search("xsub|xview|xset", part) for part in parts)
    named = re.search(r"ntu.?(60|120)", path.name.lower())
    if not config.data.parts and is_ntu and (not own or (named and named[1] != size)):
        raise UserError(
            f"{path} has {abridge(parts, 6)}, and is not the set of data.split={config.data.split}."
        )
    return list(config.data.parts) or own or parts
