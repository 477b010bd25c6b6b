"""The JSON records of a workdir, and the headers of its tensor files. At run time they are plain dicts."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import msgspec

from core.errors import UserError
from core.spec import Spec


def checked(value: Any, kind: Any, origin: object, *required: str) -> Any:
    """Returns JSON from a workdir if it is of the type `kind` and has these keys. Otherwise it is refused."""
    try:
        msgspec.convert(value, kind)
        problem = next((f"{key} is missing" for key in required if key not in value), "")
    except msgspec.ValidationError as error:
        problem = str(error)
    if problem:
        raise UserError(f"{origin} is not as purestep writes it: {problem}. Restore it, or move it away.")
    return value


class Lengths(TypedDict):
    """The keys under `train` that decide when a run is over, and that --extend may raise."""

    epochs: int
    steps: int
    patience: int


class Branch(TypedDict):
    """Where a branch began.

    Attributes:
        given: The absolute path that --resume_from named.
        checkpoint: The file that this led to, and `sha256` its checksum.
    """

    given: str
    checkpoint: str
    sha256: str


class Description(TypedDict, total=False):
    """run.json, which marks a folder as a run's.

    Attributes:
        recipe: The name or file of the config that the run started from.
        changes: (the recipe's value, the run's) for each dotted key in which they differ.
        branch: None if the run is no branch. Without the key, that is not known.
        extended_to: The lengths that the last --extend asked for.
        flags: A hash of the value of each flag that the user's code defines.
    """

    format_version: int
    project: str
    recipe: str
    changes: dict[str, tuple[Any, Any]]
    branch: Branch | None
    extended_to: Lengths | None
    flags: dict[str, str]


class ScoredWeights(TypedDict):
    """The weights file that a summary's metrics are of, and the step at which it was saved."""

    file: str
    step: int | None


class Goal(TypedDict):
    """The validation metric that chooses the best weights."""

    metric: str
    higher_is_better: bool


class Event(TypedDict):
    """A step that was "withheld", or a kind of spike, which began so many such `steps` in a row."""

    step: int
    kind: str
    steps: int
    loss: float | None
    explain_with: str


class PassedOver(TypedDict):
    """How many things of one kind a reader did not use, and the names of the first of them."""

    count: int
    names: list[str]


class Provenance(TypedDict, total=False):
    """What a result was made with.

    Attributes:
        versions: Those of Python and the main packages.
        commit: That of the project's checkout, if it is in one.
        threads: torch's threads in each of the `processes`.
    """

    versions: dict[str, str]
    commit: str | None
    device: str
    processes: int
    threads: int
    data_fingerprint: str


class Results(TypedDict, total=False):
    """What summary.json and eval.json both have.

    Attributes:
        metrics: Such as "test/top1". They are empty if a run was interrupted, and None where not finite.
        skipped_files: Corrupt files that `data.skip_corrupt` left out.
        passed_over: By the reason, what else the readers did not use.
        warnings: What the command warned of.
    """

    finished: bool
    metrics: Mapping[str, float | None]
    skipped_files: int
    passed_over: dict[str, PassedOver]
    warnings: list[str]
    provenance: Provenance


class Summary(Results, total=False):
    """summary.json: what a run last ended or stopped with.

    Attributes:
        epochs, steps, patience: The `Lengths` at which it is `finished`, or not.
        skipped_steps: Updates that were withheld because a gradient was not finite.
        events: The first hundred withheld updates and spikes.
        diverged: Whether so many in a row were withheld that the run ended.
    """

    step: int
    epochs: int
    steps: int
    patience: int
    weights: ScoredWeights
    skipped_steps: int
    events: list[Event]
    diverged: bool
    goal: Goal | None


class Scores(Results, total=False):
    """eval.json: the scores of the `weights` at this path, which were saved at `step`."""

    step: int | None
    weights: str


class Parts(TypedDict):
    """Where a checkpoint keeps its sharded tensors, or its frozen ones.

    Attributes:
        folder: The folder beside the checkpoint that has one `rank-<K>.safetensors` for each process.
        sha256: Each of those files' checksums, by rank.
        axes: For each sharded tensor, the axis along which its parts are joined. Rank 0 has any others.
    """

    folder: str
    sha256: list[str]
    axes: dict[str, int]


class Header(TypedDict, total=False):
    """What a file carries besides tensors. Which keys it has depends on its `kind`.

    Attributes:
        format_version: Filled in when the file is written.
        kind: A "part" is one process's file in a checkpoint's `Parts`. Filled in when the file is written.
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
        tied: In weights only: for each further name of a tied tensor, the one that it is stored under.
        parts, frozen: In a checkpoint only: its sharded tensors, and the parameters that do not train.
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
    tied: dict[str, str]
    parts: Parts
    frozen: Parts
