"""What only the runs and weights of earlier releases need.

Up to fingerprint version 2, a run held examples out by their positions, and kept no record of what it was
trained on. `core.data.history.History.is_legacy` has its data read as it then was.
"""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core.data import Data, packed
from core.data.file_list import FileList
from core.data.folders import composed, find_splits, unwrapped
from core.datasets.fingerprints import fingerprint_of, quick_fingerprint

_NAME_LISTS_OF_VERSION_2 = ("classes", "probe_classes", "roster", "vocabulary", "parts", "given_partitions")


def upgraded_config(values: dict[str, Any]) -> dict[str, Any]:
    """A saved config, by dotted key, in the keys of the shared `optim` section."""
    if "optim.betas" in values:
        values["optim.momentum"], values["optim.beta2"] = values.pop("optim.betas")
    # Such a config's warm-up counted batches, which matters only if there are several in an update.
    if "optim.warmup_momentum" in values and values.get("train.accumulate", 1) > 1:
        values.setdefault("optim.warmup_unit", "batch")
    return values


def legacy_fingerprint(data: Data, version: int) -> str:
    """The data's fingerprint as version 1 or 2 computed it."""
    if version == 1:
        return quick_fingerprint(data.splits)
    return fingerprint_of(data, [data.spec.get(key) for key in _NAME_LISTS_OF_VERSION_2])


def class_folders_root(root: Path, split: str) -> Path:
    """The folder from which those fingerprints of class folders count the paths of a split's images."""
    folders = find_splits(root)
    if not folders:
        return unwrapped(root)[-1]
    is_wrapped = "train" in folders and len(unwrapped(folders["train"])) > 1
    return unwrapped(folders[split])[-1] if is_wrapped else folders[split]


def has_sampled_file(spec: Mapping[str, Any], files: FileList) -> bool:
    """Whether these may be the images that a run without splits was trained on.

    Version 2 saved "<name>:<content>" hashes of 32 of them. Version 1 saved nothing to tell them by.
    """
    sample = spec.get("unsplit_sample")
    if not sample:
        return "unsplit" in spec
    names = {entry.partition(":")[0] for entry in sample}
    for file in files:
        name = _short_hash(composed(file.name).encode(errors="replace"))
        with contextlib.suppress(OSError):
            if name in names and f"{name}:{_short_hash(packed.read_bytes(file))}" in sample:
                return True
    return False


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]
