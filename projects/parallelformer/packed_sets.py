"""The splits of sets whose clips are all in one or two files."""

import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.cache import cached_folder, stamp, take_rows
from core.data.folders import descend, files_in, numbered, split_in_name, walk
from core.data.packed import origin
from core.errors import UserError, abridge
from projects.parallelformer import configs, packed_files, storing
from projects.parallelformer.clips import Clips
from projects.parallelformer.skeletons import layout_of
from projects.parallelformer.storing import SAMPLED_CLIPS, Found
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import Annotations, Clip

_log = logging.getLogger(__name__)
_NPZ_NAMES = {
    "60_xsub": r"(?<!\d)60.?(xsub|cs)",
    "60_xview": r"(?<!\d)60.?(xview|cv)",
    "120_xsub": r"120.?(xsub|csub)",
    "120_xset": r"120.?(xset|cset)",
}
_BENCHMARK = re.compile("xsub|xview|xset")


class _Part(NamedTuple):
    """A list of clips: its name, the files that it is in with the joints' first, and its reader."""

    name: str
    files: Sequence[Path]
    read: Callable[[], Iterable[Clip]]


def read_packed(config: ConfigDict, root: Path, screen: Screen) -> Found | None:
    """The set that `root` is or holds. None if its clips are files of their own."""
    if root.is_file():
        return _npz(config, root, screen) if root.suffix.lower() == ".npz" else _pyskl(config, [root], screen)
    is_ntu = config.data.dataset == "ntu"
    has_clip_files = packed_files.has_clip_files(root, {".skeleton"} if is_ntu else {".npy", ".skeleton"})
    if not has_clip_files:
        root = descend(root, packed_files.set_files)
    if (is_ntu or not has_clip_files) and (prepared := _choose_npz(root, config.data.split)):
        _note_other_files(root, [prepared], screen)
        return _npz(config, prepared, screen)
    if has_clip_files:
        return None
    if pairs := skeleton_sets.find_stgcn(root):
        return _stgcn(config, root, pairs, screen)
    if pickles := skeleton_sets.find_pickles(root):
        _note_other_files(root, pickles, screen)
        return _pyskl(config, pickles, screen)
    return None


def _note_other_files(root: Path, used: Sequence[Path], screen: Screen) -> None:
    others = (path for path in files_in(root, "*") if path not in used and path.name != "classes.txt")
    screen.pass_over("files beside the set", map(origin, others))


def _sources(config: ConfigDict, parts: dict[str, _Part], usual: str, screen: Screen) -> dict[str, Clips]:
    """By split, the clips that have somebody in them."""
    sources = {}
    for split, part in parts.items():
        label = "packed-" + hashlib.sha256(repr(part.name).encode()).hexdigest()[:8]
        arrays = storing.stored(
            config, label, usual, part.files, functools.partial(_chunks, config, part, usual)
        )
        if "label" not in arrays:
            _log.warning("%s has no clips in %s.", origin(part.files[0]), part.name)
            continue
        labels = np.array(arrays["label"])
        titles = [json.loads(line) for line in arrays["title"].tobytes().splitlines()]
        rows = np.arange(len(labels))
        every = Clips(
            arrays["frames"], arrays["bounds"], labels, split, rows, configs.cropping(config), titles
        )
        storing.note_omissions(config, arrays["omitted"], every.name, screen)
        is_empty = arrays["length"] == 0
        screen.pass_over("clips with nobody in them", map(every.name, rows[is_empty].tolist()))
        if not is_empty.all():
            sources[split] = every.only(rows[~is_empty])
    if not sources:
        raise UserError(f"{config.data.root} has no clips with anybody in them.")
    _warn_of_namesakes(sources)
    return sources


def _chunks(config: ConfigDict, part: _Part, usual: str) -> Iterator[storing.Chunk]:
    _log.info("Converting %s of %s, once.", part.name, origin(part.files[0]))
    for clip in part.read():
        title = np.frombuffer(f"{json.dumps(clip.name)}\n".encode(), np.uint8)
        chunk = storing.as_chunk(packed_files.converted(config, part.files[0], clip, usual))
        yield chunk | {"label": np.array([clip.label]), "title": title}


def _warn_of_namesakes(sources: dict[str, Clips]) -> None:
    trained = set(sources["train"].titles) if "train" in sources else set()
    for split in sorted(sources.keys() - {"train"}):
        # Each split may count its clips anew.
        shared = [title for title in sources[split].titles if title in trained and not title.isdecimal()]
        if shared:
            _log.warning("%d %s clips have a training clip's name: %s.", len(shared), split, abridge(shared))


def _classes(config: ConfigDict, folder: Path, sources: dict[str, Clips]) -> list[str]:
    count = 1 + max(int(clips.labels.max()) for clips in sources.values())
    return storing.class_names(
        folder, count, storing.action_codes if config.data.dataset == "ntu" else numbered
    )


def _sample(clips: Iterable[Clip]) -> list[np.ndarray]:
    return [clip.joints for clip in itertools.islice(clips, SAMPLED_CLIPS)]


def _benchmarks(path: Path) -> list[str]:
    return [split for split, pattern in _NPZ_NAMES.items() if re.search(pattern, path.name.lower())]


def _choose_npz(root: Path, split: str) -> Path | None:
    """The prepared file that is named for the split, or else the only one that is named for none."""
    files = files_in(root, "*.npz")
    unnamed = [path for path in files if not _benchmarks(path)]
    fitting = [path for path in files if split in _benchmarks(path)] or unnamed
    if len(fitting) > 1 or (files and not fitting and not any(walk(root, {".skeleton"}))):
        raise UserError(
            f"{root} has {abridge([path.name for path in files])}, and no single one is for "
            f"data.split={split}. Change that, or give the file itself as data.root."
        )
    return fitting[0] if fitting else None


def _warn_of_benchmark(config: ConfigDict, path: Path, named: str) -> None:
    _log.warning(
        "%s is named for %s, and so are its results. data.split is %s.", path, named, config.data.split
    )


def _npz(config: ConfigDict, path: Path, screen: Screen) -> Found:
    screen.layout = f"the arrays x_train, y_train, x_test and y_test of {path}"
    if (named := _benchmarks(path)) and config.data.split not in named:
        _warn_of_benchmark(config, path, named[0])
    usual = storing.settle(config, _sample(packed_files.clips_in(path)), path)
    parts = {
        split: _Part(f"x_{split}", [path], functools.partial(packed_files.npz_clips, path, split))
        for split in ("train", "test")
    }
    sources = _sources(config, parts, usual, screen)
    # One-hot labels tell of classes that no clip has.
    counts = [next(ntu.read_npz(path, split))[2] for split in sources]
    counts += [1 + int(clips.labels.max()) for clips in sources.values()]
    starts = np.concatenate([take_rows(x.frames, x.bounds[x.rows[:SAMPLED_CLIPS]]) for x in sources.values()])
    off_centre = bool(starts[:, 0, layout_of(config).centre - 1, :2].any())
    if off_centre:
        _log.info("The clips of %s are not centred. They are used as they are.", path)
    return Found(sources, storing.class_names(path.parent, max(counts)), off_centre, usual)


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
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def _chosen_parts(config: ConfigDict, path: Path, parts: list[str]) -> dict[str, str]:
    """`_as_splits` of `data.parts`, or else of the parts of the benchmark in `data.split`, or else of all."""
    if unknown := [part for part in config.data.parts if part not in parts]:
        raise UserError(f"data.parts: {path} has no {unknown[0]}. It has {abridge(parts, 12)}.")
    if config.data.parts or not any(map(_BENCHMARK.search, parts)):
        return _as_splits(config.data.parts or parts, path)
    size, _, benchmark = config.data.split.partition("_")
    own = []
    for part in parts:
        named = re.search(r"ntu.?(60|120)", f"{part} {path.name}".lower())
        if benchmark in part and (not named or named[1] == size):
            own.append(part)
    if not own:
        raise UserError(
            f"{path} has {abridge(parts, 6)}, and is not the set of data.split={config.data.split}."
        )
    return _as_splits(own, path)


def _stgcn(config: ConfigDict, root: Path, pairs: dict[str, tuple[Path, Path]], screen: Screen) -> Found:
    screen.layout = f"ST-GCN's arrays and labels in {root}"
    if (named := _BENCHMARK.search(root.name.lower())) and named[0] not in config.data.split:
        _warn_of_benchmark(config, root, named[0])
    parts = {
        split: _Part(name, pairs[name], functools.partial(skeleton_sets.read_stgcn, *pairs[name]))
        for split, name in _chosen_parts(config, root, list(pairs)).items()
    }
    _note_other_files(root, [file for part in parts.values() for file in part.files], screen)
    first = next(iter(parts.values()))
    usual = storing.settle(config, _sample(first.read()), root, documented="CTVM")
    sources = _sources(config, parts, usual, screen)
    return Found(sources, _classes(config, root, sources), axes=usual)


def _pyskl(config: ConfigDict, files: list[Path], screen: Screen) -> Found:
    screen.layout = f"the annotations of {abridge([str(path) for path in files])}"
    read = functools.cache(skeleton_sets.read_pyskl)

    def listed(path: Path, name: str) -> list[Clip]:
        return read(path).in_split(name) if read(path).splits else read(path).clips

    folders = {path: _summarised(config, path, read) for path in files}
    summaries = {path: json.loads((folder / "summary.json").read_text()) for path, folder in folders.items()}
    if len(files) > 1 and any(summary["splits"] for summary in summaries.values()):
        raise UserError(f"{files[0].parent} has {abridge([x.name for x in files])}. Give one as data.root.")
    # A file without splits is one list, which has the file's name.
    homes = {name: path for path in files for name in summaries[path]["splits"] or [path.stem]}
    chosen = _chosen_parts(config, files[0] if len(files) == 1 else files[0].parent, list(homes))
    for path, summary in summaries.items():
        lists = summary["splits"] or {path.stem: summary["clips"]}
        wanted = [clip for name in chosen.values() if homes[name] == path for clip in lists[name]]
        unused = sorted(set(summary["clips"]) - set(wanted))
        screen.pass_over("clips outside the chosen splits", unused, "See data.parts.")
        screen.pass_over("names in the splits that no clip has", sorted(set(wanted) - set(summary["clips"])))

    first = homes[next(iter(chosen.values()))]
    with np.load(folders[first] / "sample.npz") as sample:
        storing.settle_channels(config, sample.values(), is_scored=summaries[first]["is_scored"])
    parts = {
        split: _Part(name, [homes[name]], functools.partial(listed, homes[name], name))
        for split, name in chosen.items()
    }
    sources = _sources(config, parts, "", screen)
    return Found(sources, _classes(config, files[0].parent, sources), axes="MTVC")


def _summarised(config: ConfigDict, path: Path, read: Callable[[Path], Annotations]) -> Path:
    """A cached folder with a pickle's names and a few of its clips, so that it is opened only to convert it."""

    def write(folder: Path) -> None:
        clips, splits = read(path)
        sample = clips[:: max(1, len(clips) // SAMPLED_CLIPS)]
        np.savez(folder / "sample.npz", *(clip.joints.swapaxes(0, 1) for clip in sample))
        summary = {
            "clips": [clip.name for clip in clips],
            "splits": splits,
            "is_scored": any(clip.has_confidence for clip in sample),
        }
        (folder / "summary.json").write_text(json.dumps(summary))

    return cached_folder(config.data.cache_dir, f"annotations-{stamp([path])}", write)
