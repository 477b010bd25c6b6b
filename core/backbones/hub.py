"""From a pretrained network's name to a folder with its files."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from core.errors import UserError
from core.paths import user_path

HUB_PREFIX = "hf:"
TIMM_PREFIX = "timm:"
_SMALL_FILES = ("*.json", "*.txt", "*.model")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class Snapshot(NamedTuple):
    """The folder with a network's files, and the "location" and "revision" of its `Description`."""

    folder: Path
    location: str
    revision: str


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
    if name.startswith(TIMM_PREFIX):
        name = HUB_PREFIX + _timm_repository(name.removeprefix(TIMM_PREFIX))
    if name.startswith(HUB_PREFIX):
        repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        folder = _download(repository, revision, _SMALL_FILES)
        snapshot = Snapshot(folder, HUB_PREFIX + repository, folder.name)
    else:
        folder = user_path(name).absolute()
        snapshot = Snapshot(folder, str(folder), "")
    if not (folder / "config.json").is_file():
        raise UserError(
            f"{name} has no config.json. A pretrained model is hf:<repo>[@revision], timm:<name>, or a "
            "folder that transformers or timm has saved."
        )
    return snapshot


def fetch_weights(location: str, revision: str) -> Path:
    """The folder, with its weights. A pickle is fetched only if there are no safetensors."""
    for pattern in _WEIGHTS:
        folder = Path(location)
        if location.startswith(HUB_PREFIX):
            folder = _download(location.removeprefix(HUB_PREFIX), revision, (*_SMALL_FILES, pattern))
        if any(folder.glob(pattern)):
            return folder
    raise UserError(f"{location} has no weights: neither model.safetensors nor pytorch_model.bin.")


def _timm_repository(name: str) -> str:
    """The hub repository of "owner/model", "architecture.tag" or a bare "architecture"."""
    if "/" in name:
        return name
    if "." in name:
        return f"timm/{name}"
    settings = library("timm").models.get_pretrained_cfg(name)  # Those of the architecture's default weights.
    if settings is None or not settings.hf_hub_id:
        raise UserError(f"timm has no pretrained {name!r}. timm.list_pretrained() lists the names.")
    return f"timm/{name}.{settings.tag}"


def _download(repository: str, revision: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    name = HUB_PREFIX + repository
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns), tqdm_class=_quiet_bar()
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
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise UserError(
            f"Cannot fetch {name}, and the hub's cache does not have it: {reason}\n"
            "Check the name and the connection, or copy the model's folder here and give its path."
        ) from error
    return Path(folder)


def _quiet_bar() -> Any:
    """A progress bar that shows only on a terminal, and only for a real download."""
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, name: str = "", **settings: Any) -> None:
            settings.update(disable=None, delay=2, leave=False)
            super().__init__(*args, **settings)

    return Bar
