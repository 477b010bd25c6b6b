"""The file format of checkpoints and weights: safetensors, with a JSON header and a checksum."""

import collections
import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from core.distributed.shards import Cut, own_range
from core.errors import UserError
from core.files import PARTIAL_SUFFIX, replacing
from core.storage.records import Header
from core.torch_internals import storage_identity
from core.tree import Params

FORMAT_VERSION = 3
_VALUES_AT_ONCE = 2**24
_METADATA_KEY = "purestep"
_LENGTH_BYTES = 8


class DamagedFile(UserError):
    """A file that was cut short or changed after it was written."""


def check_version(version: int, path: Path) -> None:
    """Refuses what a newer release wrote."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade purestep."
        )


def _checksum(
    shapes: Mapping[str, torch.Size], pieces: Callable[[str], Iterable[Tensor]], header: Header
) -> str:
    """The SHA-256 of the header, and of each tensor's name, dtype, shape and bytes, given in `pieces`."""
    covered = {key: value for key, value in header.items() if key != "sha256"}
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
    for name in sorted(shapes):
        for number, piece in enumerate(pieces(name)):
            if number == 0:
                digest.update(f"{name}:{piece.dtype}:{list(shapes[name])}".encode())
            digest.update(piece.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def copies_on_host(tensors: Params) -> Params:
    """Dense copies that share no memory, as safetensors needs them."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def write(path: Path, tensors: Params, header: Header) -> str:
    """Atomically writes tensors from any device, with a JSON header, and returns the checksum."""
    # safetensors takes dense CPU tensors that share no memory. Only the others need copying.
    users = collections.Counter(map(storage_identity, tensors.values()))
    shared = {name for name, tensor in tensors.items() if users[storage_identity(tensor)] > 1}
    unfit = {name: x for name, x in tensors.items() if name in shared or not (x.is_cpu and x.is_contiguous())}
    tensors = {name: tensor.detach() for name, tensor in tensors.items()} | copies_on_host(unfit)

    # Through JSON and back, since the checksum is verified against what is read.
    header = json.loads(json.dumps({"format_version": FORMAT_VERSION, **header}))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    checksum = _checksum(shapes, lambda name: [tensors[name]], header)
    metadata = {_METADATA_KEY: json.dumps(header | {"sha256": checksum})}
    with replacing(path) as draft:
        # safetensors has a temporary file of its own, which a kill would leave under an unknown name.
        folder = path.with_name(f".{path.name}.folder{PARTIAL_SUFFIX}")
        folder.mkdir(exist_ok=True)
        draft.touch()
        try:
            safetensors.torch.save_file(tensors, folder / path.name, metadata)
            shutil.copymode(draft, folder / path.name)  # It lets only the owner read.
            (folder / path.name).replace(draft)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    return checksum


def is_safetensors(path: Path) -> bool:
    """Whether the file starts as safetensors files do: a length, then a JSON object."""
    try:
        with path.open("rb") as file:
            file.read(_LENGTH_BYTES)
            return file.read(1) == b"{" or path.suffix == ".safetensors"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def peek(path: Path) -> Header:
    """The header alone, unverified. It is empty for a file that is damaged or not ours."""
    with contextlib.suppress(DamagedFile):
        return TensorFile(path).header or {}
    return {}


class TensorFile:
    """A safetensors file that is read a piece at a time, so that only what is kept takes memory.

    Attributes:
        shapes: Each tensor's shape, by name.
        header: None in a file that is not ours. It is unverified until `verify`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file = safetensors.safe_open(path, "pt")
            self._mapped_values = 0
            self._metadata = self._file.metadata() or {}
            names = self._file.keys()
            self.shapes = {name: torch.Size(self._file.get_slice(name).get_shape()) for name in names}
            text = self._metadata.get(_METADATA_KEY)
            self.header: Header | None = None if text is None else json.loads(text)
            if text is not None and not isinstance(self.header, dict):
                raise ValueError("its header is no JSON object")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise DamagedFile(f"{self.path} is damaged ({error}).") from error

    def _pieces(self, name: str) -> Iterator[Tensor]:
        """The tensor whole or, if it is large, in runs of rows. They are views of the file."""
        shape = self.shapes[name]
        if shape.numel() <= _VALUES_AT_ONCE:
            yield self._map(name)
            return
        rows_at_once = max(1, _VALUES_AT_ONCE // shape[1:].numel())
        for start in range(0, shape[0], rows_at_once):
            yield self._map(name, slice(start, min(start + rows_at_once, shape[0])))

    def _map(self, name: str, rows: slice | None = None) -> Tensor:
        if self._mapped_values > _VALUES_AT_ONCE:
            self._file = safetensors.safe_open(self.path, "pt")  # This lets go of the pages that were read.
            self._mapped_values = 0
            if (self._file.metadata() or {}) != self._metadata:
                raise ValueError("it was replaced while it was being read")
        piece = self._file.get_tensor(name) if rows is None else self._file.get_slice(name)[rows]
        self._mapped_values += piece.numel()
        return piece

    def verify(self) -> None:
        """Raises `DamagedFile` unless a file of ours has its checksum."""
        if self.header is not None:
            with self._reading():
                if self.header.get("sha256") != _checksum(self.shapes, self._pieces, self.header):
                    raise ValueError("its checksum does not match")
            check_version(self.header["format_version"], self.path)

    def read(self, name: str, axis: int = 0, part: range | None = None, out: Tensor | None = None) -> Tensor:
        """A copy of a tensor or, given a `part`, of those of its indices along `axis`.

        Args:
            out: Where to write the result, in any dtype and layout.
        """
        shape = list(self.shapes[name])
        if part is not None:
            shape[axis] = len(part)
        rows_read = 0
        with self._reading():
            for piece in self._pieces(name):
                if out is None:
                    out = torch.empty(shape, dtype=piece.dtype)
                if not shape:
                    return out.copy_(piece)
                selected, out_row = _select(piece, rows_read, axis, part)
                out[out_row : out_row + len(selected)].copy_(selected)
                rows_read += len(piece)
        assert out is not None
        return out


def _select(piece: Tensor, first_row: int, axis: int, part: range | None) -> tuple[Tensor, int]:
    """What a run of rows that starts at `first_row` has of `part`, and at which row of the part it starts."""
    if part is None:
        return piece, first_row
    if axis != 0:
        return piece.narrow(axis, part.start, len(part)), first_row
    start = max(0, part.start - first_row)
    stop = max(0, part.stop - first_row)
    return piece[start:stop], max(0, first_row - part.start)


def read(path: Path, cuts: Mapping[str, Cut] | None = None) -> tuple[Params, Header | None]:
    """The tensors, and the verified header, which is None in a file that is not ours.

    Of the tensors that are named in `cuts`, only this process's shard is read.
    """
    file = TensorFile(path)
    file.verify()
    parts = {name: (cut.axis, own_range(cut.size)) for name, cut in (cuts or {}).items()}
    return {name: file.read(name, *parts.get(name, (0, None))) for name in file.shapes}, file.header
