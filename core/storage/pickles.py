"""Opens other people's pickles through an allow-list, so that a file cannot run code."""

import functools
import pickle
import struct
import types
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch

from core.errors import UserError
from core.limits import check_expansion
from core.storage import tensor_files

_STORAGE_TYPES = ("BFloat16", "Bool", "Byte", "Double", "Float", "Half", "Int", "Long")
_ALLOWED = {
    "argparse.Namespace",
    "builtins.frozenset",
    "builtins.set",
    "builtins.slice",
    "collections.Counter",
    "collections.OrderedDict",
    "numpy.dtype",
    "numpy._core.multiarray.scalar",
    "numpy._core.numeric._frombuffer",
    "torch.Size",
    "torch.device",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
} | {f"torch.{kind}Storage" for kind in _STORAGE_TYPES}

# What trainers keep beside the weights: their settings, and the containers and types that those name.
# Anything whose full name starts with one of these is read as a `StandIn`.
_TRAINER_SETTINGS = (
    "builtins.bool",
    "builtins.dict",
    "builtins.float",
    "builtins.int",
    "builtins.list",
    "builtins.long",  # Python 2's name for int, which torch's protocol 2 writes.
    "builtins.str",
    "builtins.tuple",
    "builtins.unicode",  # The same for str.
    "collections.defaultdict",
    "easydict.",
    "lightning.",
    "lightning_fabric.",
    "omegaconf.",
    "pathlib.",
    "pytorch_lightning.",
    "torch.bfloat16",
    "torch.float",
    "typing.",
)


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


# Replacements that allocate no more than the file holds. An array is filled in afterwards, from its bytes.
_BOUNDED = {
    "_codecs.encode": functools.partial(_copied, bytes),
    "builtins.bytearray": functools.partial(_copied, bytearray),
    "builtins.bytes": functools.partial(_copied, bytes),
    "numpy.ndarray": StandIn,
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
}


def _load_bytearray(unpickler: Any) -> None:
    """Reads the bytes before allocating, whereas pickle's own handler trusts the stored size."""
    [size] = struct.unpack("<Q", unpickler.read(8))
    unpickler.append(bytearray(unpickler.read(size)))


def _unpickler(stand_ins: tuple[str, ...]) -> type:
    # Python's own unpickler: the C one allocates a table as long as any index that a file names.
    class Unpickler(pickle._Unpickler):
        dispatch: ClassVar = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}

        def find_class(self, module: str, name: str) -> Any:
            module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
            full_name = f"{module}.{name}"
            if full_name in _ALLOWED:
                return super().find_class(module, name)
            if full_name in _BOUNDED:
                return _BOUNDED[full_name]
            if full_name.startswith(stand_ins):
                return type(name, (StandIn,), {})
            raise pickle.UnpicklingError(f"it refers to {full_name}, which is not on the allow-list")

    return Unpickler


def _reason(error: Exception) -> str:
    if isinstance(error, EOFError | struct.error | MemoryError):
        return "it is cut short"
    if isinstance(error, LookupError):
        return "it is damaged"
    return str(error).partition("\n")[0].rstrip(".")


def load_pickle(file: IO[bytes], name: str, encoding: str = "latin1") -> Any:
    """Unpickles plain containers and numpy arrays, and raises `UserError` for anything else.

    Args:
        name: What errors call the file.
        encoding: That of Python 2's strings, as in `pickle.load`.
    """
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
    # torch.load takes a module with pickle's interface.
    restricted: Any = types.ModuleType("restricted_pickle")
    restricted.Unpickler = _unpickler((*stand_ins, *_TRAINER_SETTINGS))
    restricted.load = lambda file, **options: restricted.Unpickler(file, **options).load()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
                check_expansion(path, sum(entry.file_size for entry in archive.infolist()), "it")
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
    except Exception as error:
        raise UserError(f"Cannot read {path} as a PyTorch checkpoint: {_reason(error)}.") from error
