"""Opens other people's pickles through an allow-list, so that a file cannot run code."""

import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from core.errors import UserError
from core.storage import tensor_files
from core.tree import Params

_PLAIN = {
    "_codecs.encode",
    "argparse.Namespace",
    "collections.Counter",
    "collections.OrderedDict",
    *(f"builtins.{name}" for name in ("bytearray", "bytes", "frozenset", "set", "slice")),
    "numpy.dtype",
    "numpy.ndarray",
    "numpy._core.multiarray._reconstruct",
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


class StandIn:
    """Takes the place of a pickled class, keeping its attributes and none of its code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _unpickler(stand_ins: tuple[str, ...]) -> type[pickle.Unpickler]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
            if f"{module}.{name}" in _PLAIN:
                return super().find_class(module, name)
            if f"{module}.{name}".startswith(stand_ins):
                return type(name, (StandIn,), {})
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not on the allow-list")

    return Unpickler


def load_pickle(file: IO[bytes], name: str, encoding: str = "latin1") -> Any:
    """Plain containers and numpy arrays. `encoding` applies to Python 2's strings."""
    try:
        return _unpickler(())(file, encoding=encoding).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"Cannot read {name} as a pickle: {error or type(error).__name__}.") from error


def load_torch(path: Path, stand_ins: tuple[str, ...] = ()) -> Any:
    """The content of a `torch.save` or safetensors file, on the CPU.

    Classes whose full names start with one of `stand_ins` become inert `StandIn`s.
    """
    if tensor_files.is_safetensors(path):
        return tensor_files.read(path)[0]
    restricted: Any = types.ModuleType("restricted_pickle")
    restricted.Unpickler = _unpickler(stand_ins)
    restricted.load = lambda file, **options: restricted.Unpickler(file, **options).load()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", restricted, weights_only=False)
    except Exception as error:
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(f"Cannot read {path} as a PyTorch checkpoint: {reason}.") from error


def as_state_dict(content: Any, path: Path) -> Params:
    """Checks that what a file held is a state dict, and drops the prefixes of DDP and `torch.compile`."""
    if not (isinstance(content, Mapping) and content and all(map(torch.is_tensor, content.values()))):
        raise UserError(f"{path} holds no state dict in any form that this project imports.")
    return {
        re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor.detach() for name, tensor in content.items()
    }
