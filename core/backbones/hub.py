"""From a pretrained network's name to a folder with its files."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from core.errors import UserError, first_line
from core.paths import user_path
from core.storage import read_json
from core.storage.weights import HUB_PREFIX

TIMM_PREFIX = "timm:"
_SMALL_FILES = ("*.json", "*.txt", "*.model")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class Snapshot(NamedTuple):
    """A network's folder, the "location" and "revision" of its `Description`, and its config."""

    folder: Path
    location: str
    revision: str
    settings: dict[str, Any]


def is_pretrained(name: str) -> bool:
    """Whether a model's name is `hf:…`, `timm:…` or a path, which has a slash."""
    return name.startswith((HUB_PREFIX, TIMM_PREFIX)) or os.sep in name


def library(name: str) -> Any:
    """Imports transformers or timm, which are optional."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:  # A torchvision that does not fit torch raises the latter.
        advice = ", with the torchvision that fits your torch." if name == "timm" else ""
        raise UserError(
            f"This model needs {name}, of the extra purestep[{name}], which cannot be imported: {error}.\n"
            f"Run: pip install {name}{advice}"
        ) from error


def fetch_configs(name: str) -> Snapshot:
    """Finds or downloads a network's files other than its weights."""
    settings = None
    if name.startswith(TIMM_PREFIX):
        repository, settings = _timm_repository(name.removeprefix(TIMM_PREFIX))
        name = HUB_PREFIX + repository
    if name.startswith(HUB_PREFIX):
        repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        folder = _download(repository, revision, _SMALL_FILES)
        location, revision = HUB_PREFIX + repository, folder.name
    else:
        folder = user_path(name).absolute()
        location, revision = str(folder), ""
    if not (settings or (folder / "config.json").is_file()):
        raise UserError(
            f"{name} has no config.json. A pretrained model is hf:<repo>[@revision], timm:<name>, or a "
            "folder that transformers or timm has saved."
        )
    return Snapshot(folder, location, revision, settings or read_json(folder / "config.json"))


def fetch_weights(location: str, revision: str) -> Path:
    """The folder, with its weights. A pickle is fetched only if there are no safetensors."""
    for pattern in _WEIGHTS:
        folder = Path(location)
        if location.startswith(HUB_PREFIX):
            folder = _download(location.removeprefix(HUB_PREFIX), revision, (*_SMALL_FILES, pattern))
        if any(folder.glob(pattern)):
            return folder
    raise UserError(f"{location} has no weights: neither model.safetensors nor pytorch_model.bin.")


def _timm_repository(name: str) -> tuple[str, dict[str, Any] | None]:
    """The hub repository of "owner/model", "architecture.tag" or a bare "architecture".

    With the last two comes timm's own config. The repository's may be that of another architecture, which
    shares the weights, or of another library.
    """
    if "/" in name:
        return name, None
    models = library("timm").models
    is_known = name in models.list_pretrained() or models.is_model_pretrained(name)
    found = models.get_pretrained_cfg(name) if is_known else None
    if found is None or not found.hf_hub_id:
        raise UserError(
            f"timm has no {name!r} with weights on the hub. timm.list_pretrained() lists the names. Save "
            "any other model with timm.models.save_for_hf, and give its folder."
        )
    tagged = f"{name.partition('.')[0]}.{found.tag}"
    return found.hf_hub_id, {"architecture": tagged, "pretrained_cfg": found.to_dict()}


class _QuietBar(tqdm):
    """A progress bar that shows only on a terminal, and only for a real download."""

    def __init__(self, *args: Any, name: str = "", **settings: Any) -> None:
        settings.update(disable=None, delay=2, leave=False)
        super().__init__(*args, **settings)


def _download(repository: str, revision: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    name = HUB_PREFIX + repository
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns), tqdm_class=_QuietBar
        )
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms on its page, and log in with `hf auth login` or HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{name} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"The hub has no model {repository!r}. Check the name or, if it is private, set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        reason = first_line(error.__cause__ or error)
        raise UserError(
            f"Cannot fetch {name}, and the hub's cache does not have it: {reason}\n"
            "Check the name and the connection, or copy the model's folder here and give its path."
        ) from error
    return Path(folder)
