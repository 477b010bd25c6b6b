"""What a workdir holds, read once. Everything that a command decides about it is decided from this."""

import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from core.errors import UserError
from core.paths import user_path
from core.storage import Checkpoint, Header, Summary, Workdir, tensor_files
from core.storage.checkpoints import Checkpoints
from core.storage.records import Description
from core.storage.tensor_files import DamagedFile


class Saved(NamedTuple):
    """A checkpoint or weights file that has passed its checksum, without its tensors.

    Attributes:
        bests: The names of the weights files for which it has a best score.
    """

    path: Path
    header: Header
    bests: tuple[str, ...] = ()

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Saved":
        bests = []
        for name in checkpoint.shapes:
            if name.startswith("best/") and checkpoint.read(name) > -math.inf:
                bests.append(f"{name.removeprefix('best/')}.safetensors")
        return Saved(checkpoint.path, checkpoint.header, tuple(bests))


@dataclasses.dataclass(frozen=True)
class WorkdirContents:
    """The default is a folder that holds nothing, or does not exist.

    Attributes:
        description: run.json; empty if the folder is not a run's.
        config: config.json, if there is one.
        summary: summary.json; empty until the run has ended or stopped.
        checkpoints: The steps that have a checkpoint file, whole or not.
        weights: The weights files, by their paths in the workdir.
        trained: The newest whole checkpoint, or else any weights: the proof of how the run has trained.
        clashes: In a folder that is not a run's, the files that training would overwrite.
    """

    path: Path = Path()
    description: Description = dataclasses.field(default_factory=Description)
    config: dict[str, Any] | None = None
    summary: Summary = dataclasses.field(default_factory=Summary)
    checkpoints: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    trained: Saved | None = None
    clashes: tuple[str, ...] = ()

    @property
    def is_run(self) -> bool:
        return bool(self.description)

    @property
    def has_trained(self) -> bool:
        """Until it has, the folder may be started again with any config."""
        return bool(self.checkpoints or self.weights)


def survey(workdir: Workdir, *, verify: bool = True) -> WorkdirContents:
    """Reads a workdir, and writes nothing. Only `verify` finds `trained`, by reading a whole checkpoint."""
    workdir.check_readable()
    if not workdir.run_file.exists():
        return WorkdirContents(workdir.path, clashes=tuple(workdir.clashes()))
    files = [*workdir.path.glob("*.safetensors"), *workdir.kept.glob("*.safetensors")]
    weights = sorted(str(file.relative_to(workdir.path)) for file in files if not file.name.startswith("."))
    return WorkdirContents(
        workdir.path,
        description=workdir.description(),
        config=workdir.config() if workdir.config_file.exists() else None,
        summary=workdir.summary(),
        checkpoints=tuple(Checkpoints(workdir.checkpoints).paths()),
        weights=tuple(weights),
        trained=_trained(workdir, weights) if verify else None,
    )


def _trained(workdir: Workdir, weights: list[str]) -> Saved | None:
    # Damage is reported by whoever goes on to use the file. Rank 0 chooses that, so only it reads them whole.
    is_first = os.environ.get("RANK", "0") == "0"
    for path in reversed(Checkpoints(workdir.checkpoints).paths().values()):
        with contextlib.suppress(DamagedFile):
            return Saved.of(Checkpoint(path, verify=is_first))
    last_weights_first = sorted(weights, key=lambda name: name != workdir.last_file.name)
    for name in last_weights_first:
        with contextlib.suppress(DamagedFile):
            _, header = tensor_files.read(workdir.path / name)
            if header is not None:
                return Saved(workdir.path / name, header)
    return None


def find_checkpoint(location: str) -> Saved:
    """The checkpoint that --resume_from names: a file, or the newest whole one of a run or a folder."""
    path = user_path(location)
    if path.is_file():
        return Saved.of(Checkpoint(path))
    checkpoint = Checkpoints(Workdir(path).checkpoints).newest() or Checkpoints(path).newest()
    if checkpoint is None:
        raise UserError(f"--resume_from: {path} is neither a checkpoint nor a run that has one.")
    return Saved.of(checkpoint)
