"""What a command, or a call from Python, asks for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core.writers.writer import Group


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags' values, under the flags' names.

    Attributes:
        config: A config's name or file, or from Python the config itself.
        overrides: Each --config.KEY's text. From Python, the value itself. None switches a boolean on.
        own_flags: The values given to flags that the user's code has defined with absl, by name.
        command_line: The interpreter and all its arguments, if the request is this process's own command.
        group: For a sweep's run, the sweep.
        recipe_values: For a sweep's run, the values that the sweep's named config had when the sweep began.
    """

    config: str | ConfigDict = ""
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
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
    parallel: int | None = None
    halving: int | None = None
    metrics: str = ""
    step: int | None = None
    retrain: int | None = None
    leave_out: int | None = None
    help: bool = False
    predict_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    recipe_values: Mapping[str, Any] | None = None
    group: Group | None = None
    command_line: tuple[str, ...] = ()
