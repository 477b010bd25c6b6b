"""The JSON header of a checkpoint or a weights file."""

from typing import Any, Literal, TypedDict

from core.spec import Spec


class Parts(TypedDict):
    """Where a sharded checkpoint keeps its sharded tensors.

    Attributes:
        folder: The folder beside the checkpoint that has one `rank-<K>.safetensors` for each process.
        sha256: Each of those files' checksums, by rank.
        axes: For each sharded tensor, the axis along which its parts are concatenated.
    """

    folder: str
    sha256: list[str]
    axes: dict[str, int]


class Header(TypedDict, total=False):
    """What a file carries besides tensors. Which keys it has depends on its `kind`.

    Attributes:
        format_version: 1, or 2 for a sharded checkpoint. Filled in when the file is written.
        kind: A "part" is one process's share of a sharded checkpoint. Filled in when the file is written.
        sha256: The checksum of the other keys and of all tensors. Filled in when the file is written.
        project: The name of the project that trained the model.
        config: The run's config, as nested dicts.
        spec: The spec of the training data.
        code: The names of any "build", "model" and "loss" from outside the project.
        fingerprint: A hash of the data, which must match for the run to resume.
        fingerprint_version: 3. `core.migrations` has the earlier ones; a file without the key is of 1.
        trained_on: The examples and groups that the weights have been trained on, if that is known: see
            `core.data.history`.
        averaged: Whether inference uses the EMA of the weights.
        step: In weights only: the training step at which they were saved.
        bests: In weights only: the names of the best weights that the run had kept by then.
        unsaved: In weights only: variables that `state_dict()` leaves out, as safetensors in base64.
        parts: In a sharded checkpoint only.
    """

    format_version: int
    kind: Literal["checkpoint", "weights", "part"]
    sha256: str
    project: str
    config: dict[str, Any]
    spec: Spec
    code: dict[str, str]
    fingerprint: str
    fingerprint_version: int
    trained_on: str
    averaged: bool
    step: int
    bests: list[str]
    unsaved: str
    parts: Parts
