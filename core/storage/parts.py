"""Tensors that a checkpoint keeps in a folder beside it: the processes' shards, and frozen parameters."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from core import distributed
from core.distributed.shards import Cut
from core.files import PARTIAL_SUFFIX, replacing
from core.model import lazy_copies
from core.storage import tensor_files
from core.storage.records import Header, Parts
from core.storage.tensor_files import DamagedFile, TensorFile
from core.tree import Params

FEWEST_FROZEN_BYTES = 2**20
"""With fewer, a checkpoint stays a file that opens alone."""
Cuts: TypeAlias = Mapping[str, Cut] | None
"""A state's sharded tensors, if all processes save it together. None if rank 0 saves it alone."""


class Held(NamedTuple):
    """The files that have a tensor. If there are several, their pieces are joined along `axis`."""

    files: list[TensorFile]
    axis: int = 0


def _part_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def folders_in(home: Path) -> list[Path]:
    """The folders of parts that lie directly in `home`, whichever checkpoint they belong to."""
    return [file.parent for file in home.glob(f"*/{_part_name(0)}")]


def _gather(cuts: Cuts) -> Callable[[Any], list[Any]]:
    return (lambda value: [value]) if cuts is None else distributed.gather_objects


def write_parts(home: Path, stem: str, tensors: Params, cuts: Cuts) -> Parts:
    """Writes a folder in `home` that is named for its content, so that writing it again changes nothing.

    Each process writes its own shards, and rank 0 the whole tensors too.
    """
    name = _part_name(distributed.rank())
    axes = {path: cut.axis for path, cut in (cuts or {}).items() if path in tensors}
    own = {path: x for path, x in tensors.items() if path in axes or distributed.is_main()}
    draft = home / f".{stem}-{name}{PARTIAL_SUFFIX}"
    checksums = _gather(cuts)(tensor_files.write(draft, own, {"kind": "part"}))
    folder = f"{stem}-{hashlib.sha256(''.join(checksums).encode()).hexdigest()[:12]}"
    with replacing(home / folder / name) as moved:
        draft.replace(moved)
    _gather(cuts)(None)  # No checkpoint may name the folder before it is whole.
    return Parts(folder=folder, sha256=checksums, axes=axes)


def _listed(header: Header) -> list[Parts]:
    """Where two have a tensor, the later one counts."""
    return [parts for parts in (header.get("frozen"), header.get("parts")) if parts]


def folders_of(path: Path) -> list[Path]:
    """The folders that a checkpoint needs beside it."""
    return [path.parent / Path(parts["folder"]).name for parts in _listed(tensor_files.peek(path))]


def open_parts(path: Path, header: Header, verify: bool) -> dict[str, Held]:
    """Where each tensor of a checkpoint's folders is."""
    held: dict[str, Held] = {}
    for parts in _listed(header):
        folder = path.parent / Path(parts["folder"]).name
        if not folder.is_dir():
            raise DamagedFile(f"{path} needs the folder {folder.name} beside it. Copy the two together.")
        files = []
        for rank, checksum in enumerate(parts["sha256"]):
            file = TensorFile(folder / _part_name(rank))
            if file.header is None or file.header.get("sha256") != checksum:
                raise DamagedFile(f"{path} is damaged: {file.path} is not its part.")
            if verify:
                file.verify()
                file = TensorFile(file.path)  # Without the pages that have been read.
            files.append(file)
        held |= dict.fromkeys(files[0].shapes, Held(files[:1]))
        held |= {name: Held(files, axis) for name, axis in parts["axes"].items()}
    return held


class Frozen:
    """Writes the tensors that should never change once, and notices if one does, as a hook may make it.

    It watches them through copies that share their memory until either is written to.

    Args:
        paths: Those tensors' paths in the state.
    """

    def __init__(self, home: Path, paths: Collection[str]) -> None:
        self._home = home
        self._paths = list(paths)
        self._parts: Parts | None = None
        self._copies: Params = {}

    def split(self, tensors: Params, cuts: Cuts) -> tuple[Params, Header]:
        """What a checkpoint must hold of a flat state, and the entry of its header for the rest."""
        if self._paths and not self._parts:
            frozen = {path: tensors[path] for path in self._paths}
            if sum(_gather(cuts)(sum(x.nbytes for x in frozen.values()))) >= FEWEST_FROZEN_BYTES:
                self._parts = write_parts(self._home, "frozen", frozen, cuts)
        if not self._parts:
            return tensors, {}
        self.release(tensors, cuts)
        self.watch(tensors)
        return {path: x for path, x in tensors.items() if path not in self._copies}, {"frozen": self._parts}

    def release(self, tensors: Params, cuts: Cuts) -> None:
        """Stops watching. Writing a watched tensor to a file would copy it."""
        if self._copies:
            changed = set().union(*_gather(cuts)(lazy_copies.written(self._copies, tensors)))
            self._paths = [path for path in self._paths if path not in changed]
            self._copies = {}

    def watch(self, tensors: Params) -> None:
        """Goes on watching, from the state that `release` was given."""
        if self._parts:
            self._copies = lazy_copies.copies_on_write({path: tensors[path] for path in self._paths})
