"""Weights files, which carry what prediction needs, and loading weights from anywhere."""

import base64
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch

from core import tree
from core.distributed.shards import Cut
from core.errors import UserError, abridge, first_line
from core.model import Variables
from core.model.blueprint import Blueprint
from core.model.building import Make
from core.model.variables import as_saved
from core.optim.rules import matches_any
from core.spec import Spec
from core.storage import tensor_files
from core.storage.checkpoints import Checkpoint
from core.storage.records import Header
from core.storage.workdir import Workdir
from core.tree import Params

_log = logging.getLogger(__name__)
HUB_PREFIX = "hf:"
_FOREIGN_FILES = ("*.pth", "model*.safetensors", "pytorch_model*.bin")
_LARGEST_IN_HEADER = 2**26  # safetensors allows a header 100 MB, and text takes a third more than bytes.


@dataclasses.dataclass(frozen=True)
class Weights:
    """Parameters and buffers, as `tensors` by their names in the module, with what is known about them.

    Attributes:
        config: The config that trained them. An importer gives the parts that it can tell.
        spec: The spec of their training data, or parts of it.
        project: The project that saved them; empty for imported weights.
        step: The step at which they were saved, if they are ours.
        origin: Where they came from, for messages.
        covers: A shell pattern of the part of a model that they are for, if not all of it.
        unsaved: Variables that the module's `state_dict()` leaves out, and that a new module would not have.
        code: Labels of the "model", "loss" and "build" that trained them; empty for the project's own.
        header: That of their file, if it is ours.
    """

    tensors: Params
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    spec: Spec = dataclasses.field(default_factory=Spec)
    project: str = ""
    step: int | None = None
    origin: str = "the weights"
    covers: str = "*"
    unsaved: Params = dataclasses.field(default_factory=dict)
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    header: Header = dataclasses.field(default_factory=Header, repr=False)


def save_weights(
    path: Path, variables: Variables, header: Header, model: Make | Blueprint | None = None
) -> None:
    """Atomically writes a weights file.

    Args:
        header: Has at least "project", "config", "spec" and "step".
        model: With it, the file's tensors are those of the module's `state_dict()`, which has no
            non-persistent buffer. Without it, they are the variables. A tied one is stored once.
    """
    tensors = variables["params"] | variables["buffers"]
    unsaved: Params = {}
    if model is not None:
        tensors, unsaved = as_saved(Blueprint.of(model), variables)
    if sum(tensor.nbytes for tensor in unsaved.values()) > _LARGEST_IN_HEADER:
        tensors = tensors | unsaved
    elif unsaved:
        content = safetensors.torch.save(tensor_files.copies_on_host(unsaved))
        header = {**header, "unsaved": base64.b64encode(content).decode()}
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    tied = {name: first_names[id(x)] for name, x in tensors.items() if first_names[id(x)] != name}
    if any(name.endswith("num_batches_tracked") for name in tied):
        tied = {}  # safetensors cannot load a batch norm under two names strictly, and load_state_dict can.
    once = {name: tensor for name, tensor in tensors.items() if name not in tied}
    tensor_files.write(path, once, {"kind": "weights", **header, "tied": tied})


def read_weights(
    location: str,
    which: str = "",
    importer: Callable[[Path], Weights] | None = None,
    cuts: Mapping[str, Cut] | None = None,
) -> Weights:
    """Reads weights from wherever `init.weights` may point.

    Args:
        location: A run's folder, a weights file or checkpoint of ours, `hf:<repo>`, or someone else's file.
        which: "best" or "last", for a run's folder. By default the best, if there are any.
        importer: Reads a file that purestep did not write.
        cuts: Of these tensors of a weights file, only this process's shard is read.
    """
    path = _locate(location, which, can_import=importer is not None)
    origin = location if location.startswith(HUB_PREFIX) else str(path)
    weights = _read_own_file(path, cuts)
    if weights is None:
        if importer is None:
            raise UserError(f"{path} was not saved by purestep, and this project imports no other weights.")
        weights = importer(path)
    return dataclasses.replace(weights, origin=origin)


def _locate(location: str, which: str, can_import: bool) -> Path:
    if location.startswith(HUB_PREFIX):
        return _from_hub(location.removeprefix(HUB_PREFIX))
    path = Path(location)
    if not path.exists():
        raise UserError(
            f"The weights {path} do not exist. init.weights takes a run's folder, a file, or hf:<repo>."
        )
    if not path.is_dir():
        return path
    # A folder of someone else's files is the importer's to look into.
    has_foreign_files = any(any(path.glob(pattern)) for pattern in _FOREIGN_FILES)
    is_foreign = can_import and has_foreign_files and not Workdir(path).holds_run
    return path if is_foreign else Workdir(path).weights(which)


def _read_own_file(path: Path, cuts: Mapping[str, Cut] | None) -> Weights | None:
    """None if purestep did not write it."""
    if not (path.is_file() and tensor_files.is_safetensors(path)):
        return None
    header: Header | None
    if tensor_files.peek(path).get("kind") == "checkpoint":
        state = Checkpoint(path)
        header, step = state.header, int(state.read("step"))
        prefixes = ["params/", "buffers/"]
        if header["averaged"]:  # Inference uses the EMA, where there is one.
            prefixes += ["ema/params/", "ema/buffers/"]
        paths = {x.removeprefix(start): x for start in prefixes for x in state.shapes if x.startswith(start)}
        tensors = tree.map_leaves(state.read, paths)
    else:
        tensors, header = tensor_files.read(path, cuts)
        if not header:
            return None
        if header["kind"] == "part":
            raise UserError(f"{path} is one process's part of a checkpoint. Give its step-*.safetensors.")
        step = header["step"]
        tensors |= {alias: tensors[name] for alias, name in header.get("tied", {}).items()}
    return Weights(
        tensors,
        config=header["config"],
        spec=header["spec"],
        project=header["project"],
        step=step,
        unsaved=safetensors.torch.load(base64.b64decode(header["unsaved"])) if "unsaved" in header else {},
        code=header.get("code", {}),
        header=header,
    )


def _from_hub(repository: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        raise UserError(
            f"Cannot fetch model.safetensors of {HUB_PREFIX}{repository}: {first_line(error)}\n"
            "Check the name and the connection, or download the file and give its path."
        ) from error
    # An importer finds the model's preprocessing in these files, which not every repository has.
    for name in ("config.json", "preprocessor_config.json"):
        with contextlib.suppress(EntryNotFoundError):
            huggingface_hub.hf_hub_download(repository, name)
    return path


def fit_weights(
    tensors: Params,
    shapes: Variables,
    origin: str,
    *,
    fresh: Sequence[str] = (),
    spare: Sequence[str] = (),
    strict: bool = True,
    optional: Collection[str] = (),
) -> Params:
    """Matches a file's tensors to a model, as `load_state_dict` does, and logs missing and unexpected keys.

    Args:
        shapes: The model's variables, of which only the names and shapes are used.
        origin: Where the tensors came from, for messages.
        fresh: Shell patterns of names that may be missing, unexpected or of another shape, as a new head's.
        spare: Patterns of further names that may be unexpected.
        strict: Whether any other mismatch is an error. It always is if nothing matches.
        optional: Names that may be missing, since the model's constructor supplies them.

    Returns:
        The tensors whose names and shapes are the model's.
    """
    expected = shapes["params"] | shapes["buffers"]
    unexpected = [name for name in tensors if name not in expected]
    matching = {key: x for key, x in tensors.items() if key in expected and x.shape == expected[key].shape}
    needless = {name for name in optional if name not in tensors}
    # Files from before torch counted batches lack that buffer, which changes no result.
    needless |= {name for name in expected if name.endswith("num_batches_tracked")}
    not_loaded = [name for name in expected if name not in matching and name not in needless]
    required = [name for name in not_loaded if not matches_any(name, fresh)]
    problems = {
        "other shapes": [
            f"{name} is {list(tensors[name].shape)} but should be {list(expected[name].shape)}"
            for name in required
            if name in tensors
        ],
        "missing": [name for name in required if name not in tensors],
        "not in the model": [name for name in unexpected if not matches_any(name, (*fresh, *spare))],
    }
    if not matching or (strict and any(problems.values())):
        lines = [f"  {kind}: {abridge(names, 2)}" for kind, names in problems.items() if names]
        raise UserError("\n".join([f"The weights in {origin} do not match the model.", *lines]))
    _log.info("Loaded %d of %d tensors from %s.", len(matching), len(expected), origin)
    if not_loaded:
        _log.info("Left as initialised: %s.", abridge(not_loaded))
    if unexpected:
        _log.info("Not used: %s.", abridge(unexpected))
    return matching
