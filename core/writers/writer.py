"""What a writer is, and what it is told about its run. This imports no torch, for the trackers' sake."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

_SECRET_VARIABLE = re.compile("KEY|TOKEN|PASSWORD|SECRET|CREDENTIAL")


class Writer(Protocol):
    """Takes a run's results, on rank 0 only. Inherit from it to leave some methods out."""

    def config(self, values: Mapping[str, Any]) -> None:
        """Comes first, each time that the run starts or resumes, with the config by dotted key."""
        return

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Steps never fall, but one may come again with other names, as when an evaluation follows it."""
        return

    def media(self, step: int, files: Mapping[str, Path]) -> None:
        """After each evaluation during training: its .png, .txt and .md files, by "<split>/<name>"."""
        return

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        """The final evaluation's PNG files by name, with the step of the weights that it scored."""
        return

    def summary(self, values: Mapping[str, Any]) -> None:
        """The final evaluation's metrics, "step" and "finished". An interrupted run has none."""
        return

    def close(self) -> None:
        """Comes last, however the run ends."""
        return


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """The run that a writer is opened for.

    Attributes:
        id: Stays the same when the run resumes or its workdir moves.
        step: The step that it goes on from. A killed run repeats the steps since its last checkpoint.
        sweep: The folder of the sweep that the run is part of, and `sweep_id` that sweep's id.
    """

    project: str
    workdir: Path
    id: str
    step: int
    sweep: Path | None = None
    sweep_id: str = ""

    @property
    def name(self) -> str:
        """The workdir's name."""
        return self.workdir.name

    @property
    def notes(self) -> Path:
        """A folder for what a writer must remember until the run resumes."""
        return self.workdir / "trackers"


@dataclasses.dataclass(frozen=True)
class Group:
    """What a sweep's runs share.

    Attributes:
        failed: The writers that one run has given up on, which the others then do not wait for.
    """

    folder: Path
    failed: set[str] = dataclasses.field(default_factory=set)


class Row(NamedTuple):
    """A line of metrics.jsonl: a step, its time in seconds since 1970, and its metrics."""

    step: int
    time: float
    values: dict[str, float]

    @staticmethod
    def of(line: dict[str, Any]) -> "Row":
        """From the parsed line, which it takes apart."""
        return Row(line.pop("step"), line.pop("time", 0), with_nans(line))


def with_nans(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values with NaN for None, which is how JSON files hold it."""
    return {name: math.nan if value is None else value for name, value in values.items()}


def describe_failure(error: Exception) -> str:
    """The error's first line, without the environment's keys and passwords, or those inside addresses."""
    text = f"{type(error).__name__}: {error}"
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) > 3:
            text = text.replace(value, "***")
    text = re.sub(r"://\S*@", "://***@", text)
    text = re.sub(r"(?i)(key|token|password|pwd|secret|signature|sig)=[^\s&]+", r"\1=***", text)
    return text.splitlines()[0][:300]
