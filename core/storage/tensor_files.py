"""The file format of checkpoints and weights: safetensors, with a JSON header and a checksum."""

import base64
import contextlib
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from core.errors import UserError
from core.storage.atomic import PARTIAL_SUFFIX, replacing
from core.tree import Params

FORMAT_VERSION = 1
_METADATA_KEY = "purestep"


class DamagedFile(UserError):
    """A file that was cut short or changed after it was written."""


def check_version(version: int, path: Path) -> None:
    """Refuses what a newer release wrote."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade purestep."
        )


def _checksum(tensors: Params, header: dict[str, Any]) -> str:
    covered = {key: value for key, value in header.items() if key != "sha256"}
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}:{tensor.dtype}:{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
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


def write(path: Path, tensors: Params, header: dict[str, Any]) -> None:
    """Atomically writes tensors from any device, with a JSON header."""
    write_copies(path, copies_on_host(tensors), header)


def write_copies(path: Path, tensors: Params, header: dict[str, Any]) -> None:
    """`write`, for what `copies_on_host` gave. It makes no further copy."""
    header = json.loads(json.dumps({"format_version": FORMAT_VERSION, **header}))
    metadata = {_METADATA_KEY: json.dumps(header | {"sha256": _checksum(tensors, header)})}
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


def is_safetensors(path: Path) -> bool:
    """Whether the file starts as safetensors files do: a length, then a JSON object."""
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{" or path.suffix == ".safetensors"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def peek(path: Path) -> dict[str, Any]:
    """The header alone, unverified. It is empty for a file that is damaged or not ours."""
    with (
        contextlib.suppress(OSError, ValueError, safetensors.SafetensorError),
        safetensors.safe_open(path, "pt") as file,
    ):
        header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
        return header if isinstance(header, dict) else {}
    return {}


def read(path: Path) -> tuple[Params, dict[str, Any] | None]:
    """The tensors, and the verified header, which is None in a file that is not ours."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            # Copies are aligned as fresh tensors are, and outlive the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if text is None:
            return tensors, None
        header = json.loads(text)
        if not isinstance(header, dict) or header.get("sha256") != _checksum(tensors, header):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from error
    check_version(header["format_version"], path)
    return tensors, header
