"""Partitions that are given rather than learned: known groups of identities, and saved partitions.

Each is an int64 array [C] with every identity's group or environment, counted from 0. The spec holds it as
text, so that building the task reads no file.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data.folders import composed
from core.datasets import tables
from core.datasets.npy import read_npy
from core.errors import UserError, abridge
from core.paths import user_path
from core.storage import Workdir, read_checkpoint
from third_party import insightface

_MOST_ENVIRONMENTS = 256  # The spec has a byte for each identity.


def group_tables(options: ConfigDict, chain: Sequence[Path]) -> list[Path]:
    """The files that `data.groups` may mean: in the current folder, or in one of a `layout.descent`."""
    candidates = [folder / user_path(options.groups) for folder in (Path(), *chain)]
    return [path for path in candidates if path.is_file()]


def groups_by_name(options: ConfigDict, chain: Sequence[Path], names: Sequence[str]) -> dict[str, str]:
    """The group of each of these identities that `data.groups` knows. `options` are the config's `data`."""
    if options.groups == "folders":
        return {name: name.rpartition("/")[0] for name in names if "/" in name}
    paths = group_tables(options, chain)
    if not paths:
        return {}
    table = tables.read_table(paths[0], ["identity"], options.encoding)
    listed: dict[str, str] = {}
    for row, (name, group) in enumerate(zip(table.column("identity"), table.column("group"), strict=True)):
        if name is None or group is None:
            raise UserError(f"{table.where(row, 'identity' if name is None else 'group')} is empty.")
        if listed.setdefault(composed(str(name)), str(group)) != str(group):
            raise UserError(f"{table.where(row, 'group')}: {name} is in another group further up.")
    keys = {name: composed(name) for name in names}
    found = {name: listed.get(key, listed.get(key.rpartition("/")[2])) for name, key in keys.items()}
    return {name: group for name, group in found.items() if group is not None}


def known_groups(options: ConfigDict, chain: Sequence[Path], names: Sequence[str]) -> np.ndarray:
    """The same as numbers [C], where every identity must have a group."""
    found = groups_by_name(options, chain, names)
    missing = [name for name in names if name not in found]
    if missing and options.groups == "folders":
        raise UserError("data.groups=folders takes <group>/<identity>/, with data.label_level=2.")
    if missing:
        paths = group_tables(options, chain)
        if not paths:
            raise UserError(f"data.groups: there is no {options.groups} here or in {chain[0]}.")
        raise UserError(f"{paths[0]} has no group for the identities {abridge(missing)}.")
    distinct, numbers = np.unique([found[name] for name in names], return_inverse=True)
    if not 2 <= len(distinct) <= _MOST_ENVIRONMENTS:
        raise UserError(f"data.groups has {len(distinct)} groups, but must have 2 to {_MOST_ENVIRONMENTS}.")
    return numbers


def read_partitions(path: Path, identities: int, roster: str) -> list[np.ndarray]:
    """The partitions [C] that an entry of `partition.initial` holds.

    Args:
        path: A .npy file of logits [C, E] or environments [C], upstream's output folder, or our run's
            folder or checkpoint.
        identities: C.
        roster: The spec's hash of the identities, which a run of ours must have too.
    """
    files = [path] if path.suffix.lower() == ".npy" else insightface.partition_files(path)
    if files:
        return [_environments(_read_array(file), file, identities) for file in files]
    return [_environments(logits, path, identities) for logits in _from_run(path, roster)]


def _read_array(path: Path) -> np.ndarray:
    try:
        return read_npy(path)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise UserError(f"partition.initial: cannot read {path}: {error}.") from error


def _from_run(path: Path, roster: str) -> np.ndarray:
    """The logits [P, C, E] of the active partitions in a checkpoint, or in a run's newest one."""
    newest = max(Workdir(path).checkpoints.glob("step-*.safetensors"), default=path)
    if not newest.is_file():
        raise UserError(f"partition.initial: {path} is no .npy file, nor a run's folder.")
    checkpoint = read_checkpoint(newest)
    active = checkpoint.tensors.get("extras/active")
    if active is None or not active.any():
        raise UserError(f"partition.initial: the run in {path} has no partitions.")
    if checkpoint.header["spec"].get("roster") != roster:
        raise UserError(f"partition.initial: the run in {path} was trained on other identities.")
    return checkpoint.tensors["extras/partitions"][active].numpy()


def _environments(array: np.ndarray, path: Path, identities: int) -> np.ndarray:
    is_logits = array.ndim == 2 and array.size > 0
    environments = array.argmax(1) if is_logits else array
    if environments.shape != (identities,):
        raise UserError(
            f"partition.initial: {path} is {list(array.shape)}. For this data's {identities} identities it "
            f"should be logits [{identities}, environments], or each one's environment."
        )
    is_finite = array.dtype.kind in "biuf" and np.isfinite(array).all()
    if not is_finite or not np.isin(environments, range(_MOST_ENVIRONMENTS)).all():
        raise UserError(
            f"partition.initial: {path} should hold finite logits, "
            f"or whole numbers from 0 to {_MOST_ENVIRONMENTS - 1}."
        )
    if len(np.unique(environments)) < 2:
        raise UserError(f"partition.initial: {path} puts every identity into one environment.")
    return environments
