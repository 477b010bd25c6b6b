"""Partitions that are given rather than learned: known groups of identities, and saved partitions.

Each is an int64 array [C] with every identity's group or environment, counted from 0. The spec holds it as
text, so that building the task reads no file.
"""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from core.data import Spec
from core.data.folders import composed
from core.datasets import tables
from core.datasets.npy import read_npy
from core.errors import UserError, abridge
from core.storage import Workdir, read_checkpoint
from projects.invreg.data.spec import FaceSpec
from third_party import insightface

_MOST_ENVIRONMENTS = 256  # The spec has a byte for each identity.


def encode(environments: np.ndarray) -> str:
    """A partition [C] as text for the spec."""
    return base64.b64encode(environments.astype(np.uint8).tobytes()).decode()


def decode(text: str) -> np.ndarray:
    """The partition [C] that `encode` was given."""
    return np.frombuffer(base64.b64decode(text), np.uint8).astype(np.int64)


def known_groups(spec: Spec) -> np.ndarray | None:
    """Each identity's known group [C], if the spec has them."""
    text = cast(FaceSpec, spec).get("groups")
    return None if text is None else decode(text)


def of_folders(names: Sequence[str]) -> dict[str, str]:
    """The groups of those identities whose folders are named <group>/<identity>."""
    return {name: name.rpartition("/")[0] for name in names if "/" in name}


def from_folders(names: Sequence[str]) -> np.ndarray:
    """The same as numbers [C], where every identity must have a group."""
    if not all("/" in name for name in names):
        raise UserError("data.groups=folders takes <group>/<identity>/, with data.label_level=2.")
    return _numbered([name.rpartition("/")[0] for name in names])


def of_table(path: Path, names: Sequence[str], encoding: str) -> dict[str, str]:
    """The groups of those identities that a table with the columns identity and group lists."""
    table = tables.read_table(path, ["identity"], encoding)
    listed: dict[str, str] = {}
    for row, (name, group) in enumerate(zip(table.column("identity"), table.column("group"), strict=True)):
        if name is None or group is None:
            raise UserError(f"{table.where(row, 'identity' if name is None else 'group')} is empty.")
        if listed.setdefault(composed(str(name)), str(group)) != str(group):
            raise UserError(f"{table.where(row, 'group')}: {name} is in another group further up.")
    found = {
        name: listed.get(composed(name), listed.get(composed(name).rpartition("/")[2])) for name in names
    }
    return {name: group for name, group in found.items() if group is not None}


def from_table(path: Path, names: Sequence[str], encoding: str) -> np.ndarray:
    """The same as numbers [C], where every identity must have a group."""
    found = of_table(path, names, encoding)
    missing = [name for name in names if name not in found]
    if missing:
        raise UserError(f"{path} has no group for the identities {abridge(missing)}.")
    return _numbered([found[name] for name in names])


def _numbered(group_names: Sequence[str]) -> np.ndarray:
    distinct, numbers = np.unique(group_names, return_inverse=True)
    if not 2 <= len(distinct) <= _MOST_ENVIRONMENTS:
        raise UserError(
            f"data.groups has {len(distinct)} groups, and there must be 2 to {_MOST_ENVIRONMENTS}."
        )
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
    if cast(FaceSpec, checkpoint.header["spec"]).get("roster") != roster:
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


class Agreement(NamedTuple):
    """How well a partition matches known groups.

    Attributes:
        percent: The share of identities on which they agree, under the best one-to-one matching of
            environments with groups.
        adjusted_rand_index: 0 for chance, and 1 for the same partition (Hubert and Arabie, 1985).
    """

    percent: float
    adjusted_rand_index: float


def agreement(environments: np.ndarray, groups: np.ndarray) -> Agreement:
    """Compares a partition [C] with groups [C]."""
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics.cluster import adjusted_rand_score, contingency_matrix

    counts = contingency_matrix(groups, environments)
    matched = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return Agreement(100 * float(matched) / len(groups), float(adjusted_rand_score(groups, environments)))
