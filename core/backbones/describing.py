"""Describes a pretrained network by its name, and reads its weights."""

import contextlib
import contextvars
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from core import rng
from core.backbones import hub, libraries
from core.backbones.description import Description
from core.backbones.networks import ImageBackbone, TextBackbone
from core.errors import UserError
from core.storage import read_json
from core.tree import Params

_log = logging.getLogger(__name__)
SPEC_KEY = "backbones"
_BLOCK = re.compile(r"(?!stem|.*embed)(.*?(?:\.\d+|\blayer\d+))\.")
_saved: contextvars.ContextVar[Mapping[str, Description] | None] = contextvars.ContextVar(
    "saved", default=None
)


@contextlib.contextmanager
def remembering(spec: Mapping[str, Any] | None) -> Iterator[None]:
    """Within it, a name has the description in this saved spec, whatever has become of it on the hub."""
    token = _saved.set((spec or {}).get(SPEC_KEY))
    try:
        yield
    finally:
        _saved.reset(token)


def _known(name: str, spec: Mapping[str, Any] | None) -> Description | None:
    return (spec or {}).get(SPEC_KEY, {}).get(name) or (_saved.get() or {}).get(name)


def describe_images(name: str, spec: Mapping[str, Any] | None = None) -> Description:
    """The image network of this name: from `spec["backbones"][name]` if it is there, or else afresh."""
    return _known(name, spec) or _described(name, "vision")


def describe_text(name: str, spec: Mapping[str, Any] | None = None) -> Description:
    """The same for a text encoder, with its tokenizer."""
    return _known(name, spec) or _described(name, "text")


def _described(name: str, tower: str) -> Description:
    """A hub's model is looked up once, so that all the runs of a sweep get the same revision."""
    if name.startswith((hub.HUB_PREFIX, hub.TIMM_PREFIX)):
        return _from_hub(name, tower)
    return _describe(hub.fetch_configs(name), tower)


@functools.cache
def _from_hub(name: str, tower: str) -> Description:
    return _describe(hub.fetch_configs(name), tower)


def _describe(snapshot: hub.Snapshot, tower: str) -> Description:
    settings = read_json(snapshot.folder / "config.json")
    description: Description = {
        "location": snapshot.location,
        "revision": snapshot.revision,
        "library": "timm" if "pretrained_cfg" in settings else "transformers",
        "architecture": {key: settings[key] for key in ("architecture", "model_args") if key in settings},
        "width": 0,
        "blocks": [],
    }
    with _explained(snapshot.location), rng.seeded(rng.key(0)), torch.no_grad():
        if description["library"] == "transformers":
            description["architecture"] = libraries.transformers_architecture(
                snapshot.folder, settings, tower
            )
        measure = _measure_images if tower == "vision" else _measure_text
        network = measure(description, snapshot, settings)
    matches = (_BLOCK.match(name) for name, _ in network.named_parameters())
    description["blocks"] = list(dict.fromkeys(match[1] for match in matches if match))
    return description


def _measure_images(description: Description, snapshot: hub.Snapshot, settings: dict[str, Any]) -> nn.Module:
    """Fills in the view and the widths, the latter by trying the network."""
    is_timm = description["library"] == "timm"
    view = (
        libraries.timm_view(settings["pretrained_cfg"])
        if is_timm
        else libraries.transformers_view(snapshot.folder)
    )
    backbone = ImageBackbone(description).eval()
    images = torch.zeros(1, 3, view["size"], view["size"])
    description["view"] = view
    description["width"] = backbone(images).shape[1]
    description["map_widths"] = []
    with contextlib.suppress(AttributeError):  # Not every network of timm's gives its maps.
        description["map_widths"] = [x.shape[1] for x in backbone.feature_maps(images)]
    return backbone.network


def _measure_text(description: Description, snapshot: hub.Snapshot, settings: dict[str, Any]) -> nn.Module:
    """Fills in the tokenizer and the width."""
    with libraries.quiet_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot.folder, trust_remote_code=False)
    if tokenizer.pad_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{snapshot.location} has no tokenizer with a padding token. Choose a text encoder.")
    description["tokenizer"] = tokenizer.backend_tokenizer.to_str()
    description["padding"] = tokenizer.pad_token_id
    backbone = TextBackbone(description).eval()
    description["width"] = backbone(torch.tensor([tokenizer.encode("a")])).shape[2]
    return backbone.network


def pretrained_tensors(description: Description, prefix: str) -> Params:
    """For `Task.initial`: the weights of the backbone that a model holds under the name `prefix`."""
    folder = hub.fetch_weights(description["location"], description["revision"])
    with _explained(description["location"]), rng.seeded(rng.key(0)):
        tensors = libraries.load_tensors(description["library"], description["architecture"], folder)
    revision = f", at the revision {description['revision']}" if description["revision"] else ""
    _log.info("Loaded %d tensors of %s%s.", len(tensors), description["location"], revision)
    return {f"{prefix}.network.{name}": tensor for name, tensor in tensors.items()}


@contextlib.contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The libraries raise whatever a damaged or unusual model leads to.
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"Cannot use {location} as a backbone ({type(error).__name__}: {reason})") from error
