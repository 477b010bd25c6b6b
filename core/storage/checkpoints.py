"""Whole training states on disk: written in the background, rotated, and verified when read.

A checkpoint is one file, and the folders of any `parts`. It is written last, and so exists only when whole.
"""

import functools
import logging
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from core import distributed, tree
from core.distributed.shards import Cut
from core.errors import UserError, abridge
from core.files import PARTIAL_SUFFIX, writing
from core.optim.applying import hyperparameter_paths, with_missed
from core.state import State, moved, replace
from core.storage import tensor_files
from core.storage.parts import Frozen, Held, folders_of, open_parts, write_parts
from core.storage.records import Header
from core.storage.tensor_files import DamagedFile, TensorFile
from core.tree import Params

_log = logging.getLogger(__name__)
_NAME = re.compile(r"step-(\d+)\.safetensors")

ALL_DAMAGED = (
    "Every checkpoint in {} is damaged, or lacks the frozen-… or parts-… folder that was beside it.\n"
    "Put that back, or start again in a new workdir."
)
_MISSED = re.compile(r"opt/(?:.*/)?adam/missed/(.*)")
# Under precision "auto" a loss scale comes and goes with the device, as patience does with --extend.
_OPTIONAL = ("loss_scale/", "patience/")


class Checkpoint:
    """A saved state. Its tensors go by their paths, such as "params/head.weight", and are read on demand.

    `verify` checks every checksum first, which takes reading all of it.

    Attributes:
        shapes: Each tensor's whole shape, with any shards joined.
    """

    def __init__(self, path: Path, *, verify: bool = True) -> None:
        self.path = path
        main = TensorFile(path)
        if verify:
            main.verify()
        if main.header is None or main.header.get("kind") != "checkpoint":
            raise DamagedFile(f"{path} is not a checkpoint. If it holds weights, give it as init.weights.")
        self.header = main.header
        self._held = open_parts(path, self.header, verify) | dict.fromkeys(main.shapes, Held([main]))
        self.shapes: dict[str, torch.Size] = {}
        for name, (files, axis) in self._held.items():
            shape = list(files[0].shapes[name])
            if len(files) > 1:
                shape[axis] = sum(file.shapes[name][axis] for file in files)
            self.shapes[name] = torch.Size(shape)

    @functools.cached_property
    def tensors(self) -> Params:
        """All of the state's tensors."""
        return {name: self.read(name) for name in self.shapes}

    def read(self, name: str) -> Tensor:
        """One tensor, with any shards joined."""
        files, axis = self._held[name]
        pieces = [file.read(name) for file in files]
        return torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]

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
        # An optimiser counts missed updates only for some parameters, so a new state lacks their entries.
        missed = [match[1] for match in map(_MISSED.fullmatch, self.shapes) if match]
        like = replace(like, opt=with_missed(like["opt"], missed))
        leaves = tree.flatten(like)
        structure = tree.map_leaves(lambda _: None, like)
        settings = {"seed", *hyperparameter_paths(like["opt"], "opt/")}
        del like  # If the caller has let go of it too, each tensor is freed before its successor is made.
        shapes = {}
        for name in leaves:
            is_new_here = name.startswith(_OPTIONAL) and name not in self.shapes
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

    def _check_shapes(self, wanted: Mapping[str, torch.Size], known: Collection[str]) -> None:
        mismatched = [name for name, shape in wanted.items() if self.shapes.get(name) != shape]
        unexpected = [name for name in self.shapes if name not in known and not name.startswith(_OPTIONAL)]
        if mismatched or unexpected:
            names = abridge(mismatched + unexpected)
            raise UserError(
                f"{self.path} does not fit this model and optimiser: {names} differ.\n"
                "To start from its weights alone, set init.weights instead."
            )

    def _read_into(self, name: str, out: Tensor, cut: Cut | None) -> None:
        """Fills `out` with a tensor or, given a `cut`, with this process's shard of it.

        The tensor may have been saved whole, or by another number of processes.
        """
        axis = cut.axis if cut else 0
        wanted = distributed.own_range(cut.size) if cut else None
        files, saved_axis = self._held[name]
        if len(files) == 1:
            files[0].read(name, axis, wanted, out)
            return
        start = 0
        for part in files:
            size = part.shapes[name][saved_axis]
            if wanted is None or axis != saved_axis:
                part.read(name, axis, wanted, out.narrow(saved_axis, start, size))
            else:
                overlap = range(max(start, wanted.start), min(start + size, wanted.stop))
                if overlap:
                    in_part = range(overlap.start - start, overlap.stop - start)
                    in_out = out.narrow(axis, overlap.start - wanted.start, len(overlap))
                    part.read(name, axis, in_part, in_out)
            start += size


def read_checkpoint(path: Path) -> Checkpoint:
    """Opens and verifies one checkpoint."""
    return Checkpoint(path)


class Checkpoints:
    """A folder of `step-<N>.safetensors` files, of which the newest `keep` stay.

    Args:
        frozen: The parameters that do not train. They are written once, for all checkpoints.
    """

    def __init__(self, folder: Path, keep: int = 3, frozen: Collection[str] = ()) -> None:
        self.folder = folder
        self.frozen = Frozen(folder, [f"params/{name}" for name in frozen])
        self.keep = keep
        self._pending: Future[None] | None = None

    def paths(self) -> dict[int, Path]:
        """The files by step, oldest first."""
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*")))
        return dict(sorted((int(match[1]), self.folder / match[0]) for match in matches))

    def newest(self) -> Checkpoint | None:
        """Opens the newest checkpoint that is not damaged. None if there are no files."""
        paths = self.paths()
        for path in reversed(paths.values()):
            try:
                return Checkpoint(path)
            except DamagedFile as error:
                _log.warning("%s Falling back to the checkpoint before it.", error)
        if paths:
            raise UserError(ALL_DAMAGED.format(self.folder))
        return None

    def save(self, state: State, header: Header) -> None:
        """Starts writing a copy of `state`, after any earlier write. The next step may reuse its memory."""
        self.wait()
        tensors, listed = self.frozen.split(tree.flatten(state), None)
        copies = tensor_files.copies_on_host(tensors)
        writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._pending = writer.submit(self._write, copies, header | listed)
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
        tensors, listed = self.frozen.split(tree.flatten(state), cuts)
        shards = {name: tensors.pop(name) for name in cuts if name in tensors}
        listed["parts"] = write_parts(self.folder, f"parts-{step:09d}", shards, cuts)
        distributed.from_main(lambda: self._write(tensors, header | listed))

    def _write(self, copies: Params, header: Header) -> None:
        step = int(copies["step"])
        path = self.folder / f"step-{step:09d}.safetensors"
        tensor_files.write(path, copies, {"kind": "checkpoint", **header})
        copies.clear()
        self._rotate(step)

    def _rotate(self, step: int) -> None:
        """Removes all but the newest `keep` checkpoints up to `step`, and what killed writes left."""
        # Later steps can only be damaged files that a resume passed over. They must not displace whole ones.
        paths = self.paths()
        kept = [number for number in paths if number <= step][-self.keep :]
        stale = [path for number, path in paths.items() if number not in kept]
        folders = {*self.folder.glob("parts-*"), *self.folder.glob("frozen-*")}
        if folders:
            stale += folders.difference(*(folders_of(paths[number]) for number in kept))
        with writing(self.folder):
            for path in [*stale, *self.folder.glob(f".*{PARTIAL_SUFFIX}")]:
                if path.is_dir():
                    shutil.rmtree(path)
                path.unlink(missing_ok=True)
