"""Opens other people's pickles through an allow-list, so that a file cannot run code."""

import collections
import functools
import logging
import pickle
import re
import struct
import types
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch

from core.errors import UserError, abridge
from core.limits import check_expansion
from core.storage import tensor_files
from core.tree import Params

_log = logging.getLogger(__name__)
_PLAIN = {
    "argparse.Namespace",
    "collections.Counter",
    "collections.OrderedDict",
    *(f"builtins.{name}" for name in ("frozenset", "set", "slice")),
    "numpy.dtype",
    "numpy._core.multiarray.scalar",
    "numpy._core.numeric._frombuffer",
    "torch.Size",
    "torch.device",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
    *(
        f"torch.{kind}Storage"
        for kind in ("BFloat16", "Bool", "Byte", "Double", "Float", "Half", "Int", "Long")
    ),
}


# What trainers keep beside the weights: their settings, and the containers and types that those name.
_TRAINERS_OWN = (
    "collections.defaultdict",
    "easydict.",
    "lightning.",
    "lightning_fabric.",
    "omegaconf.",
    "pathlib.",
    "pytorch_lightning.",
    "typing.",
    # Protocol 2, which torch writes, has Python 2's names for int and str.
    *(f"builtins.{name}" for name in "bool dict float int list long str tuple unicode".split()),
)
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


class StandIn:
    """Takes the place of a pickled class, keeping its attributes and none of its code or its items."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def append(self, value: Any) -> None:
        pass


def _copied(kind: type, content: Any = b"", encoding: Any = None) -> Any:
    """`bytes` or `bytearray` of what the file holds. Given a number, the real ones allocate that much."""
    if isinstance(content, str):
        return kind(content, "latin1")
    return kind(memoryview(content))


# Forms of these that can make no more than the file holds. An array is filled in afterwards, from its bytes.
_TAMED = {
    "_codecs.encode": functools.partial(_copied, bytes),
    "builtins.bytearray": functools.partial(_copied, bytearray),
    "builtins.bytes": functools.partial(_copied, bytes),
    "numpy.ndarray": StandIn,
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
}


def _load_bytearray(unpickler: Any) -> None:
    [size] = struct.unpack("<Q", unpickler.read(8))
    unpickler.append(bytearray(unpickler.read(size)))


def _unpickler(stand_ins: tuple[str, ...]) -> type:
    # Python's own unpickler: the C one allocates a table as long as any index that a file names.
    class Unpickler(pickle._Unpickler):
        dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}

        def find_class(self, module: str, name: str) -> Any:
            module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
            if (full_name := f"{module}.{name}") in _PLAIN:
                return super().find_class(module, name)
            if full_name in _TAMED:
                return _TAMED[full_name]
            if full_name.startswith(stand_ins):
                return type(name, (StandIn,), {})
            raise pickle.UnpicklingError(f"it refers to {full_name}, which is not on the allow-list")

    return Unpickler


def _reason(error: Exception) -> str:
    if isinstance(error, EOFError | struct.error | MemoryError):
        return "it is cut short"
    return "it is damaged" if isinstance(error, LookupError) else str(error).partition("\n")[0].rstrip(".")


def load_pickle(file: IO[bytes], name: str, encoding: str = "latin1") -> Any:
    """Plain containers and numpy arrays. `encoding` applies to Python 2's strings."""
    try:
        return _unpickler(())(file, encoding=encoding).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"Cannot read {name} as a pickle: {_reason(error)}.") from error


def load_torch(path: Path, stand_ins: tuple[str, ...] = ()) -> Any:
    """The content of a `torch.save` or safetensors file, on the CPU.

    Classes whose full names start with one of `stand_ins` become inert `StandIn`s, as do those of
    Lightning's and OmegaConf's settings.
    """
    if tensor_files.is_safetensors(path):
        return tensor_files.read(path)[0]
    restricted: Any = types.ModuleType("restricted_pickle")
    restricted.Unpickler = _unpickler((*stand_ins, *_TRAINERS_OWN))
    restricted.load = lambda file, **options: restricted.Unpickler(file, **options).load()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
                check_expansion(path, sum(entry.file_size for entry in archive.infolist()), "it")
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", restricted, weights_only=False)
    except Exception as error:
        raise UserError(f"Cannot read {path} as a PyTorch checkpoint: {_reason(error)}.") from error


def _is_state_dict(content: Any) -> bool:
    if not (isinstance(content, Mapping) and content):
        return False
    return all(isinstance(name, str) and torch.is_tensor(x) for name, x in content.items())


def as_state_dict(content: Any, path: Path) -> Params:
    """The state dict that a file held, by itself or as a trainer's "state_dict" or "model".

    It drops the prefixes of DDP and `torch.compile`, and the name that a Lightning module has it under.
    """
    is_lightning = path.suffix == ".ckpt"
    if isinstance(content, Mapping) and not _is_state_dict(content):
        is_lightning |= "pytorch-lightning_version" in content
        held = [key for key, x in content.items() if _is_state_dict(x)]
        if wrapper := next((key for key in _WRAPPERS if key in held), None):
            if len(held) > 1:
                _log.info("%s has the tensors %s. Taking %s.", path, abridge([*map(str, held)]), wrapper)
            content = content[wrapper]
    if not _is_state_dict(content):
        raise UserError(f"{path} holds no state dict in any form that this project imports.")
    tensors = {_PREFIXES.sub("", name): tensor.detach() for name, tensor in content.items()}
    return _without_holder(tensors, path, is_lightning)


def _without_holder(tensors: Params, path: Path, is_lightning: bool) -> Params:
    """Drops a first name, such as "model", under which the whole network lies. A loss's tensors go too."""
    holder, count = collections.Counter(name.partition(".")[0] for name in tensors).most_common(1)[0]
    inner = {
        name.removeprefix(f"{holder}."): x for name, x in tensors.items() if name.startswith(f"{holder}.")
    }
    is_usual, is_all = holder in ("model", "net", "network"), count == len(tensors)
    holds_network = (is_usual or is_all) if is_lightning else (is_usual and is_all)
    # A list of layers named "model" is part of the network itself, as in Darknet's ports.
    if not holds_network or not inner or all(name[:1].isdigit() for name in inner):
        return tensors
    if others := [name for name in tensors if not name.startswith(f"{holder}.")]:
        _log.info("%s also has %s, outside its %s.", path, abridge(others), holder)
    return {_PREFIXES.sub("", name): x for name, x in inner.items()}
