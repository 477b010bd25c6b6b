"""Whole training states on disk: written in the background, rotated, and verified when read."""

import logging
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from core import tree
from core.errors import UserError, abridge
from core.optim.applying import with_missed
from core.state import State, moved, replace
from core.storage import tensor_files
from core.storage.atomic import PARTIAL_SUFFIX, writing
from core.storage.tensor_files import DamagedFile
from core.tree import Params

_log = logging.getLogger(__name__)
_NAME = re.compile(r"step-(\d+)\.safetensors")
# Under precision "auto" a loss scale comes and goes with the device, as patience does with --extend.
_OPTIONAL = ("loss_scale/", "patience/")


class Checkpoint(NamedTuple):
    """A state's tensors by path, and the header: "project", "config", "spec" and "fingerprint"."""

    path: Path
    tensors: Params
    header: dict[str, Any]

    def restore(self, like: State, *, branch: bool = False) -> State:
        """The saved state, with the structure and devices of `like`.

        Args:
            branch: Starts a new run from it, with `like`'s seed and hyperparameters and no best score.
        """
        missed = [path.partition("/missed/")[2] for path in self.tensors if re.match("opt/.*/missed/", path)]
        like = replace(like, opt=with_missed(like["opt"], missed))
        wanted = tree.flatten(like)
        saved = dict(self.tensors)
        for name, fresh in wanted.items():
            is_setting = name == "seed" or name.startswith(("best/", "patience/")) or "/hyper/" in name
            if (name.startswith(_OPTIONAL) and name not in saved) or (branch and is_setting):
                saved[name] = fresh
        misfits = [name for name in wanted if name not in saved or saved[name].shape != wanted[name].shape]
        misfits += [name for name in saved if name not in wanted and not name.startswith(_OPTIONAL)]
        if misfits:
            raise UserError(
                f"{self.path} does not fit this model and optimiser: {abridge(misfits)} differ.\n"
                "To start from its weights alone, set init.weights instead."
            )
        return tree.unflatten(
            {name: moved(saved[name].to(leaf.dtype), leaf.device) for name, leaf in wanted.items()}, like
        )


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads and verifies one file."""
    tensors, header = tensor_files.read(path)
    if header is None or header["kind"] != "checkpoint":
        raise DamagedFile(f"{path} is not a checkpoint. If it holds weights, give it as init.weights.")
    return Checkpoint(path, tensors, header)


class Checkpoints:
    """A folder of `step-<N>.safetensors` files, of which the newest `keep` stay."""

    def __init__(self, folder: Path, keep: int = 3) -> None:
        self.folder, self.keep = folder, keep
        self._pending: Future[None] | None = None

    def paths(self) -> dict[int, Path]:
        """The files by step, oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there are no files. Damaged ones are passed over."""
        paths = self.paths()
        for path in reversed(paths.values()):
            try:
                return read_checkpoint(path)
            except DamagedFile as error:
                _log.warning("%s Falling back to the checkpoint before it.", error)
        if paths:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Start again in a new workdir.")
        return None

    def save(self, state: State, header: Mapping[str, Any]) -> None:
        """Starts writing a copy of `state`, after any earlier write. The next step may reuse its memory."""
        self.wait()
        copies = tensor_files.copies_on_host(tree.flatten(state))
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending = writer.submit(self._write, copies, {"kind": "checkpoint", **header})
        writer.shutdown(wait=False)

    def check(self) -> None:
        """Raises the error of a write that has failed, without waiting for one that is under way."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last state is safely on disk."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, copies: Params, header: dict[str, Any]) -> None:
        step = int(copies["step"])
        tensor_files.write_copies(self.folder / f"step-{step:09d}.safetensors", copies, header)
        copies.clear()
        # Later steps can only be damaged files that a resume passed over. They must not displace whole ones.
        paths = self.paths()
        kept = [number for number in paths if number <= step][-self.keep :]
        stale = [path for number, path in paths.items() if number not in kept]
        with writing(self.folder):
            for path in [*stale, *self.folder.glob(f".*{PARTIAL_SUFFIX}")]:
                if path.is_dir():
                    shutil.rmtree(path)
                path.unlink(missing_ok=True)
