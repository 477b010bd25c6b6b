"""Chooses which packed file, and which of its lists of clips, make each split.

A *part* is a named list of clips, such as PYSKL's "xsub_val" or ST-GCN's "train". NTU has several
*benchmarks*, of which `data.split` names one.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from core.data.folders import files_in, split_in_name, walk
from core.errors import UserError, abridge
from projects.parallelformer.clips import Clips
from third_party import ntu

_log = logging.getLogger(__name__)
_NPZ_NAME_PATTERNS = {
    "60_xsub": r"(?<!\d)60.?(xsub|cs)",
    "60_xview": r"(?<!\d)60.?(xview|cv)",
    "120_xsub": r"120.?(xsub|csub)",
    "120_xset": r"120.?(xset|cset)",
}
_PROTOCOL = re.compile("xsub|xview|xset")
_NTU_SIZE = re.compile(r"ntu.?(60|120)")


def _benchmarks_in_name(path: Path) -> list[str]:
    return [split for split, pattern in _NPZ_NAME_PATTERNS.items() if re.search(pattern, path.name.lower())]


def choose_npz(root: Path, benchmark: str) -> Path | None:
    """The folder's .npz file that is named for the benchmark, or else the only one that is named for none."""
    files = files_in(root, "*.npz")
    candidates = [path for path in files if benchmark in _benchmarks_in_name(path)]
    if not candidates:
        candidates = [path for path in files if not _benchmarks_in_name(path)]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates and (not files or any(walk(root, {".skeleton"}))):
        return None
    raise UserError(
        f"{root} has {abridge([path.name for path in files])}, and no single one is for "
        f"data.split={benchmark}. Change that, or give the file itself as data.root."
    )


def choose_parts(
    parts: Sequence[str], requested: Sequence[str], benchmark: str, where: Path
) -> dict[str, str]:
    """The part to read for each of the splits "train", "val" and "test" that there is one for.

    Args:
        parts: Those that the data set has.
        requested: `data.parts`. If it is empty, the benchmark's parts are taken or, outside NTU, all.
        where: The file or folder that has them.
    """
    unknown = [part for part in requested if part not in parts]
    if unknown:
        raise UserError(f"data.parts: {where} has no {unknown[0]}. It has {abridge(parts, 12)}.")
    if requested:
        return _assign_splits(requested, where)
    if not any(_PROTOCOL.search(part.lower()) for part in parts):
        return _assign_splits(parts, where)
    own_parts = [part for part in parts if _is_of_benchmark(part, where, benchmark)]
    if not own_parts:
        raise UserError(f"{where} has {abridge(parts, 6)}, and is not the set of data.split={benchmark}.")
    return _assign_splits(own_parts, where)


def _is_of_benchmark(part: str, where: Path, benchmark: str) -> bool:
    size, _, protocol = benchmark.partition("_")
    named_size = _NTU_SIZE.search(f"{part} {where.name}".lower())
    return protocol in part.lower() and (named_size is None or named_size[1] == size)


def _assign_splits(parts: Sequence[str], where: Path) -> dict[str, str]:
    part_of: dict[str, str] = {}
    for part in parts:
        split = split_in_name(part) or "train"
        if split in part_of:
            raise UserError(
                f"{where} has both {part_of[split]} and {part}. Give one file as data.root, "
                "or choose with data.parts."
            )
        part_of[split] = part
    # These layouts call the test set "val", unless they have both. It must not choose the best weights.
    if "val" in part_of and "test" not in part_of:
        part_of["test"] = part_of.pop("val")
    return {split: part_of[split] for split in ("train", "val", "test") if split in part_of}


def warn_if_named_for_another_benchmark(path: Path, benchmark: str) -> None:
    """Warns of a file or folder, such as NTU60_XView.npz or xview/, whose name contradicts `data.split`."""
    named = _benchmarks_in_name(path) or _PROTOCOL.findall(path.name.lower())
    if named and not any(name in benchmark for name in named):
        _log.warning(
            "%s is named for %s, and so are its results. data.split is %s.", path, named[0], benchmark
        )


def warn_of_misplaced_recordings(splits: Mapping[str, Clips], benchmark: str) -> None:
    """Warns of clips whose NTU names put them in another split of the benchmark, or in none."""
    for split in ("train", "test"):
        titles = splits[split].titles if split in splits else ()
        misplaced = [title for title in titles if _is_misplaced(title, split, benchmark)]
        if misplaced:
            _log.warning(
                "%d %s clips are not in the %s split of data.split=%s, so the results are not that "
                "benchmark's: %s.",
                len(misplaced),
                split,
                split,
                benchmark,
                abridge(misplaced),
            )


def _is_misplaced(title: str, split: str, benchmark: str) -> bool:
    recording = ntu.Recording.named(title)
    if recording is None or recording in ntu.missing_recordings():
        return False
    return recording.part_of(benchmark) != split


def warn_of_shared_names(splits: Mapping[str, Clips]) -> None:
    """Warns of validation or test clips that have a training clip's name."""
    if "train" not in splits:
        return
    # A name that is a mere number says nothing, since each split may count its clips anew.
    trained = {title for title in splits["train"].titles if not title.isdecimal()}
    for split in sorted(splits.keys() - {"train"}):
        shared = [title for title in splits[split].titles if title in trained]
        if shared:
            _log.warning("%d %s clips have a training clip's name: %s.", len(shared), split, abridge(shared))
