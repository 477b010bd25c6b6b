"""What a command, or a call from Python, asks for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core.writers.writer import Group

MODES = {
    "train": "Trains, or resumes what the workdir holds, then evaluates.",
    "eval": "Scores the run's weights, or init.weights, and writes eval.json.",
    "predict": "Prints one JSON object for each file of --input.",
    "export": "Writes model.onnx, and checks it against torch.",
    "inspect": "Says what was read of the data, and draws examples of it in inspect.html.",
    "profile": "Times the train step on random batches, and writes profile.json.",
    "sweep": "Trains a run for each point of --sweep, and ranks them.",
    "audit": "Ranks the training examples by loss and gradient norm, in audit.jsonl.",
}
APPLYING_MODES = ("eval", "predict", "export", "audit")
"""The modes that use trained weights."""


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags' values, under the flags' names.

    Attributes:
        config: A config's name or file, or from Python the config itself.
        overrides: Each --config.KEY's text. From Python, the value itself. None switches a boolean on.
        config_flags: The --config.KEY arguments, until there is a config to read them against.
        own_flags: The values given to flags that the user's code has defined with absl, by name.
        group: For a sweep's run, the sweep.
        recipe_values: For a sweep's run, the values that the sweep's named config had when the sweep began.
    """

    config: str | ConfigDict = ""
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    config_flags: tuple[str, ...] = ()
    own_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    workdir: str = ""
    mode: str = "train"
    device: str = ""
    weights: str = ""
    extend: bool = False
    resume_from: str = ""
    input: str = ""
    embed: bool = False
    output: str = ""
    sweep: str = ""
    trials: int | None = None
    sweep_seed: int | None = None
    vmap: str = ""
    help: bool = False
    predict_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    recipe_values: Mapping[str, Any] | None = None
    group: Group | None = None
