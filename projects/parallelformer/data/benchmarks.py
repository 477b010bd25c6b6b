"""Chooses which packed file, and which of its lists of clips, make each split.

A *part* is a named list of clips, such as PYSKL's "xsub_val" or ST-GCN's "train". NTU has several
*benchmarks*, of which `data.split` names one.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from core.data import history
from core.data.folders import files_in, walk
from core.data.split_names import split_in_name
from core.errors import UserError, abridge
from projects.parallelformer.data.source import Clips
from third_party import ntu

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


def choose_parts(parts: Sequence[str], options: ConfigDict, where: Path) -> dict[str, str]:
    """Which of the `parts` in a file or folder to read for "train", "val" and "test", if any.

    Those of `data.parts` are taken. If that is empty, the benchmark's are or, outside NTU, all.
    """
    requested, benchmark = options.parts, options.split
    unknown = [part for part in requested if part not in parts]
    if unknown:
        raise UserError(f"data.parts: {where} has no {unknown[0]}. It has {abridge(parts, 12)}.")
    chosen = requested or parts
    if not requested and any(_PROTOCOL.search(part.lower()) for part in parts):
        chosen = [part for part in parts if _is_of_benchmark(part, where, benchmark)]
        if not chosen:
            raise UserError(f"{where} has {abridge(parts, 6)}, and is not the set of data.split={benchmark}.")

    part_of: dict[str, str] = {}
    for part in chosen:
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


def _is_of_benchmark(part: str, where: Path, benchmark: str) -> bool:
    size, _, protocol = benchmark.partition("_")
    named_size = _NTU_SIZE.search(f"{part} {where.name}".lower())
    return protocol in part.lower() and (named_size is None or named_size[1] == size)


def is_benchmark(options: ConfigDict, where: Path, splits: Mapping[str, Clips]) -> bool:
    """Whether the name of `where`, or those of the clips, show `data.split`. Another benchmark is refused."""
    if options.dataset != "ntu" or options.parts:
        return False
    advice = "Change data.split or, for a split of your own, set data.dataset=folder."
    named = _benchmarks_in_name(where) or _PROTOCOL.findall(where.name.lower())
    if named and not any(name in options.split for name in named):
        history.refuse(f"{where} is named for {named[0]}, but data.split is {options.split}. {advice}")
    has_recordings = False
    for split in sorted(splits.keys() - {"val"}):
        recordings = {title: found for title in splits[split].titles if (found := ntu.Recording.named(title))}
        has_recordings |= bool(recordings)
        misplaced = [
            title
            for title, recording in recordings.items()
            if recording.part_of(options.split) != split and recording not in ntu.missing_recordings()
        ]
        if misplaced:
            history.refuse(
                f"{len(misplaced)} {split} clips are not in the {split} split of data.split={options.split}: "
                f"{abridge(misplaced)}.\n{advice}"
            )
    return bool(named) or has_recordings
