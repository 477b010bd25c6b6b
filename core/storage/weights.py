"""Weights files, which carry what prediction needs, and loading weights from anywhere."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from core.distributed.shards import Cut
from core.errors import UserError, abridge
from core.model import Variables
from core.model.blueprint import Blueprint
from core.model.building import Make
from core.model.variables import as_saved
from core.spec import Spec
from core.storage import tensor_files
from core.storage.header import Header
from core.storage.stored_state import StoredState
from core.storage.workdir import Workdir
from core.tree import Params

_log = logging.getLogger(__name__)
HUB_PREFIX = "hf:"
_LARGEST_IN_HEADER = 2**26  # safetensors allows a header 100 MB, and text takes a third more than bytes.


@dataclasses.dataclass(frozen=True)
class Weights:
    """Parameters and buffers by name, with what is known about them.

    Attributes:
        config: The config that trained them. An importer gives the parts that it can tell.
        spec: The spec of their training data, or parts of it.
        project: The project that saved them; empty for imported weights.
        step: The step at which they were saved, if they are ours.
        origin: Where they came from, for messages.
        covers: A pattern of the part of a model that they are for, if not all of it.
        unsaved: Variables that the module's `state_dict()` leaves out, and that a new module would not have.
        code: Labels of the "model", "loss" and "build" that trained them; empty for the project's own.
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


def save_weights(
    path: Path, variables: Variables, header: Header, model: Make | Blueprint | None = None
) -> None:
    """Writes variables. The header has "project", "config", "spec", "step".

    Args:
        model: With it, the file's tensors are those of the module's `state_dict()`, which has each name of a
            tied weight and no non-persistent buffer. Without it, they are the variables.
    """
    tensors = variables["params"] | variables["buffers"]
    unsaved: Params = {}
    if model is not None:
        tensors, unsaved = as_saved(Blueprint.of(model), variables)
    if sum(tensor.nbytes for tensor in unsaved.values()) > _LARGEST_IN_HEADER:
        tensors = tensors | unsaved
    elif unsaved:
        header = {**header, "unsaved": tensor_files.as_text(unsaved)}
    tensor_files.write(path, tensors, {"kind": "weights", **header})


def read_weights(
    location: str,
    which: str = "",
    importer: Callable[[Path], Weights] | None = None,
    cuts: Mapping[str, Cut] | None = None,
) -> Weights:
    """Opens a run's folder, a file of ours, `hf:<repo>`, or a file that `importer` understands.

    Args:
        which: "best" or "last", for a folder. By default the best, if there are any.
        cuts: Of these tensors of a weights file, only this process's part is read.
    """
    path = _from_hub(location.removeprefix(HUB_PREFIX)) if location.startswith(HUB_PREFIX) else Path(location)
    # A folder of someone else's files is the importer's to look into.
    if path.is_dir() and not (importer and any(path.glob("*.pth")) and not Workdir(path).holds_run):
        path = Workdir(path).weights(which)
    if not path.exists():
        raise UserError(
            f"The weights {path} do not exist. init.weights takes a run's folder, a file, or hf:<repo>."
        )
    origin = location if location.startswith(HUB_PREFIX) else str(path)
    if path.is_file() and tensor_files.is_safetensors(path):
        if tensor_files.peek(path).get("kind") == "checkpoint":
            return _weights_of_state(StoredState(path), origin)
        tensors, header = tensor_files.read(path, cuts)
        if header and header["kind"] == "part":
            raise UserError(
                f"{path} is one process's part of a checkpoint. Give the step-*.safetensors file."
            )
        if header:
            unsaved = tensor_files.from_text(header["unsaved"]) if "unsaved" in header else {}
            about = (header["config"], header["spec"], header["project"], header["step"], origin)
            return Weights(tensors, *about, unsaved=unsaved, code=header.get("code", {}))
    if importer is None:
        raise UserError(f"{path} was not saved by purestep, and this project imports no other weights.")
    return dataclasses.replace(importer(path), origin=origin)


def _weights_of_state(stored: StoredState, origin: str) -> Weights:
    header = stored.header
    groups = ["params/", "buffers/", *(["ema/params/", "ema/buffers/"] if header["averaged"] else [])]
    tensors = {name.removeprefix(g): stored[name] for g in groups for name in stored if name.startswith(g)}
    about = (header["config"], header["spec"], header["project"], int(stored["step"]), origin)
    return Weights(tensors, *about, code=header.get("code", {}))


def _from_hub(repository: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise UserError(
            f"Cannot fetch model.safetensors of {HUB_PREFIX}{repository}: {reason}\n"
            "Check the name and the connection, or download the file and give its path."
        ) from error
    # An importer finds the model's preprocessing in that file, which not every repository has.
    with contextlib.suppress(EntryNotFoundError):
        huggingface_hub.hf_hub_download(repository, "config.json")
    return path


def fit_weights(
    tensors: Params,
    shapes: Variables,
    origin: str,
    *,
    fresh: Sequence[str] = (),
    strict: bool = True,
    optional: Collection[str] = (),
) -> Params:
    """The tensors whose names and shapes fit a model. Logs what fits and what doesn't.

    Args:
        fresh: Patterns of names that may be missing, left over or of another shape.
        strict: Whether any other misfit is an error. It always is if nothing fits.
        optional: Names that may be missing, since the model's constructor supplies them.
    """
    wanted = shapes["params"] | shapes["buffers"]
    fitting = {name: x for name, x in tensors.items() if name in wanted and x.shape == wanted[name].shape}
    # Files from before torch counted batches lack that buffer, which changes no result.
    missing = [name for name in wanted if name not in fitting and not name.endswith("num_batches_tracked")]
    missing = [name for name in missing if name in tensors or name not in optional]
    unused = [name for name in tensors if name not in wanted]

    def required(names: list[str]) -> list[str]:
        return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in fresh)]

    if not fitting or (strict and (required(missing) or required(unused))):
        reshaped = [
            f"{name} is {list(tensors[name].shape)} but should be {list(wanted[name].shape)}"
            for name in required(missing)
            if name in tensors
        ]
        absent = [name for name in required(missing) if name not in tensors]
        kinds = {"other shapes": reshaped, "missing": absent, "not in the model": required(unused)}
        lines = [f"  {kind}: {abridge(names, 2)}" for kind, names in kinds.items() if names]
        raise UserError("\n".join([f"The weights in {origin} do not match the model.", *lines]))
    _log.info("Loaded %d of %d tensors from %s.", len(fitting), len(wanted), origin)
    if missing:
        _log.info("Left as initialised: %s.", abridge(missing))
    if unused:
        _log.info("Not used: %s.", abridge(unused))
    return fitting
