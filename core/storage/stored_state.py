"""A checkpoint on disk: one file and, for a sharded state, a folder with a part for each process."""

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


def _part_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def write_sharded(path: Path, tensors: Params, cuts: Mapping[str, Cut], header: Header) -> None:
    """Writes a sharded checkpoint. All processes call it together.

    Each writes its shards of the tensors in `cuts`. Rank 0 then writes `path`, with the other tensors and the
    parts' checksums, so the checkpoint exists only once it is whole.
    """
    folder = distributed.from_main(lambda: f"parts-{int(tensors['step']):09d}-{uuid.uuid4().hex[:8]}")
    own_file = path.parent / folder / _part_name(distributed.rank())
    checksum = tensor_files.write(own_file, {name: tensors[name] for name in cuts}, {"kind": "part"})
    checksums = distributed.gather_objects(checksum)
    if distributed.is_main():
        parts = Parts(folder=folder, sha256=checksums, axes={name: cut.axis for name, cut in cuts.items()})
        replicated = {name: tensor for name, tensor in tensors.items() if name not in cuts}
        header = header | {"format_version": tensor_files.SHARDED_VERSION, "parts": parts}
        tensor_files.write(path, replicated, header)


def parts_folder(path: Path) -> Path | None:
    """The folder of a checkpoint's parts, if it has any."""
    parts = tensor_files.peek(path).get("parts")
    return path.parent / Path(parts["folder"]).name if parts else None


def _open_parts(path: Path, parts: Parts, verify: bool) -> list[TensorFile]:
    folder = path.parent / Path(parts["folder"]).name
    files = []
    for rank, checksum in enumerate(parts["sha256"]):
        file = TensorFile(folder / _part_name(rank))
        if file.header is None or file.header.get("sha256") != checksum:
            raise DamagedFile(f"{path} is damaged: {file.path} is not its part.")
        if verify:
            file.verify()
            file = TensorFile(file.path)  # Without the pages that have been read.
        files.append(file)
    return files


class StoredState(Mapping[str, Tensor]):
    """A checkpoint's tensors by their paths in the state, which are read from disk when they are asked for.

    Args:
        path: The checkpoint's file.
        verify: Checks every checksum first, which takes reading all of it.

    Attributes:
        header: The file's header.
        shapes: Each tensor's whole shape, with any shards joined.
    """

    def __init__(self, path: Path, *, verify: bool = True) -> None:
        self._main = TensorFile(path)
        if verify:
            self._main.verify()
        if self._main.header is None or self._main.header.get("kind") != "checkpoint":
            raise DamagedFile(f"{path} is not a checkpoint. If it holds weights, give it as init.weights.")
        self.header = self._main.header
        self.shapes = dict(self._main.shapes)
        self._shard_axes: dict[str, int] = {}
        self._parts: list[TensorFile] = []
        if "parts" in self.header:
            self._shard_axes = self.header["parts"]["axes"]
            self._parts = _open_parts(path, self.header["parts"], verify)
        for name, axis in self._shard_axes.items():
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
        if name not in self._shard_axes:
            return self._main.read(name)
        return torch.cat([part.read(name) for part in self._parts], self._shard_axes[name])

    def read_into(self, name: str, out: Tensor, cut: Cut | None) -> None:
        """Fills `out` with a tensor or, given a `cut`, with this process's shard of it.

        The tensor may have been saved whole, or by another number of processes.
        """
        axis = cut.axis if cut else 0
        wanted = distributed.own_range(cut.size) if cut else None
        if name not in self._shard_axes:
            self._main.read(name, axis, wanted, out)
            return
        saved_axis = self._shard_axes[name]
        start = 0
        for part in self._parts:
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
