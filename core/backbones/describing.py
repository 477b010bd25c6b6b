"""Describes a pretrained network by its name, and reads its weights, with any classifier's head."""

import collections
import contextlib
import contextvars
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from core import rng
from core.backbones import hub, libraries, processors
from core.backbones.description import Description
from core.backbones.networks import ImageBackbone, TextBackbone
from core.data.folders import numbered
from core.errors import UserError, first_line
from core.spec import Spec
from core.tree import Params

_log = logging.getLogger(__name__)
SPEC_KEY = "backbones"
Tower = Literal["vision", "text"]
# The path of a numbered layer or stage, such as encoder.layer.3 or layer2, in a parameter's name.
_BLOCK = re.compile(r"(?!stem|.*embed)(.*?(?:\.\d+|\blayer\d+))\.")
_saved = contextvars.ContextVar[Mapping[str, Description] | None]("saved", default=None)


@contextlib.contextmanager
def remembering(spec: Mapping[str, Any] | None) -> Iterator[None]:
    """Within it, a name has the description in this saved spec, whatever has become of it on the hub."""
    token = _saved.set((spec or {}).get(SPEC_KEY))
    try:
        yield
    finally:
        _saved.reset(token)


def describe_images(name: str, spec: Mapping[str, Any] | None = None) -> Description:
    """Describes an image network: its architecture, preprocessing and feature widths.

    Args:
        name: `hf:<repo>[@revision]`, `timm:<name>`, or a folder that either library has saved.
        spec: A data spec. If it has `spec["backbones"][name]`, that is returned and nothing is read.
    """
    return _described(name, spec, "vision")


def describe_text(name: str, spec: Mapping[str, Any] | None = None) -> Description:
    """Describes a text encoder and its tokenizer. The arguments are those of `describe_images`."""
    return _described(name, spec, "text")


def _described(name: str, spec: Mapping[str, Any] | None, tower: Tower) -> Description:
    """The name's description in the given spec, or else in the one of `remembering`, or else a new one."""
    for descriptions in ((spec or {}).get(SPEC_KEY), _saved.get()):
        if descriptions and name in descriptions:
            return descriptions[name]
    is_on_hub = name.startswith((hub.HUB_PREFIX, hub.TIMM_PREFIX))
    return _from_hub(name, tower) if is_on_hub else _describe(name, tower)


def _describe(name: str, tower: Tower) -> Description:
    snapshot = hub.fetch_configs(name)
    settings = snapshot.settings
    description: Description = {
        "location": snapshot.location,
        "revision": snapshot.revision,
        "library": "timm" if "pretrained_cfg" in settings else "transformers",
        "architecture": {key: settings[key] for key in ("architecture", "model_args") if key in settings},
        "width": 0,
        "blocks": [],
    }
    with _trying(snapshot.location), torch.no_grad():
        if description["library"] == "transformers":
            classifier = libraries.pooling_classifier(settings) if tower == "vision" else ""
            if classifier:
                description["classifier"] = classifier
            description["architecture"] = libraries.transformers_config(snapshot, "" if classifier else tower)
        measure = _measure_images if tower == "vision" else _measure_text
        network = measure(description, snapshot)
    matches = (_BLOCK.match(path) for path, _ in network.named_parameters())
    description["blocks"] = list(dict.fromkeys(match[1] for match in matches if match))
    return description


# A hub's model is looked up once, so that all the runs of a sweep get the same revision.
_from_hub = functools.cache(_describe)


def _measure_images(description: Description, snapshot: hub.Snapshot) -> nn.Module:
    """Fills in the view and the widths, the latter by trying the network."""
    view = description["view"] = processors.view_of(snapshot)
    description["family"] = description["architecture"].get("model_type", "")
    backbone = ImageBackbone(description).eval()
    images = torch.zeros(1, 3, view["size"], view["size"])
    description["width"] = backbone(images).shape[1]
    description["map_widths"] = []
    with contextlib.suppress(AttributeError, UserError):  # Not every network gives its maps.
        description["map_widths"] = [x.shape[1] for x in backbone.feature_maps(images)]
    return backbone.network


def _measure_text(description: Description, snapshot: hub.Snapshot) -> nn.Module:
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
    """Loads a backbone's pretrained weights, for `Task.initial`. They are downloaded if need be.

    Args:
        prefix: The name under which the model holds its `ImageBackbone` or `TextBackbone`.
    """
    with _trying(description["location"]):
        tensors = libraries.load_network(description).state_dict()
    revision = f", at the revision {description['revision']}" if description["revision"] else ""
    _log.info("Loaded %d tensors of %s%s.", len(tensors), description["location"], revision)
    return {f"{prefix}.network.{name}": tensor for name, tensor in tensors.items()}


@contextlib.contextmanager
def _trying(location: str) -> Iterator[None]:
    """Within it, torch's generator has a fixed seed, and any failure refuses the network at `location`."""
    try:
        with rng.seeded(rng.key(0)):
            yield
    except UserError:
        raise
    except Exception as error:  # The libraries raise whatever a damaged or unusual model leads to.
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"Cannot use {location} as a backbone ({reason})") from error


def pretrained_classifier(name: str, prefix: str, head: str) -> tuple[Params, Spec]:
    """A classifier as an `ImageBackbone` under a linear layer, checked against its library's logits.

    Args:
        name: As for `describe_images`.
        prefix, head: The names under which a model holds those two.

    Returns:
        Their tensors, and a spec with the "classes", "multi_label" and the description.
    """
    description = describe_images(name)
    snapshot = hub.fetch_configs(name)
    with _trying(name), torch.no_grad():
        whole, layers = libraries.load_classifier(description)
        is_regression = snapshot.settings.get("problem_type") == "regression"
        if not layers or len(layers[0].weight) < 2 or is_regression:
            raise UserError(
                f"{name} has no head that chooses among classes. Train one, with --config.model.name={name}."
            )
        # The library averages the logits of several heads, which read one feature or a part of it each.
        weight = torch.cat([layer.weight.flatten(1) for layer in layers], 1) / len(layers)
        weight = weight.unflatten(1, (-1, description["width"])).sum(1)
        bias = torch.stack([layer.bias for layer in layers]).mean(0)
        tensors = pretrained_tensors(description, prefix)
        backbone = ImageBackbone(description).eval()
        nn.ModuleDict({prefix: backbone}).load_state_dict(tensors)
        images = torch.randn(2, 3, description["view"]["size"], description["view"]["size"])
        outputs = whole.eval()(images)
        expected = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
        torch.testing.assert_close(
            backbone(images) @ weight.T + bias,
            expected,
            atol=1e-3 * float(expected.abs().max()),
            rtol=0,
            msg="its logits are not those of a linear layer on its pooled features",
        )
    spec = Spec(
        classes=_label_names(snapshot.settings, len(bias)),
        multi_label=snapshot.settings.get("problem_type") == "multi_label_classification",
        backbones={name: description},
    )
    return tensors | {f"{head}.weight": weight, f"{head}.bias": bias}, spec


def _label_names(settings: Mapping[str, Any], count: int) -> list[str]:
    """Those of a config.json, or numbers. One that repeats, as ImageNet's "crane" does, gets its number."""
    given = settings.get("id2label") or settings.get("label_names") or numbered(count)
    by_number = given if isinstance(given, dict) else dict(zip(numbered(count), given, strict=True))
    names = [str(by_number[number]).replace(f"LABEL_{number}", number) for number in numbered(count)]
    uses = collections.Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]
