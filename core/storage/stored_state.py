"""A checkpoint on disk: one file and, for a sharded state, a folder with a part for each process."""

import itertools
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from core import distributed
from core.distributed.shards import Cut
from core.storage import tensor_files
from core.storage.header import Header, Parts
from core.storage.tensor_files import DamagedFile, TensorFile
from core.tree import Params

PARTS_PATTERN = "parts-*"


def write_sharded(path: Path, tensors: Params, cuts: Mapping[str, Cut], header: Header) -> None:
    """Each process writes its parts, and then rank 0 the file that names them, which makes the checkpoint."""
    folder = distributed.from_main(lambda: f"parts-{int(tensors['step']):09d}-{uuid.uuid4().hex[:8]}")
    own = path.parent / folder / f"rank-{distributed.rank():05d}.safetensors"
    checksum = tensor_files.write(own, {name: tensors[name] for name in cuts}, {"kind": "part"})
    checksums = distributed.gather_objects(checksum)
    if distributed.is_main():
        parts: Parts = {
            "folder": folder,
            "sha256": checksums,
            "axes": {name: cut.axis for name, cut in cuts.items()},
        }
        whole = {name: x for name, x in tensors.items() if name not in cuts}
        tensor_files.write(
            path, whole, {**header, "format_version": tensor_files.SHARDED_VERSION, "parts": parts}
        )


def parts_folder(path: Path) -> Path | None:
    """The folder of a checkpoint's parts, if it has any."""
    parts = tensor_files.peek(path).get("parts")
    return path.parent / Path(parts["folder"]).name if parts else None


class StoredState(Mapping[str, Tensor]):
    """A checkpoint's tensors by path, which are read from disk when they are asked for.

    Args:
        verify: Checks every checksum first, which takes reading all of it.
    """

    def __init__(self, path: Path, *, verify: bool = True) -> None:
        self._main = TensorFile(path)
        if verify:
            self._main.verify()
        if self._main.header is None or self._main.header.get("kind") != "checkpoint":
            raise DamagedFile(f"{path} is not a checkpoint. If it holds weights, give it as init.weights.")
        self.header, self.shapes = self._main.header, dict(self._main.shapes)
        listed = self.header.get("parts", Parts(folder="", sha256=[], axes={}))
        self._axes: dict[str, int] = listed["axes"]
        self._parts: list[TensorFile] = []
        for rank, checksum in enumerate(listed["sha256"]):
            part = TensorFile(path.parent / Path(listed["folder"]).name / f"rank-{rank:05d}.safetensors")
            if (part.header or {}).get("sha256") != checksum:
                raise DamagedFile(f"{path} is damaged: {part.path} is not its part.")
            if verify:
                part.verify()
                part = TensorFile(part.path)  # Without the pages that have been read.
            self._parts.append(part)
        for name, axis in self._axes.items():
            shape = list(self._parts[0].shapes[name])
            shape[axis] = sum(part.shapes[name][axis] for part in self._parts)
            self.shapes[name] = torch.Size(shape)

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._axes:
            return self._main.read(name)
        return torch.cat([part.read(name) for part in self._parts], self._axes[name])

    def read_into(self, name: str, out: Tensor, cut: Cut | None) -> None:
        """Fills `out` with a tensor or, given a `cut`, with this process's part of it."""
        axis, wanted = (cut.axis, distributed.own_range(cut.size)) if cut else (0, None)
        if name not in self._axes:
            self._main.read(name, axis, wanted, out)
            return
        saved_axis = self._axes[name]
        bounds = [0, *itertools.accumulate(part.shapes[name][saved_axis] for part in self._parts)]
        for part, (start, stop) in zip(self._parts, itertools.pairwise(bounds), strict=True):
            if wanted is None or axis != saved_axis:
                part.read(name, axis, wanted, out.narrow(saved_axis, start, stop - start))
            elif both := range(max(start, wanted.start), min(stop, wanted.stop)):
                inside = range(both.start - start, both.stop - start)
                part.read(name, axis, inside, out.narrow(axis, both.start - wanted.start, len(both)))
