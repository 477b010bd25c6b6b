"""The file format of checkpoints and weights: safetensors, with a JSON header and a checksum."""

import base64
import collections
import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from core.distributed.shards import Cut, own_range
from core.errors import UserError
from core.storage.atomic import PARTIAL_SUFFIX, replacing
from core.storage.header import Header
from core.tree import Params

FORMAT_VERSION, SHARDED_VERSION = 1, 2
"""What files are written as: the second is for a checkpoint in parts alone."""
_VALUES_AT_ONCE = 2**24
_METADATA_KEY = "purestep"


class DamagedFile(UserError):
    """A file that was cut short or changed after it was written."""


def check_version(version: int, path: Path) -> None:
    """Refuses what a newer release wrote."""
    if version > SHARDED_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {SHARDED_VERSION}. "
            "Upgrade purestep."
        )


def _checksum(
    shapes: Mapping[str, torch.Size], pieces: Callable[[str], Iterable[Tensor]], header: Header
) -> str:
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


def as_text(tensors: Params) -> str:
    """Tensors as a string, for a header."""
    return base64.b64encode(safetensors.torch.save(copies_on_host(tensors))).decode()


def from_text(text: str) -> Params:
    """Undoes `as_text`."""
    return safetensors.torch.load(base64.b64decode(text))


def write(path: Path, tensors: Params, header: Header) -> str:
    """Atomically writes tensors from any device, with a JSON header, and returns the checksum."""
    users = collections.Counter(x.untyped_storage()._cdata for x in tensors.values())
    fit = {
        n: x.detach()
        for n, x in tensors.items()
        if x.is_cpu and x.is_contiguous() and users[x.untyped_storage()._cdata] == 1
    }
    return write_copies(
        path, fit | copies_on_host({n: x for n, x in tensors.items() if n not in fit}), header
    )


def write_copies(path: Path, tensors: Params, header: Header) -> str:
    """`write`, for what `copies_on_host` gave. It makes no further copy."""
    header = json.loads(json.dumps({"format_version": FORMAT_VERSION, **header}))
    checksum = _checksum({name: x.shape for name, x in tensors.items()}, lambda name: [tensors[name]], header)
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
            return file.read(9)[8:] == b"{" or path.suffix == ".safetensors"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def peek(path: Path) -> Header:
    """The header alone, unverified. It is empty for a file that is damaged or not ours."""
    with (
        contextlib.suppress(OSError, ValueError, safetensors.SafetensorError),
        safetensors.safe_open(path, "pt") as file,
    ):
        header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
        return cast(Header, header) if isinstance(header, dict) else {}
    return {}


class TensorFile:
    """A safetensors file that is read a piece at a time, so that only what is kept takes memory.

    Attributes:
        header: None in a file that is not ours. It is unverified until `verify`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file, self._mapped = safetensors.safe_open(path, "pt"), 0
            self._metadata = self._file.metadata() or {}
            names = self._file.keys()
            self.shapes = {name: torch.Size(self._file.get_slice(name).get_shape()) for name in names}
            text = self._metadata.get(_METADATA_KEY)
            self.header: Header | None = None if text is None else json.loads(text)
            if not (text is None or isinstance(self.header, dict)):
                raise ValueError("its header is no JSON object")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise DamagedFile(f"{self.path} is damaged ({error}).") from error

    def _pieces(self, name: str) -> Iterator[Tensor]:
        """Runs of the tensor's rows, as views of the file."""
        shape = self.shapes[name]
        rows = max(1, _VALUES_AT_ONCE // max(1, shape[1:].numel()))
        is_small = shape.numel() <= _VALUES_AT_ONCE
        for start in [0] if is_small else range(0, shape[0], rows):
            if self._mapped > _VALUES_AT_ONCE:  # Opening it again lets go of the pages that have been read.
                self._file, self._mapped = safetensors.safe_open(self.path, "pt"), 0
                if (self._file.metadata() or {}) != self._metadata:
                    raise ValueError("it was replaced while it was being read")
            piece = (
                self._file.get_tensor(name)
                if is_small
                else self._file.get_slice(name)[start : min(start + rows, shape[0])]
            )
            self._mapped += piece.numel()
            yield piece

    def verify(self) -> None:
        """Raises `DamagedFile` unless a file of ours has its checksum."""
        if self.header is not None:
            with self._reading():
                if self.header.get("sha256") != _checksum(self.shapes, self._pieces, self.header):
                    raise ValueError("its checksum does not match")
            check_version(self.header["format_version"], self.path)

    def read(self, name: str, axis: int = 0, part: range | None = None, out: Tensor | None = None) -> Tensor:
        """A copy of a tensor, or of a part of it along an axis.

        Args:
            out: Where to write it, in any type and layout.
        """
        shape, row = list(self.shapes[name]), 0
        if part is not None:
            shape[axis] = len(part)
        with self._reading():
            for piece in self._pieces(name):
                out = torch.empty(shape, dtype=piece.dtype) if out is None else out
                if not shape:
                    return out.copy_(piece)
                first, row = row, row + len(piece)
                if part is not None and axis == 0:
                    piece, first = (
                        piece[max(0, part.start - first) : max(0, part.stop - first)],
                        max(0, first - part.start),
                    )
                elif part is not None:
                    piece = piece.narrow(axis, part.start, len(part))
                out[first : first + len(piece)].copy_(piece)
        assert out is not None
        return out


def read(path: Path, cuts: Mapping[str, Cut] | None = None) -> tuple[Params, Header | None]:
    """The tensors, and the verified header, which is None in a file that is not ours.

    Args:
        cuts: Of these tensors, only this process's part is read.
    """
    file = TensorFile(path)
    file.verify()
    parts = {name: (cut.axis, own_range(cut.size)) for name, cut in (cuts or {}).items()}
    return {name: file.read(name, *parts.get(name, ())) for name in file.shapes}, file.header
