"""Whole training states on disk: written in the background, rotated, and verified when read."""

import logging
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from core import distributed, tree
from core.distributed.shards import Cut
from core.errors import UserError, abridge
from core.files import PARTIAL_SUFFIX, writing
from core.optim.applying import hyperparameter_paths, with_missed
from core.state import State, moved, replace
from core.storage import tensor_files
from core.storage.header import Header
from core.storage.stored_state import PARTS_PATTERN, StoredState, parts_folder, write_sharded
from core.storage.tensor_files import DamagedFile
from core.tree import Params

_log = logging.getLogger(__name__)
_NAME = re.compile(r"step-(\d+)\.safetensors")
_MISSED = re.compile(r"opt/(?:.*/)?adam/missed/(.*)")
# Under precision "auto" a loss scale comes and goes with the device, as patience does with --extend.
_OPTIONAL = ("loss_scale/", "patience/")


class Checkpoint(NamedTuple):
    """A saved training state.

    Attributes:
        path: Its file.
        tensors: The state's tensors by their paths, such as "params/head.weight".
        header: The "project", "config", "spec" and "fingerprint" of its run, among others.
    """

    path: Path
    tensors: Mapping[str, Tensor]
    header: Header

    def restore(
        self,
        like: State,
        *,
        branch: bool = False,
        cuts_of: Callable[[State], Mapping[str, Cut]] | None = None,
    ) -> State:
        """The saved state.

        Args:
            like: A state of the same task, whose structure, memory layouts and devices the result has.
            branch: Starts a new run from it, with `like`'s seed and hyperparameters and no best score.
            cuts_of: Gives a state's sharded tensors by path. Of those, `like` has only this process's shard.
        """
        cuts = cuts_of(like) if cuts_of else {}
        like = replace(like, opt=with_missed(like["opt"], self._parameters_with_missed_updates()))
        leaves = tree.flatten(like)
        structure = tree.map_leaves(lambda _: None, like)
        settings = {"seed", *hyperparameter_paths(like["opt"], "opt/")}
        del like  # If the caller has let go of it too, each tensor is freed before its successor is made.
        shapes = {}
        for name in leaves:
            is_new_here = name.startswith(_OPTIONAL) and name not in self.tensors
            starts_afresh = branch and (name in settings or name.startswith(("best/", "patience/")))
            if not (is_new_here or starts_afresh):
                shapes[name] = cuts[name].whole_shape(leaves[name]) if name in cuts else leaves[name].shape
        self._check_shapes(shapes, leaves)
        for name in shapes:
            device = leaves[name].device
            leaf = torch.empty_like(leaves.pop(name), device="cpu")
            self._read_into(name, leaf, cuts.get(name))
            leaves[name] = moved(leaf, device)
        return tree.unflatten(leaves, structure)

    def _parameters_with_missed_updates(self) -> list[str]:
        """An optimiser counts missed updates only for these, so a new state lacks their entries."""
        return [match[1] for match in map(_MISSED.fullmatch, self.tensors) if match]

    def _read_into(self, name: str, out: Tensor, cut: Cut | None) -> None:
        if isinstance(self.tensors, StoredState):
            self.tensors.read_into(name, out, cut)
        elif cut:
            out.copy_(cut.of(self.tensors[name]))
        else:
            out.copy_(self.tensors[name])

    def _check_shapes(self, wanted: Mapping[str, torch.Size], known: Collection[str]) -> None:
        if isinstance(self.tensors, StoredState):
            saved = self.tensors.shapes
        else:
            saved = {name: tensor.shape for name, tensor in self.tensors.items()}
        mismatched = [name for name, shape in wanted.items() if saved.get(name) != shape]
        unexpected = [name for name in saved if name not in known and not name.startswith(_OPTIONAL)]
        if mismatched or unexpected:
            names = abridge(mismatched + unexpected)
            raise UserError(
                f"{self.path} does not fit this model and optimiser: {names} differ.\n"
                "To start from its weights alone, set init.weights instead."
            )


def open_checkpoint(path: Path, *, verify: bool = True) -> Checkpoint:
    """A checkpoint whose tensors stay on disk until they are needed. `verify` checks its checksums."""
    stored = StoredState(path, verify=verify)
    return Checkpoint(path, stored, stored.header)


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads and verifies one checkpoint, with any parts joined."""
    opened = open_checkpoint(path)
    return opened._replace(tensors=dict(opened.tensors))


class Checkpoints:
    """A folder of `step-<N>.safetensors` files, of which the newest `keep` stay."""

    def __init__(self, folder: Path, keep: int = 3) -> None:
        self.folder = folder
        self.keep = keep
        self._pending: Future[None] | None = None

    def paths(self) -> dict[int, Path]:
        """The files by step, oldest first."""
        found = []
        for path in self.folder.glob("step-*"):
            match = _NAME.fullmatch(path.name)
            if match:
                found.append((int(match[1]), path))
        return dict(sorted(found))

    def newest(self) -> Checkpoint | None:
        """Opens the newest checkpoint that is not damaged. None if there are no files."""
        paths = self.paths()
        for path in reversed(paths.values()):
            try:
                return open_checkpoint(path)
            except DamagedFile as error:
                _log.warning("%s Falling back to the checkpoint before it.", error)
        if paths:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Start again in a new workdir.")
        return None

    def save(self, state: State, header: Header) -> None:
        """Starts writing a copy of `state`, after any earlier write. The next step may reuse its memory."""
        self.wait()
        copies = tensor_files.copies_on_host(tree.flatten(state))
        writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._pending = writer.submit(self._write, copies, {"kind": "checkpoint", **header})
        writer.shutdown(wait=False)

    def check(self) -> None:
        """Raises the error of a write that has failed, without waiting for one that is under way."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last state is safely on disk."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def save_sharded(self, state: State, header: Header, cuts: Mapping[str, Cut]) -> None:
        """All processes call it together. It copies nothing on a CPU, and returns once all is on disk."""
        step = int(state["step"])
        write_sharded(self._path(step), tree.flatten(state), cuts, {"kind": "checkpoint", **header})
        distributed.from_main(lambda: self._rotate(step))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.safetensors"

    def _write(self, copies: Params, header: Header) -> None:
        step = int(copies["step"])
        tensor_files.write_copies(self._path(step), copies, header)
        copies.clear()
        self._rotate(step)

    def _rotate(self, step: int) -> None:
        """Removes all but the newest `keep` checkpoints up to `step`, and what killed writes left."""
        # Later steps can only be damaged files that a resume passed over. They must not displace whole ones.
        paths = self.paths()
        kept = [number for number in paths if number <= step][-self.keep :]
        stale = [path for number, path in paths.items() if number not in kept]
        parts_folders = set(self.folder.glob(PARTS_PATTERN))
        if parts_folders:
            stale += parts_folders - {parts_folder(paths[number]) for number in kept}
        with writing(self.folder):
            drafts = list(self.folder.glob(f".*{PARTIAL_SUFFIX}"))
            for path in stale + drafts:
                if path.is_dir():
                    shutil.rmtree(path)
                path.unlink(missing_ok=True)
