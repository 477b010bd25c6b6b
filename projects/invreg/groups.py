"""Partitions that are given rather than learned: known groups of identities, and saved partitions.

The spec holds each as text, with a byte for each identity, so that a run never needs their files again.
"""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Spec, tables
from core.data.folders import composed
from core.data.npy import read_npy
from core.errors import UserError, abridge
from core.paths import user_path
from core.storage import Workdir, read_checkpoint
from projects.invreg import synthetic

_MOST_ENVIRONMENTS = 256


def _encoded(environments: np.ndarray) -> str:
    return base64.b64encode(environments.astype(np.uint8).tobytes()).decode()


def decoded(text: str) -> np.ndarray:
    """Each identity's environment or group [C], from an entry of the spec."""
    return np.frombuffer(base64.b64decode(text), np.uint8).astype(np.int64)


def spec_entries(config: ConfigDict, names: Sequence[str], is_synthetic: bool) -> Spec:
    """The known "groups", if there are any, and the "given_partitions" that are active from the start.

    Args:
        names: The identities' folders or, for RecordIO, their numbers.
    """
    groups = (
        synthetic.groups(len(names)) if is_synthetic and not config.data.groups else _known(config, names)
    )
    given = [found for place in config.partition.initial for found in _saved(user_path(place), len(names))]
    if config.partition.use_groups:
        if groups is None:
            raise UserError("partition.use_groups needs data.groups.")
        given.append(groups)
    entries: Spec = {} if groups is None else {"groups": _encoded(groups)}
    return entries | ({"given_partitions": [_encoded(x) for x in given]} if given else {})


def _known(config: ConfigDict, names: Sequence[str]) -> np.ndarray | None:
    if not config.data.groups:
        return None
    if config.data.groups == "folders":
        if not all("/" in name for name in names):
            raise UserError("data.groups=folders takes <group>/<identity>/, with data.label_level=2.")
        found = [name.rpartition("/")[0] for name in names]
    else:
        path = user_path(config.data.groups)
        found = _from_table(path if path.exists() else user_path(config.data.root) / path, names)
    distinct, numbers = np.unique(found, return_inverse=True)
    if not 2 <= len(distinct) <= _MOST_ENVIRONMENTS:
        raise UserError(
            f"data.groups has {len(distinct)} groups, and there must be 2 to {_MOST_ENVIRONMENTS}."
        )
    return numbers


def _from_table(path: Path, names: Sequence[str]) -> list[str]:
    listed: dict[str, str] = {}
    for origin, row in tables.records(path, ["identity"]):
        if not {"identity", "group"} <= row.keys():
            raise UserError(f"{origin} needs an identity and a group.")
        if listed.setdefault(composed(str(row["identity"])), str(row["group"])) != str(row["group"]):
            raise UserError(f"{origin}: {row['identity']} is in another group further up.")
    found = [listed.get(composed(name), listed.get(composed(name.rpartition("/")[2]), "")) for name in names]
    if missing := [name for name, group in zip(names, found, strict=True) if not group]:
        raise UserError(f"{path} has no group for the identities {abridge(missing)}.")
    return found


def _saved(path: Path, identities: int) -> list[np.ndarray]:
    """From upstream's final_partition.npy of logits [C, E], environments [C], or a run's checkpoint."""
    if path.suffix.lower() == ".npy":
        try:
            arrays = [read_npy(path)]
        except Exception as error:  # A damaged header can raise nearly anything.
            raise UserError(f"partition.initial: cannot read {path}: {error}.") from error
    else:
        newest = max(Workdir(path).checkpoints.glob("step-*.safetensors"), default=path)
        tensors = read_checkpoint(newest).tensors if newest.is_file() else {}
        if "extras/active" not in tensors or not tensors["extras/active"].any():
            raise UserError(f"partition.initial: {path} is no .npy file, nor a run that has partitions.")
        arrays = list(tensors["extras/partitions"][tensors["extras/active"]].numpy())
    found = [x.argmax(1) if x.ndim == 2 and x.size else x for x in arrays]
    for array, environments in zip(arrays, found, strict=True):
        is_whole = np.isin(environments, range(_MOST_ENVIRONMENTS)).all() and np.isfinite(array).all()
        if environments.shape != (identities,) or not is_whole:
            raise UserError(
                f"partition.initial: {path} is {list(array.shape)}. For this data's "
                f"{identities} identities it "
                f"should be logits [{identities}, environments], or each one's environment."
            )
    return found


def agreement(environments: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """How well a partition [C] matches groups [C].

    That is the percentage of identities on which they agree, under the best pairing of environments with
    groups; and the adjusted Rand index, which is 0 for chance and 1 for the same partition.
    """
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics import adjusted_rand_score, confusion_matrix

    counts = confusion_matrix(groups, environments)
    matched = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return 100 * float(matched) / len(groups), float(adjusted_rand_score(groups, environments))
